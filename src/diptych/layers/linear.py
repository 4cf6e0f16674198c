"""Weights that may be held in FP8 and split among ranks, and the linear layers made of them."""

from typing import Any

import torch
from torch import Tensor, nn

from diptych.kernels.fp8 import FP8, Matrix, quantize
from diptych.layers.backend import Backend
from diptych.layers.loading import Destination, Loadable
from diptych.layers.norm import RMSNorm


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

    def write(self, source: Tensor, index: Any = ...) -> None:
        """Fill `self[index]`, quantising on the way if need be."""
        if self.scale is not None:
            source, scale = quantize(source)
            self.scale[index] = scale  # type: ignore[assignment]
        self.values[index] = source


class _Linear(Loadable):
    """No bias. Each rank holds one slice of the checkpoint's matrix along `SPLIT`."""

    SPLIT: int

    def __init__(self, inputs: int, outputs: int, backend: Backend) -> None:
        super().__init__()
        self.group, self.kernels = backend.layout.tensor, backend.kernels
        self.whole = (outputs, inputs)
        shape = list(self.whole)
        shape[self.SPLIT] = self.group.share(shape[self.SPLIT], "features")
        self.weight = Weight(tuple(shape), backend)

    def destinations(self) -> dict[str, Destination]:
        return {"weight": Destination(self.whole, lambda whole: self.weight.write(self.group.shard(whole, self.SPLIT)))}


class ColumnLinear(_Linear):
    """Reads the residual stream: this rank's outputs of `W norm(x)`."""

    SPLIT = 0

    def forward(self, x: Tensor, norm: RMSNorm) -> Tensor:
        return self.kernels.linear(x, self.weight.matrix, norm.fused)


class RowLinear(_Linear):
    """Writes the residual stream: `residual + W x`, from this rank's part of `x`."""

    SPLIT = 1

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.group.sum(self.kernels.linear(x, self.weight.matrix, None, self.group.once(residual)))


class Table(nn.Module):
    """Embeddings. Unlike `nn.Embedding` it draws no values, which costs seconds on the meta device."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width, dtype=dtype))
