"""Flow matching: the noise schedule, guidance, and the Euler loop."""

import functools
from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from diptych.errors import DiptychError
from diptych.runtime.work import Denoise, Steps


def shifted(levels: Tensor, shift: float) -> Tensor:
    """Noise levels from 1 to 0, moved towards 1 by a `shift` above 1."""
    return shift * levels / (1 + (shift - 1) * levels)


def shifted_sigmas(steps: int, shift: float) -> Tensor:
    """`steps + 1` noise levels, even before the shift."""
    return shifted(torch.linspace(1, 0, steps + 1, dtype=torch.float32), shift)


def guide(velocities: Tensor, scale: float) -> Tensor:
    """Combine the conditional branch and, if it is there, the unconditional one after it."""
    if len(velocities) == 1:
        return velocities.float()
    conditional, unconditional = velocities.float().split(1)
    return unconditional + scale * (conditional - unconditional)


def denoise(
    noise: Tensor,
    sigmas: Tensor,
    velocity: Callable[[Tensor, int], Tensor],
    tokens: int,
    on_step: Callable[[int], None],
) -> Steps[Tensor]:
    """Follow `velocity(x, step)` from the noise to the latents, a tick a step."""

    def euler(x: Tensor, step: int) -> Tensor:
        x = x + (sigmas[step + 1] - sigmas[step]) * velocity(x, step)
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


def to_picture(pixels: Tensor) -> Image.Image:
    """From a VAE's `[3, H, W]`. NaN would come out black, so it is an error."""
    levels = (require_finite(pixels, "The decoded pixels").float() / 2 + 0.5).clamp(0, 1).mul(255).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).contiguous().cpu().numpy())
