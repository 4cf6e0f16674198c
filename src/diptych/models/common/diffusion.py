"""The denoising phase that all families share, from a request's parameters to its result."""

import functools
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from diptych.config.step_cache import FEW_STEPS, StepCacheConfig
from diptych.layers.lora import LoRA
from diptych.layers.rope import Grid
from diptych.models.common.config import ConfigModel
from diptych.models.common.controls import Controls, NoiseSource
from diptych.models.common.request_parser import RequestParser, or_default, same_shape
from diptych.models.common.source_image import cell_levels, to_image, to_pixels
from diptych.models.common.trajectory import Trajectory
from diptych.request import Request, image_seed
from diptych.result import Preview, Progress, Result
from diptych.runtime.encoder_cache import content_hash
from diptych.runtime.flow_matching import StochasticSolver, apply_cfg, shift_sigmas
from diptych.runtime.handoff import Handoff
from diptych.runtime.job import Job
from diptych.runtime.step_cache import CachedSteps, StepCache
from diptych.runtime.work import (
    PIXELS_PER_COST,
    DecodeImage,
    DeferredPrefill,
    Denoise,
    Denoiser,
    Encode,
    ImageStep,
    Steps,
)


class SchedulerConfig(ConfigModel):
    """The config of diffusers' `FlowMatchEulerDiscreteScheduler`. Settings that are not implemented are refused."""

    kind: Literal["FlowMatchEulerDiscreteScheduler"] = Field("FlowMatchEulerDiscreteScheduler", alias="_class_name")
    num_train_timesteps: PositiveInt = 1000
    shift: PositiveFloat = 1.0
    use_dynamic_shifting: bool = False
    time_shift_type: Literal["linear", "exponential"] = "exponential"
    base_shift: float = 0.5
    max_shift: float = 1.15
    base_image_seq_len: PositiveInt = 256
    max_image_seq_len: PositiveInt = 4096
    shift_terminal: None = None
    invert_sigmas: Literal[False] = False
    use_karras_sigmas: Literal[False] = False
    use_exponential_sigmas: Literal[False] = False
    use_beta_sigmas: Literal[False] = False
    stochastic_sampling: Literal[False] = False

    def shift_for(self, mu: float) -> float:
        """Return the timestep shift. Dynamic shifting uses `mu`, which each family derives from the image's size."""
        if not self.use_dynamic_shifting:
            return self.shift
        return mu if self.time_shift_type == "linear" else math.exp(mu)

    def shift_for_tokens(self, image_tokens: int) -> float:
        """Return the timestep shift for diffusers' usual `mu`, which is linear in the number of image tokens."""
        token_range = max(self.max_image_seq_len - self.base_image_seq_len, 1)
        fraction = (image_tokens - self.base_image_seq_len) / token_range
        return self.shift_for(self.base_shift + fraction * (self.max_shift - self.base_shift))


@dataclass(frozen=True)
class DiffusionParams:
    """A request's denoising parameters, with all defaults filled in."""

    request: Request
    controls: Controls
    seed: int
    height: int
    width: int
    channels: int  # of the latents
    guidance: float
    shift: float
    warnings: list[str]
    pixels_per_latent: int = 8  # along each side

    @classmethod
    def resolve(
        cls,
        parser: RequestParser,
        controls: Controls,
        size: tuple[int, int],
        channels: int,
        guidance: float,
        shift: float,
        pixels_per_latent: int = 8,
    ) -> Self:
        """Take each value from the request if it has one. `guidance` and `shift` are the model's defaults."""
        request = parser.request
        params = cls(
            request=request,
            controls=controls,
            seed=or_default(request.seed, secrets.randbits(32)),
            height=size[0],
            width=size[1],
            channels=channels,
            guidance=or_default(request.guidance_scale, guidance),
            shift=or_default(request.flow_shift, shift),
            warnings=parser.warnings,
            pixels_per_latent=pixels_per_latent,
        )
        controls.check_latents(*params.latent_shape[1:])
        size_is_given = request.height is not None or request.aspect_ratio is not None
        if controls.source is not None and size_is_given and not controls.keeps_source_size:
            parser.warn_if_stretched("The input image", controls.source.image, size)
        return params

    @property
    def steps(self) -> int:
        return self.controls.steps

    @property
    def grid(self) -> Grid:
        """The image's size in tokens, each of which is 16 x 16 pixels."""
        return self.height // 16, self.width // 16

    @property
    def latent_shape(self) -> tuple[int, int, int, int]:
        return 1, self.channels, self.height // self.pixels_per_latent, self.width // self.pixels_per_latent


class ImageTask(NamedTuple):
    """What one of a request's `n` images is denoised from."""

    branches: Sequence[Any]  # the conditional guidance branch, and then any unconditional one
    noise: Tensor
    source: Tensor | None = None  # the latents of the image to start from

    def noised(self, sigma: Tensor) -> Tensor:
        """Return the source's latents at a noise level. Without a source, return the noise."""
        if self.source is None:
            return self.noise
        return sigma * self.noise.float() + (1 - sigma) * self.source.float()


@dataclass(frozen=True)
class DiffusionProgram(ABC):
    """The base of every program that denoises. A family calls `begin`, encodes its inputs, and calls `denoise`.

    It implements the abstract members, and overrides those of the others in which its reference differs.
    """

    params: DiffusionParams

    @property
    @abstractmethod
    def denoiser(self) -> Denoiser:
        """The network that runs the steps."""

    @property
    @abstractmethod
    def num_branches(self) -> int:
        """The number of guidance branches: two with CFG, and otherwise one."""

    @property
    @abstractmethod
    def branch_tokens(self) -> int:
        """The tokens that a step computes for one image's longer guidance branch."""

    @abstractmethod
    def decode(self, latents: Tensor, lora: LoRA) -> Tensor:
        """Return the pixels of an image's latents, as `[1, 3, H, W]` in -1..1."""

    def encode(self, pixels: Tensor, lora: LoRA) -> Tensor:
        """Return the latents of `[1, C, H, W]` in -1..1. Only a family that calls `encode_source` needs it."""
        raise NotImplementedError

    def prepare_source(self, image: Image.Image) -> Image.Image:
        """Return the image to start from as it is resized and encoded. `finish` undoes any change."""
        return image

    def held_bytes(self, pages: int) -> int:
        """Return the device memory that the request holds between steps, besides its KV pages and its step cache."""
        return 0

    def batch_key(self) -> Hashable:
        """Return a value that must be equal for two requests to share a pass."""
        return None

    def most_images_together(self) -> int:
        """Return how many of the request's own images may share a pass."""
        return self.params.request.n

    def default_sigmas(self) -> Tensor:
        """Return each step's noise level, and then 0, before the shift. A request may replace them."""
        return torch.linspace(1, 0, self.params.steps + 1, dtype=torch.float32)

    def shifted(self, sigmas: Tensor) -> Tensor:
        """Return the noise levels that denoising passes through, given those before the shift. The last is 0."""
        return shift_sigmas(sigmas, self.params.shift)

    def scalars(self, sigmas: Tensor) -> Sequence[Sequence[float]]:
        """Return each step's `ImageStep.scalars` for the whole, shifted schedule. By default that is its timestep."""
        return (1000 * sigmas[:-1, None]).tolist()

    def guide(self, velocities: Tensor) -> Tensor:
        """Combine the velocities of an image's branches."""
        return apply_cfg(velocities, self.params.guidance)

    def latent_mask(self) -> Tensor | None:
        """Return which latents are repainted, or None if all are."""
        params = self.params
        return params.controls.latent_mask(params.height, params.width, params.pixels_per_latent, self.denoiser.device)

    def latent_levels(self, soft_mask: Image.Image) -> Tensor:
        """Return the strength with which a soft mask repaints each latent, as `[1, 1, rows, columns]`."""
        return cell_levels(soft_mask, *self.params.latent_shape[2:])

    def finish(self, image: Image.Image) -> Image.Image:
        """Return a decoded image as the user gets it."""
        return self.params.controls.finish(image)

    def settings(self) -> dict[str, Any]:
        """Return the request fields that had an effect, for `Result.settings`."""
        params = self.params
        settings = {
            "output": "image",
            "seed": params.seed,
            "height": params.height,
            "width": params.width,
            "n": params.request.n,
            "guidance_scale": params.guidance,
            "flow_shift": params.shift,
        }
        if self.num_branches > 1 and params.request.cfg_truncation is not None:
            settings["cfg_truncation"] = params.request.cfg_truncation
        return settings | params.controls.settings()

    def reserve(self, job: Job, pages: int) -> Steps[None]:
        """Reserve KV pages and all that denoising holds. An AR phase does so too, so that it is not preempted later."""
        return job.reserve(pages, self.held_bytes(pages) + self._step_cache_bytes(job))

    def begin(self, job: Job, pages: int = 0, handoff: Handoff | None = None, handoff_tokens: int = 0) -> Steps[None]:
        """Reserve memory, wait for any handoff with the KV of at most `handoff_tokens`, and join the queue."""
        yield from self.reserve(job, pages)
        if handoff is not None:
            yield from handoff.wait_for_transfer(job, handoff_tokens)
        batch_key = (self.denoiser, self.batch_key()) if self.denoiser.build_config.batches_images else None
        job.begin_denoising(self.num_branches * self.branch_tokens, self.most_images_together(), batch_key)

    def encode_source(self, job: Job) -> Steps[Tensor | None]:
        """Return the latents of the image that denoising starts from, if there is one."""
        source, height, width = self.params.controls.source, self.params.height, self.params.width
        if source is None:
            return None
        image = self.prepare_source(source.image)

        def run(lora: LoRA) -> Tensor:
            return self.encode(to_pixels(image, height, width).to(self.denoiser.device), lora)

        latents = yield Encode(run, height * width // PIXELS_PER_COST, content_hash("source", image, height, width))
        return job.require_finite(latents, "The latents of an input image")

    def denoise(
        self,
        job: Job,
        make_task: Callable[[NoiseSource], ImageTask],
        prefill: Callable[[int], Steps[list[DeferredPrefill]]] | None = None,
    ) -> Steps[Result]:
        """Denoise and decode the request's images, in groups that fit in a pass, and return its result.

        `make_task` is given each image's random numbers. `prefill` runs before each group, with the number of its first
        image, and returns the prefills that it has deferred to the first step.
        """
        assert job.denoising is not None, "`begin` comes first"
        params, request, finished = self.params, self.params.request, []
        params.warnings.extend(self._warnings())
        trajectory = None
        if request.return_trajectory:
            trajectory = Trajectory(request.n, self._schedule()[0], params.latent_shape)
        together = job.denoising.tokens // (self.num_branches * self.branch_tokens)
        for first in range(0, request.n, together):
            prefills = (yield from prefill(first)) if prefill else []
            numbers = range(first, min(first + together, request.n))
            finished += yield from self._denoise_group(job, numbers, make_task, prefills, trajectory)
        job.timings["image_tokens"] = request.n * math.prod(params.grid)
        latents, images = zip(*finished, strict=True)
        return Result(
            images=list(images),
            text="",
            token_ids=[],
            latents=torch.cat(latents).contiguous().cpu() if request.return_latents or trajectory else None,
            trajectory_latents=trajectory.latents if trajectory else None,
            trajectory_timesteps=trajectory.timesteps if trajectory else None,
            trajectory_log_probs=trajectory.log_probs if trajectory else None,
            seed=params.seed,
            settings=self.settings(),
            timings=job.timings,
            warnings=params.warnings,
        )

    def noise_source(self, number: int) -> NoiseSource:
        """Return the random numbers of one of the request's images."""
        return self.params.controls.noise_source(image_seed(self.params.seed, number), self.denoiser.device)

    def _warnings(self) -> Iterator[str]:
        """Yield the warnings about the step cache and about a second pass, which need the image's final size."""
        params, controls = self.params, self.params.controls
        steps = params.steps - controls.first_step
        if self.denoiser.build_config.step_cache is not None and controls.adds_noise:
            yield (
                f"The step cache is not used, since it cannot forecast the noise that {params.request.sampler} adds. "
                "Every step is computed."
            )
        if self._step_cache is not None and steps <= FEW_STEPS:
            yield (
                f"A step cache is meant for many steps, and this request has {steps}. "
                "Each skipped step may then change the image visibly; leave cache_backend out for such a model."
            )
        if controls.is_second_pass and controls.latents is not None:
            height, width = (side * params.pixels_per_latent for side in controls.latents.shape[-2:])
            if not same_shape((height, width), (params.height, params.width)):
                yield (
                    f"The latents are of an image of {width} x {height}, and are stretched to {params.width} x "
                    f"{params.height}. To keep its proportions, ask for a size of its own shape."
                )

    def _denoise_group(
        self,
        job: Job,
        numbers: range,
        make_task: Callable[[NoiseSource], ImageTask],
        prefills: list[DeferredPrefill],
        trajectory: Trajectory | None,
    ) -> Steps[list[tuple[Tensor, Image.Image]]]:
        """Denoise some images together, one step in each tick. Return each one's final latents and decoded image.

        It emits `Progress` after every step of every image, and the previews that `partial_images` asks for.
        The first step also computes the deferred `prefills`, after which the list is emptied to free their embeddings.
        """
        request, controls, denoiser = self.params.request, self.params.controls, self.denoiser
        sigmas, scalars = self._schedule()
        steps, previews = len(sigmas) - 1, request.partial_images or 0
        preview_steps = sorted({math.ceil(steps * (index + 1) / (previews + 1)) for index in range(previews)})
        tasks, latents, solvers = [], [], []
        for number in numbers:
            noise_source = self.noise_source(number)
            tasks.append(make_task(noise_source))
            latents.append(self._initial_latents(number, tasks[-1], sigmas[0]).float())
            solvers.append(controls.solver(sigmas, noise_source, self.params.latent_shape))
            if trajectory is not None:
                trajectory.record(number, 0, latents[-1])
        first_repainted = None if tasks[0].source is None else self._first_repainted_steps(steps)
        config, cfg_group = self._step_cache, denoiser.build_config.layout.cfg
        cached = None if config is None else CachedSteps(config, steps, self._branches_at(sigmas[0]), cfg_group, job)

        def make_pass(step: int, branches: int, cache: StepCache | None = None) -> Denoise:
            images = [
                ImageStep(x, scalars[step], task.branches[:branches], cache)
                for x, task in zip(latents, tasks, strict=True)
            ]
            return Denoise(denoiser, images, len(tasks) * branches * self.branch_tokens, prefills)

        for step in range(steps):
            branches = self._branches_at(sigmas[step])
            if cached is None:
                predictions = yield make_pass(step, branches)
            else:
                predictions = yield from cached.velocities(step, branches, functools.partial(make_pass, step))
            while prefills:
                prefills.pop().publish()

            velocities = [self.guide(prediction) for prediction in predictions]
            mask = None if first_repainted is None else first_repainted <= step
            for row, (task, solver) in enumerate(zip(tasks, solvers, strict=True)):
                x = solver.step(latents[row], velocities[row], step)
                latents[row] = x if mask is None else torch.where(mask, x, task.noised(sigmas[step + 1]))
            if cached is None or cached.ran_pass or step == steps - 1:  # the check waits for the device and the ranks
                yield from job.require_finite_step(latents, f"The latents after denoising step {step + 1}")

            for row, (x, solver) in enumerate(zip(latents, solvers, strict=True)):
                if trajectory is not None:
                    log_prob = solver.log_prob(mask) if isinstance(solver, StochasticSolver) else None
                    trajectory.record(numbers[row], step + 1, x, log_prob)
                job.emit(Progress(numbers[0] * steps + step * len(tasks) + row + 1, request.n * steps))
                if step + 1 in preview_steps:  # a preview shows where this velocity would lead in a single step
                    preview = yield self._decode_image(job, x - sigmas[step + 1] * velocities[row])
                    job.emit(Preview(preview, numbers[row], preview_steps.index(step + 1)))

        if cached is not None:
            for name, count in cached.counts().items():
                job.timings[name] = job.timings.get(name, 0) + count * len(tasks)
        finished = []
        for x in latents:
            finished.append((x, (yield self._decode_image(job, x))))
        return finished

    def _initial_latents(self, number: int, task: ImageTask, sigma: Tensor) -> Tensor:
        """Return an image's latents before the first step that runs, whose noise level is `sigma`."""
        given = self.params.controls.given_latents(number, self.params.latent_shape, self.denoiser.device)
        if self.params.controls.is_second_pass:
            return task._replace(source=given).noised(sigma)
        return task.noised(sigma) if given is None else given

    def _first_repainted_steps(self, steps: int) -> Tensor | None:
        """Return the step from which each latent is repainted, or `steps` if it never is. None means no mask.

        A soft mask's level is each latent's own strength, as in Differential Diffusion (arXiv:2306.00950).
        """
        source = self.params.controls.source
        levels = self.latent_levels(source.levels) if source and source.levels else self.latent_mask()
        return None if levels is None else (steps - steps * levels.float()).int().to(self.denoiser.device)

    @property
    def _step_cache(self) -> StepCacheConfig | None:
        """The engine's step cache, unless the sampler adds noise, which no forecast from earlier steps would remove."""
        return None if self.params.controls.adds_noise else self.denoiser.build_config.step_cache

    def _step_cache_bytes(self, job: Job) -> int:
        """Return the memory of the step caches of the images that are denoised together."""
        build_config, image_tokens = self.denoiser.build_config, self.num_branches * self.branch_tokens
        if self._step_cache is None:
            return 0
        images = job.images_in_pass(image_tokens, self.most_images_together()) if build_config.batches_images else 1
        return images * self._step_cache.held_bytes(
            hidden_values=image_tokens * self.denoiser.width,
            velocity_values=self.num_branches * math.prod(self.params.latent_shape),
        )

    def _schedule(self) -> tuple[Tensor, Sequence[Sequence[float]]]:
        """Return the noise level of each step that runs, and then 0, and the scalars of those steps."""
        given, first = self.params.controls.sigmas, self.params.controls.first_step
        unshifted = self.default_sigmas() if given is None else torch.tensor([*given, 0], dtype=torch.float32)
        sigmas = self.shifted(unshifted)
        return sigmas[first:], self.scalars(sigmas)[first:]

    def _branches_at(self, sigma: Tensor) -> int:
        """Return how many guidance branches run. Only one does once 1 - sigma exceeds `cfg_truncation`."""
        truncation = self.params.request.cfg_truncation
        if truncation is not None and float((1000 - 1000 * sigma) / 1000) > truncation:
            return 1
        return self.num_branches

    def _decode_image(self, job: Job, latents: Tensor) -> DecodeImage:
        def run(lora: LoRA) -> Image.Image:
            pixels = job.require_finite(self.decode(latents, lora)[0], "The decoded pixels")  # NaN would come out black
            return self.finish(to_image(pixels))

        return DecodeImage(run, self.params.height * self.params.width // PIXELS_PER_COST)
