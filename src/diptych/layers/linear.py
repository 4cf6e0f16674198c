"""Weights that may be held in FP8 and split among ranks, and the linear layers made of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from diptych.kernels.fp8 import FP8, Matrix, quantize
from diptych.kernels.linear import Activation
from diptych.kernels.norm import Norm
from diptych.layers.backend import Backend
from diptych.layers.loading import Destination, Loadable


class Weight(nn.Module):
    """A matrix, or a stack of them, in the backend's format."""

    scale: Tensor | None

    def __init__(self, shape: tuple[int, ...], backend: Backend) -> None:
        super().__init__()
        dtype = FP8 if backend.fp8 else backend.dtype
        self.values = nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=not backend.fp8)
        self.register_buffer("scale", torch.empty(shape[:-1], dtype=torch.float32) if backend.fp8 else None)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.values, self.scale)

    def write(self, source: Tensor, index: Any = ..., rows: tuple[int, ...] | None = None) -> None:
        """Fill `self[index]`, quantising on the way if need be. `rows` is the shape in which `index` sees the rows."""
        rows = rows or tuple(self.values.shape[:-1])
        if self.scale is not None:
            source, scale = quantize(source)
            self.scale.view(rows)[index] = scale  # type: ignore[assignment]
        self.values.view(*rows, -1)[index] = source


class _Linear(Loadable):
    """Each rank holds one slice of the checkpoint's matrix along `SPLIT`."""

    SPLIT: int

    def __init__(self, inputs: int, outputs: int, backend: Backend, bias: bool = False) -> None:
        super().__init__()
        self.group, self.kernels = backend.layout.tensor, backend.kernels
        self.whole = (outputs, inputs)
        shape = list(self.whole)
        shape[self.SPLIT] = self.group.share(shape[self.SPLIT], "features")
        self.weight = Weight(tuple(shape), backend)
        self.bias = nn.Parameter(torch.empty(shape[0], dtype=backend.dtype)) if bias else None


class ColumnLinear(_Linear):
    """Reads the residual stream: this rank's outputs of `W norm(x) + b`."""

    SPLIT = 0

    def forward(self, x: Tensor, norm: Norm) -> Tensor:
        return self.kernels.linear(x, self.weight.matrix, norm, None, self.bias)

    def destinations(self) -> dict[str, Destination]:
        return self.part(self.whole[0], (len(self.weight.values),), ..., lambda whole: whole)

    def part(
        self, outputs: int, rows: tuple[int, ...], index: Any, arrange: Callable[[Tensor], Tensor]
    ) -> dict[str, Destination]:
        """Where a checkpoint's layer goes that is `[index]` of this one, whose outputs have the shape `rows`.

        `arrange` reshapes its outputs to match, and ranks split their first axis.
        """

        def mine(whole: Tensor) -> Tensor:
            return self.group.shard(arrange(whole), 0)

        found = {"weight": Destination((outputs, self.whole[1]), lambda w: self.weight.write(mine(w), index, rows))}
        if (bias := self.bias) is not None:
            found["bias"] = Destination((outputs,), lambda whole: bias.view(rows)[index].copy_(mine(whole)))
        return found


class RowLinear(_Linear):
    """Writes the residual stream: `residual + W activation(x) + b`, from this rank's part of `x`."""

    SPLIT = 1

    def forward(self, x: Tensor, residual: Tensor | None = None, activation: Activation | None = None) -> Tensor:
        once = self.group.once
        return self.group.sum(self.kernels.linear(x, self.weight.matrix, activation, once(residual), once(self.bias)))

    def destinations(self) -> dict[str, Destination]:
        found = {"weight": Destination(self.whole, lambda whole: self.weight.write(self.group.shard(whole, 1)))}
        return found if self.bias is None else found | {"bias": Destination.of(self.bias)}


class Table(nn.Module):
    """Embeddings. Unlike `nn.Embedding` it draws no values, which costs seconds on the meta device."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width, dtype=dtype))
