"""Executes `Prefill`."""

import numpy as np
import torch

from diptych.kernels import MANY_TOKENS
from diptych.kv.pool import Lease
from diptych.kv.prefix_cache import PrefixCache
from diptych.layers.batch import Row, SpanBatch
from diptych.runtime.job import Job
from diptych.runtime.model import Transformer
from diptych.runtime.work import Prefill


def prefill(work: Prefill, job: Job, transformer: Transformer, cache: PrefixCache) -> int:
    """Return how many tokens had to be computed."""
    lease, prefix = work.lease, work.prefix
    sources: dict[str, Lease] = {}
    shared = PrefixCache(lease.pool, 0) if job.lora else cache  # an adapter's keys are its request's alone
    if job.kv_reuse and work.sibling is not None:
        # Not the cache: it may hold another copy of their common start, and the job has reserved only one.
        sources["branch"] = work.sibling
    elif job.kv_reuse:
        sources |= {"phase": lease, "cache": shared.nearest(prefix.token_keys)}
    elif not job.prefills:  # later ones would find this job's own first prefix there
        sources["cache"] = shared.nearest(prefix.token_keys)
    job.prefills += 1

    held = {name: source.common(prefix.token_keys) for name, source in sources.items()}
    best = max(held, key=held.__getitem__, default="phase")
    start = held.get(best, 0)
    lease.fork(sources.get(best, lease), start)
    count = len(prefix.token_keys) - start
    job.timings[f"{best}_reused_tokens"] += start
    job.timings["reused_tokens"] += start
    job.timings["prefill_tokens"] += count

    if count:
        row = Row(prefix.positions[start:], prefix.spans, lease.pages)
        cache.make_room(count)
        storage = lease.pool.storage
        transformer(prefix.embed()[start:], SpanBatch.pack([row], storage.device, storage, lease.grow(count)))
        lease.commit(prefix.token_keys[start:])
    if work.sibling is None:
        shared.remember(lease)
    return count


def warm_up(transformer: Transformer, device: torch.device) -> None:
    """Compile the kernels of long prompts, so that the first to follow short ones does not hold up the loop."""
    batch = SpanBatch.pack([Row(np.zeros((MANY_TOKENS, transformer.axes), np.int64))], device)
    transformer(transformer.embed(batch.slot_mapping), batch)
