"""The attention metadata of a forward pass: where its tokens' KV goes, and which keys each token attends to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diptych.kernels.attention import BlockTables, Segment
from diptych.kv.pool import NULL_PAGE, Integers
from diptych.layers.overlap_policy import OverlapPolicy
from diptych.layers.sequence_parallel import CutShard, SequenceShard
from diptych.parallel import Layout


@dataclass(frozen=True)
class Row:
    """The new tokens of one sequence in a batch.

    They attend causally, except that the tokens of a span all see each other.
    """

    positions: Integers  # [new tokens, axes]
    spans: Sequence[tuple[int, int]] = ()  # [start, stop) in the whole sequence, in order
    past: Integers | None = None  # the pages of the tokens before them


@dataclass(frozen=True)
class SpanBatch:
    """A prefill or denoising batch: rows of any length, packed flat.

    Each layer gathers the rows' cached KV and writes their new KV into one buffer, the context, over which it attends.
    """

    positions: Tensor  # [tokens, axes]
    segments: Sequence[Segment]
    context: Tensor  # for each key of the context, its page in the pool; the null page for a new key
    slot_mapping: Tensor  # for each new token, the index in the context to which its KV is written
    pool: Tensor | None  # [layers, pages, 2, kv_heads, head_dim]
    store_pages: Tensor | None  # for each new token, the page to which its KV is then copied; None keeps none
    seq_shard: SequenceShard = SequenceShard(0)  # by default, each rank has all tokens
    cached_stop: int | None = None  # no key from this index of the context on is cached, so those need no gathering

    @classmethod
    def pack(
        cls, rows: Sequence[Row], device: torch.device, pool: Tensor | None = None, store_pages: Integers | None = None
    ) -> "SpanBatch":
        """Build the batch of `rows`. With `store_pages`, the pass caches each new token's KV in its page there."""
        segments: list[Segment] = []
        context, slot_mapping = [], []
        first_query = first_key = cached_stop = 0
        for row in rows:
            old = 0 if row.past is None else len(row.past)
            new = len(row.positions)
            edges = [old, *(edge for span in row.spans if span[0] >= old for edge in span), old + new]
            for number, (start, stop) in enumerate(pairwise(edges)):
                if start < stop:
                    queries = slice(first_query + start - old, first_query + stop - old)
                    segments.append(Segment(queries, slice(first_key, first_key + stop), causal=number % 2 == 0))
            if row.past is not None:
                context.append(row.past)
                cached_stop = first_key + old
            context.append(np.full(new, NULL_PAGE))
            slot_mapping.append(first_key + old + np.arange(new))
            first_query, first_key = first_query + new, first_key + old + new

        def to_device(parts: Sequence[Integers]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(device)

        positions = to_device([row.positions for row in rows])
        stored = None if store_pages is None else to_device([store_pages])
        return cls(
            positions, segments, to_device(context), to_device(slot_mapping), pool, stored, cached_stop=cached_stop
        )


@dataclass(frozen=True)
class PagedBatch:
    """A decode batch: one new token for each sequence.

    All its tensors are on the device, so a CUDA graph can hold it.
    """

    positions: Tensor  # [tokens, axes]
    tables: BlockTables
    slot_mapping: Tensor  # for each token, the page to which its KV is written
    pool: Tensor
    seq_shard: SequenceShard = SequenceShard(0)


@dataclass(frozen=True)
class ChainedBatch:
    """Several batches that share one pass over the weights, such as prefills and a denoising step.

    In each layer they attend in order, so one may read the KV that an earlier one has just stored.
    """

    parts: Sequence[SpanBatch]
    seq_shard: SequenceShard = SequenceShard(0)

    @property
    def positions(self) -> Tensor:
        return torch.cat([part.positions for part in self.parts])


class AttentionSpan(NamedTuple):
    """A run of queries that all attend to one run of keys."""

    queries: slice
    keys: slice


@dataclass(frozen=True)
class RingBatch:
    """A `SpanBatch` as one rank of ring attention sees it: its own block of queries, and keys that arrive block by
    block.
    """

    positions: Tensor  # [tokens of the block, axes]
    slot_mapping: Tensor  # 0, 1, 2, ...: new KV goes into a buffer of its own
    block_spans: Sequence[list[AttentionSpan]]  # what the queries attend to in each rank's block
    past: Tensor  # the pages of all rows' cached keys
    past_spans: list[AttentionSpan]
    pool: Tensor | None
    store_pages: Tensor | None  # for all tokens
    seq_shard: SequenceShard

    @classmethod
    def of(cls, whole: SpanBatch, seq_shard: SequenceShard) -> "RingBatch":
        """Return this rank's view of the batch `whole`."""
        device, own_block = whole.slot_mapping.device, seq_shard.block(seq_shard.ring.rank)
        new = whole.slot_mapping.cpu().numpy()
        old = np.setdiff1d(np.arange(len(whole.context)), new)
        runs = []  # (first query, end of queries, first key, end of keys); each causal query is a run of its own
        for queries, keys, causal in whole.segments:
            start, stop = max(queries.start, own_block.start), min(queries.stop, own_block.stop)
            if causal:
                runs += [(at, at + 1, keys.start, keys.stop - (queries.stop - at - 1)) for at in range(start, stop)]
            elif start < stop:
                runs.append((start, stop, keys.start, keys.stop))

        def spans_into(keys: Integers) -> list[AttentionSpan]:
            """Return the spans into a buffer that holds only the context's keys with these indices."""
            found = [
                (slice(a - own_block.start, b - own_block.start), np.searchsorted(keys, seen).tolist())
                for a, b, *seen in runs
            ]
            return [AttentionSpan(queries, slice(first, stop)) for queries, (first, stop) in found if first < stop]

        slot_mapping = torch.arange(len(own_block), device=device)
        positions = whole.positions[(slot_mapping + own_block.start).clamp(max=seq_shard.tokens - 1)]
        blocks = [
            spans_into(new[block.start : block.stop]) for block in map(seq_shard.block, range(seq_shard.ring.size))
        ]
        past = whole.context[torch.from_numpy(old).to(device)]
        return cls(positions, slot_mapping, blocks, past, spans_into(old), whole.pool, whole.store_pages, seq_shard)


@dataclass(frozen=True)
class CutBatch:
    """A batch whose rows are cut into micro-batches. A `BlockStack` gives its blocks one part at a time."""

    parts: Sequence[SpanBatch | RingBatch]
    store_pages: None = None  # a pass that stores its KV is never cut

    @property
    def positions(self) -> Tensor:
        return torch.cat([part.positions for part in self.parts])

    @property
    def seq_shard(self) -> CutShard:
        shards = [part.seq_shard for part in self.parts]
        return CutShard(sum(shard.tokens for shard in shards), shards[0].sequence, parts=shards)


PassBatch = SpanBatch | RingBatch | CutBatch
Batch = PassBatch | PagedBatch | ChainedBatch


def shard_rows(
    rows: Sequence[Row],
    layout: Layout,
    device: torch.device,
    pool: Tensor | None = None,
    store_pages: Integers | None = None,
    has_experts: bool = False,
) -> PassBatch:
    """Build a batch whose tokens are split among the sequence-parallel ranks of `layout`, perhaps in micro-batches.

    `pool` holds the heads that this rank attends with.
    """
    policy = OverlapPolicy.of(layout, device, has_experts)

    def shard(rows: Sequence[Row]) -> SpanBatch | RingBatch:
        whole = SpanBatch.pack(rows, device, pool, store_pages)
        seq_shard = SequenceShard(len(whole.slot_mapping), layout.sequence, layout.ulysses, layout.ring, policy)
        return replace(whole, seq_shard=seq_shard) if seq_shard.ring.size == 1 else RingBatch.of(whole, seq_shard)

    parts = [rows] if store_pages is not None else _cut_rows(rows, layout, policy)
    return shard(rows) if len(parts) == 1 else CutBatch([shard(part) for part in parts])


def _cut_rows(rows: Sequence[Row], layout: Layout, policy: OverlapPolicy) -> list[Sequence[Row]]:
    """Return the rows of each micro-batch: one each for a pipeline, or else as near to half the tokens as possible."""
    if layout.pipeline.size > 1:
        return [[row] for row in rows]
    if len(rows) == 1:
        return [rows]
    *ends, total = accumulate(len(row.positions) for row in rows)
    smaller_parts = [min(end, total - end) for end in ends]
    if not policy.cuts_rows(max(smaller_parts) // layout.sequence.size):
        return [rows]
    cut = smaller_parts.index(max(smaller_parts)) + 1
    return [rows[:cut], rows[cut:]]
