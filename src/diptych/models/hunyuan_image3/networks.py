"""All the model's weights, and the one pass that joins them: latents to velocity."""

import torch
from torch import Tensor, nn

from diptych.layers.backend import Backend
from diptych.layers.batch import SpanBatch
from diptych.models.hunyuan_image3.backbone import Backbone
from diptych.models.hunyuan_image3.config import Config
from diptych.models.hunyuan_image3.latent import ScalarEmbedding, ToTokens, ToVelocity
from diptych.models.hunyuan_image3.vae import Vae
from diptych.models.hunyuan_image3.vision import VisionTower


class Networks(nn.Module):
    def __init__(self, config: Config, backend: Backend) -> None:
        super().__init__()
        width, channels, inner = config.hidden_size, config.vae.latent_channels, config.patch_embed_hidden_dim
        self.backbone = Backbone(config, backend)
        self.to_tokens = ToTokens(channels, inner, width, backend).to(backend.dtype)
        self.to_velocity = ToVelocity(channels, inner, width, backend).to(backend.dtype)
        self.timestep_emb = ScalarEmbedding(width).to(backend.dtype)
        self.guidance_emb = ScalarEmbedding(width).to(backend.dtype) if config.cfg_distilled else None
        self.timestep_r_emb = ScalarEmbedding(width).to(backend.dtype) if config.use_meanflow else None
        self.vision = VisionTower(config.vit, width).to(backend.dtype)
        self.vae = Vae(config.vae, backend).to(backend.vae_dtype)
        if backend.kernels.tuned:  # the layout of tokens, and of cuDNN's fastest convolutions
            nn.utils.convert_conv2d_weight_memory_format(self, torch.channels_last)
            nn.utils.convert_conv3d_weight_memory_format(self, torch.channels_last_3d)

    @property
    def device(self) -> torch.device:
        return self.backbone.wte.weight.device

    def embed_clean(self, latents: Tensor) -> Tensor:
        """An input image's `<timestep>` token and latent tokens, `[1 + rows * columns, width]`."""
        zero = latents.new_zeros(1)
        return torch.cat([self.timestep_emb(zero), self.to_tokens(latents, zero)[0]])

    def velocities(self, latents: Tensor, sigmas: Tensor, guidance: float, batch: SpanBatch) -> Tensor:
        """For `latents [1, Z, rows, columns]`, one velocity for each row (guidance branch) of `batch`.

        `sigmas` holds this step's noise level and the next one's.
        """
        timesteps = (1000 * sigmas).to(latents.device)
        tokens = self.embed_noisy(latents, timesteps, guidance)
        branches = len(batch.positions) // len(tokens)
        hidden = self.backbone(tokens.repeat(branches, 1), batch).unflatten(0, (branches, -1))
        return self.to_velocity(hidden[:, -latents[0, 0].numel() :].unflatten(1, latents.shape[2:]), timesteps[:1])

    def embed_noisy(self, latents: Tensor, timesteps: Tensor, guidance: float) -> Tensor:
        """The tokens that a denoising step runs, from `<timestep>` on."""
        timestep, following = timesteps.split(1)
        parts = [self.timestep_emb(timestep)]
        if self.guidance_emb is not None:  # the model was distilled with this number rounded to bfloat16
            parts.append(self.guidance_emb(timestep.new_full((1,), 1000 * guidance).bfloat16()))
        if self.timestep_r_emb is not None:
            parts.append(self.timestep_r_emb(following))
        return torch.cat([*parts, self.to_tokens(latents, timestep)[0]])
