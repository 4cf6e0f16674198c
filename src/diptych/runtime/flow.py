"""Flow matching: the noise schedule, guidance, and the Euler loop."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from diptych.errors import DiptychError
from diptych.runtime.work import Denoise, Steps


def shifted_sigmas(steps: int, shift: float) -> Tensor:
    """`steps + 1` noise levels from 1 to 0."""
    even = torch.linspace(1, 0, steps + 1, dtype=torch.float32)
    return shift * even / (1 + (shift - 1) * even)


def guide(velocities: Tensor, scale: float) -> Tensor:
    """Combine the conditional branch and, if it is there, the unconditional one after it."""
    if len(velocities) == 1:
        return velocities.float()
    conditional, unconditional = velocities.float().split(1)
    return unconditional + scale * (conditional - unconditional)


def denoise(
    noise: Tensor,
    sigmas: Tensor,
    velocity: Callable[[Tensor, Tensor], Tensor],
    tokens: int,
    on_step: Callable[[int], None],
) -> Steps[Tensor]:
    """Follow `velocity(x, [sigma, next sigma])` from the noise to the latents, a tick a step."""

    def euler(x: Tensor, step: int) -> Tensor:
        x = x + (sigmas[step + 1] - sigmas[step]) * velocity(x, sigmas[step : step + 2])
        return require_finite(x, f"The latents after denoising step {step + 1}")

    x = noise.float()
    for step in range(len(sigmas) - 1):
        x = yield Denoise(functools.partial(euler, x, step), tokens)
        on_step(step + 1)
    return x


def require_finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise DiptychError(
            f"{what} are not finite. Lower guidance_scale, use higher precision, "
            "or check that the checkpoint is intact."
        )
    return values
