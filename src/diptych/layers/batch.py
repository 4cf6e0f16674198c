"""The immutable argument of a forward pass: where its tokens are, and what each may see."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diptych.kernels.attention import BlockTables, Segment
from diptych.kv.pool import SPARE_PAGE, Integers
from diptych.layers.sequence_parallel import SequenceShard
from diptych.parallel import Layout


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
    slot_mapping: Tensor  # for each token, its index in the context
    pool: Tensor | None  # [layers, pages, 2, kv_heads, head_dim]
    store: Tensor | None  # for each token, the page that keeps its keys; None if they are not kept
    seq_shard: SequenceShard = SequenceShard(0)  # by default, each rank has all tokens

    @classmethod
    def pack(
        cls, rows: Sequence[Row], device: torch.device, pool: Tensor | None = None, store: Integers | None = None
    ) -> "SpanBatch":
        segments: list[Segment] = []
        context, slot_mapping = [], []
        first_query = first_key = 0
        for row in rows:
            old, new = 0 if row.past is None else len(row.past), len(row.positions)
            edges = [old, *(edge for span in row.spans if span[0] >= old for edge in span), old + new]
            for number, (start, stop) in enumerate(pairwise(edges)):
                if start < stop:
                    queries = slice(first_query + start - old, first_query + stop - old)
                    segments.append(Segment(queries, slice(first_key, first_key + stop), causal=number % 2 == 0))
            context += [*([] if row.past is None else [row.past]), np.full(new, SPARE_PAGE)]
            slot_mapping.append(first_key + old + np.arange(new))
            first_query, first_key = first_query + new, first_key + old + new

        def send(parts: Sequence[Integers]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(device)

        positions = send([row.positions for row in rows])
        return cls(
            positions, segments, send(context), send(slot_mapping), pool, None if store is None else send([store])
        )


@dataclass(frozen=True)
class PagedBatch:
    """One new token a row, read and written in the pool. All of it is on the device, for graphs."""

    positions: Tensor  # [tokens, axes]
    tables: BlockTables
    slot_mapping: Tensor  # for each token, its page
    pool: Tensor
    seq_shard: SequenceShard = SequenceShard(0)


class AttentionSpan(NamedTuple):
    """A run of queries that all see a run of keys."""

    queries: slice
    keys: slice


@dataclass(frozen=True)
class RingBatch:
    """Rows of any length, as the rank of a ring sees them: its block's queries, and keys that come block by block."""

    positions: Tensor  # [tokens of the block, axes]
    slot_mapping: Tensor  # they count up
    sights: Sequence[list[AttentionSpan]]  # into each block
    past: Tensor  # the pages of all rows' old keys
    past_spans: list[AttentionSpan]
    pool: Tensor | None
    store: Tensor | None  # for all tokens
    seq_shard: SequenceShard

    @classmethod
    def of(cls, whole: SpanBatch, seq_shard: SequenceShard) -> "RingBatch":
        device, mine = whole.slot_mapping.device, seq_shard.block(seq_shard.ring.rank)
        new = whole.slot_mapping.cpu().numpy()
        old = np.setdiff1d(np.arange(len(whole.context)), new)
        runs = []  # of queries, with the context that they see; causal ones each by itself
        for queries, keys, causal in whole.segments:
            start, stop = max(queries.start, mine.start), min(queries.stop, mine.stop)
            if causal:
                runs += [(at, at + 1, keys.start, keys.stop - (queries.stop - at - 1)) for at in range(start, stop)]
            elif start < stop:
                runs.append((start, stop, keys.start, keys.stop))

        def sights(keys: Integers) -> list[AttentionSpan]:
            found = [
                (slice(a - mine.start, b - mine.start), np.searchsorted(keys, seen).tolist()) for a, b, *seen in runs
            ]
            return [AttentionSpan(queries, slice(first, stop)) for queries, (first, stop) in found if first < stop]

        slot_mapping = torch.arange(len(mine), device=device)
        positions = whole.positions[(slot_mapping + mine.start).clamp(max=seq_shard.tokens - 1)]
        blocks = [sights(new[block.start : block.stop]) for block in map(seq_shard.block, range(seq_shard.ring.size))]
        past = whole.context[torch.from_numpy(old).to(device)]
        return cls(positions, slot_mapping, blocks, past, sights(old), whole.pool, whole.store, seq_shard)


PassBatch = SpanBatch | RingBatch
Batch = PassBatch | PagedBatch


def shard_rows(
    rows: Sequence[Row],
    layout: Layout | None,
    device: torch.device,
    pool: Tensor | None = None,
    store: Integers | None = None,
) -> PassBatch:
    """A batch whose tokens the layout's sequence ranks share. `pool` has the heads that this rank attends with."""
    whole = SpanBatch.pack(rows, device, pool, store)
    seq_shard = SequenceShard.over(layout, len(whole.slot_mapping))
    return replace(whole, seq_shard=seq_shard) if seq_shard.ring.size == 1 else RingBatch.of(whole, seq_shard)
