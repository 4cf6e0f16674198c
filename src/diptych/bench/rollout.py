"""Times a rollout, with its trajectory and log-probabilities, against the same request without them."""

import statistics
import time
from collections.abc import Iterator, Sequence

from diptych.bench.figures import Figure
from diptych.engine.core import EngineCore
from diptych.request import Request


def time_rollouts(engine: EngineCore, requests: Sequence[Request]) -> Iterator[Figure]:
    """Run each request plainly and as a rollout, in turn. The first only warms up, so give at least two."""
    rollout = {"sampler": "sde", "return_trajectory": True, "logprobs": engine.family.has_ar_phase}

    def seconds(request: Request, salt: str) -> float:
        began = time.perf_counter()
        engine.generate(request.model_copy(update={"cache_salt": salt}))
        return time.perf_counter() - began

    pairs = [(seconds(each, "plain"), seconds(each.model_copy(update=rollout), "rollout")) for each in requests]
    plain, rollouts = map(list, zip(*pairs[1:], strict=True))
    yield Figure("plain request", "s", plain)
    yield Figure("rollout", "s", rollouts)
    yield Figure("rollout over a plain request", "times", [statistics.median(rollouts) / statistics.median(plain)])
