"""The predictors of the step cache. Each forecasts a tensor from its values at the steps that were computed."""

import math
from typing import Protocol

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebvander
from torch import Tensor

_LOW_BAND = 0.1  # where the low band ends, as a fraction of the highest frequency


class Predictor(Protocol):
    """Forecasts one tensor. It never waits for the device, and equal values give equal forecasts on every rank."""

    def record(self, step: int, value: Tensor) -> None:
        """Take the tensor's computed value. Steps come in order."""

    def forecast(self, step: int) -> Tensor:
        """Return the tensor at a step after the last recorded one."""


class LastValue:
    """Reuses the last computed value."""

    def record(self, step: int, value: Tensor) -> None:
        self._value = value

    def forecast(self, step: int) -> Tensor:
        return self._value


class TaylorSeries:
    """Sums a Taylor series whose derivatives are finite differences, as TaylorSeer does.

    `orders` are those of the low and of the high frequencies along dimension 1. Steps before `first_step` are ignored.
    """

    def __init__(self, orders: tuple[int, int], first_step: int = 0) -> None:
        self._orders, self._first_step, self._last_step = orders, first_step, 0
        self._differences: list[Tensor] = []  # of order 0, 1, 2 and so on

    def record(self, step: int, value: Tensor) -> None:
        if step < self._first_step:
            return
        differences = [value.float()]
        for old in self._differences[: max(self._orders)]:
            differences.append((differences[-1] - old) / (step - self._last_step))
        self._differences, self._last_step, self._dtype = differences, step, value.dtype

    def forecast(self, step: int) -> Tensor:
        low, high = self._orders
        total = self._differences[0].clone()
        for order, term in enumerate(self._differences[1:], 1):
            if order > min(low, high):  # only one band has this term
                frequencies = torch.fft.rfftfreq(term.shape[1], device=term.device)[:, None]
                is_low = frequencies <= _LOW_BAND * frequencies.max()
                band = is_low == (low > high)  # the one with the higher order
                term = torch.fft.irfft(torch.fft.rfft(term, dim=1) * band, term.shape[1], 1)
            total.add_(term, alpha=(step - self._last_step) ** order / math.factorial(order))
        return total.to(self._dtype)


class ChebyshevFit:
    """Fits Chebyshev polynomials in the step number by ridge regression, as Spectrum does (arXiv 2603.01623).

    The forecast is `blend` times the fit, and the rest is the straight line through the last two values. The constant
    term has no penalty, which would shrink every forecast toward zero.

    Only the two sides of the normal equations are kept, so the memory does not grow with the steps. The left side
    depends on the step numbers alone, and is solved on the host.
    """

    def __init__(self, steps: int, degree: int, ridge: float, blend: float) -> None:
        self._steps, self._degree, self._blend = steps, degree, blend
        self._gram = np.diag([0.0] + [ridge] * degree)
        self._moments: list[Tensor] = []  # for each polynomial, the sum of the values times its own at their steps
        self._line = TaylorSeries(orders=(1, 1))

    def record(self, step: int, value: Tensor) -> None:
        value, polynomials = value.float(), self._polynomials_at(step)
        self._gram += np.outer(polynomials, polynomials)
        self._moments = self._moments or [torch.zeros_like(value) for _ in polynomials]
        for moment, weight in zip(self._moments, polynomials, strict=True):
            moment.add_(value, alpha=weight)
        self._line.record(step, value)

    def forecast(self, step: int) -> Tensor:
        weights = self._blend * np.linalg.solve(self._gram, self._polynomials_at(step))
        total = (1 - self._blend) * self._line.forecast(step)
        for moment, weight in zip(self._moments, weights.tolist(), strict=True):
            total.add_(moment, alpha=weight)
        return total

    def _polynomials_at(self, step: int) -> list[float]:
        """Return the value of each polynomial. The steps are spread over -1 to 1."""
        return chebvander(2 * step / self._steps - 1, self._degree)[0].tolist()
