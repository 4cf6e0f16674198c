"""One kernel for all that happens to a token between two matmuls: a norm or an activation, a residual, and
quantization.
"""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import MANY_TOKENS
from diptych.kernels.fp8_triton import MIN_AMAX, scale_for
from diptych.kernels.launch_triton import launch, pdl_options, pdl_wait, prefetch_lines
from diptych.kernels.linear import Prologue, SigmoidGate
from diptych.kernels.matrix import FP8, Matrix
from diptych.kernels.norm import Norm, ResidualNorm

_CHUNK = 2048  # a row is held in chunks, so that a width such as 10,240 is not padded to a power of two
_ROTATING_WARPS = 4
_SHORT_ROW = 1536  # programs cannot start as quickly as they would finish one such row, so each takes two
_LONG_GELU, _ROWS_AHEAD = tl.constexpr(16384), tl.constexpr(128)  # few such rows fit on the GPU at once
_DECODING_WARPS = 16  # a few tokens leave most of the GPU idle
ROTATION_TILE = 256  # `rotate` takes whole tiles of 16 x 16 columns
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # Triton's interpreter runs no assembly
_SIGMOID_OF_LOG2 = tl.constexpr("{ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;}")


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Return the sigmoid in float32. It flushes denormals, which takes a third of `tl.sigmoid`'s instructions."""
    if _INTERPRETED:
        sigmoid = tl.sigmoid(x)
    else:
        sigmoid = tl.inline_asm_elementwise(_SIGMOID_OF_LOG2, "=f,f", [x * -1.4426950408889634], tl.float32, True, 1)
    return sigmoid


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * _sigmoid(x)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """Return GELU's tanh approximation. The GPU's own tanh is good to 11 bits, which is more than bfloat16 keeps."""
    inner = x * (0.7978845608 + 0.0356774081 * x * x)
    if _INTERPRETED:
        tanh = 2 * tl.sigmoid(2 * inner) - 1
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
    half = 0.5 * x
    return half + half * tanh


@triton.jit
def _hadamard_signs(SIZE: tl.constexpr, TILES: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return `TILES` copies of the 16 x 16 block-diagonal matrix of the signs of the Hadamard matrix of `SIZE` <= 16.

    Added to a product of zeros, they are computed in the tensor cores' layout. Otherwise Triton would pass them through
    shared memory, which takes longer than the data's own way.
    """
    differing = tl.arange(0, 16)[None, :, None] ^ tl.arange(0, 16)[None, None, :]
    negative = ((differing & 3) == 3) ^ ((differing >> 2) == 3)
    signs = tl.where(differing < SIZE, tl.where(negative, -1.0, 1.0), 0.0).broadcast_to(TILES, 16, 16)
    zeros = tl.zeros((TILES, 16, 16), dtype)
    return tl.dot(zeros, zeros, signs).to(dtype)


@triton.jit
def rotate(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return `matrix.rotate` of a run of columns, times the square root of `SIZE`, as float32 `[tiles, 16, 16]`.

    The matrix for 256 columns is the Kronecker square of that for 16. So the tensor cores can apply it to a tile as
    one small product from the left and one from the right.
    """
    TILES: tl.constexpr = x.shape[0] // 256
    tiles = x.reshape(TILES, 16, 16)
    # The matrix is symmetric. Transposed, it lies in the registers where a right operand must.
    right = _hadamard_signs(min(SIZE, 16), TILES, x.dtype).permute(0, 2, 1)
    if SIZE <= 16:
        rotated = tl.dot(tiles, right)
    else:
        halfway = tl.dot(_hadamard_signs(SIZE // 16, TILES, x.dtype), tiles)
        # Two 16-bit halves carry the float32 sums through the second product. A mask is faster than a conversion.
        high = (halfway.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        rotated = tl.dot((halfway - high).to(x.dtype), right, tl.dot(high.to(x.dtype), right))
    return rotated


@triton.jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    """Round floats in INT8's range half to even. Adding 1.5 * 2^23 does that faster than the conversion unit."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _read(row: tl.tensor, columns: tl.tensor, STYLE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Load some columns of a row. For SwiGLU, each is a pair."""
    if STYLE == "swiglu":
        stored = tl.load(row + 2 * columns[:, None] + tl.arange(0, 2)[None, :], (columns < WIDTH)[:, None], 0.0)
    else:
        stored = tl.load(row + columns, columns < WIDTH, 0.0)
    return stored


@triton.jit
def _pin(x: tl.tensor) -> tl.tensor:
    """Return the values as they are. Triton would otherwise put the barriers of their next use between the loads."""
    if not _INTERPRETED and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x


@triton.jit
def _activate(stored: tl.tensor, STYLE: tl.constexpr) -> tl.tensor:
    """Return what `_read` has loaded in float32, after the activation if there is one."""
    if STYLE == "swiglu":
        linear, gate = stored.to(tl.float32).split()
        value = linear * silu(gate)
    else:
        value = _pin(stored).to(tl.float32)
    return gelu(value) if STYLE == "gelu" else value


@triton.jit
def _load_for(
    token: tl.tensor, table: tl.tensor, token_types: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load a norm's weight or shift for a token."""
    own = columns if token_types is None else tl.load(token_types + token) * WIDTH + columns
    return tl.load(table + own, columns < WIDTH, 0.0)


@triton.jit
def _norm(
    value: tl.tensor, gain: tl.tensor, inside: tl.tensor, eps: float, STYLE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Apply `norm.normalize` to a whole row, except for the shift."""
    if STYLE == "layer":
        value = tl.where(inside, value - tl.sum(value) / WIDTH, 0.0)
    if STYLE != "gate":
        value = (value * tl.rsqrt(tl.sum(value * value) / WIDTH + eps)).to(gain.dtype).to(tl.float32)
    return value * gain.to(tl.float32)


@triton.jit
def _tokenwise(
    x: tl.tensor, post_weight: tl.tensor, post_types: tl.tensor, total: tl.tensor, post_eps: float,
    POST_STYLE: tl.constexpr, weight: tl.tensor, shift: tl.tensor, token_types: tl.tensor, residual: tl.tensor,
    out: tl.tensor, quantized: tl.tensor, scales: tl.tensor, eps: float, STYLE: tl.constexpr, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, FORMAT: tl.constexpr, ROTATION: tl.constexpr, PREFETCH: tl.constexpr,
    TOKENS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Apply a norm or an activation to each of `TOKENS` tokens, and store the result as it is, quantized, or both.

    With `total`, a `ResidualNorm` adds the residual between its two norms. Otherwise it is added last. For a
    `SigmoidGate`, `residual` holds the gate's logits instead.
    """
    if PDL and PREFETCH:  # a decode step's weights have pushed those of the norms out of L2
        sectors = tl.minimum(16 * tl.arange(0, (CHUNK + 15) // 16), WIDTH - 1)
        if weight is not None:
            prefetch_lines(weight + sectors)
        if post_weight is not None:
            prefetch_lines(post_weight + sectors)
    pdl_wait(PDL)
    SHAPE: tl.constexpr = (CHUNK // 256, 16, 16) if ROTATION > 1 else (CHUNK,)
    for number in tl.static_range(TOKENS):
        token = tl.program_id(0).to(tl.int64) * TOKENS + number
        # All chunks are requested first, so that the row waits for memory only once.
        row, stored = x + token * (2 * WIDTH if STYLE == "swiglu" else WIDTH), ()
        if PDL and STYLE == "gelu" and WIDTH >= _LONG_GELU:  # so that memory is not idle during the arithmetic
            later = tl.minimum(token + _ROWS_AHEAD, tl.num_programs(0) - 1)
            prefetch_lines(x + later * WIDTH + 64 * tl.arange(0, _LONG_GELU // 64))
        for chunk in tl.static_range(CHUNKS):
            columns = (tl.program_id(1) + chunk) * CHUNK + tl.arange(0, CHUNK)
            stored = stored + (_read(row, columns, STYLE, WIDTH),)  # type: ignore[assignment]  # noqa: RUF005
        values, amax = (), tl.zeros(SHAPE, tl.int32 if FORMAT == "int8" else tl.float32)
        for chunk in tl.static_range(CHUNKS):
            columns = (tl.program_id(1) + chunk) * CHUNK + tl.arange(0, CHUNK)
            at, inside = token * WIDTH + columns, columns < WIDTH
            value = _activate(stored[chunk], STYLE)
            # These come before the norms' reductions, across which the compiler moves no load.
            added: tl.tensor = None if residual is None else tl.load(residual + at, inside, 0.0)
            gain = None if weight is None else _load_for(token, weight, token_types, columns, WIDTH)
            offset: tl.tensor = None if shift is None else _load_for(token, shift, token_types, columns, WIDTH)
            if total is not None:
                post_gain = _load_for(token, post_weight, post_types, columns, WIDTH)
                value = _norm(value, post_gain, inside, post_eps, POST_STYLE, WIDTH) + added.to(tl.float32)
                value = value.to(x.dtype.element_ty).to(tl.float32)
                tl.store(total + at, value, inside)
            if weight is not None:
                value = _norm(value, gain, inside, eps, STYLE, WIDTH)
            if shift is not None:
                value += offset.to(tl.float32)
            if STYLE == "sigmoid_gate":
                value *= _sigmoid(added.to(tl.float32))
            elif residual is not None and total is None:
                value += added.to(tl.float32)
            value = value.to(x.dtype.element_ty)
            if out is not None:
                tl.store(out + at, value, inside)
            if ROTATION > 1:
                value = rotate(value, ROTATION)
            values = values + (value,)  # type: ignore[assignment]  # noqa: RUF005
            if FORMAT == "int8":  # compared as integers, so that a NaN is the largest and reaches the scale
                amax = tl.maximum(amax, value.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
            else:
                amax = tl.maximum(amax, tl.abs(value).to(tl.float32))
        if quantized is not None:
            row_amax = tl.max(amax).to(tl.float32, bitcast=True)
            scale = scale_for(row_amax) if FORMAT == "fp8" else (row_amax + MIN_AMAX) * (1 / 127)
            tl.store(scales + token, scale * ROTATION**-0.5)
            for chunk in tl.static_range(CHUNKS):
                columns = chunk * CHUNK + tl.arange(0, CHUNK)
                scaled = values[chunk].to(tl.float32) * (1 / scale)
                codes = scaled.to(tl.float8e4nv) if FORMAT == "fp8" else round_to_int8(scaled).reshape(CHUNK)
                if ROTATION > 1:  # the codes leave the tensor cores' layout through shared memory, two at a time
                    first, second = codes.to(tl.uint8, bitcast=True).to(tl.uint16).reshape(CHUNK // 2, 2).split()
                    pairs = chunk * (CHUNK // 2) + tl.arange(0, CHUNK // 2)
                    to = quantized.to(tl.pointer_type(tl.uint16)) + token * (WIDTH // 2) + pairs
                    tl.store(to, first | (second << 8), pairs < WIDTH // 2)
                else:
                    tl.store(quantized + token * WIDTH + columns, codes, columns < WIDTH)


def _launch(
    x: Tensor,
    width: int,
    step: Prologue | Literal["swiglu"],
    residual: Tensor | None,
    out: Tensor | None,
    quantized: Matrix | None,
) -> None:
    tensors: tuple[Tensor | None, ...]
    post: tuple[Tensor | float | str | None, ...] = None, None, None, 0.0, ""
    if isinstance(step, ResidualNorm):
        post = step.post.weight, step.post.token_types, step.total, step.post.eps, step.post.style
        residual, step = step.residual, step.pre
    values, scales, format, rotation = quantized[:4] if quantized else (None, None, "unquantized", 1)
    chunk = max(triton.next_power_of_2(width), ROTATION_TILE if rotation > 1 else 1)
    warps = min(max(chunk // 512, 1), 8)
    if isinstance(step, Norm):  # one chunk, since it needs the whole row's statistics
        tensors, style, eps = (step.weight, step.shift, step.token_types), str(step.style), step.eps
    else:
        tensors, eps, chunk = (None, None, None), 0.0, min(chunk, _CHUNK)
        if isinstance(step, SigmoidGate):
            style, residual = "sigmoid_gate", step.logits.contiguous()
        else:
            style = step or ""
    tokens = 1
    if rotation > 1 and len(x) >= MANY_TOKENS and width < 2 * _CHUNK and step is None:
        warps, chunk = 1, ROTATION_TILE
        tokens = 2 if width <= _SHORT_ROW and len(x) % 2 == 0 else 1
    elif rotation > 1 and len(x) >= MANY_TOKENS and width <= 2 * _CHUNK:
        warps = min(warps, _ROTATING_WARPS)
        chunk = chunk if isinstance(step, Norm) else min(chunk, _CHUNK // 2)
    if rotation == 1 and len(x) < MANY_TOKENS and width >= 2 * _CHUNK:
        warps = _DECODING_WARPS
    chunks = -(-width // chunk)
    programs = chunks if quantized is None else 1  # a row's scale needs the whole row
    launch(_tokenwise, (len(x) // tokens, programs))(
        x.contiguous(), *post, *tensors, residual, out, values, scales, eps, style, width, chunk, chunks // programs,
        format, rotation, len(x) < MANY_TOKENS, tokens, num_warps=warps, **pdl_options(x.device),
    )  # fmt: skip


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    _launch(x, x.shape[1], norm, residual, out := x.new_empty(x.shape), None)
    return out


def swiglu(paired: Tensor) -> Tensor:
    _launch(paired, width := paired.shape[1] // 2, "swiglu", None, out := paired.new_empty(len(paired), width), None)
    return out


def prepare(x: Tensor, weight: Matrix, prologue: Prologue = None, keep: Tensor | None = None) -> Matrix:
    """Return `prologue(x)` in the format in which `weight` multiplies it.

    If `keep` is given, it receives the unquantized values.
    """
    shape, format = (len(x), weight.shape[-1]), weight.activation_format
    if format != "unquantized":
        values = x.new_empty(shape, dtype=FP8 if format == "fp8" else torch.int8)
        quantized = Matrix(values, x.new_empty(len(x), dtype=torch.float32), format, weight.rotation)
        _launch(x, shape[1], prologue, None, keep, quantized)
        return quantized
    if prologue is None:
        return Matrix(x)
    _launch(x, shape[1], prologue, None, out := x.new_empty(shape) if keep is None else keep, None)
    return Matrix(out)
