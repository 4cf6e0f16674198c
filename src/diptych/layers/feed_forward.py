"""A dense SwiGLU network."""

import numpy as np
from torch import Tensor

from diptych.kernels.norm import Norm
from diptych.layers.backend import Backend
from diptych.layers.linear import ColumnLinear, RowLinear
from diptych.layers.loading import Destination, Loadable, nest


class SwiGlu(Loadable):
    """`names` are the checkpoint's for the SiLU branch, the linear branch and the way out.

    If the first two are equal, one matrix holds both, in that order.
    """

    def __init__(self, width: int, inner: int, names: tuple[str, str, str], backend: Backend) -> None:
        super().__init__()
        self.inner, self.names = inner, names
        self.units = backend.layout.tensor.even_span(inner, "inner units of a feed-forward network")
        self.up, self.down = ColumnLinear(width, 2 * inner, backend), RowLinear(inner, width, backend)

    def forward(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """`residual + network(norm(x))`."""
        return self.down(self.up(x, norm), residual, "swiglu")

    def destinations(self) -> dict[str, Destination]:
        (gate, linear, down), units = self.names, np.array(self.units)
        ours = np.arange(2 * len(units)).reshape(-1, 2).T  # rows alternate, the linear branch first
        if gate == linear:
            parts = {gate: self.up.part(2 * self.inner, np.stack([self.inner + units, units]), ours)}
        else:
            parts = {
                name: self.up.part(self.inner, units, rows) for name, rows in zip((linear, gate), ours, strict=True)
            }
        return nest(parts | {down: self.down.destinations()})
