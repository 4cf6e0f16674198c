"""All of HunyuanImage-3.0's networks, and the forward pass of a denoising step, from latents to velocity."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diptych.config.step_cache import TaylorConfig
from diptych.errors import InputError
from diptych.layers.batch import ChainedBatch, PassBatch, Row, SpanBatch, shard_rows
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import LoRA
from diptych.layers.pipeline import run_side_by_side
from diptych.models.hunyuan_image3.backbone import Backbone
from diptych.models.hunyuan_image3.config import Config
from diptych.models.hunyuan_image3.latent_projection import LatentsToTokens, ScalarEmbedding, TokensToVelocity
from diptych.models.hunyuan_image3.vae import Vae
from diptych.models.hunyuan_image3.vision import VisionTower
from diptych.parallel.layout import with_shared_kv_heads
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.kv_reshard import needs_all_gather, reshard_prefix_kv
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.step_cache import StepCache
from diptych.runtime.work import DECODE, DECODE_IMAGE, DENOISE, ENCODE, PREFILL, DeferredPrefill


class GuidanceBranch(NamedTuple):
    """One branch of classifier-free guidance: the image's tokens, and the KV of the prefix that they attend to."""

    row: Row
    pool: Tensor | None  # the KV pool's storage


class DenoiseInputs(NamedTuple):
    """Everything that a pass takes besides the latents and the scalars."""

    batch: PassBatch  # of this rank's branches
    local_branches: Sequence[int]  # of each image
    total_branches: Sequence[int]  # the same, on all ranks
    graph_runner: CudaGraphRunner
    prefills: Sequence[DeferredPrefill] = ()


class Networks(nn.Module):
    """The module that owns all weights. It implements `runtime.work.PrefillingDenoiser`.

    `backbone` has the parallel layout of denoising. If the AR phase has another, `ar_model` is a second module tree
    whose weights are views of the same storage.
    """

    def __init__(self, config: Config, build_config: BuildConfig) -> None:
        super().__init__()
        width, channels, inner = config.hidden_size, config.vae.latent_channels, config.patch_embed_hidden_dim
        build_config = replace(build_config, quant=build_config.quant.for_moe_model())
        self.layout, ar_layout = with_shared_kv_heads(build_config.layout, build_config.ar_layout)
        if ar_layout.tensor.size % self.layout.tensor.size:
            raise InputError(
                "both phases use one copy of the weights, "
                "so ar_tensor_parallel_size must be a multiple of tensor_parallel_size"
            )
        view_split = self.layout.weight_peers.size
        self.backbone = Backbone(config, replace(build_config, layout=self.layout, view_split=view_split))
        self._views: list[Backbone] = []  # in a list, so that it is not a submodule: it owns no weights
        if self.layout.weight_peers.size > 1:
            self._views.append(Backbone(config, replace(build_config, layout=ar_layout)))
        self.build_config, self.width = build_config, width
        self.graph_runner = CudaGraphRunner(build_config)
        self.to_tokens = LatentsToTokens(channels, inner, width, build_config).to(build_config.dtype)
        self.to_velocity = TokensToVelocity(channels, inner, width, build_config).to(build_config.dtype)
        self.timestep_emb = ScalarEmbedding(width).to(build_config.dtype)
        self.guidance_emb = ScalarEmbedding(width).to(build_config.dtype) if config.cfg_distilled else None
        self.timestep_r_emb = ScalarEmbedding(width).to(build_config.dtype) if config.use_meanflow else None
        self.vision = build_config.unsplit_part("vision", lambda: VisionTower(config.vit, width).to(build_config.dtype))
        self.vae = build_config.unsplit_part("vae", lambda: Vae(config.vae, build_config).to(build_config.vae_dtype))
        if build_config.kernels.tuned:  # the memory format of tokens, and of cuDNN's fastest convolutions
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
        def backbone_unit(name: str, work_kinds: Sequence[str], streams: bool = False) -> OffloadUnit:
            views = [view.get_submodule(name) for view in self._views]
            return OffloadUnit(self.backbone.get_submodule(name), work_kinds, streams, views)

        in_every_pass, experts = (PREFILL, DECODE, DENOISE), []
        for index in self.backbone.layers.held:
            moe, offloaded = self.backbone.layers[index].mlp, self.build_config.offloaded_experts
            parts = {"down": [moe.down], "routed": [moe.up, moe.down], "all": []}[offloaded]
            experts.append(backbone_unit(f"layers.{index}.mlp", in_every_pass, streams=True)._replace(parts=parts))
        return [
            *experts,
            backbone_unit("wte", ()),  # only a few rows are read
            backbone_unit("lm_head", (DECODE,)),
            OffloadUnit(self.to_tokens, (PREFILL, DENOISE)),
            OffloadUnit(self.to_velocity, (PREFILL, DENOISE)),
            OffloadUnit(self.vision, (ENCODE,)),
            OffloadUnit(self.vae.encoder, (ENCODE,)),
            OffloadUnit(self.vae.decoder, (DECODE_IMAGE,)),
        ]

    def denoise_inputs(self, images: Sequence[Sequence[GuidanceBranch]], lora: LoRA) -> DenoiseInputs:
        rows: Sequence[Row] = [branch.row for branches in images for branch in branches]
        if (pool := images[0][0].pool) is not None:
            rows, pool = reshard_prefix_kv(rows, pool, self.layout, self.backbone.page_shape.kv_heads)
        remaining, totals = iter(rows), [len(branches) for branches in images]
        local = [self.layout.cfg.shard_items(list(islice(remaining, count))) for count in totals]
        batch = shard_rows([row for own in local for row in own], self.layout, self.device, pool, has_experts=True)
        return DenoiseInputs(batch, [len(own) for own in local], totals, self.graph_runner.for_batch())

    @property
    def defers_prefills(self) -> bool:
        """Whether prefills may be deferred to a denoising pass. That needs offloading, shared passes and one layout."""
        layout, build_config = self.layout, self.build_config
        is_one_layout = not self._views and layout.sequence.size == layout.cfg.size == layout.pipeline.size == 1
        return build_config.offloads and build_config.batches_images and is_one_layout

    def with_prefills(self, inputs: DenoiseInputs, prefills: Sequence[DeferredPrefill]) -> DenoiseInputs:
        return inputs._replace(prefills=prefills)

    def resharded_kv_bytes(self, pages: int) -> int:
        """Return the most memory outside the pool that `denoise_inputs` holds on any rank, for so many pages."""
        if not needs_all_gather(self.layout):
            return 0
        heads = math.ceil(self.backbone.kv_heads / self.layout.tensor.size / self.layout.ulysses.size)
        return pages * self._page_bytes(heads)

    def handoff_bytes_per_token(self) -> int:
        """Return the size of one token's KV in the AR phase, on the rank with the most heads."""
        heads = math.ceil(self.backbone.kv_heads / self.build_config.ar_layout.tensor.size)
        return self._page_bytes(heads)

    def _page_bytes(self, heads: int) -> int:
        """Return the size of one token's KV for so many heads, on the rank with the most layers."""
        layers = self.layout.most_layers(self.backbone.layers.count)
        return self.backbone.page_shape._replace(layers=layers, kv_heads=heads).bytes

    def embed_input_latents(self, latents: Tensor, lora: LoRA) -> Tensor:
        """Return an input image's `<timestep>` token, at 0, and its latent tokens: `[1 + rows * columns, width]`."""
        zero = latents.new_zeros(1)
        return torch.cat([self.timestep_emb(zero, lora), self.to_tokens(latents, zero, lora)[0]])

    def predict(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: DenoiseInputs, cache: StepCache | None, lora: LoRA
    ) -> list[Tensor]:
        """Return each image's velocities.

        Its scalars are the timesteps of this step and of the next, and 1000 times its guidance scale.
        The images' tokens attend to the prefix KV in the pool, but their own KV is never stored.
        """
        seq_shard = inputs.batch.seq_shard
        # This network has many small kernels, so a CUDA graph pays for passes that are twice as long as a dense one's.
        graph_tokens = seq_shard.local_tokens // 2

        def run_backbone(latents: Sequence[Tensor], scalars: Tensor, lora: LoRA) -> list[Tensor]:
            """Return each image's hidden states, `[branches, tokens, width]`."""
            embedded = [self.embed_noisy(x, own, lora) for x, own in zip(latents, scalars, strict=True)]
            images = list(zip(embedded, inputs.local_branches, strict=True))
            x = seq_shard.split(torch.cat([tokens for tokens, branches in images for _ in range(branches)]))
            hidden = seq_shard.all_gather(self._run_layers(x, inputs, cache, lora))
            parts = hidden.split([len(tokens) * branches for tokens, branches in images])
            return [part.unflatten(0, (branches, -1)) for part, (_, branches) in zip(parts, images, strict=True)]

        def run_image_head(hidden: Sequence[Tensor], scalars: Tensor, lora: LoRA) -> list[Tensor]:
            def velocities_of(image: int) -> tuple[Tensor]:
                grid = latents[image].shape[2:]
                tokens = hidden[image][:, -grid.numel() :].unflatten(1, grid)
                return (self.to_velocity(tokens, scalars[image, :1], lora),)

            like = [(own.new_empty(len(own), *x.shape[1:]),) for own, x in zip(hidden, latents, strict=True)]
            return [velocities for (velocities,) in run_side_by_side(self.layout.pipeline, like, velocities_of)]

        def run_both(latents: Sequence[Tensor], scalars: Tensor, lora: LoRA) -> list[Tensor]:
            return run_image_head(run_backbone(latents, scalars, lora), scalars, lora)

        if cache and isinstance(self.build_config.step_cache, TaylorConfig):  # it skips the backbone, never the head
            hidden = cache(
                lambda: inputs.graph_runner(run_backbone, latents, scalars, lora=lora, tokens=graph_tokens)[0]
            )
            local = run_image_head([hidden], scalars, lora)
        else:
            local = inputs.graph_runner(run_both, latents, scalars, lora=lora, tokens=graph_tokens)
        return [self.layout.cfg.gather_items(x, count) for x, count in zip(local, inputs.total_branches, strict=True)]

    def _run_layers(self, x: Tensor, inputs: DenoiseInputs, cache: StepCache | None, lora: LoRA) -> Tensor:
        """Return the hidden states of the images' tokens `x`. The tokens of any prefills go first in the same pass."""
        if not inputs.prefills:
            return self.backbone(x, inputs.batch, lora, cache)
        assert isinstance(inputs.batch, SpanBatch)
        batch = ChainedBatch([*(prefill.batch for prefill in inputs.prefills), inputs.batch])
        embeddings = [prefill.embeddings for prefill in inputs.prefills]
        return self.backbone(torch.cat([*embeddings, x]), batch, lora)[-len(x) :]

    def embed_noisy(self, latents: Tensor, scalars: Tensor, lora: LoRA) -> Tensor:
        """Return the embeddings that a denoising step runs, from the `<timestep>` token to the last latent."""
        timestep, next_timestep, guidance = scalars.split(1)
        embeddings = [self.timestep_emb(timestep, lora)]
        if self.guidance_emb is not None:  # the model was distilled with this number rounded to bfloat16
            embeddings.append(self.guidance_emb(guidance.bfloat16(), lora))
        if self.timestep_r_emb is not None:
            embeddings.append(self.timestep_r_emb(next_timestep, lora))
        return torch.cat([*embeddings, self.to_tokens(latents, timestep, lora)[0]])
