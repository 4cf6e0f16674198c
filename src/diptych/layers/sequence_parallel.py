"""Sequence parallelism: which of a pass's tokens a rank computes, and Ulysses' trade of tokens for heads."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.parallel import Group, Layout


@dataclass(frozen=True)
class SequenceShard:
    """Ranks take equal runs of the flat tokens. Copies of the last token fill up, and no token attends to them.

    The runs of one Ulysses group make a block, which is what its ranks' attention is given.
    """

    tokens: int
    sequence: Group = Group()
    ulysses: Group = Group()
    ring: Group = Group()

    @classmethod
    def over(cls, layout: Layout | None, tokens: int) -> "SequenceShard":
        return cls(tokens) if layout is None else cls(tokens, layout.sequence, layout.ulysses, layout.ring)

    @property
    def share(self) -> int:
        return -(-self.tokens // self.sequence.size)

    def block(self, number: int) -> range:
        """With the filling."""
        length = self.share * self.ulysses.size
        return range(number * length, (number + 1) * length)

    def mine(self, x: Tensor) -> Tensor:
        """This rank's rows of `x [tokens, ...]`."""
        if self.sequence.size == 1:
            return x
        first = self.sequence.rank * self.share
        return x[torch.arange(first, first + self.share, device=x.device).clamp(max=self.tokens - 1)]

    def whole(self, x: Tensor) -> Tensor:
        """The inverse of `mine`, on every rank."""
        return x if self.sequence.size == 1 else self.sequence.all_gather(x, 0, self.sequence.size)[: self.tokens]

    def to_heads(self, x: Tensor, heads: int) -> Tensor:
        """From this rank's tokens with all `heads` side by side, to its block's tokens with its span of them."""
        if (group := self.ulysses).size == 1:
            return x
        widths, flat = self._widths(heads, x.shape[1] // heads), x.new_empty(x.numel())
        sent = [len(x) * width for width in widths]
        for run, columns in zip(flat.split(sent), x.split(widths, 1), strict=True):
            run.view_as(columns).copy_(columns)
        return group.communicator.all_to_all(flat, sent, [sent[group.rank]] * group.size)().view(-1, widths[group.rank])

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """The way back. `x` may lack the filling."""
        if (group := self.ulysses).size == 1:
            return x
        if missing := self.share * group.size - len(x):
            x = F.pad(x, (0, 0, 0, missing))
        received = [self.share * width for width in self._widths(heads, x.shape[1] // len(group.span(heads)))]
        flat = group.communicator.all_to_all(x.flatten(), [received[group.rank]] * group.size, received)()
        return torch.cat([run.view(self.share, -1) for run in flat.split(received)], 1)

    def _widths(self, heads: int, each: int) -> list[int]:
        return [each * len(self.ulysses.span(heads, rank)) for rank in range(self.ulysses.size)]
