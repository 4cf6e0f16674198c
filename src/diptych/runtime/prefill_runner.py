"""Runs `Prefill` work: reuses as much KV as it can, and computes the rest."""

from itertools import pairwise

import numpy as np

from diptych.kernels import GEMV_MAX_TOKENS
from diptych.kv.pool import Lease, PagePool
from diptych.kv.prefix_cache import PrefixCache
from diptych.layers.batch import Row, SpanBatch
from diptych.layers.lora import NO_LORA, LoRA
from diptych.runtime.job import Job
from diptych.runtime.model import ARModel, PrefillModel
from diptych.runtime.work import DeferredPrefill, Prefill


def prefill(
    work: Prefill, job: Job, network: PrefillModel, cache: PrefixCache, lora: LoRA
) -> tuple[DeferredPrefill | None, int]:
    """Make the work's lease hold the KV of its prefix. Return what was deferred, and the tokens computed now."""
    lease, prefix = work.lease, work.prefix
    candidates = _reuse_candidates(work, job, cache)
    job.prefills += 1

    matched = {origin: candidate.common_prefix_length(prefix.token_keys) for origin, candidate in candidates.items()}
    origin = max(matched, key=matched.__getitem__, default="phase")
    num_reused = matched.get(origin, 0)
    num_new = len(prefix.token_keys) - num_reused
    lease.fork(candidates.get(origin, lease), num_reused)
    job.timings[f"{origin}_reused_tokens"] += num_reused
    job.timings["reused_tokens"] += num_reused
    job.timings["prefill_tokens"] += num_new

    def publish() -> None:
        if work.sibling is None:
            cache.insert(lease, job.cache_salt, prefix.public_length, job.lora_key)

    if num_new:
        cache.make_room(num_new)
        embeddings, storage = prefix.embed(lora), lease.pool.storage
        stops = [stop for _, stop in prefix.spans[:-1] if work.chunked and stop > num_reused]
        for start, stop in pairwise([num_reused, *stops, len(prefix.token_keys)]):
            spans = [span for span in prefix.spans if span[0] < stop]
            row = Row(prefix.positions[start:stop], spans, lease.pages)
            batch = SpanBatch.pack([row], storage.device, storage, store_pages=lease.grow(stop - start))
            if work.deferred:
                lease.commit(prefix.token_keys[start:])  # already now, so that the job's other branch can fork it
                return DeferredPrefill(embeddings[start:], batch, publish), 0
            network(embeddings[start:stop], batch, lora)  # each attention layer writes the new KV into its pages
            lease.commit(prefix.token_keys[start:stop])
    publish()
    return None, num_new


def _reuse_candidates(work: Prefill, job: Job, cache: PrefixCache) -> dict[str, Lease]:
    """Return the leases that the prefill may fork, each under the name that the job's timings give its origin."""
    if job.kv_reuse and work.sibling is not None:
        # The cache may hold another copy of the branches' common prefix, and the job has reserved pages for only one.
        return {"branch": work.sibling}
    cached = cache.longest_match(work.prefix.token_keys, job.cache_salt, job.lora_key)
    if job.kv_reuse:
        return {"phase": work.lease, "cache": cached}
    if job.prefills:  # the cache would give the job its own earlier KV, which `kv_reuse=False` rules out
        return {}
    return {"cache": cached}


def warm_up(ar_model: ARModel, pool: PagePool) -> None:
    """Compile the kernels for prompts at start-up, so that the first prompt of a length does not stall the loop."""
    for tokens in (32, 64, GEMV_MAX_TOKENS, GEMV_MAX_TOKENS + 1):  # each of the GEMV's tiles, and the GEMM
        row = Row(np.zeros((tokens, ar_model.position_axes), np.int64))
        # Passing the pool selects the kernels of a real prefill. The batch names no pages, so nothing is written to it.
        batch = SpanBatch.pack([row], pool.storage.device, pool.storage)
        ar_model(ar_model.embed(batch.slot_mapping), batch, NO_LORA)  # any ids will do
