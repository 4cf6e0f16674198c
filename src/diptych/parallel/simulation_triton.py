"""The kernel that stands in for one of NCCL's on a simulated link."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from diptych.parallel.communicator import as_bytes

_WARPS = 16  # as in a block of NCCL's
_MOST_POLLS = tl.constexpr(2**28)  # of the timer, so that the kernel ends whatever the timer does


def occupy(source: Tensor, output: Tensor, seconds: float, multiprocessors: int) -> None:
    """Fill `output` with repeats of `source`, and hold so many multiprocessors until `seconds` have passed."""
    source, output = as_bytes(source), as_bytes(output)
    if source.nbytes % 4 == output.nbytes % 4 == source.storage_offset() % 4 == output.storage_offset() % 4 == 0:
        source, output = source.view(torch.int32), output.view(torch.int32)  # so that odd lengths still copy quickly
    _occupy[(multiprocessors,)](
        source, output, max(len(source), 1), len(output), 1e9 * seconds, BLOCK=2**14, num_warps=_WARPS, num_stages=1,
        enable_fp_fusion=True,
    )  # fmt: skip


@triton.jit(do_not_specialize=["source_length", "output_length"])
def _occupy(
    source: tl.tensor,
    output: tl.tensor,
    source_length: int,
    output_length: int,
    nanoseconds: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    deadline = globaltimer() + nanoseconds.to(tl.int64)
    for repeat in range(0, output_length, source_length):
        length = tl.minimum(source_length, output_length - repeat)
        for start in range(tl.program_id(0) * BLOCK, length, tl.num_programs(0) * BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            tl.store(output + repeat + offsets, tl.load(source + offsets, offsets < length), offsets < length)
    if nanoseconds < 0:
        # This never runs. It makes a block reserve 96 KiB of shared memory, about as NCCL's does, so that no block of
        # a large GEMM fits beside it.
        matrix = output.to(tl.pointer_type(tl.bfloat16))
        rows, columns = tl.arange(0, 256), tl.arange(0, 128)
        tall = matrix + rows[:, None] * 128 + columns[None, :]
        square = matrix + columns[:, None] * 128 + columns[None, :]
        tl.store(tall, tl.dot(tl.load(tall), tl.load(square)).to(tl.bfloat16))
    polls = 0
    while (globaltimer() < deadline) & (polls < _MOST_POLLS):
        polls += 1
