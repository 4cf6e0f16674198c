"""The GEMV: the memory-bound matmul for decoding, which reads each weight that some token needs exactly once.

The weights are the left operand of the tensor cores, and a block of tokens is the right one. Up to 16 tokens, a token's
result is the same, bit for bit, whatever shares its batch. In INT8 that holds for any number, since the sums are exact.

The left operand has 64 rows, so a matrix with few outputs would leave multiprocessors idle. Its rows are then *folded*:
a program takes 32 or 16 of them, and stacks two or four stretches of each. The tokens are stacked alike, and the blocks
on the product's diagonal are added up. That splits the inputs within a program, with no atomic adds or second kernel.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import MANY_TOKENS, launch_triton, w4a8_triton
from diptych.kernels.fp8_triton import dequantize, loadable_values
from diptych.kernels.launch_triton import DeviceInfo, launch, pdl_options, pdl_wait, prefetch
from diptych.kernels.matrix import Matrix
from diptych.kernels.tokenwise_triton import silu
from diptych.kernels.w4a8_triton import load_int8

_TENSOR_CORE_ROWS = 64  # the fewest rows that a Hopper tensor core takes
_PREFETCH_BYTES = 2**22  # more would delay the loads of the kernel that is still running
_W4A8_SCALAR_TOKENS = 5  # up to here, 4-bit weights are multiplied faster without tensor cores, token by token


class Tile(NamedTuple):
    """How the GEMV divides its work."""

    tokens: int  # of one program
    folds: int  # the stretches of a row that are stacked
    depth_bytes: int  # of each stretch of the tokens, in one iteration of the main loop
    stages: int  # of the main loop's pipeline


@triton.jit(do_not_specialize=["count"])
def _gemv(
    x: tl.tensor, x_scale: tl.tensor, w: tl.tensor, group_scale: tl.tensor, table: tl.tensor, w_scale: tl.tensor,
    out: tl.tensor, residual: tl.tensor, bias: tl.tensor, choices: tl.tensor, count: int, N: tl.constexpr,
    K: tl.constexpr, ROW_STRIDE: tl.constexpr, EXPERT_STRIDE: tl.constexpr, RUNS_PER_GROUP: tl.constexpr,
    CHOICES: tl.constexpr, BC: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, FOLDS: tl.constexpr,
    UP: tl.constexpr, FORMAT: tl.constexpr, PREFETCH: tl.constexpr, STAGES: tl.constexpr, SHARED: tl.constexpr,
    EXPERTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(1)  # of the outputs
    if PDL and PREFETCH:  # weights do not depend on the previous kernel; each thread fetches a piece of a row
        pieces = tl.arange(0, 128)
        starts = w + tl.minimum(block * BN + pieces % BN, N - 1).to(tl.int64) * ROW_STRIDE
        PIECE: tl.constexpr = PREFETCH * BN // 128
        prefetch(starts.to(tl.pointer_type(tl.int8)) + pieces // BN * PIECE, PIECE)
    if SHARED:
        # A single token's shared experts are known, so their programs come first, and run while the router chooses.
        block, from_end = tl.program_id(0), tl.program_id(1)
        pair, expert = CHOICES - 1 - from_end, (EXPERTS - 1 - from_end).to(tl.int64)
        if from_end >= SHARED:
            pdl_wait(PDL)
            expert = tl.load(choices + pair).to(tl.int64)
        tokens = tl.arange(0, BT)
        rows, live = pair + tokens, tokens == 0
    elif choices is None:
        pdl_wait(PDL)
        tokens = tl.program_id(0) * BT + tl.arange(0, BT)
        rows, live, expert = tokens, tokens < count, 0
    else:
        # A program for each (token, choice) pair. The first pair to name an expert serves them all.
        pdl_wait(PDL)
        tokens, expert = tl.arange(0, BT), tl.load(choices + tl.program_id(0)).to(tl.int64)
        pairs = tokens[:, None] * CHOICES + tl.arange(0, BC)[None, :]
        chosen = tl.load(choices + pairs, (tokens < count)[:, None] & (tl.arange(0, BC) < CHOICES)[None, :], -1)
        rows = tl.min(tl.where(chosen == expert, pairs, BT * CHOICES), 1)
        live = rows < BT * CHOICES
        if (tl.min(rows) != tl.program_id(0)) | (expert < 0):
            return
    inputs = tl.where(live, tokens if UP else rows, -1)
    outputs = block * BN + tl.arange(0, BN)

    # The epilogue's operands are loaded first, so that they arrive during the main loop.
    WIDTH: tl.constexpr = N // 2 if UP else N
    results = block * (BN // 2) + tl.arange(0, BN // 2) if UP else outputs
    at, inside = rows[:, None] * WIDTH + results[None, :], live[:, None] & (results < WIDTH)[None, :]
    token_scales = 1.0 if x_scale is None else tl.load(x_scale + inputs, live, 0.0)[:, None]
    weight_scales = 1.0 if w_scale is None else tl.load(w_scale + expert * EXPERT_STRIDE + outputs, outputs < N, 0.0)
    biases: tl.tensor = None if bias is None else tl.load(bias + outputs, outputs < N, 0.0)
    added: tl.tensor = None if residual is None else tl.load(residual + at, inside)

    left_folds, right_folds = tl.arange(0, FOLDS * BN) // BN, tl.arange(0, FOLDS * BT) // BT
    left_rows = expert * EXPERT_STRIDE + tl.minimum(block * BN + tl.arange(0, FOLDS * BN) % BN, N - 1)
    right_rows = inputs[None, :].broadcast_to(FOLDS, BT).reshape(FOLDS * BT)
    total = tl.zeros((FOLDS * BN, FOLDS * BT), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for k in tl.range(0, K, FOLDS * BK, num_stages=STAGES):
        if FORMAT == "w4a8":
            runs = k // 16 + left_folds[:, None] * (BK // 16) + tl.arange(0, BK // 16)[None, :]
            left = load_int8(
                w, group_scale, table, left_rows[:, None], runs, runs < K // 16, ROW_STRIDE, RUNS_PER_GROUP
            )
        else:
            columns = k + left_folds[:, None] * BK + tl.arange(0, BK)[None, :]
            left = tl.load(w + left_rows[:, None] * ROW_STRIDE + columns, columns < K, 0.0)
        columns = k + right_folds[:, None] * BK + tl.arange(0, BK)[None, :]
        right = tl.load(x + right_rows[:, None] * K + columns, (right_rows >= 0)[:, None] & (columns < K), 0.0)
        total = tl.dot(dequantize(left, right, FORMAT), right.T, total, out_dtype=total.dtype)
    if FOLDS > 1:
        total = tl.where(left_folds[:, None] == right_folds[None, :], total, 0)
        total = tl.sum(tl.sum(total.reshape(FOLDS, BN, FOLDS, BT), 2), 0)

    value = total.T.to(tl.float32) * token_scales * weight_scales
    if bias is not None:
        value += biases.to(tl.float32)
    if UP:
        linear, gate = value.reshape(BT, BN // 2, 2).split()
        value = linear * silu(gate)
    if residual is not None:
        value += added.to(tl.float32)
    if SHARED:
        pdl_wait(PDL)
    tl.store(out + at, value, inside)


def _dense_tile(count: int, weight: Matrix, device: DeviceInfo) -> Tile:
    """Return the tile of a dense matmul. Only a few sizes of batch have kernels of their own."""
    if weight.format == "w4a8":  # unpacking takes the time, whatever the number of tokens
        count = max(count, 32)
    programs = triton.cdiv(weight.shape[-2], _TENSOR_CORE_ROWS)
    if not device.hopper or programs > device.processors:  # these tiles fit into the shared memory of every GPU
        if count <= 16:  # with three stages, three programs share a processor, which may spare a second wave
            saves_a_wave = device.hopper and 2 * device.processors < programs <= 3 * device.processors
            return Tile(16, 1, 256, 3 if saves_a_wave else 5)
        if count > 64 and device.hopper and weight.format == "int8":
            return Tile(128, 1, 128, 4)
        return Tile(32 if count <= 32 else 64, 1, 128, 4)
    folds = 2 if 2 * programs <= device.processors else 1
    if count <= 16:
        return Tile(8 if count == 1 else 16, 2, 256, 5) if folds == 2 else Tile(16, 1, 512, 4)
    if count <= 32:
        return Tile(32, folds, 256, 4)
    return Tile(32 if count <= 64 else 64, 1, 256, 4)  # two blocks of tokens share each block of weights in L2


def _expert_tile(count: int, weight: Matrix, up: bool, device: DeviceInfo) -> Tile:
    """Return the tile of the experts' matmuls, whose block of tokens is the whole batch."""
    if not up:  # small enough to be resident all at once, in small blocks
        return Tile(MANY_TOKENS - 1, 1, 128, 3)
    if count == 1 and weight.format == "int8" and device.hopper:  # folds would change how floats are rounded
        return Tile(4, 4, 256, 3)
    return Tile(MANY_TOKENS - 1, 1, 256, 5)


def gemv(
    x: Matrix,
    weight: Matrix,
    dtype: torch.dtype,
    *,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    choices: Tensor | None = None,
    up: bool = False,
    shared: int = 0,
) -> Tensor:
    """Return `residual + x @ weight.T + bias`. With `choices`, return a row for each pair of a token and its expert.

    `up=True` makes it an MLP's first matmul: `x` then has one row for each token, and SwiGLU is applied.
    For a single token, `shared` may say how many of its last choices are the stack's last experts.
    """
    n, k = weight.shape[-2:]
    count, per_token = (len(x.values), 1) if choices is None else choices.shape
    out = x.values.new_empty(count * per_token, n // 2 if up else n, dtype=dtype)
    if weight.format == "w4a8" and (choices is not None or count <= _W4A8_SCALAR_TOKENS):
        w4a8_triton.gemv_into(out, x, weight, residual, bias, choices, up)
        return out
    tensors: tuple[Tensor | None, ...]
    tensors, strides = (loadable_values(weight), None, None), (*weight.strides, 0)
    if weight.format == "w4a8":
        tensors, strides = w4a8_triton.operands(weight)
    device = launch_triton.device_info(out.device)
    tile = _dense_tile(count, weight, device) if choices is None else _expert_tile(count, weight, up, device)
    block_outputs = _TENSOR_CORE_ROWS // tile.folds
    # The first bytes of each row are fetched early, if it is known which rows will be needed.
    early_bytes = min(_PREFETCH_BYTES // n, weight.values.shape[-1] * weight.values.itemsize) // 128 * 128
    prefetched = early_bytes if choices is None and weight.rows_are_aligned else 0
    grid = triton.cdiv(count, tile.tokens) if choices is None else len(out), triton.cdiv(n, block_outputs)
    launch(_gemv, grid[::-1] if shared else grid)(
        x.values, x.scale, *tensors, weight.scale, out, residual, bias, choices, count, n, k, *strides, per_token,
        triton.next_power_of_2(per_token), tile.tokens, block_outputs, tile.depth_bytes // x.values.itemsize,
        tile.folds, up, weight.format, prefetched, tile.stages, shared, len(weight.values) if shared else 0,
        **pdl_options(out.device),
    )  # fmt: skip
    return out
