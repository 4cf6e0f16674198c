"""`Group`: the ranks that split one dimension of the work, with the collectives that layers call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.errors import InputError
from diptych.parallel.communicator import Communicator, Pending, Traffic

Item = TypeVar("Item")


def split_range(whole: range, count: int, index: int) -> range:
    """Split a range into `count` consecutive ranges, the longer ones first, and return the one at `index`."""
    size, remainder = divmod(len(whole), count)
    start = index * size + min(index, remainder)
    if index < remainder:
        size += 1
    return whole[start : start + size]


@dataclass(frozen=True)
class Group:
    """This process's rank in a process group. In a group of one, nothing is exchanged."""

    rank: int = 0
    size: int = 1
    communicator: Communicator = field(default=Communicator(0, 1, Traffic()), compare=False, repr=False)
    finer: int = 1  # this many consecutive ranks subdivide the shard of one rank of a coarser group

    def span(self, count: int, rank: int | None = None) -> range:
        """Return which of `count` items a rank holds; by default this rank."""
        coarse, fine = divmod(self.rank if rank is None else rank, self.finer)
        return split_range(split_range(range(count), self.size // self.finer, coarse), self.finer, fine)

    def even_span(self, count: int, what: str) -> range:
        """Return this rank's `span`, or raise `InputError` if the items, called `what`, do not divide evenly."""
        if count % self.size:
            raise InputError(f"{count} {what} cannot be split {self.size} ways")
        return self.span(count)

    def once(self, term: Tensor | None) -> Tensor | None:
        """Return `term` on rank 0 and None on the others, so that a later `all_reduce` counts it once."""
        return term if self.rank == 0 else None

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self.communicator.all_reduce(x)

    def start_all_reduce(self, x: Tensor) -> Pending:
        """Start summing `x` over the ranks. `x` may be overwritten."""
        return (lambda: x) if self.size == 1 else self.communicator.start_all_reduce(x)

    def own_rows(self, count: int) -> range:
        """Return which of `count` rows this rank gets from a reduce-scatter, and gives to an all-gather.

        Unlike a `span` of the weights, they follow the order of the communicator's ranks.
        """
        return split_range(range(count), self.size, self.communicator.rank)

    def start_reduce_scatter(self, x: Tensor) -> Pending:
        """Start summing `x` over the ranks. The result is this rank's `own_rows`, and `x` may be overwritten."""
        return (lambda: x) if self.size == 1 else self.communicator.start_reduce_scatter(x, self._row_counts(len(x)))

    def start_all_gather(self, x: Tensor, count: int) -> Pending:
        """Start concatenating the ranks' `own_rows` of `count` rows."""
        return (lambda: x) if self.size == 1 else self.communicator.start_all_gather(x, self._row_counts(count))

    def start_broadcast(self, x: Tensor, source: int) -> Pending:
        """Start overwriting `x`, which must be contiguous, with that of rank `source`."""
        return (lambda: x) if self.size == 1 else self.communicator.start_broadcast(x, source)

    def send(self, x: Tensor, target: int) -> Pending:
        """Start sending `x` to rank `target`, which must `receive` its messages in the order of their sending."""
        return self.communicator.send(x, target)

    def receive(self, output: Tensor, source: int) -> Pending:
        """Start filling `output`, which must be contiguous, with what rank `source` sends."""
        return self.communicator.receive(output, source)

    def _row_counts(self, count: int) -> list[int]:
        return [len(split_range(range(count), self.size, rank)) for rank in range(self.size)]

    def all_reduce_onto(self, residual: Tensor | None, compute: Callable[[Tensor | None], Tensor]) -> Tensor:
        """Return `residual` plus the sum of all ranks' terms, where `compute(x)` returns this rank's term plus `x`.

        The residual is added last. Inside the all-reduce, each rank's addition would round it again.
        """
        if self.size == 1:
            return compute(residual)
        total = self.communicator.all_reduce(compute(None))
        return total if residual is None else total.add_(residual)

    def all_gather_columns(self, x: Tensor, count: int) -> Tensor:
        """Concatenate each rank's span of `count` columns.

        This is an all-reduce of zero-padded shards, so it takes the same fast, capturable path as other small
        all-reduces.
        """
        if self.size == 1:
            return x
        own = self.span(count)
        return self.communicator.all_reduce(F.pad(x, (own.start, count - own.stop)))

    def all_gather(self, x: Tensor, dim: int, count: int) -> Tensor:
        """Concatenate each rank's span of `count` items along `dim`. An item may take several indices there."""
        if self.size == 1:
            return x
        item_length = x.shape[dim] // len(self.span(count))
        x = x.movedim(dim, 0)
        lengths = [item_length * len(self.span(count, rank)) for rank in range(self.size)]
        if missing := max(lengths) - len(x):
            x = torch.cat([x, x.new_zeros(missing, *x.shape[1:])])
        padded = self.communicator.all_gather(x)
        return torch.cat([shard[:length] for shard, length in zip(padded, lengths, strict=True)]).movedim(0, dim)

    def from_first(self, x: Tensor) -> Tensor:
        """Return the `x` of the group's first rank."""
        return x if self.size == 1 else self.communicator.all_gather(x)[0]

    def shard_items(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's items. If there are fewer items than ranks, every rank takes them all."""
        return items if len(items) < self.size else [items[number] for number in self.span(len(items))]

    def gather_items(self, x: Tensor, count: int) -> Tensor:
        """Return a row for each of all `count` items, given a row for each of this rank's items."""
        return x if count < self.size else self.all_gather(x, 0, count)

    def ring_shift(self, x: Tensor) -> Pending:
        """Start sending `x` to the next rank. Return a function that waits for the previous rank's tensor."""
        sent, received = [0] * self.size, [0] * self.size
        sent[(self.rank + 1) % self.size] = x.numel()
        received[(self.rank - 1) % self.size] = x.numel()
        wait = self.communicator.all_to_all(x.flatten(), sent, received)
        return lambda: wait().view_as(x)

    def exchange_halos(self, first: Tensor, last: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return the previous rank's `last` and the next rank's `first`, or None where there is no such rank."""
        if self.size == 1:
            return None, None
        has_previous, has_next = self.rank > 0, self.rank < self.size - 1
        sizes = [first.numel() if abs(rank - self.rank) == 1 else 0 for rank in range(self.size)]
        halos = []
        if has_previous:
            halos.append(first)
        if has_next:
            halos.append(last)
        sent = torch.stack(halos)
        received = self.communicator.all_to_all(sent.flatten(), sizes, sizes)().view_as(sent)
        return received[0] if has_previous else None, received[-1] if has_next else None
