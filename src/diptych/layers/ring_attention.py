"""Ring attention: queries stay, and each block of keys and values visits every rank."""

import torch
from torch import Tensor

from diptych.kernels import Kernels
from diptych.layers.batch import AttentionSpan, RingBatch


def attend_in_ring(kernels: Kernels, q: Tensor, kv: Tensor, batch: RingBatch, layer: int) -> Tensor:
    """`q` and `kv` are those of this rank's block. The next block travels while this one is attended to."""
    ring, pool = batch.seq_shard.ring, None if batch.pool is None else batch.pool[layer]
    total = torch.zeros_like(q, dtype=torch.float32)
    weight = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)

    def merge(keys: Tensor, sights: list[AttentionSpan]) -> None:
        for queries, seen in sights:
            mixed, own = kernels.attend_part(q[queries], keys[seen])
            weight[queries] = both = torch.logaddexp(weight[queries], own)
            total[queries].lerp_(mixed.float(), (own - both).exp()[..., None])

    for step in range(ring.size):
        number, arriving = (ring.rank - step) % ring.size, ring.ring_shift(kv) if step < ring.size - 1 else None
        if step == 0 and pool is not None:
            merge(pool.index_select(0, batch.past), batch.past_spans)
        merge(kv, batch.sights[number])
        if pool is not None and batch.store is not None:
            pages = batch.store[batch.seq_shard.block(number).start :][: len(kv)]
            pool[pages] = kv[: len(pages)]
        kv = kv if arriving is None else arriving()
    return total.to(q.dtype)
