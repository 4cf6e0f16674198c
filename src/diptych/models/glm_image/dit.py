"""GLM-Image's diffusion transformer (DiT).

Each guidance branch is one sequence with full attention: its glyph tokens, and then the image's tokens. An image
token is the sum of a patch of latents and the embedding of its VQ code. Input images are seen through their cached
KV.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.kernels.attention import RopeAngles
from diptych.kernels.norm import Norm, ResidualNorm
from diptych.kv.pool import NULL_PAGE, Integers
from diptych.layers.batch import PassBatch, Row, shard_rows
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.embedding import Embedding, sinusoids
from diptych.layers.linear import ColumnParallelLinear, RowParallelLinear
from diptych.layers.lora import Linear, LoRA, Sequential
from diptych.layers.rope import Grid, axial_rope, grid_positions
from diptych.layers.self_attention import UnpackedAttention
from diptych.models.glm_image.config import DiTConfig
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.step_cache import StepCache

_EPS = 1e-5
_IMAGE, _TEXT = 0, 1  # the token types, each of which has its own modulation


class GuidanceBranch(NamedTuple):
    """What one branch of classifier-free guidance is conditioned on."""

    glyphs: Tensor  # [tokens, text width], from the glyph encoder
    grid: Grid
    codes: Tensor | None  # [rows / 2, columns / 2]; None for the unconditional branch
    kv_cache: Tensor | None = None  # of the request's input images; the same for all branches of a pass
    input_pages: Integers | None = None  # those of its pages that this branch attends to


class DenoiseInputs(NamedTuple):
    """Everything that a pass takes besides the latents and the timesteps, for this rank's branches."""

    embeddings: Tensor  # [tokens, width]: the projected glyphs and codes
    token_types: Tensor  # for each token that this rank computes: twice its image's number, plus `_IMAGE` or `_TEXT`
    image_indices: Sequence[Tensor]  # for each image, `[branches, rows * columns]`: its tokens in `embeddings`
    size_emb: Tensor  # for each image, the embedding of its size, which is added to that of its timestep
    rope_angles: RopeAngles
    batch: PassBatch
    total_branches: Sequence[int]  # of each image, on all ranks
    graph_runner: CudaGraphRunner


def _adaln(params: Tensor, token_types: Tensor) -> tuple[Norm, Norm]:
    """Return adaLN's modulated norm before a sublayer, and its gate after it. `params` is `[3, token types, width]`."""
    shift, scale, gate = params
    return Norm(1 + scale, _EPS, "layer", shift, token_types), Norm(gate, style="gate", token_types=token_types)


def _mlp(inputs: int, width: int, activation: nn.Module) -> Sequential:
    return Sequential(Linear(inputs, width), activation, Linear(width, width))


class JointAttention(UnpackedAttention):
    """Attention over text and image tokens together, under diffusers' names for its projections."""

    QKV_NAMES, OUTPUT_NAME = ("to_q", "to_k", "to_v"), "to_out.0"


class TransformerBlock(nn.Module):
    """Attention and a GELU MLP, each modulated and gated by the timestep (adaLN)."""

    def __init__(self, config: DiTConfig, layer_index: int, build_config: BuildConfig) -> None:
        super().__init__()
        heads, head_dim = config.num_attention_heads, config.attention_head_dim
        self.kernels, width = build_config.kernels, heads * head_dim
        self.modulation = Linear(config.time_embed_dim, 12 * width, dtype=build_config.dtype)
        prefix, quant = f"transformer.transformer_blocks.{layer_index}", build_config.quant
        self.attn1 = JointAttention(
            layer_index,
            width,
            (heads, heads, head_dim),
            "layer_rope",
            _EPS,
            build_config,
            f"{prefix}.attn1",
            (True, True),
        )
        up_method = quant.method_for("dense_mlp", f"{prefix}.ff.net.0.proj")
        down_method = quant.method_for("dense_mlp", f"{prefix}.ff.net.2")
        self.up = ColumnParallelLinear(width, 4 * width, build_config, up_method, bias=True)
        self.down = RowParallelLinear(4 * width, width, build_config, down_method, bias=True)

    def forward(self, x: Tensor, time_emb: Tensor, inputs: DenoiseInputs, lora: LoRA) -> Tensor:
        by_image = self.modulation(time_emb, lora).unflatten(1, (2, 3, 2, -1))
        attention_params, mlp_params = by_image.movedim(0, 2).flatten(2, 3).contiguous()
        attention_norm, attention_gate = _adaln(attention_params, inputs.token_types)
        mlp_norm, mlp_gate = _adaln(mlp_params, inputs.token_types)
        attended = self.attn1(x, attention_norm, inputs.rope_angles, inputs.batch, lora)
        between = ResidualNorm.of(attention_gate, x, mlp_norm)
        shard = inputs.batch.seq_shard
        update = self.down(self.up(attended, between, lora, shard.gather()), lora, shard, activation="gelu")
        return self.kernels.normalize(update, mlp_gate, residual=between.total)


class GlmDiT(nn.Module):
    """Implements `runtime.work.Denoiser`."""

    def __init__(self, config: DiTConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.config, self.build_config = config, build_config
        self.dtype, self.layout, self.kernels = build_config.dtype, build_config.layout, build_config.kernels
        self.width = width = config.num_attention_heads * config.attention_head_dim
        time_dim = config.time_embed_dim
        patch_dim = 4 * config.in_channels  # 2 x 2 latents
        self.graph_runner = CudaGraphRunner(build_config)
        self.image_projector = Linear(patch_dim, width)
        self.glyph_projector = _mlp(config.text_embed_dim, width, nn.GELU())
        self.prior_token_embedding = Embedding(config.prior_vq_quantizer_codebook_size, width, self.dtype)
        self.prior_projector = _mlp(width, width, nn.SiLU())
        self.timestep_embedder = _mlp(time_dim, time_dim, nn.SiLU())
        self.condition_embedder = _mlp(4 * config.condition_dim, time_dim, nn.SiLU())
        self.final_modulation = Linear(time_dim, 2 * width)
        self.proj_out = Linear(width, patch_dim)
        self.to(self.dtype)
        self.transformer_blocks = BlockStack(
            (TransformerBlock(config, index, build_config) for index in range(config.num_layers)), self.layout
        )
        heads = self.layout.ulysses.span(len(self.layout.tensor.span(config.num_attention_heads)))
        self._kv_shape = 2, len(heads), config.attention_head_dim

    @property
    def device(self) -> torch.device:
        return self.proj_out.weight.device

    def kv_cache_bytes(self, tokens: int) -> int:
        """Return the memory that the KV of this many tokens takes on the rank with the most heads and layers."""
        config = self.config
        heads = math.ceil(config.num_attention_heads / self.layout.kv_head_shards)
        layers = self.layout.most_layers(config.num_layers)
        return tokens * layers * 2 * heads * config.attention_head_dim * self.dtype.itemsize

    def new_kv_cache(self, tokens: int) -> Tensor:
        """Allocate storage for the KV of one request's input images. Their pages start after `NULL_PAGE`.

        It is separate from the engine's KV pool, whose pages have the shape of the AR model.
        """
        pages = NULL_PAGE + 1 + tokens
        return torch.empty(len(self.transformer_blocks), pages, *self._kv_shape, dtype=self.dtype, device=self.device)

    def denoise_inputs(
        self, images: Sequence[Sequence[GuidanceBranch]], lora: LoRA, store_pages: Integers | None = None
    ) -> DenoiseInputs:
        """Embed this rank's guidance branches. With `store_pages`, a pass writes its tokens' KV to those pages."""
        rows, embeddings, types = [], [], []
        for number, branches in enumerate(images):
            for glyphs, grid, codes, _, input_pages in self.layout.cfg.shard_items(branches):
                image_positions = grid_positions(*grid)
                glyph_tokens = self.glyph_projector(glyphs.to(self.device, self.dtype), lora)
                embeddings += [glyph_tokens, self._embed_codes(codes, len(image_positions), lora)]
                types.append(2 * number + np.repeat([_TEXT, _IMAGE], [len(glyphs), len(image_positions)]))
                positions = np.pad(image_positions, ((len(glyphs), 0), (0, 0)))  # text is at 0, and is not rotated
                start = 0 if input_pages is None else len(input_pages)
                rows.append(Row(positions, [(start, start + len(positions))], input_pages))

        batch = shard_rows(rows, self.layout, self.device, images[0][0].kv_cache, store_pages)
        token_types, grids = np.concatenate(types), [branches[0].grid for branches in images]
        image_indices = [
            np.flatnonzero(token_types == 2 * number + _IMAGE).reshape(-1, math.prod(grid))
            for number, grid in enumerate(grids)
        ]
        crops_and_sizes = torch.tensor([[0, 0, 16 * grid[0], 16 * grid[1]] for grid in grids], device=self.device)
        size_features = sinusoids(crops_and_sizes.flatten(), self.config.condition_dim).view(len(grids), -1)
        return DenoiseInputs(
            embeddings=torch.cat(embeddings),
            token_types=batch.seq_shard.split(torch.from_numpy(token_types).to(self.device)),
            image_indices=[torch.from_numpy(indices).to(self.device) for indices in image_indices],
            size_emb=self.condition_embedder(size_features.to(self.dtype), lora),
            rope_angles=axial_rope(batch.positions, [self.config.attention_head_dim // 4] * 2, 10000.0),
            batch=batch,
            total_branches=[len(branches) for branches in images],
            graph_runner=self.graph_runner.for_batch(),
        )

    def predict(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: DenoiseInputs, cache: StepCache | None, lora: LoRA
    ) -> list[Tensor]:
        """Return each image's velocities. Its only scalar is its timestep."""
        run = functools.partial(self._predict_local, inputs=inputs, cache=cache)
        if inputs.batch.store_pages is not None:  # an input image passes once, so no CUDA graph would be replayed
            return run(latents, scalars, lora=lora)
        local = inputs.graph_runner(run, latents, scalars, lora=lora, tokens=inputs.batch.seq_shard.local_tokens)
        return [self.layout.cfg.gather_items(x, count) for x, count in zip(local, inputs.total_branches, strict=True)]

    def _predict_local(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: DenoiseInputs, cache: StepCache | None, lora: LoRA
    ) -> list[Tensor]:
        """Return the velocities of this rank's branches of each image."""
        seq_shard = inputs.batch.seq_shard
        features = sinusoids(scalars[:, 0], self.config.time_embed_dim)
        time_emb = F.silu(self.timestep_embedder(features.to(self.dtype), lora) + inputs.size_emb)
        patches = [F.pixel_unshuffle(image.to(self.dtype), 2)[0] for image in latents]  # [4 * C, rows, columns]
        x = inputs.embeddings.clone()
        for indices, own in zip(inputs.image_indices, patches, strict=True):
            x[indices] += self.image_projector(own.flatten(1).T, lora)
        x = seq_shard.split(x)
        x = self.transformer_blocks(x, time_emb, inputs, lora, batch=inputs.batch, cache=cache)

        scale, shift = (part.contiguous() for part in self.final_modulation(time_emb, lora).chunk(2, 1))
        final_norm = Norm(1 + scale, _EPS, "layer", shift, inputs.token_types // 2)
        output = seq_shard.all_gather(self.proj_out(self.kernels.normalize(x, final_norm), lora))
        return [
            F.pixel_shuffle(output[indices].mT.unflatten(2, own.shape[1:]), 2)
            for indices, own in zip(inputs.image_indices, patches, strict=True)
        ]

    def _embed_codes(self, codes: Tensor | None, tokens: int, lora: LoRA) -> Tensor:
        table = self.prior_token_embedding.weight
        if codes is None:  # the embeddings are zero, but the projector's biases still count
            return self.prior_projector(table.new_zeros(1, table.shape[1]), lora).expand(tokens, -1)
        coarse = self.prior_projector(table[codes.to(self.device)], lora)  # each code covers 2 x 2 tokens
        return coarse.repeat_interleave(2, 0).repeat_interleave(2, 1).flatten(0, 1)
