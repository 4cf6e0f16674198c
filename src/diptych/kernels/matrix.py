"""The operand of a matmul kernel: a matrix together with the number format that it is stored in."""

from typing import Literal, NamedTuple

from torch import Tensor

from diptych.kernels import w4a8
from diptych.kernels.hadamard import rotate

Format = Literal["unquantized", "fp8", "fp8_weight_only", "int8", "int8_weight_only", "w4a8"]
"""How a kernel reads a matrix, and what it does to the activations that the matrix multiplies.

- `unquantized`: the values are ordinary floats.
- `fp8`: the values are FP8 (e4m3) with a scale for each row, and activations are quantized in the same way (W8A8).
- `int8`: the same in INT8. Weights and activations are both rotated first, which leaves their product unchanged.
- `w4a8`: the values are 4-bit codes, two to a byte, that unpack to those of `int8`.
- `fp8_weight_only`, `int8_weight_only`: the values are dequantized to the activations' dtype (W8A16).
"""

_ACTIVATION_FORMATS: dict[Format, Format] = {"fp8": "fp8", "int8": "int8", "w4a8": "int8"}


class Matrix(NamedTuple):
    """A matrix `[rows, columns]`, or a stack of them `[experts, rows, columns]`."""

    values: Tensor
    scale: Tensor | None = None  # float32, one for each row; None if the matrix is unquantized
    format: Format = "unquantized"
    rotation: int = 1  # the block size of the Hadamard rotation that its rows have undergone; 1 is none
    group_scale: Tensor | None = None  # for w4a8: the byte of an FP8 scale for each group of a row's columns
    table: Tensor | None = None  # for w4a8: `w4a8.make_table` of each matrix's codebook

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the numbers that it stands for."""
        *leading, columns = self.values.shape
        return *leading, 2 * columns if self.format == "w4a8" else columns

    @property
    def activation_format(self) -> Format:
        """The format to which the activations that this matrix multiplies are brought."""
        return _ACTIVATION_FORMATS.get(self.format, "unquantized")

    @property
    def strides(self) -> tuple[int, int]:
        """The elements from one row to the next, and the rows from one matrix of a stack to the next.

        They differ from the shape when the matrix is a view of a coarser layout's shard.
        """
        row_stride = self.values.stride(-2)
        return row_stride, self.values.stride(0) // row_stride if self.values.ndim == 3 else 0

    @property
    def rows_are_aligned(self) -> bool:
        """Whether every row starts and ends at a multiple of 16 bytes, as Hopper's bulk copies need."""
        elements = self.values.shape[-1] | self.values.stride(-2) | int(self.values.storage_offset())
        return elements * self.values.itemsize % 16 == 0

    def unpack(self) -> "Matrix":
        """Return a 4-bit matrix as the INT8 matrix that it encodes exactly, and any other as it is."""
        if self.group_scale is None or self.table is None:
            return self
        return Matrix(w4a8.unpack(self.values, self.group_scale, self.table), self.scale, "int8", self.rotation)

    def apply_scale(self) -> Tensor:
        """Return the rows times their scales, in float32. They are still rotated."""
        values = self.unpack().values.float()
        return values if self.scale is None else values * self.scale[..., None]

    def dequantize(self) -> Tensor:
        """Return the numbers that the matrix stands for, in float32."""
        return rotate(self.apply_scale(), self.rotation)

    def select(self, experts: int | slice | list[int]) -> "Matrix":
        """Return one matrix of a stack, or a smaller stack."""
        return Matrix(*(field[experts] if isinstance(field, Tensor) else field for field in self))  # type: ignore[arg-type]
