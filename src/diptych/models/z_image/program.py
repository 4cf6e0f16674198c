"""One Z-Image request from end to end: encode the prompts, and then denoise and decode each image."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diptych.layers.lora import LoRA
from diptych.models.common.controls import NoiseSource
from diptych.models.common.diffusion import DiffusionProgram, ImageTask
from diptych.models.common.request_parser import or_default
from diptych.models.common.source_image import to_pixels
from diptych.models.z_image.config import Config
from diptych.models.z_image.controlnet import ControlNet
from diptych.models.z_image.dit import GuidanceBranch, ZImageDiT, padded_length
from diptych.models.z_image.networks import Networks
from diptych.result import Result
from diptych.runtime.encoder_cache import content_hash
from diptych.runtime.flow_matching import apply_cfg
from diptych.runtime.job import Job
from diptych.runtime.work import PIXELS_PER_COST, Encode, Steps


@dataclass(frozen=True)
class Steering:
    """What a request asks of the ControlNet."""

    controlnet: ControlNet
    scale: float  # at 0, the ControlNet does not run
    image: Image.Image | None  # the control image
    inpaints: bool  # whether it reads the request's mask, and the source outside it


@dataclass(frozen=True)
class ZImageProgram(DiffusionProgram):
    """The program of one request."""

    config: Config
    networks: Networks
    prompts: list[Any]  # each is token ids or a tensor of embeddings; with guidance, the negative prompt comes second
    steering: Steering | None

    @property
    def denoiser(self) -> ZImageDiT:
        return self.networks.transformer

    @property
    def num_branches(self) -> int:
        return len(self.prompts)

    @property
    def branch_tokens(self) -> int:
        """The tokens of the longer guidance branch in the DiT: the image's, and the caption's."""
        return padded_length(math.prod(self.params.grid)) + padded_length(max(map(len, self.prompts)))

    @property
    def _active_steering(self) -> Steering | None:
        return self.steering if self.steering is not None and self.steering.scale > 0 else None

    def __call__(self, job: Job) -> Steps[Result]:
        controls, steering = self.params.controls, self._active_steering
        yield from self.begin(job)
        job.timings["prompt_tokens"] = sum(map(len, self.prompts))
        key = content_hash("captions", self.prompts)
        captions = yield Encode(self._encode_prompts, sum(map(len, self.prompts)), key)
        control = posterior = None
        if steering is not None:
            control = yield from self._encode_control(job, steering)
        # As in the publisher's pipeline, a ControlNet that inpaints starts from noise and is free to set every latent.
        only_controlnet_inpaints = steering is not None and steering.inpaints and controls.strength == 1
        if controls.source is not None and (self.params.request.soft_mask or not only_controlnet_inpaints):
            posterior = yield from self._encode_image(job, controls.source.image)
        branches = [GuidanceBranch(caption, self.params.grid, control) for caption in captions]
        return (yield from self.denoise(job, functools.partial(self._make_task, branches, posterior)))

    def batch_key(self) -> bool:
        """Either all images of a pass run the ControlNet, or none does."""
        return self._active_steering is None

    def default_sigmas(self) -> Tensor:
        steps = self.params.steps
        return F.pad(torch.linspace(1, 1 / steps, steps, dtype=torch.float32), (0, 1))

    def scalars(self, sigmas: Tensor) -> Sequence[Sequence[float]]:
        progress = (1000 - sigmas * self.config.scheduler.num_train_timesteps) / 1000
        return [(value, self.steering.scale if self.steering else 0.0) for value in progress.tolist()]

    def guide(self, velocities: Tensor) -> Tensor:
        """Apply Z-Image's classifier-free guidance, whose scale is one less than the usual.

        With `cfg_normalization`, the result's norm is limited to that multiple of the conditional prediction's.
        """
        guided = apply_cfg(velocities, self.params.guidance + 1)
        max_norm_ratio = self.params.request.cfg_normalization
        if max_norm_ratio and len(velocities) > 1:
            max_norm = max_norm_ratio * velocities[0].float().norm()
            guided = guided * (max_norm / guided.norm().clamp_min(1e-30)).clamp(max=1)
        return guided

    def decode(self, latents: Tensor, lora: LoRA) -> Tensor:
        vae = self.networks.vae
        return vae.decode(latents / vae.config.scaling_factor + (vae.config.shift_factor or 0), lora)

    def _encode_prompts(self, lora: LoRA) -> list[Tensor]:
        encoder = self.networks.text_encoder
        features = [encoder.encode(given, lora)[:, 0] if isinstance(given, list) else given for given in self.prompts]
        return [self.denoiser.embed_caption(each, lora) for each in features]

    def _encode_control(self, job: Job, steering: Steering) -> Steps[Tensor]:
        """Return what the ControlNet reads, with zeros in the channels that the request has nothing for.

        The first channels are the control image's latents. Version 2 has two more parts: one channel that is 1 where
        the source is kept, and the latents of the source with its repainted part gray.
        """
        params, controls, networks = self.params, self.params.controls, self.networks
        height, width, channels = params.height, params.width, params.channels
        device = self.denoiser.device
        control = torch.zeros(1, steering.controlnet.config.control_in_dim, *params.latent_shape[2:], device=device)
        if steering.image is not None:
            mean, _ = yield from self._encode_image(job, steering.image)
            control[:, :channels] = networks.scale_latents(mean)
        repainted_latents = self.latent_mask()
        if steering.inpaints and controls.source is not None and repainted_latents is not None:
            repainted_pixels = controls.latent_mask(height, width, 1, device)
            mean, _ = yield from self._encode_image(job, controls.source.image, gray=repainted_pixels)
            control[:, channels : channels + 1] = ~repainted_latents
            control[:, channels + 1 :] = networks.scale_latents(mean)
        return control

    def _encode_image(self, job: Job, image: Image.Image, gray: Tensor | None = None) -> Steps[tuple[Tensor, Tensor]]:
        """Return the VAE's posterior for an image at the output's size, without the pixels where `gray` is true."""
        height, width, networks = self.params.height, self.params.width, self.networks

        def encode(lora: LoRA) -> tuple[Tensor, Tensor]:
            pixels = to_pixels(image, height, width).to(self.denoiser.device)
            return networks.vae.encode(pixels if gray is None else pixels.masked_fill(gray, 0), lora)

        key = content_hash("posterior", image, height, width, gray)
        mean, log_variance = yield Encode(encode, height * width // PIXELS_PER_COST, key)
        job.timings["prompt_tokens"] += math.prod(self.params.grid)
        job.timings["input_image_tokens"] += math.prod(self.params.grid)
        return job.require_finite(mean, "The latents of an input image"), log_variance

    def _make_task(
        self, branches: list[GuidanceBranch], posterior: tuple[Tensor, Tensor] | None, noise_source: NoiseSource
    ) -> ImageTask:
        """Draw an image's noise in the order and the dtypes of diffusers' pipelines."""
        shape = self.params.latent_shape
        if posterior is None:
            return ImageTask(branches, noise_source.draw(shape, torch.float32))
        posterior_noise, noise = (noise_source.draw(shape, self.denoiser.build_config.dtype) for _ in range(2))
        if self.params.controls.latents is not None:
            posterior_noise, noise = noise, posterior_noise
        source = self.networks.scale_latents(posterior[0] + (posterior[1] / 2).exp() * posterior_noise)
        return ImageTask(branches, noise, source)

    def settings(self) -> dict[str, Any]:
        request = self.params.request
        settings = super().settings() | request.model_dump(include={"max_sequence_length"}, exclude_none=True)
        if self.steering is not None:
            settings["control_scale"] = self.steering.scale
        if len(self.prompts) > 1:
            settings["negative_prompt"] = request.negative_prompt or ""
            settings["cfg_normalization"] = or_default(request.cfg_normalization, 0.0)
            settings["cfg_truncation"] = or_default(request.cfg_truncation, 1.0)
        return settings
