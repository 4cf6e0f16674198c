"""All the model's weights, and the one pass that joins them: latents to velocity."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diptych.errors import InputError
from diptych.layers.batch import PassBatch, Row, shard_rows
from diptych.layers.build_config import BuildConfig
from diptych.models.hunyuan_image3.backbone import Backbone
from diptych.models.hunyuan_image3.config import Config
from diptych.models.hunyuan_image3.latent import ScalarEmbedding, ToTokens, ToVelocity
from diptych.models.hunyuan_image3.vae import Vae
from diptych.models.hunyuan_image3.vision import VisionTower
from diptych.parallel.layout import on_the_same_weights
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.kv_reshard import needs_all_gather, reshard_prefix_kv
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.step_cache import StepCache, TaylorCache
from diptych.runtime.work import DECODE, DECODE_IMAGE, DENOISE, ENCODE, PREFILL


class DenoiseInputs(NamedTuple):
    """All that a pass takes besides the latents and the time."""

    batch: PassBatch  # of this rank's branches
    branches: int
    graph_runner: CudaGraphRunner


class Networks(nn.Module):
    def __init__(self, config: Config, build_config: BuildConfig) -> None:
        super().__init__()
        width, channels, inner = config.hidden_size, config.vae.latent_channels, config.patch_embed_hidden_dim
        build_config = replace(build_config, quant=build_config.quant.for_moe_model())
        self.layout, decoding = on_the_same_weights(build_config.layout, build_config.ar_layout)
        if decoding.tensor.size % self.layout.tensor.size:
            raise InputError("both phases use one copy of the weights, so decoding must split each rank's further")
        self.backbone = Backbone(config, replace(build_config, layout=self.layout, view_split=self.layout.twins.size))
        self._views: list[Backbone] = []  # a list keeps it from being a child: it owns no weights
        if self.layout.twins.size > 1:
            self._views.append(Backbone(config, replace(build_config, layout=decoding)))
        self.build_config, self.graph_runner = build_config, CudaGraphRunner(build_config)
        self.to_tokens = ToTokens(channels, inner, width, build_config).to(build_config.dtype)
        self.to_velocity = ToVelocity(channels, inner, width, build_config).to(build_config.dtype)
        self.timestep_emb = ScalarEmbedding(width).to(build_config.dtype)
        self.guidance_emb = ScalarEmbedding(width).to(build_config.dtype) if config.cfg_distilled else None
        self.timestep_r_emb = ScalarEmbedding(width).to(build_config.dtype) if config.use_meanflow else None
        self.vision = VisionTower(config.vit, width).to(build_config.dtype)
        self.vae = Vae(config.vae, build_config).to(build_config.vae_dtype)
        if build_config.kernels.tuned:  # the layout of tokens, and of cuDNN's fastest convolutions
            nn.utils.convert_conv2d_weight_memory_format(self, torch.channels_last)
            nn.utils.convert_conv3d_weight_memory_format(self, torch.channels_last_3d)

    @property
    def device(self) -> torch.device:
        return self.backbone.wte.weight.device

    @property
    def ar_model(self) -> Backbone:
        """The backbone in the layout that prefills and decodes."""
        return self._views[0] if self._views else self.backbone

    def offload_units(self) -> list[OffloadUnit]:
        def everywhere(name: str, works: Sequence[str], streams: bool = False) -> OffloadUnit:
            return OffloadUnit(
                self.backbone.get_submodule(name), works, streams, [v.get_submodule(name) for v in self._views]
            )

        layers = range(len(self.backbone.layers))
        return [
            *(everywhere(f"layers.{number}.mlp", (PREFILL, DECODE, DENOISE), streams=True) for number in layers),
            everywhere("wte", ()),  # only a few rows are read
            OffloadUnit(self.to_tokens, (PREFILL, DENOISE)),
            OffloadUnit(self.to_velocity, (PREFILL, DENOISE)),
            OffloadUnit(self.vision, (ENCODE,)),
            OffloadUnit(self.vae.encoder, (ENCODE,)),
            OffloadUnit(self.vae.decoder, (DECODE_IMAGE,)),
        ]

    def denoise_inputs(self, branches: Sequence[Row], pool: Tensor) -> DenoiseInputs:
        """`pool` is the writer's, and holds the branches' pasts."""
        rows, pool = reshard_prefix_kv(branches, pool, self.layout, self.backbone.page_shape.kv_heads)
        batch = shard_rows(self.layout.cfg.deal(rows), self.layout, self.device, pool)
        return DenoiseInputs(batch, len(rows), self.graph_runner.fresh())

    def carried_bytes(self, pages: int) -> int:
        """The most that a scene holds outside the pool on any rank."""
        heads = math.ceil(self.backbone.kv_heads / self.layout.tensor.size / self.layout.ulysses.size)
        return pages * self.backbone.page_shape._replace(kv_heads=heads).bytes * needs_all_gather(self.layout)

    def offered_bytes(self) -> int:
        """Of a page, on the rank with the most heads."""
        heads = math.ceil(self.backbone.kv_heads / self.build_config.ar_layout.tensor.size)
        return self.backbone.page_shape._replace(kv_heads=heads).bytes

    def embed_clean(self, latents: Tensor) -> Tensor:
        """An input image's `<timestep>` token and latent tokens, `[1 + rows * columns, width]`."""
        zero = latents.new_zeros(1)
        return torch.cat([self.timestep_emb(zero), self.to_tokens(latents, zero)[0]])

    def velocities(
        self, latents: Tensor, sigmas: Tensor, guidance: float, scene: DenoiseInputs, cache: StepCache | None = None
    ) -> Tensor:
        """For `latents [1, Z, rows, columns]`, one velocity for each guidance branch.

        `sigmas` holds this step's noise level and the next one's.
        """
        timesteps = (1000 * sigmas).to(latents.device)
        tokens = scene.batch.seq_shard.share // 2  # its many small kernels make a graph worth having for longer passes

        def hidden(latents: Tensor, timesteps: Tensor) -> Tensor:
            embedded, seq_shard = self.embed_noisy(latents, timesteps, guidance), scene.batch.seq_shard
            x = seq_shard.mine(embedded.repeat(seq_shard.tokens // len(embedded), 1))
            return seq_shard.whole(self.backbone(x, scene.batch, cache)).unflatten(0, (-1, len(embedded)))

        def head(hidden: Tensor, timesteps: Tensor) -> Tensor:
            return self.to_velocity(hidden[:, -latents[0, 0].numel() :].unflatten(1, latents.shape[2:]), timesteps[:1])

        if isinstance(cache, TaylorCache):
            mine = head(cache(lambda: scene.graph_runner(hidden, latents, timesteps, tokens=tokens)), timesteps)
        else:
            mine = scene.graph_runner(lambda x, when: head(hidden(x, when), when), latents, timesteps, tokens=tokens)
        return self.layout.cfg.collect(mine, scene.branches)

    def embed_noisy(self, latents: Tensor, timesteps: Tensor, guidance: float) -> Tensor:
        """The tokens that a denoising step runs, from `<timestep>` on."""
        timestep, following = timesteps.split(1)
        parts = [self.timestep_emb(timestep)]
        if self.guidance_emb is not None:  # the model was distilled with this number rounded to bfloat16
            parts.append(self.guidance_emb(timestep.new_full((1,), 1000 * guidance).bfloat16()))
        if self.timestep_r_emb is not None:
            parts.append(self.timestep_r_emb(following))
        return torch.cat([*parts, self.to_tokens(latents, timestep)[0]])
