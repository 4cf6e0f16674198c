"""The number formats of a matmul's operands: a matrix in one of them, and quantization to FP8 (e4m3) and INT8.

Each row has one scale: per output channel for weights, and per token for activations.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from diptych.kernels import w4a8

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_AMAX = 1e-20  # keeps the scale of an all-zero row above zero
INT8_MAX = 127
ROTATIONS = (256, 64, 16, 4, 1)  # the block sizes of the Hadamard rotation: powers of four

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


def quantize_fp8(x: Tensor, amax: Tensor | None = None) -> Matrix:
    """Round each row to FP8, with the smallest power-of-two scale that brings it into range.

    A floating-point format loses no precision to a power-of-two scale, and such a scale can be changed afterwards
    without rounding again. The MoE kernels rely on that. If `x` is only a shard of each row, pass the whole rows'
    absolute maxima as `amax`.
    """
    amax = (x.abs().amax(-1).float() if amax is None else amax).clamp_min(MIN_AMAX)
    bits = (amax * (1 / FP8_MAX)).view(torch.int32)
    scale = ((bits + 0x007FFFFF) & 0x7F800000).view(torch.float32)  # round the exponent up, and clear the mantissa
    return Matrix((x / scale[..., None]).to(FP8), scale, "fp8")


def rotate(x: Tensor, size: int) -> Tensor:
    """Multiply each block of `size` columns by the regular Hadamard matrix, in float32. Doing so twice gives `x` back.

    This spreads a row's outliers before it is rounded to INT8, as in ComfyUI's ConvRot.

    The matrix is a Kronecker power of H4, which has 1/2 everywhere except for -1/2 on its anti-diagonal. Applying
    H4 along each base-4 digit of the column index takes only sums, so every device gives the same bits.
    """
    x, stride = x.float(), 1
    if size == 1:
        return x
    signs = torch.arange(1, -2, -2, dtype=x.dtype, device=x.device)[:, None]  # 1 and -1
    while stride < size:
        # Four columns a, b, c and d become (a + b) +/- (c - d) and (c + d) +/- (a - b).
        a_and_c, b_and_d = x.unflatten(-1, (-1, 2, 2, stride)).unbind(-2)
        sums, differences = a_and_c + b_and_d, (a_and_c - b_and_d).flip(-2)
        x = torch.addcmul(sums.unsqueeze(-2), differences.unsqueeze(-2), signs).flatten(-4)
        stride *= 4
    return x / math.isqrt(size)


def rotate_and_scale(
    x: Tensor, rotation: int, reduce_amax: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Return the rotated rows of `x`, divided by the scales that bring them into INT8's range, and those scales.

    If `x` is only a shard of each row, `reduce_amax` turns the shard's absolute maxima into the whole rows'.
    """
    rotated = rotate(x, rotation)
    amax = rotated.abs().amax(-1)
    scale = (reduce_amax(amax) if reduce_amax else amax).clamp_min(MIN_AMAX) * (1 / INT8_MAX)
    return rotated / scale[..., None], scale


def quantize_int8(x: Tensor, rotation: int) -> Matrix:
    """Rotate each row and round it to INT8."""
    scaled, scale = rotate_and_scale(x, rotation)
    return Matrix(scaled.round().to(torch.int8), scale, "int8", rotation)
