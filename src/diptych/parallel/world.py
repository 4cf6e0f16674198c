"""All the ranks of an engine, as one of them sees them."""

import hashlib
import socket
from collections.abc import Sequence

import torch
import torch.distributed as dist

from diptych.parallel.layout import Degrees, Layout
from diptych.parallel.links import Link, ProcessLink, Traffic


class World:
    """This base class has no peers, like its links. With the default degrees it is one device."""

    def __init__(self, degrees: Degrees | None = None, rank: int = 0) -> None:
        self.degrees, self.rank, self.traffic = degrees or Degrees(), rank, Traffic()
        self.sharers = 1  # the most ranks on one device

    def layouts(self) -> tuple[Layout, Layout]:
        """For denoising and for decoding."""
        return self.degrees.layouts(self.rank, self._connect)

    def least(self, values: Sequence[int]) -> list[int]:
        """Each value's minimum over the ranks."""
        return list(values)

    def speed_up_sums(self, link: Link, device: torch.device) -> str | None:
        """Prepare a link for decoding. Return the reason if it has to do without symmetric memory."""
        return None

    def _connect(self, groups: list[list[int]]) -> Link:
        own = next(members for members in groups if self.rank in members)
        return Link(own.index(self.rank), len(own), self.traffic)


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
        self._device, self._links = device, dict[str, Link]()

    def least(self, values: Sequence[int]) -> list[int]:
        dist.all_reduce(both := torch.tensor(values, dtype=torch.int64), dist.ReduceOp.MIN)
        return both.tolist()

    def announce(self, message: bytes, length: int) -> bytes:
        """Rank 0's `message`, whose `length` all know."""
        buffer = bytearray(message if self.rank == 0 else length)
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return bytes(buffer)

    def speed_up_sums(self, link: Link, device: torch.device) -> str | None:
        assert isinstance(link, ProcessLink)
        if any(host != self._hosts[rank - rank % link.size] for rank, host in enumerate(self._hosts)):
            return "its ranks are on several hosts"
        return link.try_symmetric_memory(device)

    def _each(self, name: str) -> list[int]:
        """A digest of each rank's `name`."""
        own = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        return self.least([own if rank == self.rank else 2**56 for rank in range(self.degrees.ranks)])

    def _connect(self, groups: list[list[int]]) -> Link:
        if (key := str(groups)) not in self._links:
            own, _ = dist.new_subgroups_by_enumeration(groups, backend=self._backend)
            self._links[key] = link = ProcessLink(own, self.traffic)
            # NCCL takes its memory at a first call, which must come before the memory plan.
            ones = [1] * link.size
            link.swap(link.sum(torch.zeros(link.size, device=self._device)), ones, ones)()
        return self._links[key]
