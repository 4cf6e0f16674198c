"""A whole INT8 linear layer for a single token on Hopper, in one persistent kernel.

Each multiprocessor runs one or two programs, and the programs take turns at blocks of whole rows. A program fills its
shared memory with its first blocks while earlier kernels still run. It then applies the norms, the rotation and the
quantization itself, and keeps the token in its registers. The blocks move by TMA.

It also runs the second matmul of a token's experts. The programs are then divided among those.

The sums are exact integers, so the result equals that of the GEMV, bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from diptych.kernels import launch_triton
from diptych.kernels.decode_prologue_triton import as_rms_norms, prefetch_gains, quantize_row
from diptych.kernels.launch_triton import launch, pdl_options, pdl_wait
from diptych.kernels.linear import Prologue
from diptych.kernels.matrix import Matrix
from diptych.kernels.tokenwise_triton import silu
from diptych.kernels.w4a8_triton import dot4

_LINE_BYTES = 128  # TMA copies a row as lines of this length
_BLOCK_BYTES = 2**15
_WARPS, _LANES = tl.constexpr(8), tl.constexpr(32)
_NARROW_WIDTH = 2048  # such a row has too few runs of 16 columns for a program's threads


@triton.jit
def _pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return the INT8 values of each run of 16 columns as four 32-bit words."""
    RUNS: tl.constexpr = low.shape[0]
    shifts = 8 * tl.arange(0, 4)[None, None, :]
    first = tl.sum((low.reshape(RUNS, 2, 4).to(tl.int32) & 255) << shifts, 2)
    second = tl.sum((high.reshape(RUNS, 2, 4).to(tl.int32) & 255) << shifts, 2)
    return tl.join(first, second).permute(0, 2, 1).reshape(RUNS, 4)


@triton.jit
def _sum_within_warps(block: tl.tensor, words: tl.tensor) -> tl.tensor:
    """Return each warp's part of the dot products of a block's rows with the token, as `[rows, warps, 1]`."""
    by_run = tl.sum(dot4(block, words[None, :, :], 0), 2)
    by_thread = tl.sum(by_run.reshape(block.shape[0], block.shape[1] // (_WARPS * _LANES), _WARPS, _LANES), 1)
    return tl.sum(by_thread, 2, keep_dims=True)


@triton.jit
def _sum_across_warps(parts: tl.tensor) -> tl.tensor:
    """Add up `[rows, warps, turns]` to `[turns, rows]`. `tl.sum` would pass through shared memory three times."""
    sums = parts.permute(2, 0, 1)
    for _ in tl.static_range(3):  # for eight warps
        even, odd = sums.reshape(sums.shape[0], sums.shape[1], sums.shape[2] // 2, 2).split()
        sums = even + odd
    return sums.reshape(sums.shape[0], sums.shape[1])


@triton.jit
def _single_token(
    x: tl.tensor, gain: tl.tensor, eps: float, post_gain: tl.tensor, post_eps: float, norm_residual: tl.tensor,
    total: tl.tensor, w: tl.tensor, w_scale: tl.tensor, out: tl.tensor, residual: tl.tensor, bias: tl.tensor,
    choices: tl.tensor, EXPERT_STRIDE: tl.constexpr, N: tl.constexpr, K: tl.constexpr, ROTATION: tl.constexpr,
    RUNS: tl.constexpr, BN: tl.constexpr, PROGRAMS: tl.constexpr, UP: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    if PDL:
        prefetch_gains(gain, post_gain, K, RUNS)
    program, row, first = tl.program_id(0), 0, 0
    if choices is not None:
        row = tl.program_id(1)
        first = tl.load(choices + row) * EXPERT_STRIDE
    # Each lane of a warp keeps the sums of one turn, so that the warps need not exchange any until the end.
    turns = tl.arange(0, _LANES)[:, None]
    outputs = (turns * PROGRAMS + program) * BN + tl.arange(0, BN)[None, :]
    weight_scales = tl.load(w_scale + first + outputs, outputs < N, 0.0)

    words, scale, parts = tl.zeros((RUNS, 4), tl.int32), 0.0, tl.zeros((BN, _WARPS, _LANES), tl.int32)
    biases, added = tl.zeros((_LANES, BN), out.dtype.element_ty), tl.zeros((_LANES, BN), out.dtype.element_ty)
    for turn in tl.range(0, tl.cdiv(tl.cdiv(N, BN) - program, PROGRAMS), num_stages=STAGES):
        block = w.load([first + (turn * PROGRAMS + program) * BN, 0, 0]).reshape(BN, RUNS, 4)
        if turn == 0:  # the wait is inside the loop, so that the pipeline's first loads come before it
            pdl_wait(PDL)
            if bias is not None:
                biases = tl.load(bias + outputs, outputs < N, 0.0).to(biases.dtype)
            if residual is not None:
                added = tl.load(residual + outputs, outputs < N, 0.0)
            low, high, scale = quantize_row(
                x, gain, eps, post_gain, post_eps, norm_residual, total, None, row, program == 0, K, RUNS, ROTATION
            )
            words = _pack(low, high)
        parts = tl.where(tl.arange(0, _LANES)[None, None, :] == turn, _sum_within_warps(block, words), parts)

    value = _sum_across_warps(parts).to(tl.float32) * scale * weight_scales
    if bias is not None:
        value += biases.to(tl.float32)
    if UP:
        linear, gate = value.reshape(_LANES, BN // 2, 2).split()
        value = linear * silu(gate)
        outputs = (turns * PROGRAMS + program) * (BN // 2) + tl.arange(0, BN // 2)[None, :]
    if residual is not None:
        value += added.to(tl.float32)
    tl.store(out + row * N + outputs, value, outputs < (N // 2 if UP else N))


def supports(x: Tensor, weight: Matrix, prologue: Prologue = None) -> bool:
    """Return whether `linear` can multiply the tokens `x` by this weight, or by this stack of experts."""
    if len(x) != 1 or weight.format != "int8" or not launch_triton.device_info(x.device).hopper:
        return False
    width = weight.shape[-1]
    fits_tma = weight.rows_are_aligned and width % _LINE_BYTES == 0 and width > _NARROW_WIDTH
    return fits_tma and as_rms_norms(prologue, weight) is not None


def _occupancy(width: int, is_long: bool) -> tuple[int, int]:
    """Return the programs on each multiprocessor, and their pipeline's stages.

    A program holds one block less than it has stages, and shared memory has room for seven. With four blocks or more,
    no two programs of a kernel can share a multiprocessor and leave another idle. A long matmul runs two programs of
    three blocks instead: one starts loading beside the previous kernel, and the other as soon as that has ended. A wide
    row takes long to quantize, so more is loaded in that time.
    """
    if is_long:
        return 2, 4
    return 1, 8 if width > 8192 else 5


def linear(
    x: Tensor,
    weight: Matrix,
    prologue: Prologue = None,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    gated: bool = False,
    choices: Tensor | None = None,
) -> Tensor:
    """Return `linear.linear` of one token. With its `choices`, multiply each row of `x` by the weight of an expert."""
    (n, k), norms = weight.shape[-2:], as_rms_norms(prologue, weight)
    assert norms is not None
    padded = triton.next_power_of_2(k)
    block_rows = _BLOCK_BYTES // padded
    blocks = triton.cdiv(n, block_rows)
    per_processor, stages = _occupancy(k, is_long=gated or choices is not None)
    resident = per_processor * launch_triton.device_info(x.device).processors // len(x)
    programs = max(min(resident, blocks), triton.cdiv(blocks, _LANES.value))  # none has more turns than lanes
    row_stride, expert_stride = weight.strides
    rows = weight.values.as_strided(((len(weight.values) - 1) * expert_stride + n, k), (row_stride, 1))
    lines = rows.view(torch.int32).unflatten(1, (-1, _LINE_BYTES // 4))
    tiles = TensorDescriptor.from_tensor(lines, [block_rows, padded // _LINE_BYTES, _LINE_BYTES // 4])
    out = x.new_empty(len(x), n // 2 if gated else n)
    launch(_single_token, (programs, len(x)))(
        x.contiguous(), *norms, tiles, weight.scale, out, residual, bias, choices, expert_stride, n, k, weight.rotation,
        padded // 16, block_rows, programs, gated, stages, num_warps=_WARPS.value, **pdl_options(x.device),
    )  # fmt: skip
    return out
