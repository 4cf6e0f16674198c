"""FP8 (e4m3) with a scale per row: per output channel for weights, per token for activations."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_PEAK = 1e-20  # keeps the scale of an all-zero row above zero


class Matrix(NamedTuple):
    """Rows of numbers, `[..., rows, columns]`. In FP8 each row has a float32 scale.

    FP8 weights seen as bytes are only stored so: they are widened to the type of what they multiply.
    """

    values: Tensor
    scale: Tensor | None = None

    @property
    def rounds(self) -> bool:
        """Whether what it multiplies is rounded to FP8 too."""
        return self.values.dtype == FP8

    def to_float(self) -> Tensor:
        values = (self.values.view(FP8) if self.values.dtype == torch.uint8 else self.values).float()
        return values if self.scale is None else values * self.scale[..., None]

    @property
    def steps(self) -> tuple[int, int]:
        """The elements from row to row, and the rows from matrix to matrix. It may be a slice of a larger stack."""
        row = self.values.stride(-2)
        return row, self.values.stride(0) // row if self.values.ndim == 3 else 0

    def select(self, number: int) -> "Matrix":
        """One matrix of a stack."""
        return Matrix(self.values[number], None if self.scale is None else self.scale[number])


def quantize(x: Tensor, peaks: Tensor | None = None) -> Matrix:
    """Round each row to FP8, under the smallest power of two that brings it into range.

    A floating-point format loses no precision to a power-of-two scale, and such a scale can be
    changed afterwards without rounding again. The expert kernels rely on that. Give `peaks` if `x` has only
    some of each row.
    """
    peak = (x.abs().amax(-1).float() if peaks is None else peaks).clamp_min(SMALLEST_PEAK)
    bits = (peak * (1 / FP8_MAX)).view(torch.int32)
    scale = ((bits + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return Matrix((x / scale[..., None]).to(FP8), scale)
