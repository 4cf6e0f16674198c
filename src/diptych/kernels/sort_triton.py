"""A stable sort of a few short rows, in two kernels. PyTorch's radix sort takes about twenty.

The first kernel sorts chunks of each row. The second finds each element's place, which is the number of elements
before it in all chunks, by binary searches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels.launch_triton import launch

_CHUNK_BITS = 10
_BLOCK = 64  # the elements that one program places
_MAX_WORK = 2**30  # rows times length squared; every element searches every chunk, so beyond it a radix sort is faster


@triton.jit
def _sort_chunks(x: tl.tensor, keys: tl.tensor, LENGTH: tl.constexpr, CHUNK: tl.constexpr) -> None:
    """Sort keys that hold a value above its index. They all differ, and ascend as the values descend."""
    row, indices = tl.program_id(1), tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    bits = tl.load(x + row * LENGTH + indices, indices < LENGTH, -float("inf")).to(tl.int32, bitcast=True)
    descending = tl.where(bits < 0, bits & 0x7FFFFFFF, -bits)  # both zeros are equal
    tl.store(keys + row * tl.num_programs(0) * CHUNK + indices, tl.sort(descending.to(tl.int64) << 32 | indices))


@triton.jit
def _merge_chunks(
    x: tl.tensor, keys: tl.tensor, values: tl.tensor, indices: tl.tensor, LENGTH: tl.constexpr,
    CHUNK_BITS: tl.constexpr, CHUNKS: tl.constexpr, BC: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1)
    row_keys = keys + (row * CHUNKS << CHUNK_BITS)
    key = tl.load(row_keys + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    chunks = tl.arange(0, BC)[:, None]
    starts = row_keys + (tl.minimum(chunks, CHUNKS - 1) << CHUNK_BITS)
    before = tl.zeros((BC, BLOCK), tl.int32)
    for bit in tl.static_range(CHUNK_BITS - 1, -1, -1):
        before += tl.where(tl.load(starts + before + (1 << bit) - 1) < key[None, :], 1 << bit, 0)
    before += (tl.load(starts + before) < key[None, :]).to(tl.int32)
    place, index = tl.sum(tl.where(chunks < CHUNKS, before, 0), 0), key & 0x7FFFFFFF
    inside = index < LENGTH
    tl.store(values + row * LENGTH + place, tl.load(x + row * LENGTH + index, inside), inside)
    tl.store(indices + row * LENGTH + place, index, inside)


def sort_descending(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x.sort(dim=1, descending=True, stable=True)` for contiguous float32 rows without NaNs."""
    rows, length = x.shape
    if rows * length**2 > _MAX_WORK:
        return x.sort(dim=1, descending=True, stable=True)
    chunks = triton.cdiv(length, 2**_CHUNK_BITS)
    keys = x.new_empty(rows, chunks, 2**_CHUNK_BITS, dtype=torch.int64)
    values, indices = torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)
    launch(_sort_chunks, (chunks, rows))(x, keys, length, 2**_CHUNK_BITS, num_warps=8)
    launch(_merge_chunks, (triton.cdiv(length, _BLOCK), rows))(
        x, keys, values, indices, length, _CHUNK_BITS, chunks, triton.next_power_of_2(chunks), _BLOCK, num_warps=8
    )
    return values, indices
