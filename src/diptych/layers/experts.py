"""A mixture of experts."""

import torch
from torch import Tensor, nn

from diptych.kernels.experts import ExpertWeights
from diptych.layers.backend import Backend
from diptych.layers.linear import Weight, scaled
from diptych.layers.loading import Destination
from diptych.layers.norm import RMSNorm
from diptych.layers.shards import Cut
from diptych.parallel import Group


class Experts(nn.Module):
    """Routed and shared SwiGLU experts in one stack, so that one kernel runs them all.

    A feed-forward network is a sum over its inner units. So a shared expert that is n times as
    wide is n experts of the stack, and each rank can hold a slice of every expert's units.
    With expert parallelism it holds some of the routed experts instead.
    """

    def __init__(self, width: int, inner: int, routed: int, top_k: int, shared: int, backend: Backend) -> None:
        super().__init__()
        self.width, self.inner, self.routed, self.top_k, self.shared = width, inner, routed, top_k, shared
        self.group, self.kernels = backend.layout.tensor, backend.kernels
        parts = backend.layout.expert_parts
        holder, cutter = divmod(self.group.rank, self.group.size // parts)
        self.holders = Group(holder, parts)
        self.held = self.holders.even_span(routed, "experts")
        self.units = Group(cutter, self.group.size // parts).even_span(inner, "inner units of an expert")
        self.router = nn.Parameter(torch.empty(routed, width, dtype=torch.float32))
        self.up = Weight((len(self.held) + shared, 2 * inner, width), -2, scaled(self.units, 2), backend)
        self.down = Weight((len(self.held) + shared, width, inner), -1, self.units, backend)

    @property
    def weights(self) -> ExpertWeights:
        return ExpertWeights(
            self.router, self.up.matrix, self.down.matrix, self.top_k, self.holders.rank, self.holders.size
        )

    def forward(self, x: Tensor, norm: RMSNorm) -> Tensor:
        """`x + experts(norm(x))`."""
        return self.group.sum_onto(x, lambda onto: self.kernels.mixture(x, self.weights, norm.fused, onto))

    def expert_destinations(self, first: int, count: int) -> tuple[Destination, Destination]:
        """Where the two matrices go of a network that is `count` experts, from number `first` on.

        The first matrix has the rows of the linear branch, then those of the SiLU branch.
        """
        shapes = (2 * count * self.inner, self.width), (self.width, count * self.inner)
        if first < self.routed and first not in self.held:
            return Destination(shapes[0], None), Destination(shapes[1], None)
        first = first - self.held.start if first < self.routed else first - self.routed + len(self.held)
        places, units = slice(first, first + count), self.units
        runs = tuple(range(n * self.inner + units.start, n * self.inner + units.stop) for n in range(2 * count))

        def write_up(rows: Tensor) -> None:
            self.up.write(rows.view(2, count, -1, self.width).permute(1, 2, 0, 3).flatten(1, 2), places)

        def write_down(columns: Tensor) -> None:
            self.down.write(columns.view(self.width, count, -1).transpose(0, 1), places)

        return Destination(shapes[0], write_up, Cut(runs)), Destination(shapes[1], write_down, Cut(runs[:count], 1))
