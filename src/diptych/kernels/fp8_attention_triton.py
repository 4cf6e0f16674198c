"""`attention_backends.round_operands` in Triton, with QK-norm and RoPE fused into it where they are still to do.

One kernel sums each channel over a segment's tokens, a small one turns the sums into factors, and a third writes the
FP8 operands. The first and the third run once each for the queries, the keys and the values. Both apply RoPE, whose
result is never stored.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import attention_backends
from diptych.kernels.attention import HeadNorm, RopeAngles
from diptych.kernels.attention_backends import rotation_size, sample_step
from diptych.kernels.fp8_triton import FP8_MAX
from diptych.kernels.launch_triton import launch
from diptych.kernels.matrix import FP8

HEAD_DIMS = (32, 64, 128, 256)

_SPLITS = 32  # programs that share one head of a segment; fixed, so that a batch cannot change a segment's sums
_SUM_TILE = 16, 2  # tokens and warps
_QUANTIZE_TILE = 16, 15, 1, 3  # tokens, heads, warps and stages
_ENERGY_FLOOR = tl.constexpr(attention_backends.ENERGY_FLOOR)
_MIN_ENERGY = tl.constexpr(attention_backends.MIN_ENERGY)


class FP8Operands(NamedTuple):
    """The inputs of attention in FP8, `[segments, tokens, heads, head_dim]`, and scales `[segments, kv_heads]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    qk_scale: Tensor
    v_scale: Tensor


@triton.jit
def _load_halves(starts: tl.tensor, live: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    """Return the two halves of the heads that begin at `starts [tokens, 1]`, in float32."""
    at = starts + tl.arange(0, HALF)[None, :]
    return tl.load(at, live, 0.0).to(tl.float32), tl.load(at + HALF, live, 0.0).to(tl.float32)


@triton.jit
def _load_angles(cos: tl.tensor, sin: tl.tensor, tokens: tl.tensor, live: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    at = tokens * HALF + tl.arange(0, HALF)[None, :]
    return tl.load(cos + at, live, 0.0), tl.load(sin + at, live, 0.0)


@triton.jit
def _norm_and_rope(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, s: tl.tensor, weight: tl.tensor, eps: float, STYLE: tl.constexpr
) -> tl.tuple:
    """Apply the steps that `STYLE` names to the halves `a` and `b` of each row's head."""
    HALF: tl.constexpr = a.shape[1]
    if STYLE == "rope_rms":
        a, b = a * c - b * s, b * c + a * s
    if STYLE == "layer_rope":
        mean = tl.sum(a + b, 1)[:, None] / (2 * HALF)
        a, b = a - mean, b - mean
    if STYLE != "rope":
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * HALF) + eps)
        a, b = a * inverse, b * inverse
    if weight is not None:
        a *= tl.load(weight + tl.arange(0, HALF))[None, :]
        b *= tl.load(weight + HALF + tl.arange(0, HALF))[None, :]
    if STYLE != "rope_rms":
        a, b = a * c - b * s, b * c + a * s
    return a, b


@triton.jit(do_not_specialize=["count", "step"])
def _sum_channels(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, weight: tl.tensor, eps: float, STYLE: tl.constexpr, count: int,
    TOKEN_STRIDE: tl.constexpr, GROUP_STRIDE: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, sums: tl.tensor,
    step: int, BT: tl.constexpr,
) -> None:  # fmt: skip
    """Store one split's sums of a head's squared channels, and of its channels, over every `step`-th token."""
    head, split, segment = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    x += head // GROUP * GROUP_STRIDE + head % GROUP * 2 * HALF
    zero = tl.zeros((BT, HALF), tl.float32)
    totals = (zero, zero, zero, zero)
    for start in range(split * BT, tl.cdiv(count, step), tl.num_programs(1) * BT):
        rows = (start + tl.arange(0, BT)[:, None]) * step
        tokens, live = segment * count + rows, rows < count
        a, b = _load_halves(x + tokens * TOKEN_STRIDE, live, HALF)
        if cos is not None:
            c, s = _load_angles(cos, sin, tokens, live, HALF)
            a, b = _norm_and_rope(a, b, c, s, weight, eps, STYLE)
        totals = (totals[0] + a * a, totals[1] + b * b, totals[2] + a, totals[3] + b)
    sums += ((segment * tl.num_programs(0) + head) * tl.num_programs(1) + split) * 4 * HALF
    for part in tl.static_range(4):
        tl.store(sums + part * HALF + tl.arange(0, HALF), tl.sum(totals[part], 0))


@triton.jit
def _add_splits(sums: tl.tensor, head: tl.tensor, D: tl.constexpr, SPLITS: tl.constexpr) -> tl.tuple:
    """Return a head's sums of squares and its plain sums."""
    at = sums + (head * SPLITS + tl.arange(0, SPLITS)[:, None]) * 2 * D + tl.arange(0, D)[None, :]
    return tl.sum(tl.load(at), 0), tl.sum(tl.load(at + D), 0)


@triton.jit(do_not_specialize=["q_step", "k_step", "sampled_keys"])
def _find_factors(
    q_sums: tl.tensor, k_sums: tl.tensor, v_sums: tl.tensor, q_step: int, k_step: int, sampled_keys: int,
    q_factors: tl.tensor, k_factors: tl.tensor, v_factors: tl.tensor, means: tl.tensor, qk_scales: tl.tensor,
    v_scales: tl.tensor, GROUP: tl.constexpr, D: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Store one KV head's scales, and for each channel the keys' mean and what multiplies each operand."""
    head = tl.program_id(0)
    q_energy = tl.zeros((D,), tl.float32)
    for member in tl.static_range(GROUP):
        q_energy += q_step * _add_splits(q_sums, head * GROUP + member, D, SPLITS)[0]
    q_energy += _ENERGY_FLOOR * tl.sum(q_energy) / D + _MIN_ENERGY
    squares, total = _add_splits(k_sums, head, D, SPLITS)
    mean = total / sampled_keys
    k_energy = k_step * (tl.maximum(squares - total * mean, 0.0) + _ENERGY_FLOOR * tl.sum(squares) / D) + _MIN_ENERGY
    balance = tl.sqrt(tl.sqrt(k_energy / q_energy))
    qk_scale = tl.sqrt(tl.sum(tl.sqrt(q_energy * k_energy))) / FP8_MAX
    v_scale = tl.sqrt(tl.sum(_add_splits(v_sums, head, D, SPLITS)[0] + _MIN_ENERGY)) / FP8_MAX
    channels = head * D + tl.arange(0, D)
    tl.store(q_factors + channels, balance / qk_scale)
    tl.store(k_factors + channels, 1 / (balance * qk_scale))
    tl.store(v_factors + channels, 1 / v_scale)
    tl.store(means + channels, mean)
    tl.store(qk_scales + head, qk_scale)
    tl.store(v_scales + head, v_scale)


@triton.jit
def _hadamard(WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Return the matrix by which `matrix.rotate` multiplies `WIDTH` columns, in blocks of `SIZE` <= 64."""
    differing = tl.arange(0, WIDTH)[:, None] ^ tl.arange(0, WIDTH)[None, :]
    negative = ((differing & 3) == 3) ^ ((differing & 12) == 12) ^ ((differing & 48) == 48)
    return tl.where(differing < SIZE, tl.where(negative, -1.0, 1.0), 0.0) * SIZE**-0.5


@triton.jit(do_not_specialize=["count"])
def _quantize(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, weight: tl.tensor, eps: float, STYLE: tl.constexpr, count: int,
    TOKEN_STRIDE: tl.constexpr, GROUP_STRIDE: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, means: tl.tensor,
    factors: tl.tensor, out: tl.tensor, HEADS: tl.constexpr, ROTATION: tl.constexpr, BT: tl.constexpr,
    BH: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Center, scale, rotate and round some heads of some tokens. The heads share one load of the angles."""
    first, segment = tl.program_id(0) * BH, tl.program_id(2).to(tl.int64)
    rows = tl.program_id(1) * BT + tl.arange(0, BT)[:, None]
    tokens, live, channels = segment * count + rows, rows < count, tl.arange(0, HALF)[None, :]
    if cos is not None:
        c, s = _load_angles(cos, sin, tokens, live, HALF)
    hadamard = _hadamard(HALF, ROTATION).to(tl.float16)  # the factors bring the values into float16's range
    for head in tl.range(first, tl.minimum(first + BH, HEADS), num_stages=STAGES):
        starts = x + tokens * TOKEN_STRIDE + head // GROUP * GROUP_STRIDE + head % GROUP * 2 * HALF
        halves = _load_halves(starts, live, HALF)
        if cos is not None:
            halves = _norm_and_rope(halves[0], halves[1], c, s, weight, eps, STYLE)
        for half in tl.static_range(2):
            value, own = halves[half], ((segment * HEADS + head) // GROUP * 2 + half) * HALF + channels
            if means is not None:
                value -= tl.load(means + own)
            value *= tl.load(factors + own)
            if ROTATION > 1:
                value = tl.dot(value.to(tl.float16), hadamard)
            at = out + ((tokens * HEADS + head) * 2 + half) * HALF + channels
            tl.store(at, value.to(out.dtype.element_ty), live)


class _Operand(NamedTuple):
    """Queries, keys or values as `[segments, tokens, kv_heads, group, head_dim]`, and any RoPE that they still need."""

    x: Tensor
    angles: RopeAngles | None = None
    norm: HeadNorm = HeadNorm("rope")
    weight: Tensor | None = None  # of the norm

    @property
    def arguments(self) -> tuple[object, ...]:
        """The first arguments of both kernels that read it."""
        _, count, _, group, head_dim = self.x.shape
        rope = *(self.angles or (None, None)), self.weight, self.norm.eps, self.norm.style
        return self.x, *rope, count, *self.x.stride()[1:3], group, head_dim // 2

    def sum_channels(self, step: int) -> Tensor:
        segments, _, kv_heads, group, head_dim = self.x.shape
        sums = self.x.new_empty(segments, kv_heads * group, _SPLITS, 2, head_dim, dtype=torch.float32)
        tokens, warps = _SUM_TILE
        grid = kv_heads * group, _SPLITS, segments
        launch(_sum_channels, grid)(*self.arguments, sums, step, tokens, num_warps=warps)
        return sums

    def quantize(self, means: Tensor | None, factors: Tensor, rotation: int) -> Tensor:
        out = self.x.new_empty(self.x.shape, dtype=FP8).flatten(2, 3)
        segments, count, heads, _ = out.shape
        block_tokens, block_heads, warps, stages = _QUANTIZE_TILE
        launch(_quantize, (triton.cdiv(heads, block_heads), triton.cdiv(count, block_tokens), segments))(
            *self.arguments, means, factors, out, heads, rotation, block_tokens, block_heads, stages, num_warps=warps
        )
        return out


def quantize_operands(q: Tensor, k: Tensor, v: Tensor, rope: tuple[RopeAngles, HeadNorm] | None = None) -> FP8Operands:
    """Quantize adjacent segments of one shape, each by its own statistics.

    `q` is `[segments, queries, kv_heads, group, head_dim]`, and `k` and `v` are `[segments, keys, kv_heads, head_dim]`.
    With `rope`, the queries and the keys are the same tokens, to which QK-norm and RoPE are applied first.
    """
    segments, _, kv_heads, group, head_dim = q.shape
    angles, norm = rope or (None, HeadNorm("rope"))
    queries, keys = _Operand(q, angles, norm, norm.q_weight), _Operand(k.unsqueeze(3), angles, norm, norm.k_weight)
    values = _Operand(v.unsqueeze(3))

    q_step, k_step = sample_step(q.shape[1]), sample_step(k.shape[1])
    sums = queries.sum_channels(q_step), keys.sum_channels(k_step), values.sum_channels(1)
    q_factors, k_factors, v_factors, means = sums[0].new_empty(4, segments, kv_heads, head_dim)
    qk_scale, v_scale = means.new_empty(segments, kv_heads), means.new_empty(segments, kv_heads)
    launch(_find_factors, (segments * kv_heads,))(
        *sums, q_step, k_step, triton.cdiv(k.shape[1], k_step), q_factors, k_factors, v_factors, means, qk_scale,
        v_scale, group, head_dim, _SPLITS,
    )  # fmt: skip

    rotation = rotation_size(head_dim)
    v8 = values.quantize(None, v_factors, rotation=1)
    q8, k8 = queries.quantize(None, q_factors, rotation), keys.quantize(means, k_factors, rotation)
    return FP8Operands(q8, k8, v8, qk_scale, v_scale)
