"""The pieces of FP8 quantization and dequantization that Triton kernels fuse with their own work."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import matrix
from diptych.kernels.launch_triton import launch
from diptych.kernels.matrix import Matrix

FP8_MAX = tl.constexpr(matrix.FP8_MAX)
MIN_AMAX = tl.constexpr(matrix.MIN_AMAX)

# Two values to an instruction: extend the signs, move exponent and mantissa into place, and multiply by 2^120.
_DEQUANTIZE_FOUR = tl.constexpr("""{
    .reg .b32 low, high, factor, zero;
    mov.b32 factor, 0x7B807B80;           mov.b32 zero, 0x80008000;
    prmt.b32 low, $2, 0, 0x9180;          prmt.b32 high, $2, 0, 0xB3A2;
    shl.b32 low, low, 4;                  shl.b32 high, high, 4;
    and.b32 low, low, 0x87F087F0;         and.b32 high, high, 0x87F087F0;
    fma.rn.bf16x2 $0, low, factor, zero;  fma.rn.bf16x2 $1, high, factor, zero;
}""")


@triton.jit
def scale_for(amax: tl.tensor) -> tl.tensor:
    """Return the power-of-two scale that `quantize_fp8` chooses for this absolute maximum."""
    bits = (tl.maximum(amax, MIN_AMAX) * (1 / FP8_MAX)).to(tl.int32, bitcast=True)
    return ((bits + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def dequantize(weights: tl.tensor, like: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Return a tile of weights in the dtype of the activations `like`, ready for `tl.dot`. Scales are not applied.

    Weight-only FP8 is converted exactly, by moving bits, since the GPUs that need it lack the FP8 type. Put into a
    wider float's places, an FP8 number's exponent and mantissa give 2^-120 times its value.
    """
    if FORMAT == "int8_weight_only":
        return weights.to(like.dtype)
    elif FORMAT != "fp8_weight_only":  # noqa: RET505
        return weights
    elif like.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(_DEQUANTIZE_FOUR, "=r,=r,r", [weights], tl.bfloat16, is_pure=True, pack=4)
    else:  # Triton's interpreter runs no assembly
        bits = (weights.to(tl.int8).to(tl.int32) << 20) & ~0x780FFFFF
        return bits.to(tl.float32, bitcast=True) * 2.0**120


def loadable_values(weight: Matrix) -> Tensor:
    """Return a weight's values in a dtype that Triton can load: before Ada it refuses pointers to FP8."""
    return weight.values.view(torch.uint8) if weight.format == "fp8_weight_only" else weight.values


@triton.jit
def _align(
    values: tl.tensor, block_scales: tl.tensor, scales: tl.tensor, tile_count: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, TILE_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(tile_count) * TILE_ROWS:
        blocks = tl.arange(0, BLOCKS)
        own = tl.load(block_scales + row * tl.cdiv(WIDTH, BLOCK) + blocks, blocks * BLOCK < WIDTH, 0.0)
        scale = tl.max(own)
        columns = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        change = (columns < WIDTH) & (own != scale)[:, None]
        value = tl.load(values + row * WIDTH + columns, change).to(tl.float32)
        tl.store(values + row * WIDTH + columns, (value * (own / scale)[:, None]).to(tl.float8e4nv), change)
        tl.store(scales + row, scale)


def align(values: Tensor, block_scales: Tensor, block: int, tile_count: Tensor, tile_rows: int) -> Matrix:
    """Bring rows that were quantized `block` columns at a time to one scale for each row, in place.

    Only exponents change, so nothing is rounded again, and only in the blocks whose scale is not the row's already.
    """
    rows, width = values.shape
    scales = block_scales.new_empty(rows)
    blocks = triton.next_power_of_2(block_scales.shape[1])
    launch(_align, (rows,))(values, block_scales, scales, tile_count, width, block, blocks, tile_rows, num_warps=2)
    return Matrix(values, scales, "fp8")
