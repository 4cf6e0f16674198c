"""The pieces of `fp8.quantize` that Triton kernels fuse with their own work."""

import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import fp8
from diptych.kernels.fp8 import Matrix

FP8_MAX = tl.constexpr(fp8.FP8_MAX)
SMALLEST_PEAK = tl.constexpr(fp8.SMALLEST_PEAK)


@triton.jit
def scale_for(peak: tl.tensor) -> tl.tensor:
    bits = (tl.maximum(peak, SMALLEST_PEAK) * (1 / FP8_MAX)).to(tl.int32, bitcast=True)
    return ((bits + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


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
    """Bring rows that were quantised `block` columns at a time to one scale a row, in place.

    Only exponents change, and only in the blocks whose scale is not the row's already.
    """
    rows, width = values.shape
    scales = block_scales.new_empty(rows)
    blocks = triton.next_power_of_2(block_scales.shape[1])
    _align[(rows,)](values, block_scales, scales, tile_count, width, block, blocks, tile_rows, num_warps=2)
    return Matrix(values, scales)
