"""`attention_backends.round_operands` in Triton, with QK-norm and RoPE fused into it where they are still to do.

One kernel sums each channel over a segment's tokens, a small one turns the sums into factors, and a third writes the
FP8 operands. The first and the third both apply RoPE, which costs less than writing its result and reading it back.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import attention_backends
from diptych.kernels.attention import HeadNorm, RopeAngles
from diptych.kernels.fp8_triton import FP8_MAX
from diptych.kernels.launch_triton import launch
from diptych.kernels.matrix import FP8

HEAD_DIMS = (32, 64, 128, 256)

_SPLITS = 64  # programs that share one head of a segment; fixed, so that a batch cannot change a segment's sums
_SUM_TILE = 16, 4, 1  # tokens, warps and stages
_QUANTIZE_TILE = 64, 4, 1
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
def _load_halves(head: tl.tensor, rows: tl.tensor, count: int, STRIDE: tl.constexpr, HALF: tl.constexpr) -> tl.tuple:
    """Return the two halves of one head for some of this program's segment's `count` tokens, in float32."""
    at = head + (tl.program_id(2).to(tl.int64) * count + rows) * STRIDE + tl.arange(0, HALF)[None, :]
    return tl.load(at, rows < count, 0.0).to(tl.float32), tl.load(at + HALF, rows < count, 0.0).to(tl.float32)


@triton.jit
def _load_angles(table: tl.tensor, rows: tl.tensor, count: int, HALF: tl.constexpr) -> tl.tensor:
    at = table + (tl.program_id(2).to(tl.int64) * count + rows) * HALF + tl.arange(0, HALF)[None, :]
    return tl.load(at, rows < count, 0.0)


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


@triton.jit(do_not_specialize=["queries", "keys"])
def _sum_channels(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    queries: int, keys: int, eps: float, STYLE: tl.constexpr, Q_TOKEN: tl.constexpr, Q_HEAD: tl.constexpr,
    KV_TOKEN: tl.constexpr, KV_HEAD: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, sums: tl.tensor,
    BT: tl.constexpr,
) -> None:  # fmt: skip
    """Store one split's sums over its tokens: of the squared queries, keys and values, and of the keys."""
    head, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    zero = tl.zeros((BT, HALF), tl.float32)
    qa, qb, ka, kb, va, vb, sum_a, sum_b = zero, zero, zero, zero, zero, zero, zero, zero
    for start in range(split * BT, tl.maximum(queries, keys), splits * BT):
        rows = start + tl.arange(0, BT)[:, None]
        if cos is not None:
            c, s = _load_angles(cos, rows, queries, HALF), _load_angles(sin, rows, queries, HALF)
        for member in tl.static_range(GROUP):
            a, b = _load_halves(q + head * Q_HEAD + member * 2 * HALF, rows, queries, Q_TOKEN, HALF)
            if cos is not None:
                a, b = _norm_and_rope(a, b, c, s, q_weight, eps, STYLE)
            qa, qb = qa + a * a, qb + b * b
        a, b = _load_halves(k + head * KV_HEAD, rows, keys, KV_TOKEN, HALF)
        if cos is not None:
            a, b = _norm_and_rope(a, b, c, s, k_weight, eps, STYLE)
        ka, kb, sum_a, sum_b = ka + a * a, kb + b * b, sum_a + a, sum_b + b
        a, b = _load_halves(v + head * KV_HEAD, rows, keys, KV_TOKEN, HALF)
        va, vb = va + a * a, vb + b * b
    own = sums + ((tl.program_id(2) * tl.num_programs(0) + head) * splits + split) * 8 * HALF + tl.arange(0, HALF)
    halves = (qa, qb, ka, kb, va, vb, sum_a, sum_b)
    for half in tl.static_range(8):
        tl.store(own + half * HALF, tl.sum(halves[half], 0))


@triton.jit(do_not_specialize=["keys"])
def _find_factors(
    sums: tl.tensor, factors: tl.tensor, qk_scales: tl.tensor, v_scales: tl.tensor, keys: int, D: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Store one head's scales, and for each channel the factors of the queries and the keys, and the keys' mean."""
    head, channels = tl.program_id(0), tl.arange(0, D)
    own = sums + (head * SPLITS + tl.arange(0, SPLITS)[:, None]) * 4 * D + channels[None, :]
    q_energy, k_energy = tl.sum(tl.load(own), 0), tl.sum(tl.load(own + D), 0)
    v_energy, mean = tl.sum(tl.load(own + 2 * D), 0), tl.sum(tl.load(own + 3 * D), 0) / keys
    q_energy += _ENERGY_FLOOR * tl.sum(q_energy) / D + _MIN_ENERGY
    k_energy = tl.maximum(k_energy - keys * mean * mean, 0.0) + _ENERGY_FLOOR * tl.sum(k_energy) / D + _MIN_ENERGY
    balance = tl.sqrt(tl.sqrt(k_energy / q_energy))
    qk_scale = tl.sqrt(tl.sum(tl.sqrt(q_energy * k_energy))) / FP8_MAX
    tl.store(qk_scales + head, qk_scale)
    tl.store(v_scales + head, tl.sqrt(tl.sum(v_energy + _MIN_ENERGY)) / FP8_MAX)
    tl.store(factors + head * 3 * D + channels, balance / qk_scale)
    tl.store(factors + (head * 3 + 1) * D + channels, 1 / (balance * qk_scale))
    tl.store(factors + (head * 3 + 2) * D + channels, mean)


@triton.jit
def _hadamard(WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Return the matrix by which `matrix.rotate` multiplies `WIDTH` columns, in blocks of `SIZE` <= 64."""
    differing = tl.arange(0, WIDTH)[:, None] ^ tl.arange(0, WIDTH)[None, :]
    negative = ((differing & 3) == 3) ^ ((differing & 12) == 12) ^ ((differing & 48) == 48)
    return tl.where(differing < SIZE, tl.where(negative, -1.0, 1.0), 0.0) * SIZE**-0.5


@triton.jit
def _store_half(head: tl.tensor, value: tl.tensor, rows: tl.tensor, count: int, STRIDE: tl.constexpr) -> None:
    at = head + (tl.program_id(2).to(tl.int64) * count + rows) * STRIDE + tl.arange(0, value.shape[1])[None, :]
    tl.store(at, value.to(head.dtype.element_ty), rows < count)


@triton.jit(do_not_specialize=["queries", "keys"])
def _quantize(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    queries: int, keys: int, eps: float, STYLE: tl.constexpr, Q_TOKEN: tl.constexpr, Q_HEAD: tl.constexpr,
    KV_TOKEN: tl.constexpr, KV_HEAD: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, factors: tl.tensor,
    v_scales: tl.tensor, q8: tl.tensor, k8: tl.tensor, v8: tl.tensor, KV_HEADS: tl.constexpr, ROTATION: tl.constexpr,
    BT: tl.constexpr,
) -> None:  # fmt: skip
    """Write the FP8 queries, keys and values of one KV head for one split of a segment's tokens."""
    D: tl.constexpr = 2 * HALF
    head = tl.program_id(0)
    number = tl.program_id(2) * KV_HEADS + head
    own = factors + number * 3 * D + tl.arange(0, HALF)[None, :]
    v_factor = 1 / tl.load(v_scales + number)
    hadamard = _hadamard(HALF, ROTATION).to(tl.float16)  # the factors bring the values into float16's range
    for start in range(tl.program_id(1) * BT, tl.maximum(queries, keys), tl.num_programs(1) * BT):
        rows = start + tl.arange(0, BT)[:, None]
        if cos is not None:
            c, s = _load_angles(cos, rows, queries, HALF), _load_angles(sin, rows, queries, HALF)
        for member in tl.static_range(GROUP):
            halves = _load_halves(q + head * Q_HEAD + member * D, rows, queries, Q_TOKEN, HALF)
            if cos is not None:
                halves = _norm_and_rope(halves[0], halves[1], c, s, q_weight, eps, STYLE)
            for half in tl.static_range(2):
                balanced = halves[half] * tl.load(own + half * HALF)
                to = q8 + (head * GROUP + member) * D + half * HALF
                _store_half(to, tl.dot(balanced.to(tl.float16), hadamard), rows, queries, KV_HEADS * GROUP * D)
        halves = _load_halves(k + head * KV_HEAD, rows, keys, KV_TOKEN, HALF)
        values = _load_halves(v + head * KV_HEAD, rows, keys, KV_TOKEN, HALF)
        if cos is not None:
            halves = _norm_and_rope(halves[0], halves[1], c, s, k_weight, eps, STYLE)
        for half in tl.static_range(2):
            balanced = (halves[half] - tl.load(own + 2 * D + half * HALF)) * tl.load(own + D + half * HALF)
            at = head * D + half * HALF
            _store_half(k8 + at, tl.dot(balanced.to(tl.float16), hadamard), rows, keys, KV_HEADS * D)
            _store_half(v8 + at, values[half] * v_factor, rows, keys, KV_HEADS * D)


def quantize_operands(q: Tensor, k: Tensor, v: Tensor, rope: tuple[RopeAngles, HeadNorm] | None = None) -> FP8Operands:
    """Quantize adjacent segments of one shape, each by its own statistics.

    `q` is `[segments, queries, kv_heads, group, head_dim]`, and `k` and `v` are `[segments, keys, kv_heads, head_dim]`.
    With `rope`, the queries and the keys are the same tokens, to which QK-norm and RoPE are applied first.
    """
    segments, queries, kv_heads, group, head_dim = q.shape
    angles, norm = rope or ((None, None), HeadNorm("rope"))
    inputs = (
        q, k, v, *angles, norm.q_weight, norm.k_weight, queries, k.shape[1], norm.eps, norm.style, *q.stride()[1:3],
        *k.stride()[1:3], group, head_dim // 2,
    )  # fmt: skip
    sums = q.new_empty(segments, kv_heads, _SPLITS, 4, head_dim, dtype=torch.float32)
    factors = sums.new_empty(segments, kv_heads, 3, head_dim)
    qk_scale, v_scale = sums.new_empty(segments, kv_heads), sums.new_empty(segments, kv_heads)
    q8, k8, v8 = (x.new_empty(x.shape, dtype=FP8) for x in (q, k, v))

    grid = kv_heads, _SPLITS, segments
    tokens, warps, stages = _SUM_TILE
    launch(_sum_channels, grid)(*inputs, sums, tokens, num_warps=warps, num_stages=stages)
    launch(_find_factors, (segments * kv_heads,))(sums, factors, qk_scale, v_scale, k.shape[1], head_dim, _SPLITS)
    tokens, warps, stages = _QUANTIZE_TILE
    rotation = attention_backends.rotation_size(head_dim)
    launch(_quantize, grid)(
        *inputs, factors, v_scale, q8, k8, v8, kv_heads, rotation, tokens, num_warps=warps, num_stages=stages
    )
    return FP8Operands(q8.flatten(2, 3), k8, v8, qk_scale, v_scale)
