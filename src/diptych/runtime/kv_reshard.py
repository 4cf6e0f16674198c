"""The keys and values that decoding left in the pool, as the layout of denoising needs them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from diptych.kv.pool import SPARE_PAGE
from diptych.layers.batch import Row
from diptych.parallel import Layout


def needs_all_gather(layout: Layout) -> bool:
    """Not where a rank's pool has all its heads, nor where Ulysses hands it the very heads that it decoded with."""
    return layout.twins.size not in (1, layout.ulysses.size)


def reshard_prefix_kv(rows: Sequence[Row], pool: Tensor, layout: Layout, heads: int) -> tuple[Sequence[Row], Tensor]:
    """The rows with a pool of the heads that this rank attends with, out of the `heads` that it has weights for."""
    mine = layout.ulysses.span(heads)
    if not needs_all_gather(layout):
        return rows, pool[:, :, :, mine.start : mine.stop] if layout.twins.size == 1 else pool
    pasts = [row.past for row in rows if row.past is not None]
    pages = np.unique(np.concatenate([[SPARE_PAGE], *pasts]))
    wanted, own = (
        torch.from_numpy(pages).to(pool.device),
        pool.new_empty(len(pool), len(pages), 2, len(mine), pool.shape[-1]),
    )
    for source, target in zip(pool, own, strict=True):
        target.copy_(layout.twins.all_gather(source[wanted], 2, heads)[:, :, mine.start : mine.stop])
    return [replace(row, past=np.searchsorted(pages, past)) for row, past in zip(rows, pasts, strict=True)], own
