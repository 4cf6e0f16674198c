"""Ring attention: each rank keeps its queries, and each block of keys and values visits every rank."""

import torch
from torch import Tensor

from diptych.kernels import Kernels
from diptych.layers.batch import AttentionSpan, RingBatch


def attend_in_ring(kernels: Kernels, q: Tensor, kv: Tensor, batch: RingBatch, layer: int) -> Tensor:
    """Attend with this rank's block `q` to all ranks' blocks `kv`.

    The next block travels while the current one is used.
    """
    ring, pool = batch.seq_shard.ring, None if batch.pool is None else batch.pool[layer]
    total = torch.zeros_like(q, dtype=torch.float32)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)

    def merge(keys: Tensor, spans: list[AttentionSpan]) -> None:
        for queries, seen in spans:
            partial, partial_lse = kernels.attend_with_lse(q[queries], keys[seen])
            lse[queries] = merged_lse = torch.logaddexp(lse[queries], partial_lse)
            total[queries].lerp_(partial.float(), (partial_lse - merged_lse).exp()[..., None])

    for step in range(ring.size):
        number, arriving = (ring.rank - step) % ring.size, ring.ring_shift(kv) if step < ring.size - 1 else None
        if step == 0 and pool is not None:
            merge(pool.index_select(0, batch.past), batch.past_spans)
        merge(kv, batch.block_spans[number])
        if pool is not None and batch.store_pages is not None:
            pages = batch.store_pages[batch.seq_shard.block(number).start :][: len(kv)]
            pool[pages] = kv[: len(pages)]
        kv = kv if arriving is None else arriving()
    return total.to(q.dtype)
