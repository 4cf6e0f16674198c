"""Step caches, which skip a network's blocks on some denoising steps. Each image of a request has its own cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from diptych.config.step_cache import ResidualConfig, TaylorConfig
from diptych.layers.block_stack import RunBlocks
from diptych.layers.build_config import BuildConfig
from diptych.layers.sequence_parallel import SequenceShard
from diptych.parallel import Group
from diptych.runtime.job import Job

_LOW_BAND = 0.1  # where the low band ends, as a fraction of the highest frequency


class TaylorCache:
    """Predicts the blocks' output with a Taylor series, as TaylorSeer does.

    The derivatives are finite differences over the steps that were computed.
    """

    def __init__(self, config: TaylorConfig, steps: int, on_skip: Callable[[], None]) -> None:
        self._config, self._on_skip = config, on_skip
        self._first_skippable = config.first_enhance_steps if config.enable_first_enhance else 1
        self._end_skippable = steps - config.tailing_enhance_steps if config.enable_tailing_enhance else steps
        self._step, self._last_computed = -1, 0
        self._differences: list[Tensor] = []  # of order 0, 1, 2 and so on

    def __call__(self, compute: Callable[[], Tensor]) -> Tensor:
        """Return this step's hidden states, `[branches, tokens, width]`, from `compute` or by extrapolation.

        It must be called exactly once in each step.
        """
        self._step += 1
        gap = self._step - self._last_computed
        may_skip = self._first_skippable <= self._step < self._end_skippable and gap < self._config.interval
        if may_skip and self._differences:
            self._on_skip()
            return self._extrapolate(gap)
        hidden = compute()
        self._last_computed = self._step
        if self._step >= self._first_skippable - 1:
            new = [hidden.float()]
            for old in self._differences[: max(self._config.orders)]:
                new.append((new[-1] - old) / gap)
            self._differences, self._dtype = new, hidden.dtype
        return hidden

    def run(self, run_blocks: RunBlocks, x: Tensor, seq_shard: SequenceShard) -> Tensor:
        """Run all blocks. The network calls this cache around its whole pass."""
        return run_blocks(x, slice(None))

    def drop_unconditional_branch(self) -> None:
        """Start the series again from the next step, which is computed in full, because guidance has ended."""
        self._differences = []

    def _extrapolate(self, gap: int) -> Tensor:
        """Sum the series for `gap` steps after the last computed one.

        The low and the high frequencies along the tokens each have their own order. A term that both bands include
        needs no FFT.
        """
        low, high = self._config.orders
        total = self._differences[0].clone()
        for order, term in enumerate(self._differences[1:], 1):
            if order > min(low, high):
                frequencies = torch.fft.rfftfreq(term.shape[1], device=term.device)[:, None]
                is_low = frequencies <= _LOW_BAND * frequencies.max()
                band = is_low == (low > high)  # the one with the higher order
                term = torch.fft.irfft(torch.fft.rfft(term, dim=1) * band, term.shape[1], 1)
            total.add_(term, alpha=gap**order / math.factorial(order))
        return total.to(self._dtype)


class ResidualCache:
    """A first-block cache, which decides from the first block's residual whether to skip the others.

    If that residual is close to the one at the last fully computed step, the other blocks' residual is reused.
    """

    def __init__(
        self,
        config: ResidualConfig,
        cfg_group: Group,
        on_skip: Callable[[], None],
        on_all_ranks: Callable[[bool], bool],
    ) -> None:
        self._config, self._cfg_group, self._on_skip, self._on_all_ranks = config, cfg_group, on_skip, on_all_ranks
        self._steps = self._skipped = self._consecutive_skips = 0
        self._residuals: tuple[Tensor, Tensor] | None = None  # of the first block, and of the others together

    def run(self, run_blocks: RunBlocks, x: Tensor, seq_shard: SequenceShard) -> Tensor:
        """Run the first block, and the others unless they can be skipped."""
        hidden = run_blocks(x, slice(1))
        residual = hidden - x
        self._steps += 1
        if (
            self._residuals is not None
            and self._may_skip()
            and self._is_similar(residual, self._residuals[0], seq_shard)
        ):
            self._skipped += 1
            self._consecutive_skips += 1
            self._on_skip()
            return hidden + self._residuals[1]
        x = run_blocks(hidden, slice(1, None))
        self._residuals, self._consecutive_skips = (residual, x - hidden), 0
        return x

    def drop_unconditional_branch(self) -> None:
        """Make the next step run all blocks, because guidance has ended. The limits keep counting."""
        self._residuals = None

    def _may_skip(self) -> bool:
        config = self._config
        return (
            self._steps > config.max_warmup_steps
            and self._skipped != config.max_cached_steps  # a limit of -1 is never reached
            and self._consecutive_skips != config.max_continuous_cached_steps
        )

    def _is_similar(self, new: Tensor, old: Tensor, seq_shard: SequenceShard) -> bool:
        """Return whether the relative L1 distance is below the threshold.

        It is summed over all tokens of all branches, so that every layout decides alike.
        """
        unpadded = max(seq_shard.tokens - seq_shard.sequence.rank * seq_shard.local_tokens, 0)
        sums = torch.stack([values[:unpadded].abs().sum(dtype=torch.float32) for values in (new - old, old)])
        distance, norm = self._cfg_group.all_reduce(seq_shard.sequence.all_reduce(sums)).tolist()
        return self._on_all_ranks(distance < self._config.threshold * norm)


StepCache = TaylorCache | ResidualCache


def make_step_cache(build_config: BuildConfig, job: Job, steps: int) -> StepCache | None:
    """Return a new cache for one image, or None if step caching is off. It counts its skips in the job's timings."""

    def count_skip() -> None:
        job.timings["cached_steps"] += 1

    if build_config.step_cache is None:
        return None
    job.timings.setdefault("cached_steps", 0)
    if isinstance(build_config.step_cache, TaylorConfig):
        return TaylorCache(build_config.step_cache, steps, count_skip)
    return ResidualCache(build_config.step_cache, build_config.layout.cfg, count_skip, job.on_all_ranks)


def step_cache_bytes(build_config: BuildConfig, tokens: int, width: int) -> int:
    """Return the device memory that a cache holds between steps, for hidden states of `[tokens, width]`."""
    return 0 if build_config.step_cache is None else 2 * build_config.step_cache.tensors * tokens * width
