"""Sequence parallelism (SP): which of a pass's tokens a rank computes, and how ranks exchange them.

Ulysses exchanges tokens for heads. Tensor-parallel ranks scatter the tokens between sublayers, as in Megatron's SP.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from diptych.kernels.matrix import Format, Matrix
from diptych.layers.lanes import ALONE, Lane
from diptych.layers.overlap_policy import OverlapPolicy
from diptych.parallel import Group
from diptych.parallel.communicator import Pending
from diptych.parallel.group import split_range


@dataclass(frozen=True)
class SequenceShard:
    """One rank's share of the flat tokens of a pass.

    All ranks take equally long runs. Copies of the last token pad the sequence, and no token attends to them. The runs
    of one Ulysses group make a block, over which its ranks attend, each with some of the heads.
    """

    tokens: int
    sequence: Group = Group()
    ulysses: Group = Group()
    ring: Group = Group()
    policy: OverlapPolicy = field(default_factory=OverlapPolicy)
    # `micro_batches.run_overlapped` sets these for the blocks that it runs:
    tensor: Group = Group()  # the ranks that each hold a share of the local tokens between two sublayers
    lane: Lane = ALONE
    is_half: bool = False  # whether the other lane has the other half of the local tokens

    @property
    def local_tokens(self) -> int:
        """The number of tokens on each rank, with padding."""
        return -(-self.tokens // self.sequence.size)

    def block(self, number: int) -> range:
        """Return the tokens of the Ulysses group at this position in the ring, with padding."""
        length = self.local_tokens * self.ulysses.size
        return range(number * length, (number + 1) * length)

    def split(self, x: Tensor) -> Tensor:
        """Return this rank's rows of `x [tokens, ...]`."""
        if self.sequence.size == 1:
            return x
        first = self.sequence.rank * self.local_tokens
        return x[torch.arange(first, first + self.local_tokens, device=x.device).clamp(max=self.tokens - 1)]

    def all_gather(self, x: Tensor) -> Tensor:
        """Gather all ranks' rows on every rank, and drop the padding."""
        return x if self.sequence.size == 1 else self.sequence.all_gather(x, 0, self.sequence.size)[: self.tokens]

    def gather(self) -> "TokenGather | None":
        """Return what gathers one sublayer's input from the tensor-parallel ranks, or None if each has all of it."""
        return None if self.tensor.size == 1 else TokenGather(self.tensor, self.lane)

    def reduce_onto(self, residual: Tensor | None, compute: Callable[[Tensor | None], Tensor], group: Group) -> Tensor:
        """Return `group.all_reduce_onto(residual, compute)`, or only this rank's share if the tokens are scattered."""
        if self.tensor.size == 1:
            return group.all_reduce_onto(residual, compute)
        term = compute(None)
        self.lane.begin_exchange(term)
        total = self.tensor.start_reduce_scatter(term)()
        return total if residual is None else total + residual

    def head_chunks(self, heads: int, count: int) -> list[list[range]]:
        """Cut each Ulysses rank's share of `heads` into `count` chunks. Return each chunk's heads on every rank."""
        spans = [self.ulysses.span(heads, rank) for rank in range(self.ulysses.size)]
        return [[split_range(span, count, number) for span in spans] for number in range(count)]

    def start_to_heads(self, x: Tensor, chunk: Sequence[range]) -> Pending:
        """Start exchanging this rank's tokens, `[tokens, heads, width]`, for its block's with its heads of `chunk`."""
        group, tokens, width = self.ulysses, len(x), x.shape[2]
        sent = [tokens * len(heads) * width for heads in chunk]
        flat = x.new_empty(sum(sent))
        words = torch.int64 if width * x.itemsize % 8 == 0 else x.dtype  # a strided copy takes one element at a time
        for run, heads in zip(flat.split(sent), chunk, strict=True):
            run.view(tokens, -1, width).view(words).copy_(x[:, heads.start : heads.stop].view(words))
        wait = group.communicator.all_to_all(flat, sent, [sent[group.rank]] * group.size)
        return lambda: wait().view(tokens * group.size, -1)

    def start_to_tokens(self, x: Tensor, chunk: Sequence[range]) -> Callable[[], list[Tensor]]:
        """Start undoing `start_to_heads` after attention. The result has the columns that each rank computed."""
        group, tokens = self.ulysses, self.local_tokens
        width = x.shape[1] // len(chunk[group.rank])
        received = [tokens * len(heads) * width for heads in chunk]
        flat = pad_rows(x, tokens * group.size).flatten()
        wait = group.communicator.all_to_all(flat, [received[group.rank]] * group.size, received)
        return lambda: [run.view(tokens, -1) for run in wait().split(received)]


@dataclass(frozen=True)
class CutShard(SequenceShard):
    """One rank's share of a pass that is cut into micro-batches: its share of each, one after another."""

    parts: Sequence[SequenceShard] = ()

    @property
    def local_tokens(self) -> int:
        return sum(part.local_tokens for part in self.parts)

    def split(self, x: Tensor) -> Tensor:
        """Return this rank's rows of `x [tokens, ...]`."""
        return self._by_part(SequenceShard.split, x, [part.tokens for part in self.parts])

    def all_gather(self, x: Tensor) -> Tensor:
        """Gather all ranks' rows on every rank, and drop the padding."""
        return self._by_part(SequenceShard.all_gather, x, [part.local_tokens for part in self.parts])

    def _by_part(self, function: Callable[[SequenceShard, Tensor], Tensor], x: Tensor, lengths: list[int]) -> Tensor:
        if self.sequence.size == 1:
            return x
        return torch.cat(list(map(function, self.parts, x.split(lengths))))


class TokenGather:
    """Implements `kernels.linear.Gather` for one sublayer's input, over the tensor-parallel ranks.

    Matmuls that read that input in the same format, such as QKV and an attention gate, share one all-gather of it.
    """

    def __init__(self, group: Group, lane: Lane) -> None:
        self._group, self._lane = group, lane
        self._gathered: dict[tuple[Format, int], Matrix] = {}

    def __call__(self, operand: Matrix, *extras: Tensor) -> tuple[Matrix, list[Tensor]]:
        key = operand.format, operand.rotation
        if key in self._gathered:
            return self._gathered[key], self._all_gather(extras) if extras else []
        if operand.scale is None:
            values, *others = self._all_gather([operand.values, *extras])
            self._gathered[key] = Matrix(values)
        else:
            values, scale, *others = self._all_gather([operand.values, operand.scale, *extras])
            self._gathered[key] = operand._replace(values=values, scale=scale)
        return self._gathered[key], others

    def _all_gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        wait = self._group.communicator.start_grouped_all_gather(tensors)
        self._lane.end_exchange()
        return wait()


def join_columns(parts: Sequence[Tensor], rows: int) -> Tensor:
    """Return `pad_rows(torch.cat(parts, 1), rows)`, with one copy in place of two."""
    joined, tokens = parts[0].new_empty(rows, sum(part.shape[1] for part in parts)), len(parts[0])
    torch.cat(tuple(parts), 1, out=joined[:tokens])
    joined[tokens:] = 0
    return joined


def pad_rows(x: Tensor, rows: int) -> Tensor:
    """Return `x [tokens, width]` with zeros below it, up to so many rows."""
    return x if len(x) == rows else torch.cat([x, x.new_zeros(rows - len(x), x.shape[1])])
