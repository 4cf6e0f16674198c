"""The prologue of an INT8 matmul for a few tokens: RMS norms, the rotation and the quantization.

`tokenwise_triton` does the same for any number of tokens, and rotates on the tensor cores. That has the best
throughput, but its operands pass through shared memory several times. A decode step waits for each such kernel, so
here a thread keeps a run of 16 columns in its registers, as two halves of 8, and the rotation is made of sums.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import tokenwise_triton
from diptych.kernels.fp8_triton import MIN_AMAX
from diptych.kernels.launch_triton import launch, pdl_options, pdl_wait, prefetch_lines
from diptych.kernels.linear import Prologue
from diptych.kernels.matrix import Matrix
from diptych.kernels.norm import Norm, ResidualNorm
from diptych.kernels.tokenwise_triton import round_to_int8

_MAX_WIDTH = 16384  # a wider row would not fit into a program's registers
_MAX_ROWS = 256  # the most of a decode step: between the experts' GEMVs, each of 16 tokens has a row for each expert


class RMSNorms(NamedTuple):
    """A `Norm` or a `ResidualNorm`, as the kernels' arguments."""

    gain: Tensor | None = None
    eps: float = 0.0
    post_gain: Tensor | None = None
    post_eps: float = 0.0
    residual: Tensor | None = None
    total: Tensor | None = None


def as_rms_norms(prologue: Prologue, weight: Matrix) -> RMSNorms | None:
    """Return the arguments for a prologue, or None if this module cannot prepare the input of `weight` with it."""

    def is_plain(norm: object) -> bool:
        return isinstance(norm, Norm) and norm.style == "rms" and norm.shift is None and norm.token_types is None

    if weight.activation_format != "int8" or weight.rotation < 16 or weight.shape[-1] > _MAX_WIDTH:
        return None
    if isinstance(prologue, ResidualNorm) and is_plain(prologue.pre) and is_plain(prologue.post):
        post, residual, pre, total = prologue
        return RMSNorms(pre.weight, pre.eps, post.weight, post.eps, residual, total)
    if isinstance(prologue, Norm) and is_plain(prologue):
        return RMSNorms(prologue.weight, prologue.eps)
    return RMSNorms() if prologue is None else None


@triton.jit
def _run_columns(RUNS: tl.constexpr, ROTATION: tl.constexpr) -> tl.tensor:
    """Return the columns of each run's first half. The runs of a rotation block are in reverse, as `_rotate` needs."""
    runs = tl.arange(0, RUNS) ^ (ROTATION // 16 - 1)
    return runs[:, None] * 16 + tl.arange(0, 8)[None, :]


@triton.jit
def _load_halves(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(row + columns, columns < WIDTH, 0.0), tl.load(row + columns + 8, columns < WIDTH, 0.0)


@triton.jit
def _store_halves(row: tl.tensor, columns: tl.tensor, low: tl.tensor, high: tl.tensor, inside: tl.tensor) -> None:
    tl.store(row + columns, low, inside)
    tl.store(row + columns + 8, high, inside)


@triton.jit
def _round(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the precision of `dtype`. The instruction for a pair is far faster than the one for a value."""
    if dtype == tl.bfloat16:
        bits = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f", [x, 0.0], tl.int32, True, 1)
        rounded = bits.to(tl.float32, bitcast=True)
    else:
        rounded = x.to(dtype).to(tl.float32)
    return rounded


@triton.jit
def _rms_norm(
    low: tl.tensor, high: tl.tensor, gains: tl.tuple, eps: float, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    inverse = tl.rsqrt(tl.sum(tl.sum(low * low + high * high, 1)) / WIDTH + eps)
    return _round(low * inverse, gains[0].dtype) * gains[0], _round(high * inverse, gains[1].dtype) * gains[1]


@triton.jit
def _mix_fours(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Replace each of four values that lie `STRIDE` apart by the sum of the other three, minus itself."""
    fours = x.reshape(x.numel // (4 * STRIDE), 4, STRIDE)
    return (tl.sum(fours, 1, keep_dims=True) - 2 * fours).reshape(x.shape)


@triton.jit
def _reverse(half: tl.tensor) -> tl.tensor:
    """Return `tl.flip` of the 8 columns, one bit of their index at a time. Triton's interpreter flips very slowly."""
    x = half.reshape(half.shape[0], 2, 2, 2)
    for _ in tl.static_range(3):
        even, odd = x.split()
        x = tl.join(odd, even).permute(0, 3, 1, 2)
    return x.reshape(half.shape)


@triton.jit
def _rotate(low: tl.tensor, high: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return `matrix.rotate` of a row, times the square root of `SIZE`.

    `_mix_fours` is twice H4 with its rows reversed. So this mixes along each base-4 digit of the column, and then
    reverses each block: within a run here, and among the runs by the order in which `_run_columns` has them read.
    """
    low, high = _mix_fours(low, 1).reshape(low.shape[0], 2, 4), _mix_fours(high, 1).reshape(low.shape[0], 2, 4)
    sums = tl.sum(low + high, 1, keep_dims=True)  # the second digit spans both halves
    low, high = (sums - 2 * low).reshape(low.shape[0], 8), (sums - 2 * high).reshape(low.shape[0], 8)
    if SIZE >= 64:
        low, high = _mix_fours(low, 8), _mix_fours(high, 8)
    if SIZE == 256:
        low, high = _mix_fours(low, 32), _mix_fours(high, 32)
    return _reverse(high), _reverse(low)


@triton.jit
def prefetch_gains(gain: tl.tensor, post_gain: tl.tensor, WIDTH: tl.constexpr, RUNS: tl.constexpr) -> None:
    """Fetch the norms' weights into L2. They cannot be loaded yet: a LoRA or a modulation has just computed them."""
    sectors = tl.minimum(16 * tl.arange(0, RUNS), WIDTH - 1)
    if gain is not None:
        prefetch_lines(gain + sectors)
    if post_gain is not None:
        prefetch_lines(post_gain + sectors)


@triton.jit
def quantize_row(
    x: tl.tensor, gain: tl.tensor, eps: float, post_gain: tl.tensor, post_eps: float, residual: tl.tensor,
    total: tl.tensor, keep: tl.tensor, token: tl.tensor, writes: tl.tensor, WIDTH: tl.constexpr, RUNS: tl.constexpr,
    ROTATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the halves of a token's runs of INT8 values, in their natural order, and its scale.

    If `writes` is true, this program also fills `total` and `keep`.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    start, columns = token * WIDTH, _run_columns(RUNS, ROTATION)
    stored = columns < tl.where(writes, WIDTH, 0)
    low, high = _load_halves(x + start, columns, WIDTH)
    low, high = low.to(tl.float32), high.to(tl.float32)
    gains = None if gain is None else _load_halves(gain, columns, WIDTH)  # the compiler moves no load across a sum
    if total is not None:
        added = _load_halves(residual + start, columns, WIDTH)
        low, high = _rms_norm(low, high, _load_halves(post_gain, columns, WIDTH), post_eps, WIDTH)
        low, high = _round(low + added[0], dtype), _round(high + added[1], dtype)
        _store_halves(total + start, columns, low, high, stored)
    if gain is not None:
        low, high = _rms_norm(low, high, gains, eps, WIDTH)
        low, high = _round(low, dtype), _round(high, dtype)
    if keep is not None:
        _store_halves(keep + start, columns, low, high, stored)
    low, high = _rotate(low, high, ROTATION)
    # Magnitudes are compared as integers, so that a NaN is the largest and reaches the scale.
    magnitudes = tl.maximum(low.to(tl.int32, bitcast=True) & 0x7FFFFFFF, high.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    scale = (tl.max(tl.max(magnitudes, 1)).to(tl.float32, bitcast=True) + MIN_AMAX) * (1 / 127)
    return round_to_int8(low * (1 / scale)), round_to_int8(high * (1 / scale)), scale * ROTATION**-0.5


@triton.jit
def _prepare(
    x: tl.tensor, gain: tl.tensor, eps: float, post_gain: tl.tensor, post_eps: float, residual: tl.tensor,
    total: tl.tensor, keep: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, RUNS: tl.constexpr,
    ROTATION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    if PDL:
        prefetch_gains(gain, post_gain, WIDTH, RUNS)
    pdl_wait(PDL)
    token = tl.program_id(0)
    low, high, scale = quantize_row(
        x, gain, eps, post_gain, post_eps, residual, total, keep, token, True, WIDTH, RUNS, ROTATION
    )
    in_order = _run_columns(RUNS, 16)
    _store_halves(values + token * WIDTH, in_order, low, high, in_order < WIDTH)
    tl.store(scales + token, scale)


def prepare(x: Tensor, weight: Matrix, prologue: Prologue = None, keep: Tensor | None = None) -> Matrix:
    """Return `tokenwise_triton.prepare` of the same arguments, from whichever kernel is faster."""
    norms = as_rms_norms(prologue, weight) if len(x) <= _MAX_ROWS else None
    if norms is None:
        return tokenwise_triton.prepare(x, weight, prologue, keep)
    values, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    runs = triton.next_power_of_2(x.shape[1] // 16)
    # With a norm, `single_token_triton`'s number of warps gives its sums the same order.
    warps = 16 if runs > 256 and prologue is None else 8
    launch(_prepare, (len(x),))(
        x.contiguous(), *norms, keep, values, scales, x.shape[1], runs, weight.rotation,
        num_warps=warps, **pdl_options(x.device),
    )  # fmt: skip
    return Matrix(values, scales, "int8", weight.rotation)
