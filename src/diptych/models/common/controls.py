"""The request fields that steer the denoising loop in the same way for every family."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diptych.errors import InputError
from diptych.family import no_effect
from diptych.models.common.request_parser import as_tensor, or_default
from diptych.models.common.source_image import SourceImage
from diptych.models.common.trajectory import check_trajectory_size
from diptych.request import Request, fields_in_use
from diptych.runtime.flow_matching import SOLVERS, Euler, StochasticSolver, named_sigmas
from diptych.utils.images import ImageSource

_DEFAULT_NOISE_LEVEL = 0.7  # as in Flow-GRPO
_ROLLOUT_SAMPLERS = ("sde", "cps")  # those that take noise_level and sde_step_indices


@dataclass(frozen=True)
class Controls:
    """A request's schedule, the image that it starts from, and where its noise comes from."""

    request: Request
    steps: int  # of the whole schedule
    strength: float  # the share of them that runs; the others are skipped at the start
    source: SourceImage | None
    latents: Tensor | None
    sigmas: tuple[float, ...] | None = None  # each step's noise level before the shift, unless it is the family's own

    def __post_init__(self) -> None:
        request, steps = self.request, self.steps - self.first_step
        if request.output == "text" or request.sampler not in _ROLLOUT_SAMPLERS:
            return
        if request.sampler == "cps" and self.noise_level > 1:
            raise InputError(f"noise_level is {self.noise_level:g}, but cps takes at most 1, which replaces all noise.")
        if steps and (last := max(request.sde_step_indices or [0])) >= steps:
            raise InputError(f"sde_step_indices has {last}, but the steps that this request runs are 0 to {steps - 1}.")

    @classmethod
    def parse(
        cls,
        request: Request,
        images: Sequence[ImageSource],
        default_steps: int,
        warn: Callable[[str], None],
        default_strength: float | None = None,
        has_alpha: bool = False,
    ) -> Self:
        """Check the fields. Without a `default_strength`, the images are only conditions unless one is asked for.

        If the model `has_alpha`, the source image is RGBA.
        """
        steps = or_default(request.num_inference_steps, default_steps)
        sigmas = _parse_sigmas(request, steps, warn)
        steps = steps if sigmas is None else len(sigmas)
        unused = fields_in_use(request, ["noise_level", "sde_step_indices"])
        if unused and request.sampler not in _ROLLOUT_SAMPLERS:
            warn(no_effect(unused, "the sampler is neither sde nor cps"))

        strength = or_default(request.strength, default_strength if request.mask is None else 1.0)
        source = None
        if images and strength is not None:
            source = SourceImage.open(images[0], request, warn, has_alpha)
        elif request.mask is not None:
            raise InputError("mask says where to repaint an image, but there is none; give it in images.")
        elif request.strength is None or request.latents is None:
            strength = None
            if request.strength is not None:
                warn(no_effect(["strength"], "there is no input image"))
        if request.mask is None and (unused := fields_in_use(request, ["mask_channel", "soft_mask"])):
            warn(no_effect(unused, "there is no mask"))
        if request.alpha_mode is not None and not images and request.control_image is None:
            warn(no_effect(["alpha_mode"], "there is no input image"))

        latents = None if request.latents is None else as_tensor(request.latents, "latents").float()
        if latents is not None and not latents.isfinite().all():
            raise InputError("latents holds NaN or infinity; draw them from a standard normal distribution.")
        controls = cls(request, steps, or_default(strength, 1.0), source, latents, sigmas)
        if controls.first_step == steps:
            raise InputError(f"strength {strength:g} leaves none of the {steps} steps; use a value above 0.")
        return controls

    @property
    def first_step(self) -> int:
        """The number of steps that are skipped, rounded as in diffusers."""
        return int(self.steps - self.steps * self.strength)

    @property
    def is_second_pass(self) -> bool:
        """Whether `latents` are those of a finished image, to which noise is added, rather than the initial state."""
        return self.latents is not None and self.source is None and self.request.strength is not None

    @property
    def noise_level(self) -> float:
        return or_default(self.request.noise_level, _DEFAULT_NOISE_LEVEL)

    @property
    def adds_noise(self) -> bool:
        """Whether the sampler adds noise at its steps."""
        return issubclass(SOLVERS[self.request.sampler or "euler"], StochasticSolver)

    @property
    def keeps_source_size(self) -> bool:
        """Whether the result has the source's size: there is a mask, and no other size was asked for."""
        if self.source is None or self.source.mask is None or self.request.aspect_ratio is not None:
            return False
        return (self.request.width, self.request.height) in ((None, None), self.source.image.size)

    def check_latents(self, channels: int, rows: int, columns: int) -> None:
        """Refuse `latents` unless they are those of the request's images, and a trajectory that is too large.

        A second pass may ask for another size than its latents have.
        """
        if self.request.return_trajectory:
            check_trajectory_size(self.request.n, self.steps - self.first_step, (channels, rows, columns))
        if self.latents is None:
            return
        shape = [self.request.n, channels, rows, columns]
        has_size = self.request.height is not None or self.request.aspect_ratio is not None
        if self.is_second_pass and has_size and self.latents.dim() > 2 and self.latents.numel():
            shape[2:] = self.latents.shape[-2:]
        if shape not in (list(self.latents.shape), [1, *self.latents.shape]):
            raise InputError(
                f"latents has the shape {list(self.latents.shape)}, but this request takes {shape}: "
                "[n, channels, rows, columns]. Give the height, width and n that they were made for."
            )

    def given_latents(self, number: int, shape: Sequence[int], device: torch.device) -> Tensor | None:
        """Return the request's own latents for one of its images, resized to `shape`, if it has any."""
        if self.latents is None:
            return None
        latents = self.latents.reshape(-1, 1, *self.latents.shape[-3:])[number].to(device)
        return latents if latents.shape == tuple(shape) else F.interpolate(latents, tuple(shape[2:]), mode="bicubic")

    def solver(self, sigmas: Tensor, noise_source: "NoiseSource", shape: Sequence[int]) -> Euler:
        """Return the solver of one image. Any noise that it adds follows the image's initial noise in its generator."""
        kind = SOLVERS[self.request.sampler or "euler"]
        if not issubclass(kind, StochasticSolver):
            return kind(sigmas)
        noisy_steps = self.request.sde_step_indices if self.request.sampler in _ROLLOUT_SAMPLERS else None
        return kind(sigmas, functools.partial(noise_source.draw, shape, torch.float32), self.noise_level, noisy_steps)

    def noise_source(self, seed: int, device: torch.device) -> "NoiseSource":
        return NoiseSource(seed, device, self.request.generator_device)

    def latent_mask(self, height: int, width: int, pixels_per_latent: int, device: torch.device) -> Tensor | None:
        mask = self.source.latent_mask(height, width, pixels_per_latent) if self.source else None
        return None if mask is None else mask.to(device)

    def finish(self, generated: Image.Image) -> Image.Image:
        """Return a decoded image with the source's own pixels outside the mask."""
        return self.source.composite(generated, self.keeps_source_size) if self.source else generated

    def settings(self) -> dict[str, Any]:
        """Return these fields' entries in `Result.settings`."""
        request, as_given = self.request, {"sampler", "sigmas", "generator_device", "alpha_mode"}
        used: dict[str, Any] = {"num_inference_steps": self.steps}
        if request.scheduler is not None and request.sigmas is None:  # it may have merged some of the steps
            used = {"num_inference_steps": request.num_inference_steps or self.steps, "scheduler": request.scheduler}
        if request.sampler in _ROLLOUT_SAMPLERS:
            used["noise_level"] = self.noise_level
            as_given.add("sde_step_indices")
        used |= request.model_dump(mode="json", include=as_given, exclude_none=True)
        if self.source or self.is_second_pass:
            used["strength"] = self.strength
        if self.source:
            if self.source.levels is not None:
                used["soft_mask"] = True
            if self.source.mask_channel is not None:
                used["mask_channel"] = self.source.mask_channel
            if self.keeps_source_size:
                used["width"], used["height"] = self.source.image.size
        return used


def _parse_sigmas(request: Request, steps: int, warn: Callable[[str], None]) -> tuple[float, ...] | None:
    """Return the noise levels that the request asks for, by their values or by the name of a schedule."""
    if request.sigmas is not None:
        if request.num_inference_steps not in (None, len(request.sigmas)):
            warn(no_effect(["num_inference_steps"], f"sigmas gives {len(request.sigmas)} steps"))
        if request.scheduler is not None:
            warn(no_effect(["scheduler"], "sigmas gives the schedule"))
        return request.sigmas
    if request.scheduler is None:
        return None
    sigmas = named_sigmas(request.scheduler, steps)
    if len(sigmas) < steps:
        warn(f"The {request.scheduler} schedule puts some of {steps} steps on one noise level, so {len(sigmas)} run.")
    return sigmas


class NoiseSource:
    """The random numbers of one image, which are those of a `torch.Generator` with its seed."""

    def __init__(self, seed: int, device: torch.device, generator_device: str | None) -> None:
        self._device, self._as_on_cpu = device, generator_device == "cpu"
        self._generator = torch.Generator(generator_device if self._as_on_cpu else device).manual_seed(seed)

    def draw(self, shape: Sequence[int], model_dtype: torch.dtype, fixed_dtype: torch.dtype | None = None) -> Tensor:
        """Return standard normal noise on the model's device, in `fixed_dtype` or else in the model's.

        The numbers depend on the dtype. So `generator_device="cpu"` draws in float32, as a model on a CPU does.
        """
        dtype = fixed_dtype or (torch.float32 if self._as_on_cpu else model_dtype)
        noise = torch.randn(*shape, generator=self._generator, device=self._generator.device, dtype=dtype)
        return noise.to(self._device)
