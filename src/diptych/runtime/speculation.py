"""Chooses the window of speculative decoding, which is how many guesses a pass verifies for each sequence.

The choice rests on counts of accepted guesses and on nominal costs. Nothing is timed, so every rank chooses alike.
A request takes no counts from earlier ones, so when it runs alone, it gets the same windows and rounding every time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from diptych.config.options import MAX_SPECULATIVE_TOKENS
from diptych.layers.moe import MoE
from diptych.runtime.model import ARModel

MAX_ROWS = MAX_SPECULATIVE_TOKENS + 1  # guesses fill a pass up to so many rows, which bounds the sampler's memory

_WINDOWS = (1, 3, 7, 15)  # the adaptive ones; they are few, because each has a CUDA graph
_MAX_ADAPTIVE_ROWS = 16
_ROW_COST, _PLAIN_ROW_COST = 0.015, 0.15  # of each further row as a share of a pass, with and without tuned kernels
_LEAST_GAIN = 0.02
_NEARLY_BEST = 0.9  # of the best gain

# The first few passes of each period assume at least this rate of acceptance, so that speculation is tried again.
_TRIAL_PASSES, _TRIAL_PERIOD, _TRIAL_RATE = 10, 128, 0.5
_DECAY = 0.97  # of the counts, at each pass with guesses


@dataclass
class Acceptance:
    """Counts one sequence's guesses. Recent passes count most, since parts of an image differ."""

    accepted: float = 0.0
    rejected: float = 0.0

    def observe(self, accepted: int, window: int) -> None:
        """Count a pass. The guesses after a rejected one were not judged."""
        self.accepted = _DECAY * self.accepted + accepted
        self.rejected = _DECAY * self.rejected + int(accepted < window)

    @property
    def rate(self) -> float:
        """The chance that a guess is accepted if those before it were."""
        return self.accepted / (self.accepted + self.rejected) if self.accepted else 0.0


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
        if passes % _TRIAL_PERIOD < _TRIAL_PASSES:
            rates = [max(rate, _TRIAL_RATE) for rate in rates]
        fitting = [window for window in _WINDOWS if len(rates) * (window + 1) <= _MAX_ADAPTIVE_ROWS]
        gains = {window: self._speedup(rates, window) - 1 for window in fitting}
        # In a larger window, a guess is refined more often before it is judged. So that wins a close call.
        enough = max(_NEARLY_BEST * max(gains.values(), default=0), _LEAST_GAIN)
        return max((window for window, gain in gains.items() if gain >= enough), default=0)

    def _speedup(self, rates: Sequence[float], window: int) -> float:
        """Return the expected tokens a second, over those of plain decoding."""
        tokens = sum(rate**guesses for rate in rates for guesses in range(window + 1)) / len(rates)
        plain_cost = 1 + self.row_cost * (len(rates) - 1)
        cost = plain_cost + self.row_cost * len(rates) * window
        return tokens * plain_cost / cost
