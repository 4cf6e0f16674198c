"""Estimates of how long work takes, by which the scheduler shares time and sizes its batches.

They follow from the model's weights, the layout and the memory plan, on a nominal GPU. Only their ratios matter much.
Nothing is timed, because every rank must arrive at the same numbers.
"""

import math
from typing import NamedTuple

from diptych.engine.planning.loads import Load, denoiser_load, load_of
from diptych.engine.planning.memory_plan import MemoryPlan
from diptych.parallel import Layout
from diptych.parallel.world import World
from diptych.runtime.work import DECODE, DENOISE, PREFILL

# The nominal GPU, in units a nanosecond.
_FLOPS = 500_000  # in bfloat16
_MEMORY_BYTES = 2_500
_BUS_BYTES = 40

_SATURATING_TOKENS = 4608  # a rank's matmuls gain little from more
_MICRO_BATCHES_PER_RANK = 2  # with so many, a pipeline is busy for at least two thirds of a pass
_LEAST_COST = 100_000  # of any work: launching its kernels
_TIME_SLICE = 3 * 10**9


class Costs(NamedTuple):
    """Times in nanoseconds. The defaults are those of a model that is too small for its weights to matter."""

    decode_step: int = _LEAST_COST
    prefill_token: int = 1000
    denoise_token: int = 1000
    prefill_floor: int = _LEAST_COST  # the least time of a pass: that of reading, or streaming, its weights
    denoise_floor: int = _LEAST_COST
    time_slice: int = 0  # how long to stay with one phase, if switching to the other moves weights
    batch_tokens: int = _SATURATING_TOKENS  # images share a denoising pass up to this many tokens

    def of(self, work: str, tokens: int = 0) -> int:
        """Return the time of a piece of work. Encoders and VAEs count as a denoiser's pass over their `tokens`."""
        if work == DECODE:
            return self.decode_step
        if work == PREFILL:
            return max(tokens * self.prefill_token, self.prefill_floor if tokens else _LEAST_COST)
        return max(tokens * self.denoise_token, self.denoise_floor if work == DENOISE else _LEAST_COST)


def useful_pass_tokens(layout: Layout) -> int:
    """Return the tokens of a denoising pass beyond which further images gain little from sharing it."""
    tokens = _SATURATING_TOKENS * layout.sequence.size * layout.cfg.size
    if layout.pipeline.size == 1:
        return tokens
    return tokens * _MICRO_BATCHES_PER_RANK * layout.pipeline.size


def estimate_costs(plan: MemoryPlan, world: World) -> Costs:
    """Return the costs of the slowest rank."""
    model, layout = plan.model, plan.build_config.layout
    ar, denoiser = load_of([model.prefill_model]), denoiser_load(model)
    sharers = layout.sequence.size * layout.cfg.size

    def floor(load: Load, work: str) -> float:
        return max(load.bytes / _MEMORY_BYTES, plan.streamed_bytes.get(work, 0) / _BUS_BYTES, _LEAST_COST)

    from_host = plan.streamed_bytes.get(DECODE, 0) * ar.active_bytes / max(ar.bytes, 1)
    decode_step = max(ar.active_bytes / _MEMORY_BYTES + from_host / _BUS_BYTES, _LEAST_COST)
    times = {
        "decode_step": decode_step * layout.pipeline.size,  # it passes through the pipeline ranks in turn
        "prefill_token": ar.token_flops / _FLOPS * layout.pipeline.size,
        "denoise_token": denoiser.token_flops / _FLOPS / sharers,
        "prefill_floor": floor(ar, PREFILL),
        "denoise_floor": floor(denoiser, DENOISE),
    }
    slowest = world.all_reduce_max([max(math.ceil(time), 1) for time in times.values()])
    costs = Costs(**dict(zip(times, slowest, strict=True)))
    useful_tokens = useful_pass_tokens(layout)
    if plan.build_config.offloads:
        costs = costs._replace(time_slice=_TIME_SLICE)
        # While weights stream, further images are free until their arithmetic takes as long as the bus.
        useful_tokens = max(useful_tokens, costs.denoise_floor // costs.denoise_token)
    (most_tokens,) = world.all_reduce_min([plan.most_tokens])
    return costs._replace(batch_tokens=min(useful_tokens, most_tokens))
