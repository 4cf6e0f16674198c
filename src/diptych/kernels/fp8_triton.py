"""`fp8.quantize` in Triton: fused with an RMS norm, or finished after a matmul's epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import fp8
from diptych.kernels.fp8 import FP8, Matrix
from diptych.kernels.norm import Norm

FP8_MAX = tl.constexpr(fp8.FP8_MAX)
SMALLEST_PEAK = tl.constexpr(fp8.SMALLEST_PEAK)


@triton.jit
def scale_for(peak: tl.tensor) -> tl.tensor:
    bits = (tl.maximum(peak, SMALLEST_PEAK) * (1 / FP8_MAX)).to(tl.int32, bitcast=True)
    return ((bits + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _prepare(
    x: tl.tensor, weight: tl.tensor, normed: tl.tensor, values: tl.tensor, scales: tl.tensor, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = row * WIDTH + columns
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    if weight is not None:
        dtype = x.dtype.element_ty
        gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
        value = (value * tl.rsqrt(tl.sum(value * value) / WIDTH + eps)).to(dtype).to(tl.float32)
        value = (value * gain).to(dtype).to(tl.float32)
    if normed is not None:
        tl.store(normed + at, value, inside)
    if values is not None:
        scale = scale_for(tl.max(tl.abs(value)))
        tl.store(values + at, (value * (1 / scale)).to(tl.float8e4nv), inside)
        tl.store(scales + row, scale)


def prepare(x: Tensor, weight: Matrix, norm: Norm | None = None, keep: Tensor | None = None) -> Matrix:
    """`norm(x)` in the format of the weight that it will meet. `keep` receives it unquantised."""
    rows, width = x.shape
    values = scales = None
    if weight.scale is not None:
        values, scales = torch.empty_like(x, dtype=FP8), x.new_empty(rows, dtype=torch.float32)
    elif norm is None:
        return Matrix(x)
    elif keep is None:
        keep = torch.empty_like(x)
    gain, eps = norm or (None, 0.0)
    block = triton.next_power_of_2(width)
    _prepare[(rows,)](x, gain, keep, values, scales, eps, width, block, num_warps=min(max(block // 512, 1), 16))
    return Matrix(keep if values is None else values, scales)  # type: ignore[arg-type]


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
