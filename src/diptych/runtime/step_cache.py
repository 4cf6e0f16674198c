"""The step cache, which forecasts a tensor on some denoising steps instead of computing it.

A `StepCache` is a `Schedule`, which says when to forecast, and a `Predictor`, which says how. It has four uses:

    setting     tensor                                     predictor
    spectrum    the velocities                             `ChebyshevFit`
    taylor      the hidden states before an image head     `TaylorSeries`
    residual    what the blocks after the first one add    `LastValue`
    cfg_gate    the difference between guidance branches   `LastValue`

The first and the last stand outside the network, which therefore runs as it does without a cache, or not at all.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from diptych.config.step_cache import Schedule, SpectrumConfig, StepCacheConfig, TaylorConfig
from diptych.layers.block_stack import RunBlocks
from diptych.layers.sequence_parallel import SequenceShard
from diptych.parallel import Group
from diptych.runtime.job import Job
from diptych.runtime.predictors import ChebyshevFit, LastValue, Predictor, TaylorSeries
from diptych.runtime.work import Denoise, Steps


class StepCache:
    """Follows one tensor through the steps. Its owner sets `step` before each of them."""

    def __init__(self, schedule: Schedule, make_predictor: Callable[[], Predictor]) -> None:
        self._schedule, self._make_predictor = schedule, make_predictor
        self._predictor: Predictor | None = None
        self.step = self.skipped = self._last_computed = 0

    def is_due(self) -> bool:
        """Return whether this step must be computed."""
        distance = self.step - self._last_computed
        return self._predictor is None or not self._schedule.may_skip(self.step, distance, self.skipped)

    def record(self, value: Tensor) -> Tensor:
        """Take this step's computed value, and return it."""
        self._predictor = self._predictor or self._make_predictor()
        self._predictor.record(self.step, value)
        self._last_computed = self.step
        return value

    def forecast(self) -> Tensor:
        """Skip this step, which is not due, and return the predictor's value for it."""
        assert self._predictor is not None
        self.skipped += 1
        return self._predictor.forecast(self.step)

    def restart(self) -> None:
        """Forget the values, because the tensor's shape changes. The schedule's limits keep counting."""
        self._predictor = None

    def __call__(self, compute: Callable[[], Tensor]) -> Tensor:
        """Return this step's value, from `compute` or from the predictor."""
        return self.record(compute()) if self.is_due() else self.forecast()

    def run(self, run_blocks: RunBlocks, x: Tensor, seq_shard: SequenceShard) -> Tensor:
        """Run a `BlockStack`. A cache with a fixed schedule decides before the pass, so all blocks run."""
        return run_blocks(x, slice(None))


class FirstBlockCache(StepCache):
    """The residual cache, which skips only if the first block adds nearly what it did at the last computed step."""

    def __init__(self, schedule: Schedule, threshold: float, cfg_group: Group, job: Job) -> None:
        super().__init__(schedule, LastValue)
        self._threshold, self._cfg_group, self._job = threshold, cfg_group, job

    def run(self, run_blocks: RunBlocks, x: Tensor, seq_shard: SequenceShard) -> Tensor:
        """Run the first block, and the others unless they can be skipped."""
        hidden = run_blocks(x, slice(1))
        first_residual = hidden - x
        if not self.is_due() and self._is_similar(first_residual, self._first_residual, seq_shard):
            return hidden + self.forecast()
        output = run_blocks(hidden, slice(1, None))
        self._first_residual: Tensor = first_residual
        self.record(output - hidden)
        return output

    def _is_similar(self, new: Tensor, old: Tensor, seq_shard: SequenceShard) -> bool:
        """Return whether the relative L1 distance is below the threshold.

        It is summed over all tokens of all branches, so that every layout decides alike.
        """
        by_token = torch.stack([values.abs().sum(1, dtype=torch.float32) for values in (new - old, old)], 1)
        distance, norm = self._cfg_group.all_reduce(seq_shard.all_gather(by_token).sum(0)).tolist()
        return self._job.on_all_ranks(distance < self._threshold * norm)


MakePass = Callable[[int, StepCache | None], Denoise]
"""Returns a step's work, given how many guidance branches run and the cache that the network is to apply."""


class CachedSteps:
    """Gets the velocities of a group of images at each step, with as few passes as the cache's settings allow."""

    def __init__(self, config: StepCacheConfig, steps: int, branches: int, cfg_group: Group, job: Job) -> None:
        """`branches` is the number of guidance branches at the first step."""
        schedule = config.schedule(steps)
        if isinstance(config, SpectrumConfig):
            fit = functools.partial(ChebyshevFit, steps, config.degree, config.ridge, config.blend)
            self._cache = StepCache(schedule, fit)
        elif isinstance(config, TaylorConfig):
            series = functools.partial(TaylorSeries, config.orders, first_step=schedule.warmup - 1)
            self._cache = StepCache(schedule, series)
        else:
            self._cache = FirstBlockCache(schedule, config.threshold, cfg_group, job)
        self._difference = StepCache(config.guidance_schedule(steps), LastValue)
        self._in_network, self._all_branches, self._running_branches = config.in_network, branches, branches
        self.ran_pass = False  # at the latest step

    def velocities(self, step: int, branches: int, make_pass: MakePass) -> Steps[Tensor]:
        """Return `[images, branches, C, H, W]`. `branches` falls to 1 where guidance ends."""
        self._cache.step = self._difference.step = step
        self.ran_pass = self._in_network or self._cache.is_due()
        if not self.ran_pass:
            return self._cache.forecast()[:, :branches]
        velocities = yield from self._run_pass(branches, make_pass)
        if not self._in_network:  # its shape stays when guidance ends, so that the conditional branch keeps its history
            self._cache.record(velocities.expand(-1, self._all_branches, -1, -1, -1))
        return velocities

    def counts(self) -> dict[str, int]:
        """Return what each image has skipped, by the names in `Result.timings`."""
        return {"cached_steps": self._cache.skipped, "cached_guidance_steps": self._difference.skipped}

    def _run_pass(self, branches: int, make_pass: MakePass) -> Steps[Tensor]:
        """Run the network, without the unconditional branch if the difference between the branches is reused."""
        running = branches if self._difference.is_due() else 1
        if self._in_network and running != self._running_branches:
            self._cache.restart()
        self._running_branches = running
        outcome: Sequence[Tensor] = yield make_pass(running, self._cache if self._in_network else None)
        velocities = torch.stack(list(outcome)).float()
        if running < branches:
            return torch.cat([velocities, velocities - self._difference.forecast()], 1)
        if branches == 2:
            self._difference.record(velocities[:, :1] - velocities[:, 1:])
        return velocities
