"""One Z-Image request from end to end: encode the prompts, and then denoise and decode each image."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from diptych.models.common.diffusion import DiffusionParams, draw_noise, generate_images
from diptych.models.z_image.config import Config
from diptych.models.z_image.dit import DenoiseInputs
from diptych.models.z_image.networks import Networks
from diptych.result import Result
from diptych.runtime.flow_matching import VelocityFn, apply_cfg, shift_sigmas
from diptych.runtime.job import Job
from diptych.runtime.step_cache import ResidualCache, make_step_cache, step_cache_bytes
from diptych.runtime.work import Encode, Steps


def apply_normalized_cfg(predictions: Tensor, scale: float, max_norm_ratio: float) -> Tensor:
    """Apply Z-Image's classifier-free guidance, whose `scale` is one less than the usual.

    Unless `max_norm_ratio` is 0, the result's norm is limited to that multiple of the conditional prediction's.
    """
    guided = apply_cfg(predictions, scale + 1)
    if max_norm_ratio and len(predictions) > 1:
        max_norm = max_norm_ratio * predictions[0].float().norm()
        guided = guided * (max_norm / guided.norm().clamp_min(1e-30)).clamp(max=1)
    return guided


@dataclass(frozen=True)
class ZImageProgram:
    """The program of one request."""

    config: Config
    networks: Networks
    params: DiffusionParams
    prompts: list[list[int] | Tensor]  # token ids or `prompt_embeds`; with guidance, the negative prompt comes second
    cfg_normalization: float
    cfg_truncation: float  # guidance stops once 1 - sigma exceeds this

    def __call__(self, job: Job) -> Steps[Result]:
        params, dit = self.params, self.networks.transformer
        is_guided = len(self.prompts) > 1
        step_tokens = len(self.prompts) * math.prod(params.grid)
        yield from job.reserve(0, step_cache_bytes(dit.build_config, step_tokens, dit.config.dim))
        all_branches, conditional_only = yield Encode(self._encode_prompts, sum(map(len, self.prompts)))

        unshifted = torch.linspace(1, 1 / params.steps, params.steps, dtype=torch.float32)
        sigmas = torch.cat([shift_sigmas(unshifted, params.shift), torch.zeros(1)])
        progress = (1000 - sigmas * self.config.scheduler.num_train_timesteps) / 1000
        truncated = [is_guided and value > self.cfg_truncation for value in progress.tolist()]

        def make_velocity_fn() -> VelocityFn:
            cache = make_step_cache(dit.build_config, params.steps, job.timings)

            def velocity(x: Tensor, step: int) -> Tensor:
                if isinstance(cache, ResidualCache) and truncated[step] != truncated[step - 1]:
                    cache.invalidate()
                inputs = conditional_only if truncated[step] else all_branches
                predictions = dit(x, progress[step : step + 1].to(x.device), inputs, cache)
                return -apply_normalized_cfg(predictions, params.guidance, self.cfg_normalization)

            return velocity

        settings: dict[str, object] = {}
        if is_guided:
            settings = {
                "negative_prompt": params.request.negative_prompt or "",
                "cfg_normalization": self.cfg_normalization,
                "cfg_truncation": self.cfg_truncation,
            }
        return (
            yield from generate_images(
                job,
                params,
                noise_fn=functools.partial(draw_noise, dit.config.in_channels, torch.float32, dit.x_pad_token.device),
                sigmas=sigmas,
                make_velocity_fn=make_velocity_fn,
                step_tokens=step_tokens,
                decode=self.networks.decode_latents,
                family_settings=settings,
            )
        )

    def _encode_prompts(self) -> tuple[DenoiseInputs, DenoiseInputs]:
        """Return the DiT's inputs for all guidance branches, and those for the conditional branch alone."""
        dit, text_encoder = self.networks.transformer, self.networks.text_encoder
        captions = [
            dit.embed_caption(text_encoder(prompt) if isinstance(prompt, list) else prompt) for prompt in self.prompts
        ]
        conditional_only = dit.denoise_inputs(captions[:1], self.params.grid)
        if len(captions) == 1:
            return conditional_only, conditional_only
        return dit.denoise_inputs(captions, self.params.grid), conditional_only
