"""Flow matching: the noise schedule, guidance, and the Euler loop."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from diptych.errors import NotFiniteError
from diptych.request import Request
from diptych.result import Preview, Progress
from diptych.runtime.job import Job
from diptych.runtime.work import PIXELS_PER_COST, DecodeImage, Denoise, Steps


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


class ImageSpec(NamedTuple):
    """Number `number` of a request's."""

    request: Request
    number: int
    tokens: int  # the cost of a step
    pixels: int
    decode: Callable[[Tensor], Image.Image]


def denoise_image(
    job: Job, picture: ImageSpec, noise: Tensor, sigmas: Tensor, velocity: Callable[[Tensor, int], Tensor]
) -> Steps[tuple[Tensor, Image.Image]]:
    """Follow `velocity(x, step)` from the noise to the latents, a tick a step, and decode them."""
    request, number, tokens, pixels, decode = picture
    steps, count = len(sigmas) - 1, request.partial_images or 0
    previews = sorted({math.ceil(steps * (index + 1) / (count + 1)) for index in range(count)})

    def euler(x: Tensor, step: int) -> tuple[Tensor, Tensor]:
        x = x + (sigmas[step + 1] - sigmas[step]) * (way := velocity(x, step))
        return require_finite(x, f"The latents after denoising step {step + 1}"), way

    x = noise.float()
    for step in range(1, steps + 1):
        x, way = yield Denoise(functools.partial(euler, x, step - 1), tokens)
        job.emit(Progress(number * steps + step, request.n * steps))
        if step in previews:  # where this velocity would lead in one step
            image = yield DecodeImage(functools.partial(decode, x - sigmas[step] * way), pixels // PIXELS_PER_COST)
            job.emit(Preview(image, number, previews.index(step)))
    return x, (yield DecodeImage(functools.partial(decode, x), pixels // PIXELS_PER_COST))


def require_finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise NotFiniteError(
            f"{what} are not finite. Lower guidance_scale, use higher precision, "
            "or check that the checkpoint is intact."
        )
    return values


def to_image(pixels: Tensor) -> Image.Image:
    """From a VAE's `[3, H, W]`. NaN would come out black, so it is an error."""
    levels = (require_finite(pixels, "The decoded pixels").float() / 2 + 0.5).clamp(0, 1).mul(255).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).contiguous().cpu().numpy())
