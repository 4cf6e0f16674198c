"""Flow-matching sampling: the noise schedule, classifier-free guidance (CFG) and the Euler loop."""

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

VelocityFn = Callable[[Tensor, int], Tensor]
"""Returns the guided velocity for the latents at a step, counted from 0."""


def shift_sigmas(sigmas: Tensor, shift: float) -> Tensor:
    """Apply the timestep shift to noise levels between 0 and 1. A `shift` above 1 moves them toward 1."""
    return shift * sigmas / (1 + (shift - 1) * sigmas)


def shifted_sigmas(steps: int, shift: float) -> Tensor:
    """Return `steps + 1` noise levels from 1 to 0, which are evenly spaced before the shift."""
    return shift_sigmas(torch.linspace(1, 0, steps + 1, dtype=torch.float32), shift)


def apply_cfg(velocities: Tensor, scale: float) -> Tensor:
    """Return the guided velocity. `velocities` holds the conditional branch, and then any unconditional one."""
    if len(velocities) == 1:
        return velocities.float()
    conditional, unconditional = velocities.float().split(1)
    return unconditional + scale * (conditional - unconditional)


class ImageTask(NamedTuple):
    """One of a request's `n` images, as the denoising loop needs it."""

    request: Request
    image_index: int
    step_tokens: int  # the cost of a denoising step
    pixels: int
    decode: Callable[[Tensor], Image.Image]  # from latents


def denoise_image(
    job: Job, task: ImageTask, noise: Tensor, sigmas: Tensor, velocity_fn: VelocityFn
) -> Steps[tuple[Tensor, Image.Image]]:
    """Integrate from the noise with Euler steps, one in each tick. Return the final latents and the decoded image.

    It emits `Progress` after every step, and the previews that `partial_images` asks for.
    """
    request = task.request
    steps, previews = len(sigmas) - 1, request.partial_images or 0
    preview_steps = sorted({math.ceil(steps * (index + 1) / (previews + 1)) for index in range(previews)})

    def euler_step(x: Tensor, step: int) -> tuple[Tensor, Tensor]:
        velocity = velocity_fn(x, step)
        x = x + (sigmas[step + 1] - sigmas[step]) * velocity
        return require_finite(x, f"The latents after denoising step {step + 1}"), velocity

    def decode_image(latents: Tensor) -> DecodeImage:
        return DecodeImage(functools.partial(task.decode, latents), task.pixels // PIXELS_PER_COST)

    x = noise.float()
    for step in range(1, steps + 1):
        x, velocity = yield Denoise(functools.partial(euler_step, x, step - 1), task.step_tokens)
        job.emit(Progress(task.image_index * steps + step, request.n * steps))
        if step in preview_steps:  # a preview shows where this velocity would lead in a single step
            preview = yield decode_image(x - sigmas[step] * velocity)
            job.emit(Preview(preview, task.image_index, preview_steps.index(step)))
    image = yield decode_image(x)
    return x, image


def require_finite(values: Tensor, what: str) -> Tensor:
    """Return `values`, or raise `NotFiniteError` if any is NaN or infinite. `what` is a plural noun phrase."""
    if not values.isfinite().all():
        raise NotFiniteError(
            f"{what} are not finite. Lower guidance_scale, use higher precision, "
            "or check that the checkpoint is intact."
        )
    return values


def to_image(pixels: Tensor) -> Image.Image:
    """Convert a VAE's output, `[3, H, W]` in -1..1, to an image. NaN would come out black, so it is an error."""
    levels = (require_finite(pixels, "The decoded pixels").float() / 2 + 0.5).clamp(0, 1).mul(255).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).contiguous().cpu().numpy())
