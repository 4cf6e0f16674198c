"""Chooses the window of speculative decoding, which is how many guesses a pass verifies for each sequence.

The choice rests on counts of accepted guesses and on nominal costs. Nothing is timed, so every rank chooses alike.
A request takes no counts from earlier ones, so when it runs alone, it gets the same windows and rounding every time.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from diptych.config.options import MAX_SPECULATIVE_TOKENS
from diptych.layers.moe import MoE
from diptych.runtime.model import ARModel

MAX_ROWS = MAX_SPECULATIVE_TOKENS + 1  # guesses fill a pass up to so many rows, which bounds the sampler's memory

_WINDOWS = (1, 3, 7, 15)  # the adaptive ones; they are few, because each has a CUDA graph
_MAX_ADAPTIVE_ROWS = 16
_ROW_COST, _PLAIN_ROW_COST = 0.016, 0.15  # of each further row as a share of a pass, with and without tuned kernels
_LEAST_SPEEDUP = 1.15  # a smaller gain is a loss in INT8, where a single token has quicker kernels of its own

_HELD_PASSES = 12  # a window is kept for so long, in which its guesses settle and its acceptance shows
_TRIAL_PERIOD = 22 * _HELD_PASSES  # so often, speculation is tried whatever the counts say
_TRIAL_GAIN = 0.1  # a trial assumes that a window of one accepts so many guesses more than it costs
_DECAY = 0.98  # of earlier passes' weight, at each pass with guesses
_ESTIMATE_PASSES = 8  # an estimate from the other windows weighs as much as so many passes


def _growth(window: int) -> float:
    """Return how many times more guesses a window is assumed to accept than a window of one.

    Even a window that is seldom used up gains from its size, since a guess is refined more often before it is judged.
    """
    return math.log2(window + 1)


class Acceptance:
    """Counts one sequence's passes and accepted guesses, by window. Recent ones count most, as an image varies."""

    def __init__(self) -> None:
        self.launched = 0  # passes, of which the last has not been observed yet
        self.batch_size = self.window = 0  # of the last
        self._passes: dict[int, float] = defaultdict(float)
        self._accepted: dict[int, float] = defaultdict(float)

    def observe(self, accepted: int, window: int) -> None:
        for earlier in self._passes:
            self._passes[earlier] *= _DECAY
            self._accepted[earlier] *= _DECAY
        self._passes[window] += 1
        self._accepted[window] += accepted

    def expected(self, window: int) -> float:
        """Return the guesses that a pass will accept. With few passes of this window, the others' stand in."""
        if not self._passes:
            return 0.0
        scaled = sum(accepted / _growth(each) for each, accepted in self._accepted.items())
        estimate = _growth(window) * scaled / sum(self._passes.values())
        accepted, passes = self._accepted.get(window, 0), self._passes.get(window, 0)
        return (accepted + _ESTIMATE_PASSES * estimate) / (passes + _ESTIMATE_PASSES)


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

    def next_window(self, batch: Sequence[Acceptance]) -> int:
        """Return the window of a batch's next pass, and count that pass. The oldest sequence sets the rhythm."""
        oldest = max(batch, key=lambda sequence: sequence.launched)
        if oldest.launched % _HELD_PASSES == 0 or oldest.batch_size != len(batch):
            window = self._choose(batch, is_trial=oldest.launched % _TRIAL_PERIOD < _HELD_PASSES)
        else:
            window = oldest.window
        for sequence in batch:
            sequence.launched, sequence.batch_size, sequence.window = sequence.launched + 1, len(batch), window
        return window

    def _choose(self, batch: Sequence[Acceptance], is_trial: bool) -> int:
        if self.fixed is not None:
            return min(self.fixed, max(MAX_ROWS // len(batch) - 1, 0))

        def cost(window: int) -> float:
            return 1 + self.row_cost * (len(batch) * (window + 1) - 1)

        def speedup(window: int) -> float:
            accepted = statistics.fmean(sequence.expected(window) for sequence in batch)
            if is_trial:
                accepted = max(accepted, (self.row_cost + _TRIAL_GAIN) * _growth(window))
            return (1 + accepted) * cost(0) / cost(window)

        fitting = [window for window in _WINDOWS if len(batch) * (window + 1) <= _MAX_ADAPTIVE_ROWS]
        worthwhile = [window for window in fitting if speedup(window) > (1 if is_trial else _LEAST_SPEEDUP)]
        return max(worthwhile, key=speedup, default=0)
