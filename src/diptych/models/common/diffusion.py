"""The denoising phase of families that have a separate DiT: from a request's parameters to its result."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from diptych.models.common.grid import Grid
from diptych.models.common.request_parser import RequestParser, or_default
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.flow_matching import ImageTask, VelocityFn, denoise_image, to_image
from diptych.runtime.job import Job
from diptych.runtime.work import Steps


@dataclass(frozen=True)
class DiffusionParams:
    """A request's denoising parameters, with all defaults filled in."""

    request: Request
    seed: int
    height: int
    width: int
    steps: int
    guidance: float
    shift: float
    warnings: list[str]

    @classmethod
    def resolve(cls, parser: RequestParser, size: tuple[int, int], steps: int, guidance: float, shift: float) -> Self:
        """Take each value from the request if it has one. `steps`, `guidance` and `shift` are the model's defaults."""
        request = parser.request
        return cls(
            request=request,
            seed=or_default(request.seed, secrets.randbits(32)),
            height=size[0],
            width=size[1],
            steps=or_default(request.num_inference_steps, steps),
            guidance=or_default(request.guidance_scale, guidance),
            shift=or_default(request.flow_shift, shift),
            warnings=parser.warnings,
        )

    @property
    def grid(self) -> Grid:
        """The image's size in DiT tokens. A token is 2 x 2 latents, or 16 x 16 pixels."""
        return self.height // 16, self.width // 16


def draw_noise(channels: int, dtype: torch.dtype, device: torch.device, size: tuple[int, int], seed: int) -> Tensor:
    """Return the initial latents that diffusers draws from a generator on `device` with this seed."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(1, channels, *size, generator=generator, device=device, dtype=dtype)


def generate_images(
    job: Job,
    params: DiffusionParams,
    *,
    noise_fn: Callable[[tuple[int, int], int], Tensor],
    sigmas: Tensor,
    make_velocity_fn: Callable[[], VelocityFn],
    step_tokens: int,
    decode: Callable[[Tensor], Tensor],
    family_settings: dict[str, Any],
) -> Steps[Result]:
    """Denoise and decode the request's images one after another, and return its result.

    `noise_fn` takes the latents' height and width, and a seed. `make_velocity_fn` is called once for each image, so
    that each has its own step cache. `decode` maps latents to `[1, 3, H, W]`.
    """

    def decode_to_image(latents: Tensor) -> Image.Image:
        return to_image(decode(latents)[0])

    request = params.request
    all_latents, images = [], []
    for index in range(request.n):
        noise = noise_fn((params.height // 8, params.width // 8), params.seed + index)
        task = ImageTask(request, index, step_tokens, params.height * params.width, decode_to_image)
        latents, image = yield from denoise_image(job, task, noise, sigmas, make_velocity_fn())
        all_latents.append(latents)
        images.append(image)
    settings = {
        "output": "image",
        "seed": params.seed,
        "height": params.height,
        "width": params.width,
        "n": request.n,
        "num_inference_steps": params.steps,
        "guidance_scale": params.guidance,
        "flow_shift": params.shift,
    }
    return Result(
        images=images,
        text="",
        token_ids=[],
        latents=torch.cat(all_latents).contiguous().cpu() if request.return_latents else None,
        seed=params.seed,
        settings=settings | family_settings,
        timings=job.timings,
        warnings=params.warnings,
    )
