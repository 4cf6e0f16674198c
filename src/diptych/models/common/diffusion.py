"""What families share: reading a request, and going from noise to a result."""

import math
import reprlib
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from diptych.errors import InputError
from diptych.kv.pool import Integers
from diptych.models.common.vae import Autoencoder
from diptych.request import MAX_SIDE, Request, fields_in_use, parse_aspect_ratio
from diptych.result import Result
from diptych.runtime import flow_matching
from diptych.runtime.capabilities import no_effect
from diptych.runtime.job import Job
from diptych.runtime.work import DECODE_IMAGE, ENCODE, PIXELS_PER_COST, Steps
from diptych.utils.images import ImageSource

SIDE = 1024

_LIVE_TENSORS = 20  # in a pass, as wide as the model

Value = TypeVar("Value")


def given(value: Value | None, default: Value) -> Value:
    return default if value is None else value


class RequestParser:
    """Reads a request for a family that takes a single prompt and only generates images."""

    def __init__(self, request: Request, family: str) -> None:
        self.request, self.family = request, family
        self.warnings: list[str] = []
        self.prompt, self.images = request.prompt, list[ImageSource](request.images)
        if request.messages is not None:
            if len(request.messages) > 1:
                raise InputError(f"{family} reads no conversation or system turn; give one user message, or a prompt.")
            parts = request.messages[0]["content"]
            self.prompt = "".join(part["text"] for part in parts if part["type"] == "text")
            self.images += [part["image"] for part in parts if part["type"] == "image"]

    def unused(self, names: Collection[str], reason: str) -> None:
        """Warn of those of `names` that the request has."""
        if names := fields_in_use(self.request, names):
            self.warnings.append(no_effect(names, reason))

    def size(self, unit: int, default: tuple[int, int] = (SIDE, SIDE)) -> tuple[int, int]:
        """Height and width, rounded once to multiples of `unit`."""
        request = self.request
        if request.height is not None and request.width is not None:
            height, width = (round_to(side, unit) for side in (request.height, request.width))
            asked, exact = f"{request.width} x {request.height}", (height, width) == (request.height, request.width)
        elif request.aspect_ratio is not None:
            across, down = parse_aspect_ratio(request.aspect_ratio)
            height, width = (round_to(SIDE * math.sqrt(ratio), unit) for ratio in (down / across, across / down))
            asked, exact = request.aspect_ratio, abs(height * across / (width * down) - 1) < 0.01
        else:
            return default
        if not exact:
            self.warnings.append(
                f"{self.family} paints sides that are multiples of {unit}; {asked} becomes {width} x {height} "
                "(width x height)."
            )
        return height, width

    def embeds(self, width: int, longest: int) -> Tensor | None:
        """A copy of `prompt_embeds`, as `[tokens, width]`."""
        if self.request.prompt_embeds is None:
            return None
        values = as_tensor(self.request.prompt_embeds, "prompt_embeds")
        rows = values[0] if values.ndim == 3 and len(values) == 1 else values
        if rows.ndim != 2 or rows.shape[1] != width or not 0 < len(rows) <= longest:
            raise InputError(
                f"prompt_embeds has the shape {list(values.shape)}, but {self.family} takes [tokens, {width}], "
                f"with 1 to {longest} tokens."
            )
        if not rows.isfinite().all():
            raise InputError("prompt_embeds holds NaN or infinity; encode the prompt in bfloat16 or float32.")
        return rows


def round_to(side: float, unit: int, least: int = 0, most: int = MAX_SIDE) -> int:
    """The nearest multiple of `unit` within the bounds."""
    return unit * min(max(int(min(side, most) / unit + 0.5), math.ceil(least / unit), 1), most // unit)


def as_tensor(values: Any, name: str) -> Tensor:
    """A copy on the CPU. As in diffusers, a list may hold one tensor."""
    if isinstance(values, list | tuple) and len(values) == 1 and isinstance(values[0], Tensor):
        values = values[0]
    try:
        return torch.as_tensor(values).detach().to("cpu", copy=True)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise InputError(f"{name} is {reprlib.repr(values)}, but it should be a tensor, or lists of numbers.") from None


def activation_bytes(vae: Autoencoder, width: int, work: str, tokens: int) -> int:
    """Of a dense DiT that is so wide, and its VAE. Encoding may run both."""
    of_vae = vae.activation_bytes(max(SIDE * SIDE, tokens * PIXELS_PER_COST))
    of_pass = max(tokens, 2 * SIDE * SIDE // 256) * _LIVE_TENSORS * width * vae.dtype.itemsize
    return {DECODE_IMAGE: of_vae, ENCODE: max(of_vae, of_pass)}.get(work, of_pass)


def draw_noise(channels: int, dtype: torch.dtype, device: torch.device, size: tuple[int, int], seed: int) -> Tensor:
    """As diffusers does, given a generator of that device."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(1, channels, *size, generator=generator, device=device, dtype=dtype)


def grid_positions(rows: int, columns: int) -> Integers:
    """`[rows * columns, 2]`, row by row."""
    return np.indices((rows, columns)).reshape(2, -1).T


@dataclass(frozen=True)
class DiffusionParams:
    """The settings that all such families have."""

    request: Request
    seed: int
    height: int
    width: int
    steps: int
    guidance: float
    shift: float
    warnings: list[str]

    @classmethod
    def of(
        cls, reading: RequestParser, size: tuple[int, int], steps: int, guidance: float, shift: float
    ) -> "DiffusionParams":
        """The numbers are the model's defaults."""
        request = reading.request
        return cls(
            request,
            given(request.seed, secrets.randbits(32)),
            *size,
            given(request.num_inference_steps, steps),
            given(request.guidance_scale, guidance),
            given(request.flow_shift, shift),
            reading.warnings,
        )

    @property
    def grid(self) -> tuple[int, int]:
        """Of tokens, each 2 x 2 latents."""
        return self.height // 16, self.width // 16

    def paint(
        self,
        job: Job,
        draw: Callable[[tuple[int, int], int], Tensor],
        sigmas: Tensor,
        follow: Callable[[], Callable[[Tensor, int], Tensor]],
        tokens: int,
        decode: Callable[[Tensor], Tensor],
        settings: dict[str, Any],
    ) -> Steps[Result]:
        """Denoise and decode each picture. `draw` gives the noise for a size in latents and a seed.

        `follow` gives a picture's `velocity(x, step)`, which may keep a cache.
        """
        request, painted = self.request, []
        for number in range(request.n):
            noise = draw((self.height // 8, self.width // 8), self.seed + number)
            picture = flow_matching.ImageSpec(
                request,
                number,
                tokens,
                self.height * self.width,
                lambda latents: flow_matching.to_image(decode(latents)[0]),
            )
            painted.append((yield from flow_matching.denoise_image(job, picture, noise, sigmas, follow())))
        latents, pictures = zip(*painted, strict=True)
        used = {"output": "image", "seed": self.seed, "height": self.height, "width": self.width, "n": request.n}
        used |= {"num_inference_steps": self.steps, "guidance_scale": self.guidance, "flow_shift": self.shift}
        return Result(
            images=list(pictures),
            text="",
            token_ids=[],
            latents=torch.cat(latents).contiguous().cpu() if request.return_latents else None,
            seed=self.seed,
            settings=used | settings,
            timings=job.timings,
            warnings=self.warnings,
        )
