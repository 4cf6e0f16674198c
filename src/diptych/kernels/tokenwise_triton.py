"""One kernel for all that happens to a token between two matmuls: a norm or an activation, a residual, and
quantization.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import MANY_TOKENS
from diptych.kernels.fp8 import FP8
from diptych.kernels.fp8_triton import MIN_AMAX, scale_for
from diptych.kernels.int8_triton import ROTATION_TILE, rotate, round_to_int8
from diptych.kernels.launch_triton import pdl_options, pdl_wait
from diptych.kernels.linear import Prologue
from diptych.kernels.matrix import Matrix
from diptych.kernels.norm import Norm

_CHUNK = 2048  # a row is held in chunks, so that a width such as 10,240 is not padded to a power of two
_ROTATING_WARPS = 4


@triton.jit
def _read(row: tl.tensor, columns: tl.tensor, STYLE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Load some columns of a row in float32, and apply the activation, if there is one."""
    if STYLE == "swiglu":
        pairs = tl.load(row + 2 * columns[:, None] + tl.arange(0, 2)[None, :], (columns < WIDTH)[:, None], 0.0)
        linear, gate = pairs.to(tl.float32).split()
        value = linear * tl.fdiv(gate, 1.0 + tl.exp(-gate))
    else:
        value = tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)
    if STYLE == "gelu":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        value = tl.fdiv(value, 1.0 + tl.exp(value * (-1.5957691216 - 0.0713548163 * value * value)))
    return value


@triton.jit
def _norm(
    value: tl.tensor, weight: tl.tensor, shift: tl.tensor, at: tl.tensor, inside: tl.tensor, eps: float,
    STYLE: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Apply `norm.normalize` to a whole row."""
    dtype = weight.dtype.element_ty
    if STYLE == "layer":
        value = tl.where(inside, value - tl.sum(value) / WIDTH, 0.0)
    if STYLE != "gate":
        value = (value * tl.rsqrt(tl.sum(value * value) / WIDTH + eps)).to(dtype).to(tl.float32)
    value *= tl.load(weight + at, inside, 0.0).to(tl.float32)
    if shift is not None:
        value += tl.load(shift + at, inside, 0.0).to(tl.float32)
    return value


@triton.jit
def _tokenwise(
    x: tl.tensor, weight: tl.tensor, shift: tl.tensor, token_types: tl.tensor, residual: tl.tensor, out: tl.tensor,
    quantized: tl.tensor, scales: tl.tensor, eps: float, STYLE: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr, FORMAT: tl.constexpr, ROTATION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    SHAPE: tl.constexpr = (CHUNK // 256, 16, 16) if ROTATION > 1 else (CHUNK,)
    values, amax = (), tl.zeros(SHAPE, tl.int32 if FORMAT == "int8" else tl.float32)
    for chunk in tl.static_range(CHUNKS):
        columns = (tl.program_id(1) + chunk) * CHUNK + tl.arange(0, CHUNK)
        at, inside = token * WIDTH + columns, columns < WIDTH
        value = _read(x + token * (2 * WIDTH if STYLE == "swiglu" else WIDTH), columns, STYLE, WIDTH)
        if weight is not None:
            own = columns if token_types is None else tl.load(token_types + token) * WIDTH + columns
            value = _norm(value, weight, shift, own, inside, eps, STYLE, WIDTH)
        if residual is not None:
            value += tl.load(residual + at, inside, 0.0).to(tl.float32)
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
            tl.store(quantized + token * WIDTH + columns, codes, columns < WIDTH)


def _launch(
    x: Tensor, width: int, step: Prologue, residual: Tensor | None, out: Tensor | None, quantized: Matrix | None
) -> None:
    tensors: tuple[Tensor | None, ...]
    values, scales, format, rotation = quantized[:4] if quantized else (None, None, "unquantized", 1)
    chunk = max(triton.next_power_of_2(width), ROTATION_TILE if rotation > 1 else 1)
    warps = min(max(chunk // 512, 1), 8)
    if isinstance(step, Norm):  # one chunk, since it needs the whole row's statistics
        tensors, style, eps = (step.weight, step.shift, step.token_types), str(step.style), step.eps
    else:
        tensors, style, eps, chunk = (None, None, None), step or "", 0.0, min(chunk, _CHUNK)
    if rotation > 1 and len(x) >= MANY_TOKENS and width <= 2 * _CHUNK:
        warps = min(warps, _ROTATING_WARPS)
        chunk = chunk if isinstance(step, Norm) else min(chunk, _CHUNK // 2)
    chunks = -(-width // chunk)
    programs = chunks if quantized is None else 1  # a row's scale needs the whole row
    _tokenwise[(len(x), programs)](
        x.contiguous(), *tensors, residual, out, values, scales, eps, style, width, chunk, chunks // programs, format,
        rotation, num_warps=warps, **pdl_options(x.device),
    )  # fmt: skip


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    _launch(x, x.shape[1], norm, residual, out := x.new_empty(x.shape), None)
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
