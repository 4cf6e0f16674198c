"""The operand of a matmul kernel: a matrix together with the number format that it is stored in."""

from typing import Literal, NamedTuple

from torch import Tensor

Format = Literal["unquantized", "fp8", "fp8_weight_only"]
"""How a kernel reads a matrix, and what it does to the activations that the matrix multiplies.

- `unquantized`: the values are ordinary floats.
- `fp8`: the values are FP8 (e4m3) with a scale for each row, and activations are quantized in the same way (W8A8).
- `fp8_weight_only`: the values are stored as for `fp8`, but are dequantized to the activations' dtype (W8A16).
"""


class Matrix(NamedTuple):
    """A matrix `[rows, columns]`, or a stack of them `[experts, rows, columns]`."""

    values: Tensor
    scale: Tensor | None = None  # float32, one for each row; None if the matrix is unquantized
    format: Format = "unquantized"

    @property
    def quantizes_activations(self) -> bool:
        """Whether the activations that this matrix multiplies are quantized too."""
        return self.format == "fp8"

    @property
    def strides(self) -> tuple[int, int]:
        """The elements from one row to the next, and the rows from one matrix of a stack to the next.

        They differ from the shape when the matrix is a view of a coarser layout's shard.
        """
        row_stride = self.values.stride(-2)
        return row_stride, self.values.stride(0) // row_stride if self.values.ndim == 3 else 0

    def dequantize(self) -> Tensor:
        """Return the numbers that the matrix stands for, in float32."""
        values = self.values.float()
        return values if self.scale is None else values * self.scale[..., None]

    def select(self, expert: int) -> "Matrix":
        """Return one matrix of a stack."""
        return self._replace(values=self.values[expert], scale=None if self.scale is None else self.scale[expert])
