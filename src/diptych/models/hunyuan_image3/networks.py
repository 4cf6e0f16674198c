"""All the model's weights, and the one pass that joins them: latents to velocity."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from diptych.errors import InputError
from diptych.layers.backend import Backend
from diptych.layers.batch import PassBatch, Row, spread_rows
from diptych.layers.linear import borrow_weights
from diptych.layers.parts import DECODE, DECODE_IMAGE, DENOISE, ENCODE, PREFILL, Part
from diptych.layers.phases import carry_over, must_copy
from diptych.layers.replay import Replay
from diptych.layers.step_caches import StepCache, TaylorCache
from diptych.models.hunyuan_image3.backbone import Backbone
from diptych.models.hunyuan_image3.config import Config
from diptych.models.hunyuan_image3.latent import ScalarEmbedding, ToTokens, ToVelocity
from diptych.models.hunyuan_image3.vae import Vae
from diptych.models.hunyuan_image3.vision import VisionTower
from diptych.parallel.layout import on_the_same_weights


class Scene(NamedTuple):
    """All that a pass takes besides the latents and the time."""

    batch: PassBatch  # of this rank's branches
    branches: int
    replay: Replay


class Networks(nn.Module):
    def __init__(self, config: Config, backend: Backend) -> None:
        super().__init__()
        width, channels, inner = config.hidden_size, config.vae.latent_channels, config.patch_embed_hidden_dim
        self.layout, decoding = on_the_same_weights(backend.layout, backend.ar_layout)
        if decoding.tensor.size % self.layout.tensor.size:
            raise InputError("both phases use one copy of the weights, so decoding must split each rank's further")
        self.backbone = Backbone(config, replace(backend, layout=self.layout))
        self._views: list[Backbone] = []  # a list keeps it from being a child: it owns no weights
        if self.layout.twins.size > 1:
            self._views.append(Backbone(config, replace(backend, layout=decoding)))
        self.backend, self.replay = backend, Replay(backend)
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

    @property
    def writer(self) -> Backbone:
        """The backbone in the layout that prefills and decodes."""
        return self._views[0] if self._views else self.backbone

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for view in self._views:  # the weights have moved
            borrow_weights(view, self.backbone)
        return self

    def parts(self) -> list[Part]:
        def everywhere(name: str, works: Sequence[str], streams: bool = False) -> Part:
            return Part(self.backbone.get_submodule(name), works, streams, [v.get_submodule(name) for v in self._views])

        layers = range(len(self.backbone.layers))
        return [
            *(everywhere(f"layers.{number}.mlp", (PREFILL, DECODE, DENOISE), streams=True) for number in layers),
            everywhere("wte", ()),  # only a few rows are read
            Part(self.to_tokens, (PREFILL, DENOISE)),
            Part(self.to_velocity, (PREFILL, DENOISE)),
            Part(self.vision, (ENCODE,)),
            Part(self.vae.encoder, (ENCODE,)),
            Part(self.vae.decoder, (DECODE_IMAGE,)),
        ]

    def scene(self, branches: Sequence[Row], pool: Tensor) -> Scene:
        """`pool` is the writer's, and holds the branches' pasts."""
        rows, pool = carry_over(branches, pool, self.layout, self.backbone.page_shape.kv_heads)
        batch = spread_rows(self.layout.cfg.deal(rows), self.layout, self.device, pool)
        return Scene(batch, len(rows), self.replay.fresh())

    def carried_bytes(self, pages: int) -> int:
        """The most that a scene holds outside the pool on any rank."""
        heads = math.ceil(self.backbone.kv_heads / self.layout.tensor.size / self.layout.ulysses.size)
        return pages * self.backbone.page_shape._replace(kv_heads=heads).bytes * must_copy(self.layout)

    def offered_bytes(self) -> int:
        """Of a page, on the rank with the most heads."""
        heads = math.ceil(self.backbone.kv_heads / self.backend.ar_layout.tensor.size)
        return self.backbone.page_shape._replace(kv_heads=heads).bytes

    def embed_clean(self, latents: Tensor) -> Tensor:
        """An input image's `<timestep>` token and latent tokens, `[1 + rows * columns, width]`."""
        zero = latents.new_zeros(1)
        return torch.cat([self.timestep_emb(zero), self.to_tokens(latents, zero)[0]])

    def velocities(
        self, latents: Tensor, sigmas: Tensor, guidance: float, scene: Scene, cache: StepCache | None = None
    ) -> Tensor:
        """For `latents [1, Z, rows, columns]`, one velocity for each guidance branch.

        `sigmas` holds this step's noise level and the next one's.
        """
        timesteps = (1000 * sigmas).to(latents.device)
        tokens = scene.batch.spread.share // 2  # its many small kernels make a graph worth having for longer passes

        def hidden(latents: Tensor, timesteps: Tensor) -> Tensor:
            embedded, spread = self.embed_noisy(latents, timesteps, guidance), scene.batch.spread
            x = spread.mine(embedded.repeat(spread.tokens // len(embedded), 1))
            return spread.whole(self.backbone(x, scene.batch, cache)).unflatten(0, (-1, len(embedded)))

        def head(hidden: Tensor, timesteps: Tensor) -> Tensor:
            return self.to_velocity(hidden[:, -latents[0, 0].numel() :].unflatten(1, latents.shape[2:]), timesteps[:1])

        if isinstance(cache, TaylorCache):
            mine = head(cache(lambda: scene.replay(hidden, latents, timesteps, tokens=tokens)), timesteps)
        else:
            mine = scene.replay(lambda x, when: head(hidden(x, when), when), latents, timesteps, tokens=tokens)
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
