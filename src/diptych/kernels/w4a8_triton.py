"""Kernels for 4-bit weights: unpacking them for the INT8 GEMM, and a GEMV that reads them packed.

Both work on 32-bit words, which hold eight codes or four INT8 values. A group's 16 possible values are one row of
the table, so they fit into four registers, from which `prmt` picks four values at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels.launch_triton import pdl_options, pdl_wait
from diptych.kernels.matrix import Matrix

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # Triton's interpreter runs no assembly
_GEMV_TILE = 8, 64, 4  # rows, runs of 16 columns, and warps
_UNPACK_TILE = 4, 64, 4

# A code's low three bits pick from each half of the table's row, and its high bit then picks the half.
_LOOK_UP = tl.constexpr("""{
    .reg .b32 index, half, low, high;
    and.b32 index, $2, 0x77777777;
    shr.u32 half, $2, 1;  lop3.b32 half, half, 0x44444444, 0x32103210, 0xEA;
    prmt.b32 low, $3, $4, index;  prmt.b32 high, $5, $6, index;  prmt.b32 $0, low, high, half;
    shr.u32 index, index, 16;  shr.u32 half, half, 16;
    prmt.b32 low, $3, $4, index;  prmt.b32 high, $5, $6, index;  prmt.b32 $1, low, high, half;
}""")


@triton.jit
def _load_values(
    packed: tl.tensor, group_scale: tl.tensor, table: tl.tensor, rows: tl.tensor, runs: tl.tensor, inside: tl.tensor,
    ROW_STRIDE: tl.constexpr, RUNS_PER_GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Load runs of 16 columns as `[rows, runs, 2]` words of codes. Return each word's first and last four values."""
    words = tl.load(packed + rows * ROW_STRIDE + 2 * runs + tl.arange(0, 2)[None, None, :], inside, 0)
    scale = tl.load(group_scale + rows * (ROW_STRIDE // 2 // RUNS_PER_GROUP) + runs // RUNS_PER_GROUP, inside, 0)
    row = table + 2 * scale.to(tl.int32)
    low, high = tl.load(row), tl.load(row + 1)
    if _INTERPRETED:
        first, last = words * 0, words * 0
        for column in tl.static_range(8):
            code = (words >> 4 * column) & 15
            value = ((tl.where(code < 8, low, high) >> 8 * (code & 7)) & 255).to(tl.int32) << 8 * (column % 4)
            first, last = (first | value, last) if column < 4 else (first, last | value)
    else:
        operands = [words, low.to(tl.int32), (low >> 32).to(tl.int32), high.to(tl.int32), (high >> 32).to(tl.int32)]
        first, last = tl.inline_asm_elementwise(_LOOK_UP, "=r,=r,r,r,r,r,r", operands, (tl.int32, tl.int32), True, 1)
    return first, last


@triton.jit
def _dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add to `total` the dot products of the four INT8 values in each word of `a` and `b`."""
    if _INTERPRETED:
        for byte in tl.static_range(4):
            total += ((a << 8 * byte) >> 24) * ((b << 8 * byte) >> 24)
    else:
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    return total


def _operands(weight: Matrix) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[int, int, int]]:
    """Return a weight's tensors as the kernels read them, and its strides in words, in rows, and in runs a group."""
    assert weight.group_scale is not None
    assert weight.table is not None
    (row_stride, expert_stride), group_size = weight.strides, weight.shape[-1] // weight.group_scale.shape[-1]
    tensors = weight.values.view(torch.int32), weight.group_scale, weight.table.view(torch.int64)
    return tensors, (row_stride // 4, expert_stride, group_size // 16)


@triton.jit
def _unpack(
    packed: tl.tensor, group_scale: tl.tensor, table: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    ROW_STRIDE: tl.constexpr, EXPERT_STRIDE: tl.constexpr, RUNS_PER_GROUP: tl.constexpr, BN: tl.constexpr,
    BR: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2).to(tl.int64)
    rows = (tl.program_id(1) * BN + tl.arange(0, BN))[:, None, None]
    runs = (tl.program_id(0) * BR + tl.arange(0, BR))[None, :, None]
    inside = (rows < N) & (runs < K // 16)
    first, last = _load_values(
        packed, group_scale, table + expert * 512, expert * EXPERT_STRIDE + rows, runs, inside, ROW_STRIDE,
        RUNS_PER_GROUP,
    )  # fmt: skip
    at = (expert * N + rows) * (K // 4) + 4 * runs + tl.arange(0, 4)[None, None, :]
    tl.store(out + at, tl.interleave(first, last), inside)


def unpack(weight: Matrix) -> Matrix:
    """Return `weight.unpack()`: the INT8 matrix, or stack, that a 4-bit one encodes."""
    assert weight.scale is not None
    (n, k), (tensors, strides) = weight.shape[-2:], _operands(weight)
    out, (block_rows, block_runs, warps) = weight.values.new_empty(weight.shape, dtype=torch.int8), _UNPACK_TILE
    _unpack[(triton.cdiv(k // 16, block_runs), triton.cdiv(n, block_rows), out.numel() // (n * k))](
        *tensors, out.view(torch.int32), n, k, *strides, block_rows, block_runs, num_warps=warps
    )
    return Matrix(out, weight.scale.contiguous(), "int8", weight.rotation)


@triton.jit
def _gemv(
    x: tl.tensor, x_scale: tl.tensor, packed: tl.tensor, group_scale: tl.tensor, table: tl.tensor, w_scale: tl.tensor,
    out: tl.tensor, residual: tl.tensor, bias: tl.tensor, choices: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    ROW_STRIDE: tl.constexpr, EXPERT_STRIDE: tl.constexpr, RUNS_PER_GROUP: tl.constexpr, CHOICES: tl.constexpr,
    BN: tl.constexpr, BR: tl.constexpr, UP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    # Each (token, expert) pair has programs of its own. Pairs vary fastest, so that they share weights in L2.
    pdl_wait(PDL)
    pair, expert = tl.program_id(0), 0
    if choices is not None:
        expert = tl.load(choices + pair).to(tl.int64)
        if expert < 0:
            return
    token = pair // CHOICES if UP else pair
    outputs = tl.program_id(1) * BN + tl.arange(0, BN)
    rows = expert * EXPERT_STRIDE + outputs

    total = tl.zeros((BN, BR, 2), tl.int32)
    for start in range(0, K // 16, BR):
        runs = (start + tl.arange(0, BR))[None, :, None]
        in_row = runs < K // 16
        first, last = _load_values(
            packed, group_scale, table + expert * 512, rows[:, None, None], runs, (outputs < N)[:, None, None] & in_row,
            ROW_STRIDE, RUNS_PER_GROUP,
        )  # fmt: skip
        words = x + token * (K // 4) + 4 * runs + 2 * tl.arange(0, 2)[None, None, :]
        total = _dot4(last, tl.load(words + 1, in_row, 0), _dot4(first, tl.load(words, in_row, 0), total))

    value = tl.sum(tl.sum(total, 2), 1).to(tl.float32) * tl.load(x_scale + token)
    value *= tl.load(w_scale + rows, outputs < N, 0.0)
    if bias is not None:
        value += tl.load(bias + outputs, outputs < N, 0.0).to(tl.float32)
    WIDTH: tl.constexpr = N // 2 if UP else N
    if UP:
        linear, gate = value.reshape(BN // 2, 2).split()
        value = linear * gate * tl.sigmoid(gate)
        outputs = tl.program_id(1) * (BN // 2) + tl.arange(0, BN // 2)
    if residual is not None:
        value += tl.load(residual + pair * WIDTH + outputs, outputs < WIDTH).to(tl.float32)
    tl.store(out + pair * WIDTH + outputs, value, outputs < WIDTH)


def gemv_into(
    out: Tensor,
    x: Matrix,
    weight: Matrix,
    residual: Tensor | None,
    bias: Tensor | None,
    choices: Tensor | None,
    up: bool,
) -> None:
    """Compute `gemv_triton.gemv` for a 4-bit weight. Sums are exact integers, so no result depends on its batch."""
    (n, k), (tensors, strides) = weight.shape[-2:], _operands(weight)
    block_rows, block_runs, warps = _GEMV_TILE
    _gemv[(len(out), triton.cdiv(n, block_rows))](
        x.values.view(torch.int32), x.scale, *tensors, weight.scale, out, residual, bias, choices, n, k, *strides,
        1 if choices is None else choices.shape[1], block_rows, block_runs, up, num_warps=warps,
        **pdl_options(out.device),
    )  # fmt: skip
