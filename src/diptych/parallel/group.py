"""The ranks that split one dimension of the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.errors import InputError
from diptych.parallel.communicator import Communicator, Traffic

Item = TypeVar("Item")


def part(whole: range, parts: int, number: int) -> range:
    """One of `parts` runs, the longer ones first."""
    size, extra = divmod(len(whole), parts)
    start = number * size + min(number, extra)
    return whole[start : start + size + (number < extra)]


@dataclass(frozen=True)
class Group:
    """This process's place in a group. In a group of one, nothing is exchanged."""

    rank: int = 0
    size: int = 1
    communicator: Communicator = field(default=Communicator(0, 1, Traffic()), compare=False, repr=False)
    finer: int = 1  # so many ranks in a row split the share of one rank of a coarser group

    def span(self, count: int, rank: int | None = None) -> range:
        """Which of `count` things a rank holds; by default this one."""
        coarse, fine = divmod(self.rank if rank is None else rank, self.finer)
        return part(part(range(count), self.size // self.finer, coarse), self.finer, fine)

    def even_span(self, count: int, what: str) -> range:
        if count % self.size:
            raise InputError(f"{count} {what} cannot be split {self.size} ways")
        return self.span(count)

    def once(self, term: Tensor | None) -> Tensor | None:
        """`term` on one rank and None on the others, so that a later `all_reduce` counts it once."""
        return term if self.rank == 0 else None

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self.communicator.all_reduce(x)

    def all_reduce_onto(self, residual: Tensor | None, compute: Callable[[Tensor | None], Tensor]) -> Tensor:
        """`residual` plus every rank's term, where `compute(x)` gives this rank's plus `x`.

        The residual comes last: inside the sum, each rank's addition would round it again.
        """
        if self.size == 1:
            return compute(residual)
        total = self.communicator.all_reduce(compute(None))
        return total if residual is None else total.add_(residual)

    def all_gather_columns(self, x: Tensor, count: int) -> Tensor:
        """Join each rank's span of `count` columns. As a sum with zeros, it is as quick to capture as any other."""
        mine = self.span(count)
        return x if self.size == 1 else self.communicator.all_reduce(F.pad(x, (mine.start, count - mine.stop)))

    def all_gather(self, x: Tensor, dim: int, count: int) -> Tensor:
        """Join each rank's span of `count` things, which lie along `dim` and may each take several places there."""
        if self.size == 1:
            return x
        unit, x = x.shape[dim] // len(self.span(count)), x.movedim(dim, 0)
        lengths = [unit * len(self.span(count, rank)) for rank in range(self.size)]
        if missing := max(lengths) - len(x):
            x = torch.cat([x, x.new_zeros(missing, *x.shape[1:])])
        return torch.cat(
            [x[:length] for x, length in zip(self.communicator.all_gather(x), lengths, strict=True)]
        ).movedim(0, dim)

    def deal(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's items. If there are too few for all ranks, each takes them all."""
        return items if len(items) < self.size else [items[number] for number in self.span(len(items))]

    def collect(self, x: Tensor, count: int) -> Tensor:
        """From a row for each item that `deal` gave, a row for each of the `count`."""
        return x if count < self.size else self.all_gather(x, 0, count)

    def ring_shift(self, x: Tensor) -> Callable[[], Tensor]:
        """Start to send `x` to the next rank. Call the result to wait for that of the rank before."""
        sent, received = (
            [x.numel() * (rank == (self.rank + step) % self.size) for rank in range(self.size)] for step in (1, -1)
        )
        wait = self.communicator.all_to_all(x.flatten(), sent, received)
        return lambda: wait().view_as(x)

    def exchange_halos(self, first: Tensor, last: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The `last` of the rank before and the `first` of the rank after, where there are such ranks."""
        if self.size == 1:
            return None, None
        before, after = self.rank > 0, self.rank < self.size - 1
        sizes = [first.numel() * (abs(rank - self.rank) == 1) for rank in range(self.size)]
        sent = torch.stack([first] * before + [last] * after)
        received = self.communicator.all_to_all(sent.flatten(), sizes, sizes)().view_as(sent)
        return received[0] if before else None, received[-1] if after else None
