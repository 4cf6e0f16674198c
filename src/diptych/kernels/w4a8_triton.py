"""Kernels for 4-bit weights: unpacking them for the tensor cores, and a GEMV for a few tokens that needs none.

Both work on 32-bit words, which hold eight codes or four INT8 values. A group's 16 possible values are one row of
the table, so they fit into four registers, from which `prmt` picks four values at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels.launch_triton import launch, pdl_options, pdl_wait
from diptych.kernels.matrix import Matrix
from diptych.kernels.tokenwise_triton import silu

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # Triton's interpreter runs no assembly
_GEMV_TILE = 4, 64, 1  # rows, runs of 16 columns, and warps
_UNPACK_TILE = 4, 64, 4

_FOUR_WORDS = tl.constexpr((tl.int32,) * 4)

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
def _load_four_words(pointer: tl.tensor, CONSTANT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Load 16 bytes at each 64-bit pointer. `tl.load` would pick a layout that costs a trip through shared memory."""
    if _INTERPRETED:
        low, high = tl.load(pointer), tl.load(pointer + 1)
        words = low.to(tl.int32), (low >> 32).to(tl.int32), high.to(tl.int32), (high >> 32).to(tl.int32)
    else:
        load: tl.constexpr = "ld.global.v4.b32 {$0, $1, $2, $3}, [$4];"
        words = tl.inline_asm_elementwise(load, "=r,=r,=r,=r,l", [pointer], _FOUR_WORDS, CONSTANT, 1)
    return words


@triton.jit
def _look_up(codes: tl.tensor, row: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return the first four and the last four INT8 values of words of eight codes, from their table's `row`."""
    a, b, c, d = row
    if _INTERPRETED:
        first, last = codes * 0, codes * 0
        for column in tl.static_range(8):
            code = (codes >> 4 * column) & 15
            word = tl.where(code < 8, tl.where(code < 4, a, b), tl.where(code < 12, c, d))
            value = ((word >> 8 * (code & 3)) & 255) << 8 * (column % 4)
            first, last = (first | value, last) if column < 4 else (first, last | value)
    else:
        operands = [codes, a, b, c, d]
        first, last = tl.inline_asm_elementwise(_LOOK_UP, "=r,=r,r,r,r,r,r", operands, (tl.int32, tl.int32), True, 1)
    return first, last


@triton.jit
def _load_values(
    packed: tl.tensor, group_scale: tl.tensor, table: tl.tensor, rows: tl.tensor, runs: tl.tensor, inside: tl.tensor,
    ROW_STRIDE: tl.constexpr, RUNS_PER_GROUP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Load `[rows, runs]` runs of 16 columns, and return their INT8 values as four words each."""
    codes = tl.load(packed + rows * ROW_STRIDE + runs, inside, 0)
    scale = tl.load(group_scale + rows * (ROW_STRIDE // RUNS_PER_GROUP) + runs // RUNS_PER_GROUP, inside, 0)
    row = _load_four_words(table + 2 * scale.to(tl.int32), True)
    return _look_up(codes.to(tl.int32), row) + _look_up((codes >> 32).to(tl.int32), row)


@triton.jit
def load_int8(
    packed: tl.tensor, group_scale: tl.tensor, table: tl.tensor, rows: tl.tensor, runs: tl.tensor, inside: tl.tensor,
    ROW_STRIDE: tl.constexpr, RUNS_PER_GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return what `_load_values` does as an INT8 tile `[rows, 16 * runs]`, for the tensor cores."""
    a, b, c, d = _load_values(packed, group_scale, table, rows, runs, inside, ROW_STRIDE, RUNS_PER_GROUP)
    words = tl.join(tl.join(a, c), tl.join(b, d))
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(even, odd).reshape(a.shape[0], 16 * a.shape[1])


@triton.jit
def dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add to `total` the dot products of the four INT8 values in each word of `a` and `b`."""
    if _INTERPRETED:
        for byte in tl.static_range(4):
            total += ((a << 8 * byte) >> 24) * ((b << 8 * byte) >> 24)
    else:
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    return total


def operands(weight: Matrix) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[int, int, int]]:
    """Return a weight's tensors as the kernels read them, and its strides in runs, in rows, and in runs a group."""
    assert weight.group_scale is not None
    assert weight.table is not None
    (row_stride, expert_stride), group_size = weight.strides, weight.shape[-1] // weight.group_scale.shape[-1]
    tensors = weight.values.view(torch.int64), weight.group_scale, weight.table.view(torch.int64)
    return tensors, (row_stride // 8, expert_stride, group_size // 16)


@triton.jit
def _unpack(
    packed: tl.tensor, group_scale: tl.tensor, table: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    ROW_STRIDE: tl.constexpr, EXPERT_STRIDE: tl.constexpr, RUNS_PER_GROUP: tl.constexpr, BN: tl.constexpr,
    BR: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2).to(tl.int64)
    rows = (tl.program_id(1) * BN + tl.arange(0, BN))[:, None]
    runs = (tl.program_id(0) * BR + tl.arange(0, BR))[None, :]
    inside = (rows < N) & (runs < K // 16)
    a, b, c, d = _load_values(
        packed, group_scale, table + expert * 512, expert * EXPERT_STRIDE + rows, runs, inside, ROW_STRIDE,
        RUNS_PER_GROUP,
    )  # fmt: skip
    at = (expert * N + rows) * (K // 4) + 4 * runs
    words = tl.join(tl.join(a, c), tl.join(b, d)).reshape(BN, BR, 4)
    tl.store(out + at[:, :, None] + tl.arange(0, 4)[None, None, :], words, inside[:, :, None])


def unpack(weight: Matrix) -> Matrix:
    """Return `weight.unpack()`: the INT8 matrix, or stack, that a 4-bit one encodes."""
    assert weight.scale is not None
    (n, k), (tensors, strides) = weight.shape[-2:], operands(weight)
    out, (block_rows, block_runs, warps) = weight.values.new_empty(weight.shape, dtype=torch.int8), _UNPACK_TILE
    launch(_unpack, (triton.cdiv(k // 16, block_runs), triton.cdiv(n, block_rows), out.numel() // (n * k)))(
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

    total = tl.zeros((BN, BR), tl.int32)
    for start in range(0, K // 16, BR):
        runs = tl.max_contiguous(start + tl.arange(0, BR), 2)[None, :]  # so that a warp's loads are coalesced
        in_row = runs < K // 16
        values = _load_values(
            packed, group_scale, table + expert * 512, rows[:, None], runs, (outputs < N)[:, None] & in_row,
            ROW_STRIDE, RUNS_PER_GROUP,
        )  # fmt: skip
        inputs = _load_four_words(x + token * (K // 8) + 2 * tl.where(in_row, runs, 0), False)
        for word in tl.static_range(4):  # past the row's end the scale is 0, and so are the values
            total = dot4(values[word], inputs[word], total)

    value = tl.sum(total, 1).to(tl.float32) * tl.load(x_scale + token)
    value *= tl.load(w_scale + rows, outputs < N, 0.0)
    if bias is not None:
        value += tl.load(bias + outputs, outputs < N, 0.0).to(tl.float32)
    WIDTH: tl.constexpr = N // 2 if UP else N
    if UP:
        linear, gate = value.reshape(BN // 2, 2).split()
        value = linear * silu(gate)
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
    (n, k), (tensors, strides) = weight.shape[-2:], operands(weight)
    block_rows, block_runs, warps = _GEMV_TILE
    launch(_gemv, (len(out), triton.cdiv(n, block_rows)))(
        x.values.view(torch.int64), x.scale, *tensors, weight.scale, out, residual, bias, choices, n, k, *strides,
        1 if choices is None else choices.shape[1], block_rows, block_runs, up, num_warps=warps,
        **pdl_options(out.device),
    )  # fmt: skip
