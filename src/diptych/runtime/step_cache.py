"""Skipping the blocks of a network on some denoising steps. A cache belongs to one picture of one request."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from diptych.config.step_cache import ResidualConfig, TaylorConfig
from diptych.layers.build_config import BuildConfig
from diptych.layers.sequence_parallel import SequenceShard
from diptych.parallel import Group

_LOW_BAND = 0.1  # of the highest frequency


class TaylorCache:
    """Extrapolates the blocks' output from its finite differences over the steps that were computed."""

    def __init__(self, settings: TaylorConfig, steps: int, on_skip: Callable[[], None]) -> None:
        self._settings, self._on_skip = settings, on_skip
        self._first = settings.first_enhance_steps if settings.enable_first_enhance else 1
        self._last = steps - settings.tailing_enhance_steps * settings.enable_tailing_enhance
        self._step, self._computed = -1, 0
        self._differences: list[Tensor] = []

    def __call__(self, compute: Callable[[], Tensor]) -> Tensor:
        """Once a step. `compute` gives `[branches, tokens, width]`."""
        self._step += 1
        gap = self._step - self._computed
        if self._first <= self._step < self._last and gap < self._settings.interval:
            self._on_skip()
            return self._extrapolate(gap)
        hidden, self._computed = compute(), self._step
        if self._step >= self._first - 1:
            new = [hidden.float()]
            for old in self._differences[: max(self._settings.orders)]:
                new.append((new[-1] - old) / gap)
            self._differences, self._dtype = new, hidden.dtype
        return hidden

    def _extrapolate(self, gap: int) -> Tensor:
        """Each band of frequencies along the tokens has its own order. A term that both have needs no FFT."""
        (low, high), total = self._settings.orders, self._differences[0].clone()
        for order, term in enumerate(self._differences[1:], 1):
            if order > min(low, high):
                frequencies = torch.fft.rfftfreq(term.shape[1], device=term.device)[:, None]
                kept = (frequencies <= _LOW_BAND * frequencies.max()) == (low > high)
                term = torch.fft.irfft(torch.fft.rfft(term, dim=1) * kept, term.shape[1], 1)
            total.add_(term, alpha=gap**order / math.factorial(order))
        return total.to(self._dtype)


class ResidualCache:
    """If the first block adds nearly what it did at the last full step, the others are taken to do so too."""

    def __init__(self, settings: ResidualConfig, branches: Group, on_skip: Callable[[], None]) -> None:
        self._settings, self._branches, self._on_skip = settings, branches, on_skip
        self._steps = self._skipped = self._in_a_row = 0
        self._added: tuple[Tensor, Tensor] | None = None  # by the first block, and by the others

    def through(
        self, blocks: Iterable[nn.Module], x: Tensor, arguments: tuple[Any, ...], seq_shard: SequenceShard
    ) -> Tensor:
        first, *others = blocks
        after = first(x, *arguments)
        added, self._steps = after - x, self._steps + 1
        if self._added is not None and self._may_skip() and self._is_near(added, self._added[0], seq_shard):
            self._skipped, self._in_a_row = self._skipped + 1, self._in_a_row + 1
            self._on_skip()
            return after + self._added[1]
        x = run_blocks(others, after, arguments, None, seq_shard)
        self._added, self._in_a_row = (added, x - after), 0
        return x

    def forget(self) -> None:
        """For when the branches change: the next step is computed, and the limits still count all steps."""
        self._added = None

    def _may_skip(self) -> bool:
        settings = self._settings
        spent = self._skipped == settings.max_cached_steps or self._in_a_row == settings.max_continuous_cached_steps
        return self._steps > settings.max_warmup_steps and not spent

    def _is_near(self, new: Tensor, old: Tensor, seq_shard: SequenceShard) -> bool:
        """Over all tokens of all branches, so that every rank and every layout decides alike."""
        own = max(seq_shard.tokens - seq_shard.sequence.rank * seq_shard.share, 0)  # without the filling
        sums = torch.stack([part[:own].abs().sum(dtype=torch.float32) for part in (new - old, old)])
        change, size = self._branches.all_reduce(seq_shard.sequence.all_reduce(sums)).tolist()
        return change < self._settings.threshold * size


StepCache = TaylorCache | ResidualCache


def open_cache(build_config: BuildConfig, steps: int, timings: dict[str, float]) -> StepCache | None:
    def count() -> None:
        timings["cached_steps"] += 1

    if build_config.step_cache is None:
        return None
    timings.setdefault("cached_steps", 0)
    if isinstance(build_config.step_cache, TaylorConfig):
        return TaylorCache(build_config.step_cache, steps, count)
    return ResidualCache(build_config.step_cache, build_config.layout.cfg, count)


def cache_bytes(build_config: BuildConfig, tokens: int, width: int) -> int:
    return 0 if build_config.step_cache is None else 2 * build_config.step_cache.tensors * tokens * width


def run_blocks(
    blocks: Iterable[nn.Module],
    x: Tensor,
    arguments: tuple[Any, ...],
    cache: StepCache | None,
    seq_shard: SequenceShard,
) -> Tensor:
    if isinstance(cache, ResidualCache):
        return cache.through(blocks, x, arguments, seq_shard)
    for block in blocks:
        x = block(x, *arguments)
    return x
