"""Chooses the window of speculative decoding, which is how many guesses a pass verifies for each sequence.

The choice rests on counts of accepted guesses and on nominal costs. Nothing is timed, so every rank chooses alike.
A request takes no counts from earlier ones, so when it runs alone, it gets the same windows and rounding every time.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from diptych.config.options import MAX_SPECULATIVE_TOKENS
from diptych.layers.moe import MoE
from diptych.runtime.model import ARModel

MAX_ROWS = MAX_SPECULATIVE_TOKENS + 1  # guesses fill a pass up to so many rows, which bounds the sampler's memory

_WINDOWS = (1, 3, 7, 15)  # the adaptive ones; they are few, because each has a CUDA graph
_MAX_ADAPTIVE_ROWS = 16
_ROW_COST, _PLAIN_ROW_COST = 0.012, 0.15  # of each further row as a share of a pass, with and without tuned kernels
_LEAST_SPEEDUP = 1.02

# The first few passes of each period assume a rate of acceptance that pays, so that speculation is tried again.
_TRIAL_PASSES, _TRIAL_PERIOD, _TRIAL_GAIN = 10, 128, 0.1
_DECAY = 0.97  # of earlier passes' weight, at each pass with guesses


def _growth(window: int) -> float:
    """Return how many times more guesses a window is assumed to accept than a window of one.

    Even a window that is seldom used up gains from its size, since a guess is refined more often before it is judged.
    """
    return math.log2(window + 1)


@dataclass
class Acceptance:
    """Averages one sequence's accepted guesses. Recent passes count most, since parts of an image differ."""

    total: float = 0.0
    weight: float = 0.0

    def observe(self, accepted: int, window: int) -> None:
        self.total = _DECAY * self.total + accepted / _growth(window)
        self.weight = _DECAY * self.weight + 1

    @property
    def rate(self) -> float:
        """The guesses that a pass accepts, scaled to a window of one."""
        return self.total / self.weight if self.weight else 0.0


@dataclass(frozen=True)
class WindowPolicy:
    """Gives each pass its window: the `fixed` one, or with None the one that promises the most tokens a second."""

    fixed: int | None
    row_cost: float = _ROW_COST

    @classmethod
    def of(cls, ar_model: ARModel, num_speculative_tokens: int | None) -> "WindowPolicy":
        """By default a mixture of experts does not speculate, because each row reads experts of its own."""
        has_experts = isinstance(ar_model, nn.Module) and any(isinstance(each, MoE) for each in ar_model.modules())
        if num_speculative_tokens is None and has_experts:
            return cls(0)
        return cls(num_speculative_tokens, _ROW_COST if ar_model.kernels.tuned else _PLAIN_ROW_COST)

    @property
    def largest(self) -> int:
        return max(_WINDOWS) if self.fixed is None else self.fixed

    def choose(self, rates: Sequence[float], passes: int) -> int:
        """Return the window for sequences with these rates of acceptance, of which the oldest has had `passes`."""
        if self.fixed is not None:
            return min(self.fixed, max(MAX_ROWS // len(rates) - 1, 0))
        rate = statistics.fmean(rates)
        if passes % _TRIAL_PERIOD < _TRIAL_PASSES:
            rate = max(rate, self.row_cost + _TRIAL_GAIN)

        def cost(window: int) -> float:
            return 1 + self.row_cost * (len(rates) * (window + 1) - 1)

        def speedup(window: int) -> float:
            return (1 + rate * _growth(window)) * cost(0) / cost(window)

        fitting = [window for window in _WINDOWS if len(rates) * (window + 1) <= _MAX_ADAPTIVE_ROWS]
        best = max(fitting, key=speedup, default=0)
        return best if speedup(best) >= _LEAST_SPEEDUP else 0
