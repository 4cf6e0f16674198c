"""How tensors travel among the ranks of one group. Every exchange is made of three collectives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Traffic:
    """What one rank has exchanged so far."""

    calls: int = 0
    bytes: float = 0  # sent, by the usual ring algorithms

    def __sub__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.calls - other.calls, self.bytes - other.bytes)


class Communicator:
    """This base class has no peers. It counts, and answers with the rank's own data in the right shapes.

    That is enough to build a layout without starting it, and to time one rank's share of the work.
    """

    captures = captures_small_all_reduce = True  # whether a CUDA graph can hold its calls

    def __init__(self, rank: int, size: int, traffic: Traffic) -> None:
        self.rank, self.size, self._traffic = rank, size, traffic

    def all_reduce(self, part: Tensor) -> Tensor:
        """The same bits on every rank. `part` may be overwritten."""
        self._count(2 * part.nbytes * (self.size - 1) / self.size)
        return self._all_reduce(part.contiguous())

    def all_gather(self, part: Tensor) -> list[Tensor]:
        """All parts have one shape."""
        self._count(part.nbytes * (self.size - 1))
        return self._all_gather(part.contiguous())

    def all_to_all(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        """Start to send each rank its run of `flat`. Call the result to wait for their runs, joined."""
        self._count((sum(sent) - sent[self.rank]) * flat.itemsize)
        return self._all_to_all(flat, list(sent), list(received))

    def _count(self, bytes: float) -> None:
        self._traffic.calls += 1
        self._traffic.bytes += bytes

    def _all_reduce(self, part: Tensor) -> Tensor:
        return part

    def _all_gather(self, part: Tensor) -> list[Tensor]:
        return [part] * self.size

    def _all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        count = sum(received)
        return lambda: (flat if count <= len(flat) else flat.repeat(math.ceil(count / len(flat))))[:count]


class TorchCommunicator(Communicator):
    """Over torch.distributed."""

    _WORTH_ONE_SHOT = 2**20  # bytes; above it NCCL, which moves less, is quicker
    _LARGEST_STEP = 2**25  # bytes: the logits of a full batch

    def __init__(self, processes: dist.ProcessGroup, traffic: Traffic) -> None:
        super().__init__(processes.rank(), processes.size(), traffic)
        self._processes = processes
        self.captures = self.captures_small_all_reduce = dist.get_backend(processes) == "nccl"
        self._symmetric: Tensor | None = None

    def try_symmetric_memory(self, device: torch.device) -> str | None:
        """Have small sums read each other's memory in one kernel. All ranks call this; it returns why it failed."""
        reason = None
        try:
            from torch.distributed import _symmetric_memory as symmetric

            size = self._WORTH_ONE_SHOT if self.captures else self._LARGEST_STEP
            buffer = symmetric.empty(size // 2, dtype=torch.bfloat16, device=device)
            symmetric.rendezvous(buffer, self._processes)
        except (ImportError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
        if self._all_reduce(torch.tensor([float(reason is not None)], device=device)).item():
            return reason or "another rank cannot use it"
        self._symmetric, self.captures_small_all_reduce = buffer, True
        return None

    def _all_reduce(self, part: Tensor) -> Tensor:
        buffer, count = self._symmetric, part.numel()
        if buffer is None or part.dtype != buffer.dtype or count > len(buffer):
            dist.all_reduce(part, group=self._processes)
            return part
        flat = F.pad(part.flatten(), (0, -count % 8)) if count % 8 else part.flatten()  # it moves 16 bytes at a time
        total = torch.ops.symm_mem.one_shot_all_reduce_copy(
            buffer[: len(flat)], flat, "sum", self._processes.group_name
        )
        return total[:count].view_as(part)

    def _all_gather(self, part: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(part) for _ in range(self.size)]
        dist.all_gather(parts, part, group=self._processes)
        return parts

    def _all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        arriving = flat.new_empty(sum(received))
        work = dist.all_to_all_single(arriving, flat, received, sent, self._processes, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return arriving

        return wait
