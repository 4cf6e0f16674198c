"""Grouped-query attention and what leads up to it, as plain PyTorch.

Keys and values travel together as `kv [tokens, 2, kv_heads, head_dim]`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.norm import Norm, rms_norm


class Rotation(NamedTuple):
    """RoPE angles, float32 `[tokens, head_dim / 2]`. Channels j and j + head_dim / 2 are a pair."""

    cos: Tensor
    sin: Tensor


class Segment(NamedTuple):
    """A run of queries and the run of keys that it sees. If causal, the two runs end together."""

    queries: slice
    keys: slice
    causal: bool


class PageTables(NamedTuple):
    """Where decoding rows find their keys: row i sees pages `pages[rows[i], :lengths[i]]`."""

    pages: Tensor
    rows: Tensor
    lengths: Tensor


def rotate(qkv: Tensor, rotation: Rotation, q_norm: Norm, k_norm: Norm, kv: Tensor, places: Tensor) -> Tensor:
    """Apply RoPE, then QK-norm. Write keys and values to `kv[places]` and return the queries.

    A row of `qkv` holds, for each KV head in turn, its query heads, its key and its value.
    """
    kv_heads, head_dim = kv.shape[2:]
    heads = qkv.view(len(qkv), kv_heads, -1, head_dim)
    a, b = heads[:, :, :-1].float().chunk(2, -1)
    cos, sin = rotation.cos[:, None, None], rotation.sin[:, None, None]
    turned = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    keys = rms_norm(turned[:, :, -1], k_norm).to(qkv.dtype)
    kv[places] = torch.stack([keys, heads[:, :, -1]], 1)
    return rms_norm(turned[:, :, :-1], q_norm).to(qkv.dtype).flatten(1, 2)


def sdpa(q: Tensor, kv: Tensor, mask: Tensor | None = None) -> Tensor:
    """PyTorch's attention on our layouts: `q [queries, heads, head_dim]`, and the result likewise."""
    q, k, v = (part.transpose(0, 1)[None] for part in (q, kv[:, 0], kv[:, 1]))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)


def attend(q: Tensor, kv: Tensor, segments: Sequence[Segment]) -> Tensor:
    """Attention for segments that cover the queries in order."""
    parts = []
    for segment in segments:
        queries, seen = q[segment.queries], kv[segment.keys]
        mask = None
        if segment.causal:
            mask = q.new_ones(len(queries), len(seen), dtype=torch.bool).tril(len(seen) - len(queries))
        parts.append(sdpa(queries, seen, mask))
    return torch.cat(parts)


def attend_paged(q: Tensor, kv: Tensor, tables: PageTables) -> Tensor:
    """Attention for one query a row, over keys and values that lie scattered in the pool `kv`."""
    rows = zip(q.split(1), tables.rows.tolist(), tables.lengths.tolist(), strict=True)
    return torch.cat([sdpa(query, kv[tables.pages[row, :length]]) for query, row, length in rows])
