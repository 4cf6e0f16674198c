"""`World`: all the ranks that run one step loop, as one of them sees them."""

import hashlib
import socket
from collections.abc import Sequence

import torch
import torch.distributed as dist

from diptych.parallel import waiting
from diptych.parallel.communicator import Communicator, TorchCommunicator, Traffic
from diptych.parallel.layout import Degrees, Layout


class World:
    """Creates a rank's layouts, and lets it agree on integers with the other ranks.

    This base class has no peers, like its communicators. With the default degrees it is one device.
    """

    def __init__(self, degrees: Degrees | None = None, rank: int = 0) -> None:
        self.degrees = degrees or Degrees()
        self.rank = rank
        self.traffic = Traffic()
        self.ranks_per_device = 1  # the largest number of ranks that share a device

    def layouts(self) -> tuple[Layout, Layout]:
        """Return this rank's layouts for denoising and for decoding."""
        return self.degrees.layouts(self.rank, self._connect)

    def all_reduce_min(self, values: Sequence[int]) -> list[int]:
        """Return each value's minimum over the ranks."""
        return list(values)

    def enable_fast_all_reduce(self, communicator: Communicator, device: torch.device) -> str | None:
        """Switch a communicator to symmetric memory for decoding. Return the reason if it has to do without."""
        return None

    def _connect(self, groups: list[list[int]]) -> Communicator:
        own = next(members for members in groups if self.rank in members)
        return Communicator(own.index(self.rank), len(own), self.traffic)


class ProcessWorld(World):
    """A world over torch.distributed. The default process group must be gloo: it carries the engine's own messages.

    Tensors travel over NCCL. They use gloo on CPUs, and where ranks share a GPU, which NCCL refuses.
    """

    def __init__(self, degrees: Degrees, device: torch.device) -> None:
        super().__init__(degrees, dist.get_rank())
        host = socket.gethostname()
        device_id = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else host
        self._hosts = self._all_gather_hash(host)
        device_ids = self._all_gather_hash(str(device_id))
        self.ranks_per_device = max(map(device_ids.count, device_ids))
        self._backend = "nccl" if device.type == "cuda" and self.ranks_per_device == 1 else "gloo"
        self._device = device
        self._communicators: dict[str, Communicator] = {}

    def all_reduce_min(self, values: Sequence[int]) -> list[int]:
        minima = torch.tensor(values, dtype=torch.int64)
        with waiting.FOR_PEERS:
            dist.all_reduce(minima, dist.ReduceOp.MIN)
        return minima.tolist()

    def broadcast(self, message: bytes, length: int) -> bytes | bytearray:
        """Return rank 0's `message` on every rank. All must know its `length`."""
        if self.degrees.ranks == 1:
            return message
        buffer = bytearray(message if self.rank == 0 else length)
        with waiting.FOR_PEERS:
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return buffer

    def enable_fast_all_reduce(self, communicator: Communicator, device: torch.device) -> str | None:
        assert isinstance(communicator, TorchCommunicator)
        if any(host != self._hosts[rank - rank % communicator.size] for rank, host in enumerate(self._hosts)):
            return "its ranks are on several hosts"
        return communicator.try_symmetric_memory(device)

    def _all_gather_hash(self, name: str) -> list[int]:
        """Return a hash of each rank's `name`."""
        own = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        return self.all_reduce_min([own if rank == self.rank else 2**56 for rank in range(self.degrees.ranks)])

    def _connect(self, groups: list[list[int]]) -> Communicator:
        key = str(groups)
        if key not in self._communicators:
            with waiting.FOR_PEERS:
                process_group, _ = dist.new_subgroups_by_enumeration(groups, backend=self._backend)
            communicator = TorchCommunicator(process_group, self.traffic)
            self._communicators[key] = communicator
            # NCCL allocates its buffers in the first calls, which must therefore come before the memory plan.
            zeros = communicator.all_reduce(torch.zeros(communicator.size, device=self._device))
            ones = [1] * communicator.size
            wait = communicator.all_to_all(zeros, ones, ones)
            wait()
        return self._communicators[key]
