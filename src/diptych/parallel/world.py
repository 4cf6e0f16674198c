"""All the ranks of an engine, as one of them sees them."""

import hashlib
import socket
from collections.abc import Sequence

import torch
import torch.distributed as dist

from diptych.parallel.communicator import Communicator, TorchCommunicator, Traffic
from diptych.parallel.layout import Degrees, Layout


class World:
    """This base class has no peers, like its links. With the default degrees it is one device."""

    def __init__(self, degrees: Degrees | None = None, rank: int = 0) -> None:
        self.degrees, self.rank, self.traffic = degrees or Degrees(), rank, Traffic()
        self.sharers = 1  # the most ranks on one device

    def layouts(self) -> tuple[Layout, Layout]:
        """For denoising and for decoding."""
        return self.degrees.layouts(self.rank, self._connect)

    def all_reduce_min(self, values: Sequence[int]) -> list[int]:
        """Each value's minimum over the ranks."""
        return list(values)

    def enable_fast_all_reduce(self, communicator: Communicator, device: torch.device) -> str | None:
        """Prepare a link for decoding. Return the reason if it has to do without symmetric memory."""
        return None

    def _connect(self, groups: list[list[int]]) -> Communicator:
        own = next(members for members in groups if self.rank in members)
        return Communicator(own.index(self.rank), len(own), self.traffic)


class ProcessWorld(World):
    """Over torch.distributed, whose default group must be gloo's: it carries the engine's own messages.

    Tensors travel over NCCL, or over gloo among CPUs and where ranks share a GPU, which NCCL refuses.
    """

    def __init__(self, degrees: Degrees, device: torch.device) -> None:
        super().__init__(degrees, dist.get_rank())
        host = socket.gethostname()
        card = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else host
        self._hosts, cards = self._each(host), self._each(str(card))
        self.sharers = max(map(cards.count, cards))
        self._backend = "nccl" if device.type == "cuda" and self.sharers == 1 else "gloo"
        self._device, self._communicators = device, dict[str, Communicator]()

    def all_reduce_min(self, values: Sequence[int]) -> list[int]:
        dist.all_reduce(both := torch.tensor(values, dtype=torch.int64), dist.ReduceOp.MIN)
        return both.tolist()

    def broadcast(self, message: bytes, length: int) -> bytes:
        """Rank 0's `message`, whose `length` all know."""
        buffer = bytearray(message if self.rank == 0 else length)
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return bytes(buffer)

    def enable_fast_all_reduce(self, communicator: Communicator, device: torch.device) -> str | None:
        assert isinstance(communicator, TorchCommunicator)
        if any(host != self._hosts[rank - rank % communicator.size] for rank, host in enumerate(self._hosts)):
            return "its ranks are on several hosts"
        return communicator.try_symmetric_memory(device)

    def _each(self, name: str) -> list[int]:
        """A digest of each rank's `name`."""
        own = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        return self.all_reduce_min([own if rank == self.rank else 2**56 for rank in range(self.degrees.ranks)])

    def _connect(self, groups: list[list[int]]) -> Communicator:
        if (key := str(groups)) not in self._communicators:
            own, _ = dist.new_subgroups_by_enumeration(groups, backend=self._backend)
            self._communicators[key] = communicator = TorchCommunicator(own, self.traffic)
            # NCCL takes its memory at a first call, which must come before the memory plan.
            ones = [1] * communicator.size
            communicator.all_to_all(
                communicator.all_reduce(torch.zeros(communicator.size, device=self._device)), ones, ones
            )()
        return self._communicators[key]
