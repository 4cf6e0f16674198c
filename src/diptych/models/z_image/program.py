"""One request from end to end: encode the prompts, then denoise and decode each picture."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from diptych.layers.build_config import BuildConfig
from diptych.models.common.diffusion import DiffusionParams, draw_noise
from diptych.models.common.vae import Autoencoder
from diptych.models.z_image.config import Config
from diptych.models.z_image.dit import Branches, Dit
from diptych.models.z_image.text_encoder import TextEncoder
from diptych.result import Result
from diptych.runtime import flow_matching
from diptych.runtime.job import Job
from diptych.runtime.step_cache import ResidualCache, cache_bytes, open_cache
from diptych.runtime.work import Encode, Steps


class Networks(nn.Module):
    def __init__(self, config: Config, build_config: BuildConfig) -> None:
        super().__init__()
        self.text_encoder = TextEncoder(config.text_encoder, build_config)
        self.transformer = Dit(config.transformer, build_config)
        self.vae = Autoencoder(config.vae, build_config, encodes=False)


def guide(outputs: Tensor, scale: float, cap: float) -> Tensor:
    """Z-Image's own formula, whose `scale` is one less than the usual. `cap` bounds the growth of the norm."""
    guided = flow_matching.guide(outputs, scale + 1)
    if cap and len(outputs) > 1:
        guided = guided * (cap * outputs[0].float().norm() / guided.norm().clamp_min(1e-30)).clamp(max=1)
    return guided


@dataclass(frozen=True)
class ZImageProgram:
    config: Config
    networks: Networks
    params: DiffusionParams
    prompts: list[list[int] | Tensor]  # ids or features; the negative one follows if there is guidance
    cap: float
    truncation: float

    def __call__(self, job: Job) -> Steps[Result]:
        params, dit = self.params, self.networks.transformer
        tokens = len(self.prompts) * params.grid[0] * params.grid[1]
        yield from job.reserve(0, cache_bytes(dit.build_config, tokens, dit.config.dim))
        guided, unguided = yield Encode(self._branches, sum(map(len, self.prompts)))

        levels = torch.linspace(1, 1 / params.steps, params.steps, dtype=torch.float32)
        sigmas = torch.cat([flow_matching.shifted(levels, params.shift), torch.zeros(1)])
        progress = (1000 - sigmas * self.config.scheduler.num_train_timesteps) / 1000
        truncated = [guided is not unguided and done > self.truncation for done in progress.tolist()]

        def follow() -> Callable[[Tensor, int], Tensor]:
            cache = open_cache(dit.build_config, params.steps, job.timings)

            def velocity(x: Tensor, step: int) -> Tensor:
                if isinstance(cache, ResidualCache) and truncated[step] != truncated[step - 1]:
                    cache.forget()
                ways = dit(x, progress[step : step + 1].to(x.device), unguided if truncated[step] else guided, cache)
                return -guide(ways, params.guidance, self.cap)

            return velocity

        draw = functools.partial(draw_noise, dit.config.in_channels, torch.float32, dit.x_pad_token.device)
        settings: dict[str, object] = {}
        if len(self.prompts) > 1:
            settings = {"negative_prompt": params.request.negative_prompt or ""}
            settings |= {"cfg_normalization": self.cap, "cfg_truncation": self.truncation}
        return (yield from params.paint(job, draw, sigmas, follow, tokens, self._decode, settings))

    def _branches(self) -> tuple[Branches, Branches]:
        """With the negative prompt, if there is one, and without."""
        dit, encode = self.networks.transformer, self.networks.text_encoder
        captions = [dit.caption(encode(prompt) if isinstance(prompt, list) else prompt) for prompt in self.prompts]
        alone = dit.branches(captions[:1], self.params.grid)
        return dit.branches(captions, self.params.grid) if captions[1:] else alone, alone

    def _decode(self, latents: Tensor) -> Tensor:
        vae = self.networks.vae
        return vae.decode(latents / vae.config.scaling_factor + (vae.config.shift_factor or 0))
