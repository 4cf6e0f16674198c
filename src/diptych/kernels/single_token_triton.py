"""A whole INT8 linear layer for a single token on Hopper, in one persistent kernel.

Each multiprocessor runs one program, and the programs take turns at blocks of whole rows. A program fills its
shared memory with its first blocks while earlier kernels still run. It then applies the norms, the rotation and the
quantization itself, and keeps the token in its registers. The blocks move by TMA.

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
_LEAST_WIDTH = 4096  # a narrower row has too few runs of 16 columns for a program's 256 threads


@triton.jit
def _pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return the INT8 values of each run of 16 columns as four 32-bit words."""
    RUNS: tl.constexpr = low.shape[0]
    shifts = 8 * tl.arange(0, 4)[None, None, :]
    first = tl.sum((low.reshape(RUNS, 2, 4).to(tl.int32) & 255) << shifts, 2)
    second = tl.sum((high.reshape(RUNS, 2, 4).to(tl.int32) & 255) << shifts, 2)
    return tl.join(first, second).permute(0, 2, 1).reshape(RUNS, 4)


@triton.jit
def _single_token(
    x: tl.tensor, gain: tl.tensor, eps: float, post_gain: tl.tensor, post_eps: float, norm_residual: tl.tensor,
    total: tl.tensor, w: tl.tensor, w_scale: tl.tensor, out: tl.tensor, residual: tl.tensor, bias: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, ROTATION: tl.constexpr, RUNS: tl.constexpr, BN: tl.constexpr,
    TURNS: tl.constexpr, PROGRAMS: tl.constexpr, UP: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    if PDL:
        prefetch_gains(gain, post_gain, K, RUNS)
    program, turns = tl.program_id(0), tl.arange(0, TURNS)[:, None]
    outputs = (turns * PROGRAMS + program) * BN + tl.arange(0, BN)[None, :]
    weight_scales = tl.load(w_scale + outputs, outputs < N, 0.0)

    words, scale, sums = tl.zeros((RUNS, 4), tl.int32), 0.0, tl.zeros((TURNS, BN), tl.int32)
    biases, added = tl.zeros((TURNS, BN), out.dtype.element_ty), tl.zeros((TURNS, BN), out.dtype.element_ty)
    for turn in tl.range(0, tl.cdiv(tl.cdiv(N, BN) - program, PROGRAMS), num_stages=STAGES):
        block = w.load([(turn * PROGRAMS + program) * BN, 0, 0]).reshape(BN, RUNS, 4)
        if turn == 0:  # the wait is inside the loop, so that the pipeline's first loads come before it
            pdl_wait(PDL)
            if bias is not None:
                biases = tl.load(bias + outputs, outputs < N, 0.0).to(biases.dtype)
            if residual is not None:
                added = tl.load(residual + outputs, outputs < N, 0.0)
            low, high, scale = quantize_row(
                x, gain, eps, post_gain, post_eps, norm_residual, total, None, 0, program == 0, K, RUNS, ROTATION
            )
            words = _pack(low, high)
        products = dot4(block, words[None, :, :], 0)
        sums = tl.where(turns == turn, tl.sum(tl.sum(products, 2), 1)[None, :], sums)

    value = sums.to(tl.float32) * scale * weight_scales
    if bias is not None:
        value += biases.to(tl.float32)
    if UP:
        linear, gate = value.reshape(TURNS, BN // 2, 2).split()
        value = linear * silu(gate)
        outputs = (turns * PROGRAMS + program) * (BN // 2) + tl.arange(0, BN // 2)[None, :]
    if residual is not None:
        value += added.to(tl.float32)
    tl.store(out + outputs, value, outputs < (N // 2 if UP else N))


def supports(x: Tensor, weight: Matrix, prologue: Prologue = None) -> bool:
    """Return whether `linear` can take these arguments."""
    if len(x) != 1 or weight.format != "int8" or not launch_triton.device_info(x.device).hopper:
        return False
    width = weight.shape[-1]
    fits_tma = weight.rows_are_aligned and width % _LINE_BYTES == 0 and width >= _LEAST_WIDTH
    return fits_tma and as_rms_norms(prologue, weight) is not None


def _stages(width: int, gated: bool) -> int:
    """Return the pipeline's stages. A program holds one block less, and shared memory has room for seven.

    With four blocks or more, no two programs of a kernel can share a multiprocessor and leave another idle. An MLP's
    first matmul takes only three, so that it starts loading beside the attention's output projection. A long row takes
    long to quantize, so more is loaded in that time.
    """
    if gated:
        return 4
    return 7 if width > 8192 else 5


def linear(
    x: Tensor,
    weight: Matrix,
    prologue: Prologue = None,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """Return `linear.linear` of one token."""
    (n, k), norms = weight.shape, as_rms_norms(prologue, weight)
    assert norms is not None
    padded = triton.next_power_of_2(k)
    block_rows = _BLOCK_BYTES // padded
    blocks = triton.cdiv(n, block_rows)
    programs = min(launch_triton.device_info(x.device).processors, blocks)
    lines = weight.values.view(torch.int32).unflatten(1, (-1, _LINE_BYTES // 4))
    tiles = TensorDescriptor.from_tensor(lines, [block_rows, padded // _LINE_BYTES, _LINE_BYTES // 4])
    out = x.new_empty(1, n // 2 if gated else n)
    launch(_single_token, (programs,))(
        x.contiguous(), *norms, tiles, weight.scale, out, residual, bias, n, k, weight.rotation, padded // 16,
        block_rows, triton.next_power_of_2(triton.cdiv(blocks, programs)), programs, gated, _stages(k, gated),
        num_warps=8, **pdl_options(x.device),
    )  # fmt: skip
    return out
