"""The immutable argument of a forward pass: where its tokens are, and what each may see."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from diptych.kernels.attention import PageTables, Segment
from diptych.kv.pool import SPARE_PAGE, Integers


@dataclass(frozen=True)
class Row:
    """New tokens that continue one sequence. They attend causally, but fully within a span."""

    positions: Integers  # [new tokens, axes]
    spans: Sequence[tuple[int, int]] = ()  # [start, stop) in the whole sequence, in order
    past: Integers | None = None  # the pages of the tokens before them


@dataclass(frozen=True)
class SpanBatch:
    """Rows of any length, packed flat. Each layer lines up their keys, old and new, as one context."""

    positions: Tensor  # [tokens, axes]
    segments: Sequence[Segment]
    context: Tensor  # for each key of the context, its page; the spare page where the key is new
    places: Tensor  # for each token, its index in the context
    pool: Tensor | None  # [layers, pages, 2, kv_heads, head_dim]
    store: Tensor | None  # for each token, the page that keeps its keys; None if they are not kept

    @classmethod
    def pack(
        cls, rows: Sequence[Row], device: torch.device, pool: Tensor | None = None, store: Integers | None = None
    ) -> "SpanBatch":
        segments: list[Segment] = []
        context, places = [], []
        first_query = first_key = 0
        for row in rows:
            old, new = 0 if row.past is None else len(row.past), len(row.positions)
            edges = [old, *(edge for span in row.spans if span[0] >= old for edge in span), old + new]
            for number, (start, stop) in enumerate(pairwise(edges)):
                if start < stop:
                    queries = slice(first_query + start - old, first_query + stop - old)
                    segments.append(Segment(queries, slice(first_key, first_key + stop), causal=number % 2 == 0))
            context += [*([] if row.past is None else [row.past]), np.full(new, SPARE_PAGE)]
            places.append(first_key + old + np.arange(new))
            first_query, first_key = first_query + new, first_key + old + new

        def send(parts: Sequence[Integers]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(device)

        positions = send([row.positions for row in rows])
        return cls(positions, segments, send(context), send(places), pool, None if store is None else send([store]))


@dataclass(frozen=True)
class PagedBatch:
    """One new token a row, read and written in the pool. All of it is on the device, for graphs."""

    positions: Tensor  # [tokens, axes]
    tables: PageTables
    places: Tensor  # for each token, its page
    pool: Tensor


Batch = SpanBatch | PagedBatch
