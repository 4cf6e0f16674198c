"""The mathematics of flow matching: the noise schedule, classifier-free guidance (CFG) and the solvers.

At the noise level sigma the latents are `(1 - sigma) * image + sigma * noise`, and the velocity is `noise - image`.
The request field `sampler` names a solver, and each solver serves one image.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diptych.request import SchedulerName
from diptych.utils.sampler_names import SamplerName

MOST_NOISE = 1 - 1e-6  # at sigma = 1 the log signal-to-noise ratio would be infinite
_LEVELS = 1000  # the named schedules choose among the noise levels 1 / 1000 to 1
_BETA = 0.6  # both parameters of the beta schedule's distribution


def shift_sigmas(sigmas: Tensor, shift: float) -> Tensor:
    """Apply the timestep shift to noise levels between 0 and 1. A `shift` above 1 moves them toward 1."""
    return shift * sigmas / (1 + (shift - 1) * sigmas)


def shifted_sigmas(steps: int, shift: float) -> Tensor:
    """Return `steps + 1` noise levels from 1 to 0, which are evenly spaced before the shift."""
    return shift_sigmas(torch.linspace(1, 0, steps + 1, dtype=torch.float32), shift)


def named_sigmas(scheduler: SchedulerName, steps: int) -> tuple[float, ...]:
    """Return each step's noise level before the shift. Steps that fall on the same level become one.

    `simple` spaces them evenly. `beta` takes the quantiles of a beta distribution, which crowd at both ends
    (arXiv:2407.12173).
    """
    if scheduler == "simple":
        levels = _LEVELS - (np.arange(steps) * (_LEVELS / steps)).astype(int)
    else:
        quantiles = 1 - np.arange(steps) / steps
        levels = 1 + np.searchsorted(_beta_between_levels(), quantiles, side="right")
    return tuple((np.unique(levels)[::-1] / _LEVELS).tolist())


def _beta_between_levels() -> np.ndarray:
    """Return the beta distribution's CDF halfway between each two levels. It is symmetric about 1/2."""
    x, order = (np.arange(_LEVELS // 2) + 0.5) / (_LEVELS - 1), np.arange(50)
    binomials = np.cumprod([1, *(1 - _BETA / order[1:])])  # the series of (1 - x) ** (beta - 1)
    integrals = (binomials * x[:, None] ** (order + _BETA) / (order + _BETA)).sum(1)
    lower_half = integrals / integrals[-1] / 2
    return np.concatenate([lower_half, 1 - lower_half[-2::-1]])


def apply_cfg(velocities: Tensor, scale: float) -> Tensor:
    """Return the guided velocity. `velocities` holds the conditional branch, and then any unconditional one."""
    if len(velocities) == 1:
        return velocities.float()
    conditional, unconditional = velocities.float().split(1)
    return unconditional + scale * (conditional - unconditional)


class Euler:
    """Follows the velocity in a straight line. `sigmas` are the noise levels of all steps, and then 0."""

    def __init__(self, sigmas: Tensor) -> None:
        self._sigmas = sigmas

    def step(self, x: Tensor, velocity: Tensor, step: int) -> Tensor:
        """Return the latents at the next noise level. Steps count from 0, and must come in order."""
        return x + (self._sigmas[step + 1] - self._sigmas[step]) * velocity


class DpmPlusPlus2M(Euler):
    """DPM-Solver++(2M): extrapolates the estimate of the image linearly in the log signal-to-noise ratio.

    The first and the last step are of first order, which for flow matching is Euler's step.
    """

    def __init__(self, sigmas: Tensor) -> None:
        super().__init__(sigmas)
        self._levels: list[float] = sigmas.tolist()
        clamped = [min(sigma, MOST_NOISE) for sigma in self._levels[:-1]]
        self._log_snr = [math.log((1 - sigma) / sigma) for sigma in clamped]
        self._estimates: list[Tensor] = []  # of the image, at the last two steps

    def step(self, x: Tensor, velocity: Tensor, step: int) -> Tensor:
        estimate = x - self._levels[step] * velocity
        x = self._correct(x, estimate, step)
        self._estimates = [*self._estimates[-1:], estimate]
        if step == len(self._log_snr) - 1:
            return estimate
        return self._advance(x, estimate if step == 0 else estimate + self._slope(step) / 2, step)

    def _correct(self, x: Tensor, estimate: Tensor, step: int) -> Tensor:
        """Return the latents that this step starts from, now that the image has been estimated at them."""
        return x

    def _advance(self, x: Tensor, image: Tensor, step: int) -> Tensor:
        """Return the exact solution over a step during which the estimate of the image stays `image`."""
        return image + self._levels[step + 1] / self._levels[step] * (x - image)

    def _length(self, step: int) -> float:
        """Return by how much a step raises the log signal-to-noise ratio."""
        return max(self._log_snr[step + 1] - self._log_snr[step], 1e-12)

    def _slope(self, step: int) -> Tensor:
        """Return how much the estimate would change over `step`, at the rate of the step before."""
        earlier, later = self._estimates
        return (later - earlier) * (self._length(step) / self._length(step - 1))


class UniPC(DpmPlusPlus2M):
    """UniPC of second order, in its variant bh2. Its predictor is DPM-Solver++(2M).

    Its corrector takes each step again once the network has seen the outcome, which costs no further pass.
    """

    _start: Tensor  # of the previous step

    def _correct(self, x: Tensor, estimate: Tensor, step: int) -> Tensor:
        if step > 0:
            previous, length = self._estimates[-1], self._length(step - 1)
            image = (previous + estimate) / 2
            if step > 1:  # these weights integrate the parabola through the last three estimates exactly
                first_moment = (math.expm1(-length) / -length - 1) / math.expm1(-length)
                second_moment = -2 * first_moment / length - 1 / math.expm1(-length)
                behind = (first_moment - second_moment) / (1 + self._length(step - 2) / length)
                image = previous + behind * self._slope(step - 1) + (first_moment - behind) * (estimate - previous)
            x = self._advance(self._start, image, step - 1)
        self._start = x
        return x


class ResMultistep(Euler):
    """The refined exponential solver (RES, arXiv:2308.02157) of second order, in its multistep form.

    In t = -log(sigma) the ODE is dx/dt = estimate - x. A step solves that exactly for an estimate of the image that
    changes linearly in t, as it did over the step before. The first and the last step are Euler's.
    """

    _previous: Tensor  # the estimate of the step before

    def step(self, x: Tensor, velocity: Tensor, step: int) -> Tensor:
        sigma, next_sigma = self._sigmas[step : step + 2].tolist()
        estimate, x = x - sigma * velocity, super().step(x, velocity, step)
        if step > 0 and next_sigma > 0 and (behind := math.log(float(self._sigmas[step - 1]) / sigma)) > 0:
            length = math.log(sigma / next_sigma)
            x = x + (math.expm1(-length) + length) / behind * (estimate - self._previous)
        self._previous = estimate
        return x


class Gaussian(NamedTuple):
    """A step that draws the next latents from a normal distribution about `x_weight * x + velocity_weight * v`."""

    x_weight: float
    velocity_weight: float
    std: float


class StochasticSolver(Euler):
    """The base of the solvers that add noise. They do so at `noisy_steps`, or at all, and otherwise take Euler's step.

    `draw` returns standard normal noise of the latents' shape, from the image's own generator.
    """

    def __init__(
        self, sigmas: Tensor, draw: Callable[[], Tensor], noise_level: float, noisy_steps: Collection[int] | None
    ) -> None:
        super().__init__(sigmas)
        self._draw, self._noise_level, self._noisy_steps = draw, noise_level, noisy_steps
        self._added: tuple[Tensor, float] | None = None  # the latest step's noise, and the factor on it

    def step(self, x: Tensor, velocity: Tensor, step: int) -> Tensor:
        self._added = None
        if self._noisy_steps is None or step in self._noisy_steps:
            gaussian = self._gaussian(*self._sigmas[step : step + 2].tolist())
            if gaussian.std > 0:
                noise = self._draw()
                self._added = noise, gaussian.std
                mean = (gaussian.x_weight * x).add_(velocity, alpha=gaussian.velocity_weight)
                return mean.add_(noise, alpha=gaussian.std)
        return super().step(x, velocity, step)

    def log_prob(self, mask: Tensor | None) -> Tensor | None:
        """Return the mean log-density of the latest step's latents within `mask`, or None if it added no noise."""
        if self._added is None:
            return None
        noise, std = self._added
        densities = -noise.square() / 2 - math.log(std * math.sqrt(2 * math.pi))
        if mask is None:
            return densities.mean()
        return (densities * mask).sum() / mask.expand_as(densities).sum().clamp_min(1)

    def _gaussian(self, sigma: float, next_sigma: float) -> Gaussian:
        raise NotImplementedError


class EulerAncestral(StochasticSolver):
    """Takes Euler's step beyond the next noise level, and returns to that level by the forward process."""

    def _gaussian(self, sigma: float, next_sigma: float) -> Gaussian:
        lower = min(next_sigma**2 / sigma, MOST_NOISE)
        scale = (1 - next_sigma) / (1 - lower)  # it gives the image its weight at the next level
        variance = next_sigma**2 - (scale * lower) ** 2
        return Gaussian(scale, scale * (lower - sigma), math.sqrt(max(variance, 0)))


class FlowSde(StochasticSolver):
    """Flow-GRPO's step (arXiv:2505.05470): Euler-Maruyama on the SDE that has the same marginals as the ODE."""

    def _gaussian(self, sigma: float, next_sigma: float) -> Gaussian:
        # The diffusion coefficient is infinite at sigma = 1, so Flow-GRPO takes the next level there.
        signal = 1 - (sigma if sigma < MOST_NOISE else min(next_sigma, MOST_NOISE))
        variance = self._noise_level**2 * sigma / signal * max(sigma - next_sigma, 0)
        pull = variance / (2 * sigma)  # the score's drift removes this much of the estimated noise
        return Gaussian(1 - pull, next_sigma - sigma - pull * (1 - sigma), math.sqrt(variance))


class CoefficientPreserving(StochasticSolver):
    """CPS (arXiv:2509.05952): replaces a part of the estimated noise by new noise, so that its level stays exact."""

    def _gaussian(self, sigma: float, next_sigma: float) -> Gaussian:
        angle = self._noise_level * math.pi / 2
        # These are the weights of the image's estimate, x - sigma * v, and of the noise's, x + (1 - sigma) * v.
        image, noise = 1 - next_sigma, next_sigma * math.cos(angle)
        return Gaussian(image + noise, noise * (1 - sigma) - image * sigma, next_sigma * math.sin(angle))


SOLVERS: Mapping[SamplerName, type[Euler]] = {
    "euler": Euler,
    "dpmpp_2m": DpmPlusPlus2M,
    "unipc": UniPC,
    "res_multistep": ResMultistep,
    "euler_ancestral": EulerAncestral,
    "sde": FlowSde,
    "cps": CoefficientPreserving,
}
