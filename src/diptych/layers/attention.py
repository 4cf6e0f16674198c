"""The lower level of attention, as in vLLM. `self_attention.py` adds a model's projections and norms to it."""

import functools

import torch
from torch import Tensor

from diptych.kernels.attention import HeadNorm, RopeAngles
from diptych.layers.batch import AttentionSpan, Batch, ChainedBatch, CutBatch, PagedBatch, RingBatch, SpanBatch
from diptych.layers.build_config import BuildConfig
from diptych.layers.lanes import ALONE
from diptych.layers.sequence_parallel import join_columns, pad_rows


class Attention:
    """Attends with queries, keys and values. It owns the KV cache, sequence parallelism and the backend.

    It has no weights. `layer` is its index in the KV pool, and `kv_heads` counts those of this tensor-parallel rank.
    """

    def __init__(self, layer: int, kv_heads: int, build_config: BuildConfig) -> None:
        self.layer, self.kv_heads = layer, kv_heads
        self.kernels, self.backend = build_config.kernels, build_config.kernels.attention_backend

    def __call__(self, qkv: Tensor, norm: HeadNorm, rotation: RopeAngles, batch: Batch) -> Tensor:
        """Write the new tokens' KV where `batch` says, and return their attention as `[tokens, heads * head_dim]`.

        A row of `qkv` holds, for each KV head in turn, its query heads, its key and its value. `norm` and `rotation`
        are applied here, because one kernel does that and writes the KV.
        """
        if isinstance(batch, ChainedBatch | CutBatch):  # the latter arrives whole only from outside a `BlockStack`
            lengths = [len(part.positions) for part in batch.parts]
            tokens = [part.seq_shard.local_tokens for part in batch.parts] if isinstance(batch, CutBatch) else lengths
            parts = zip(batch.parts, qkv.split(tokens), *(x.split(lengths) for x in rotation), strict=True)
            return torch.cat([self(own, norm, RopeAngles(cos, sin), part) for part, own, cos, sin in parts])

        if isinstance(batch, PagedBatch):  # decode: KV goes straight into the pool
            pool = batch.pool[self.layer]
            q = self.kernels.rope_and_cache(qkv, rotation, norm, pool, batch.slot_mapping)
            return self.kernels.attend_paged(q, pool, batch.tables).flatten(1)

        attend = functools.partial(self._attend_to_pass, norm=norm, rotation=rotation, batch=batch)
        return batch.seq_shard.lane.jointly(attend, qkv) if batch.seq_shard.is_half else attend(qkv)

    def _attend_to_pass(
        self, qkv: Tensor, norm: HeadNorm, rotation: RopeAngles, batch: SpanBatch | RingBatch
    ) -> Tensor:
        """Attend with this rank's tokens. Any padding that tensor-parallel ranks have added to them gets zeros."""
        shard = batch.seq_shard
        if shard.ulysses.size == 1:
            return pad_rows(self._attend_with_heads(qkv, norm, rotation, batch, range(self.kv_heads)), len(qkv))

        # Ulysses. If there are two chunks of heads, the second arrives, and the first leaves, while the other attends.
        by_head = qkv[: shard.local_tokens].unflatten(1, (self.kv_heads, -1))
        queries_per_kv_head = by_head.shape[2] // (2 * rotation.cos.shape[1]) - 2
        chunks = shard.head_chunks(self.kv_heads, 2 if self._cuts_heads(queries_per_kv_head, batch) else 1)
        arriving = [shard.start_to_heads(by_head, chunk) for chunk in chunks]
        shard.lane.pass_turn()
        leaving, heads = [], range(0)
        for chunk, wait in zip(chunks, arriving, strict=True):
            heads = range(heads.stop, heads.stop + len(chunk[shard.ulysses.rank]))
            leaving.append(shard.start_to_tokens(self._attend_with_heads(wait(), norm, rotation, batch, heads), chunk))
        shard.lane.pass_turn()
        by_rank = zip(*(wait() for wait in leaving), strict=True)
        return join_columns([columns for own in by_rank for columns in own], len(qkv))

    def _cuts_heads(self, queries_per_kv_head: int, batch: SpanBatch | RingBatch) -> bool:
        shard = batch.seq_shard
        if shard.lane is not ALONE and not shard.is_half:  # the other micro-batch's arithmetic hides the exchanges
            return False
        smallest_chunk = self.kv_heads // shard.ulysses.size // 2
        queries = len(batch.positions) * smallest_chunk * queries_per_kv_head
        return shard.policy.cuts_heads(queries, has_cached_kv=batch.pool is not None)

    def _attend_with_heads(
        self, qkv: Tensor, norm: HeadNorm, rotation: RopeAngles, batch: SpanBatch | RingBatch, heads: range
    ) -> Tensor:
        """Attend with some of the KV heads that this rank's pool holds. `qkv` has only those."""
        qkv = qkv[: len(batch.positions)]
        pool = None if batch.pool is None else batch.pool[self.layer, :, :, heads.start : heads.stop]
        if isinstance(batch, SpanBatch):
            return self._attend_to_spans(qkv, norm, rotation, batch, pool, len(heads)).flatten(1)
        block = qkv.new_empty(len(qkv), 2, len(heads), 2 * rotation.cos.shape[1])  # ring attention sends the KV on
        q = self.kernels.rope_and_cache(qkv, rotation, norm, block, batch.slot_mapping)
        return self._attend_in_ring(q, block, batch, pool).flatten(1)

    def _attend_to_spans(
        self, qkv: Tensor, norm: HeadNorm, rotation: RopeAngles, batch: SpanBatch, pool: Tensor | None, kv_heads: int
    ) -> Tensor:
        """Run the attention of a prefill or of a denoising step."""
        if pool is None:  # the tokens see only each other, so their KV need not be copied
            if self.backend.fuses_rope(2 * rotation.cos.shape[1], batch.segments):
                return self.backend.rope_and_attend(qkv, rotation, norm, kv_heads, batch.segments)
            q, context = self.kernels.rope(qkv, rotation, norm, kv_heads)
            return self.backend.attend(q, context, batch.segments)
        cached = slice(batch.cached_stop)
        context = pool.new_empty(len(batch.context), *pool.shape[1:])  # new KV goes beside the cached KV
        torch.index_select(pool, 0, batch.context[cached], out=context[cached])
        q = self.kernels.rope_and_cache(qkv, rotation, norm, context, batch.slot_mapping)
        if batch.store_pages is None:
            return self.backend.attend(q, context, batch.segments)
        # Only a prefill keeps its KV. Decoding may read that, so it is never approximated.
        pool[batch.store_pages] = context[batch.slot_mapping]
        return self.backend.exact.attend(q, context, batch.segments)

    def _attend_in_ring(self, q: Tensor, kv: Tensor, batch: RingBatch, pool: Tensor | None) -> Tensor:
        """Run ring attention: this rank keeps its block `q`, and each block `kv` visits every rank.

        The next block travels while the current one is used.
        """
        ring = batch.seq_shard.ring
        total = torch.zeros_like(q, dtype=torch.float32)
        lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)

        def merge(keys: Tensor, spans: list[AttentionSpan]) -> None:
            for queries, seen in spans:
                partial, partial_lse = self.backend.exact.attend_with_lse(q[queries], keys[seen])
                lse[queries] = merged_lse = torch.logaddexp(lse[queries], partial_lse)
                total[queries].lerp_(partial.float(), (partial_lse - merged_lse).exp()[..., None])

        for step in range(ring.size):
            number = (ring.rank - step) % ring.size
            arriving = ring.ring_shift(kv) if step < ring.size - 1 else None
            if step == 0 and pool is not None:
                merge(pool.index_select(0, batch.past), batch.past_spans)
            merge(kv, batch.block_spans[number])
            if pool is not None and batch.store_pages is not None:
                pages = batch.store_pages[batch.seq_shard.block(number).start :][: len(kv)]
                pool[pages] = kv[: len(pages)]
            kv = kv if arriving is None else arriving()
        return total.to(q.dtype)
