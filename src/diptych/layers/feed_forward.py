"""A dense SwiGLU network."""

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
        self.units = backend.layout.tensor.share(inner, "inner units")
        self.up, self.down = ColumnLinear(width, 2 * inner, backend), RowLinear(inner, width, backend)

    def forward(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """`residual + network(norm(x))`."""
        return self.down(self.up(x, norm), residual, "swiglu")

    def destinations(self) -> dict[str, Destination]:
        (gate, linear, down), rows = self.names, (self.units, 2)  # rows alternate, the linear branch first
        if gate == linear:
            parts = {
                gate: self.up.part(2 * self.inner, rows, ..., lambda w: w.unflatten(0, (2, -1)).flip(0).movedim(0, 1))
            }
        else:
            parts = {
                name: self.up.part(self.inner, rows, (slice(None), place), lambda whole: whole)
                for place, name in enumerate([linear, gate])
            }
        return nest(parts | {down: self.down.destinations()})
