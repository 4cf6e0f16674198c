"""A mixture of experts."""

import torch
from torch import Tensor, nn

from diptych.kernels.experts import ExpertWeights
from diptych.layers.backend import Backend
from diptych.layers.linear import Weight
from diptych.layers.loading import Destination
from diptych.layers.norm import RMSNorm


class Experts(nn.Module):
    """Routed and shared SwiGLU experts in one stack, so that one kernel runs them all.

    A feed-forward network is a sum over its inner units. So a shared expert that is n times as
    wide is n experts of the stack, and each rank can hold a slice of every expert's units.
    """

    def __init__(self, width: int, inner: int, routed: int, top_k: int, shared: int, backend: Backend) -> None:
        super().__init__()
        self.width, self.inner, self.routed, self.top_k, self.shared = width, inner, routed, top_k, shared
        self.group, self.kernels = backend.layout.tensor, backend.kernels
        units = self.group.share(inner, "inner units of an expert")
        self.router = nn.Parameter(torch.empty(routed, width, dtype=torch.float32))
        self.up = Weight((routed + shared, 2 * units, width), backend)
        self.down = Weight((routed + shared, width, units), backend)

    @property
    def weights(self) -> ExpertWeights:
        return ExpertWeights(self.router, self.up.matrix, self.down.matrix, self.top_k)

    def forward(self, x: Tensor, norm: RMSNorm) -> Tensor:
        """`x + experts(norm(x))`."""
        return self.group.sum(self.kernels.mixture(x, self.weights, norm.fused, self.group.once(x)))

    def expert_destinations(self, first: int, count: int) -> tuple[Destination, Destination]:
        """Where the two matrices go of a network that fills `count` places of the stack.

        The first matrix has the rows of the linear branch, then those of the SiLU branch.
        """
        places = slice(first, first + count)

        def write_up(whole: Tensor) -> None:
            paired = whole.view(2, count, self.inner, self.width).permute(1, 2, 0, 3)
            self.up.write(self.group.shard(paired, 1).flatten(1, 2), places)

        def write_down(whole: Tensor) -> None:
            self.down.write(self.group.shard(whole.view(self.width, count, self.inner), 2).transpose(0, 1), places)

        units = count * self.inner
        return Destination((2 * units, self.width), write_up), Destination((self.width, units), write_down)
