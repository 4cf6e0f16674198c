"""A mixture of experts."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from diptych.kernels.experts import ExpertWeights, mixture
from diptych.kernels.fp8 import Matrix
from diptych.layers.backend import Backend
from diptych.layers.linear import Weight, scaled
from diptych.layers.loading import Change, Changes, Destination, LowRank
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
        self._cutters = self.group if parts == 1 else Group()
        self.router = nn.Parameter(torch.empty(routed, width, dtype=torch.float32))
        self.up = Weight((len(self.held) + shared, 2 * inner, width), -2, scaled(self.units, 2), backend)
        self.down = Weight((len(self.held) + shared, width, inner), -1, self.units, backend)

    @property
    def weights(self) -> ExpertWeights:
        return ExpertWeights(
            self.router, self.up.matrix, self.down.matrix, self.top_k, self.holders.rank, self.holders.size
        )

    def forward(self, x: Tensor, norm: RMSNorm, changes: Changes | None = None) -> Tensor:
        """`x + experts(norm(x))`. An adapter's `changes` come before the activation, so experts then run one by one."""
        if not changes:
            return self.group.sum_onto(x, lambda onto: self.kernels.mixture(x, self.weights, norm.fused, onto))

        def multiply(rows: Tensor, matrix: Matrix, key: Hashable) -> Tensor:
            y = self.kernels.linear(rows, matrix)
            return changes[key].add_to(y, rows) if key in changes else y

        return self.group.sum_onto(x, lambda onto: mixture(x, self.weights, norm.fused, onto, multiply))

    def expert_destinations(self, first: int, count: int) -> tuple[Destination, Destination]:
        """Where the two matrices go of a network that is `count` experts, from number `first` on.

        The first matrix has the rows of the linear branch, then those of the SiLU branch.
        """
        shapes = (2 * count * self.inner, self.width), (self.width, count * self.inner)
        if first < self.routed and first not in self.held:
            up, down = (Destination(shape, None, adapt=lambda change: []) for shape in shapes)  # another rank's
            return up, down
        first = first - self.held.start if first < self.routed else first - self.routed + len(self.held)
        places, units = slice(first, first + count), self.units
        runs = tuple(range(n * self.inner + units.start, n * self.inner + units.stop) for n in range(2 * count))

        cuts, in_fp8 = (Cut(runs), Cut(runs[:count], 1)), self.up.scale is not None

        def paired(rows: Tensor) -> Tensor:
            return rows.view(2, count, len(units), -1).permute(1, 2, 0, 3).flatten(1, 2)

        def write_down(columns: Tensor) -> None:
            peaks = self.down.peaks(columns, self._cutters)
            self.down.write(columns.view(self.width, count, -1).transpose(0, 1), places, peaks)

        def adapt_up(change: LowRank) -> list[Change]:
            ups = paired(cuts[0].of(change.up).contiguous())
            return [(self, ("up", n), change._replace(up=up)) for n, up in enumerate(ups, first)]

        def adapt_down(change: LowRank) -> list[Change]:
            downs = cuts[1].of(change.down).chunk(count, 1)
            return [(self, ("down", n), change._replace(down=down)) for n, down in enumerate(downs, first)]

        return (
            Destination(shapes[0], lambda rows: self.up.write(paired(rows), places), cuts[0], adapt_up, in_fp8),
            Destination(shapes[1], write_down, cuts[1], adapt_down, in_fp8),
        )
