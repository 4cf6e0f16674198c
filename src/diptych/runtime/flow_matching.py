"""The denoising loop that all families share: the noise schedule, classifier-free guidance (CFG) and inpainting."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from diptych.request import Request
from diptych.result import Preview, Progress
from diptych.runtime.job import Job
from diptych.runtime.solvers import SOLVERS
from diptych.runtime.step_cache import StepCache
from diptych.runtime.work import PIXELS_PER_COST, DecodeImage, DeferredPrefill, Denoise, Denoiser, ImageStep, Steps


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
    """One of a request's `n` images."""

    number: int
    branches: Sequence[Any]  # the conditional guidance branch, and then any unconditional one
    noise: Tensor
    source: Tensor | None = None  # the latents of the image to start from
    start: Tensor | None = None  # the request's own initial latents


@dataclass(frozen=True, kw_only=True)
class DenoisingLoop:
    """What the images of one request have in common."""

    request: Request
    denoiser: Denoiser
    sigmas: Tensor  # the noise level of each step that runs, and then 0
    scalars: Sequence[Sequence[float]]  # for each step; see `ImageStep`
    branch_tokens: int  # of one guidance branch of one image
    guide: Callable[[Tensor], Tensor]  # combines the branches' velocities
    new_cache: Callable[[int], StepCache | None]  # makes one image's step cache, given the number of steps
    mask: Tensor | None  # True for the latents that are repainted
    pixels: int
    decode: Callable[[Tensor], Tensor]  # from latents to `[1, 3, H, W]`
    finish: Callable[[Image.Image], Image.Image]  # whatever follows the VAE

    def run(
        self, job: Job, tasks: Sequence[ImageTask], prefills: list[DeferredPrefill] | None = None
    ) -> Steps[list[tuple[Tensor, Image.Image]]]:
        """Denoise some images together, one step in each tick. Return each one's final latents and decoded image.

        It emits `Progress` after every step of every image, and the previews that `partial_images` asks for.
        The first step also computes the deferred `prefills`, after which the list is emptied to free their embeddings.
        """
        request, sigmas, prefills = self.request, self.sigmas, prefills or []
        steps, previews = len(sigmas) - 1, request.partial_images or 0
        preview_steps = sorted({math.ceil(steps * (index + 1) / (previews + 1)) for index in range(previews)})
        latents = [(self._noised(task, 0) if task.start is None else task.start).float() for task in tasks]
        solvers = [SOLVERS[request.sampler or "euler"](sigmas) for _ in tasks]
        caches = [self.new_cache(steps) for _ in tasks]

        for step in range(steps):
            branches = self._branches_at(step, len(tasks[0].branches))
            if step and branches != self._branches_at(step - 1, len(tasks[0].branches)):
                for cache in filter(None, caches):
                    cache.drop_unconditional_branch()
            images = [
                ImageStep(x, self.scalars[step], task.branches[:branches], cache)
                for x, task, cache in zip(latents, tasks, caches, strict=True)
            ]
            predictions = yield Denoise(self.denoiser, images, len(tasks) * branches * self.branch_tokens, prefills)
            while prefills:
                prefills.pop().publish()

            for row, task in enumerate(tasks):
                velocity = self.guide(predictions[row])
                x = solvers[row].step(latents[row], velocity, step)
                if self.mask is not None:
                    x = torch.where(self.mask, x, self._noised(task, step + 1))
                latents[row] = job.require_finite(x, f"The latents after denoising step {step + 1}")
                job.emit(Progress(tasks[0].number * steps + step * len(tasks) + row + 1, request.n * steps))
                if step + 1 in preview_steps:  # a preview shows where this velocity would lead in a single step
                    preview = yield self._decode_image(job, x - sigmas[step + 1] * velocity)
                    job.emit(Preview(preview, task.number, preview_steps.index(step + 1)))

        finished = []
        for x in latents:
            finished.append((x, (yield self._decode_image(job, x))))
        return finished

    def _branches_at(self, step: int, branches: int) -> int:
        """Return how many guidance branches run. Only one does once 1 - sigma exceeds `cfg_truncation`."""
        truncation = self.request.cfg_truncation
        return (
            1 if truncation is not None and float((1000 - 1000 * self.sigmas[step]) / 1000) > truncation else branches
        )

    def _noised(self, task: ImageTask, step: int) -> Tensor:
        """Return the source's latents with the noise of a step. Without a source, return the noise."""
        if task.source is None:
            return task.noise
        return self.sigmas[step] * task.noise.float() + (1 - self.sigmas[step]) * task.source.float()

    def _decode_image(self, job: Job, latents: Tensor) -> DecodeImage:
        return DecodeImage(functools.partial(self._to_image, job, latents), self.pixels // PIXELS_PER_COST)

    def _to_image(self, job: Job, latents: Tensor) -> Image.Image:
        pixels = job.require_finite(self.decode(latents)[0], "The decoded pixels")  # NaN would come out black
        return self.finish(to_image(pixels))


def to_image(pixels: Tensor) -> Image.Image:
    """Convert a VAE's output, `[3, H, W]` in -1..1, to an image."""
    levels = (pixels.float() / 2 + 0.5).clamp(0, 1).mul(255).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).contiguous().cpu().numpy())
