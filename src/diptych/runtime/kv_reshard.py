"""Reshards the prefix KV that the AR phase left in the pool, for the parallel layout of denoising."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from diptych.kv.pool import NULL_PAGE
from diptych.layers.batch import Row
from diptych.parallel import Layout


def needs_all_gather(layout: Layout) -> bool:
    """Return whether the prefix KV must be all-gathered before denoising.

    It need not be if this rank already holds the heads that it will attend with. That is so if both phases split the
    heads alike, or if Ulysses hands the rank the very heads that it decoded with.
    """
    return layout.weight_peers.size not in (1, layout.ulysses.size)


def reshard_prefix_kv(rows: Sequence[Row], pool: Tensor, layout: Layout, heads: int) -> tuple[Sequence[Row], Tensor]:
    """Return KV storage with just the heads that this rank attends with, and `rows` with their pages in it.

    `heads` is the number of KV heads that the rank has weights for while denoising. The storage is a view of `pool`
    if possible, and otherwise a compact copy of the pages that the rows use.
    """
    local_heads = layout.ulysses.span(heads)
    head_slice = slice(local_heads.start, local_heads.stop)
    if not needs_all_gather(layout):
        return rows, pool[:, :, :, head_slice] if layout.weight_peers.size == 1 else pool
    block_tables = [row.past for row in rows if row.past is not None]
    pages = np.unique(np.concatenate([[NULL_PAGE], *block_tables]))
    page_index = torch.from_numpy(pages).to(pool.device)
    gathered = pool.new_empty(len(pool), len(pages), 2, len(local_heads), pool.shape[-1])
    for source, target in zip(pool, gathered, strict=True):  # a layer at a time
        target.copy_(layout.weight_peers.all_gather(source[page_index], 2, heads)[:, :, head_slice])
    renumbered = [replace(row, past=np.searchsorted(pages, past)) for row, past in zip(rows, block_tables, strict=True)]
    return renumbered, gathered
