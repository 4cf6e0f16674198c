"""The diffusion transformer. Each guidance branch is a row: its glyphs, then its picture."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.kernels.attention import RopeAngles
from diptych.kernels.norm import Norm
from diptych.kv.pool import SPARE_PAGE, Integers
from diptych.layers.attention import UnpackedAttention
from diptych.layers.batch import PassBatch, Row, shard_rows
from diptych.layers.build_config import BuildConfig
from diptych.layers.embedding import Embedding
from diptych.layers.linear import ColumnParallelLinear, RowParallelLinear
from diptych.layers.rope import axial_rope
from diptych.layers.timestep import sinusoids
from diptych.models.common.diffusion import grid_positions
from diptych.models.glm_image.config import DitConfig
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.step_cache import StepCache, run_blocks

_EPS = 1e-5


class Branch(NamedTuple):
    glyphs: Tensor  # [tokens, text width]
    codes: Tensor | None  # [rows / 2, columns / 2]; None is the unconditional branch's
    past: Integers | None = None  # the pages of the sources that it sees


class DenoiseInputs(NamedTuple):
    """All that a pass takes besides the latents and the time."""

    tokens: Tensor  # [tokens, width]: projected glyphs and codes
    kinds: Tensor  # for each token that this rank computes, 0 for the picture and 1 for text
    cells: Tensor  # [branches, rows * columns]: where the pictures' tokens are
    size: Tensor  # the size's share of the conditioning
    rotation: RopeAngles
    batch: PassBatch
    branches: int  # on all ranks; the rest is of this rank's
    graph_runner: CudaGraphRunner


def modulation(vectors: Tensor, kinds: Tensor) -> tuple[Norm, Norm]:
    """From a shift, a scale and a gate for each kind of token: what comes before half a block, and what after."""
    shift, scale, gate = vectors
    return Norm(1 + scale, _EPS, "layer", shift, kinds), Norm(gate, style="gate", kinds=kinds)


def _mlp(inputs: int, width: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), activation, nn.Linear(width, width))


class Attention(UnpackedAttention):
    QKV_NAMES, OUTPUT_NAME = ("to_q", "to_k", "to_v"), "to_out.0"


class Block(nn.Module):
    def __init__(self, config: DitConfig, number: int, build_config: BuildConfig) -> None:
        super().__init__()
        heads, head_dim = config.num_attention_heads, config.attention_head_dim
        self.kernels, width = build_config.kernels, heads * head_dim
        self.modulation = nn.Linear(config.time_embed_dim, 12 * width, dtype=build_config.dtype)
        prefix, quant = f"transformer.transformer_blocks.{number}", build_config.quant
        self.attn1 = Attention(
            number, width, (heads, heads, head_dim), "layer_rope", _EPS, build_config, f"{prefix}.attn1", (True, True)
        )
        up_method = quant.method_for("dense_mlp", f"{prefix}.ff.net.0.proj")
        down_method = quant.method_for("dense_mlp", f"{prefix}.ff.net.2")
        self.up = ColumnParallelLinear(width, 4 * width, build_config, up_method, bias=True)
        self.down = RowParallelLinear(4 * width, width, build_config, down_method, bias=True)

    def forward(self, x: Tensor, time: Tensor, scene: DenoiseInputs) -> Tensor:
        first, second = self.modulation(time).view(2, 3, 2, -1)
        norm, gate = modulation(first, scene.kinds)
        x = self.kernels.normalize(self.attn1(x, norm, scene.rotation, scene.batch), gate, residual=x)
        norm, gate = modulation(second, scene.kinds)
        return self.kernels.normalize(self.down(self.up(x, norm), activation="gelu"), gate, residual=x)


class Dit(nn.Module):
    def __init__(self, config: DitConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.config, self.dtype, self.layout, self.kernels = (
            config,
            build_config.dtype,
            build_config.layout,
            build_config.kernels,
        )
        width, time, patch = (
            config.num_attention_heads * config.attention_head_dim,
            config.time_embed_dim,
            4 * config.in_channels,
        )
        self.build_config, self.graph_runner = build_config, CudaGraphRunner(build_config)
        self.image_projector = nn.Linear(patch, width)
        self.glyph_projector = _mlp(config.text_embed_dim, width, nn.GELU())
        self.prior_token_embedding = Embedding(config.prior_vq_quantizer_codebook_size, width, self.dtype)
        self.prior_projector = _mlp(width, width, nn.SiLU())
        self.timestep_embedder = _mlp(time, time, nn.SiLU())
        self.condition_embedder = _mlp(4 * config.condition_dim, time, nn.SiLU())
        self.final_modulation, self.proj_out = nn.Linear(time, 2 * width), nn.Linear(width, patch)
        self.to(self.dtype)
        self.transformer_blocks = nn.ModuleList(
            Block(config, number, build_config) for number in range(config.num_layers)
        )
        heads = self.layout.ulysses.span(len(self.layout.tensor.span(config.num_attention_heads)))
        self._kv_shape = 2, len(heads), config.attention_head_dim

    @property
    def device(self) -> torch.device:
        return self.proj_out.weight.device

    def pool_bytes(self, tokens: int) -> int:
        """On the rank with the most heads."""
        config, heads = self.config, math.ceil(self.config.num_attention_heads / self.layout.head_parts)
        return tokens * config.num_layers * 2 * heads * config.attention_head_dim * self.dtype.itemsize

    def new_pool(self, tokens: int) -> Tensor:
        """For the keys and values of sources, on the pages after the spare one."""
        pages = SPARE_PAGE + 1 + tokens
        return torch.empty(self.config.num_layers, pages, *self._kv_shape, dtype=self.dtype, device=self.device)

    def denoise_inputs(
        self, branches: Sequence[Branch], grid: tuple[int, int], pool: Tensor | None, store: Integers | None = None
    ) -> DenoiseInputs:
        """Text lies at position zero, where RoPE leaves it alone."""
        cells, table = grid_positions(*grid), self.prior_token_embedding.weight
        rows, parts, kinds = [], [], []
        for glyphs, codes, past in self.layout.cfg.deal(branches):
            if codes is None:  # the projector's biases still count
                prior = self.prior_projector(table.new_zeros(1, table.shape[1])).expand(len(cells), -1)
            else:
                coarse = self.prior_projector(table[codes.to(self.device)])
                prior = coarse.repeat_interleave(2, 0).repeat_interleave(2, 1).flatten(0, 1)
            parts += [self.glyph_projector(glyphs.to(table)), prior]
            kinds.append(np.repeat([1, 0], [len(glyphs), len(cells)]))
            start = 0 if past is None else len(past)
            rows.append(Row(np.pad(cells, ((len(glyphs), 0), (0, 0))), [(start, start + len(kinds[-1]))], past))
        batch, kind = shard_rows(rows, self.layout, self.device, pool, store), np.concatenate(kinds)
        crop_and_size = torch.tensor([0, 0, 16 * grid[0], 16 * grid[1]], device=self.device)
        return DenoiseInputs(
            torch.cat(parts),
            batch.seq_shard.mine(torch.from_numpy(kind).to(self.device)),
            torch.from_numpy(np.flatnonzero(kind == 0).reshape(len(rows), -1)).to(self.device),
            self.condition_embedder(sinusoids(crop_and_size, self.config.condition_dim).flatten().to(self.dtype)),
            axial_rope(batch.positions, [self.config.attention_head_dim // 4] * 2, 10000.0),
            batch,
            len(branches),
            self.graph_runner.fresh(),
        )

    def forward(self, latents: Tensor, timestep: float, scene: DenoiseInputs, cache: StepCache | None = None) -> Tensor:
        """For `latents [1, C, H, W]`, a velocity for each branch."""
        run, when = (
            functools.partial(self._pass, scene=scene, cache=cache),
            torch.full((1,), timestep, device=self.device),
        )
        if scene.batch.store is not None:  # a source's pass is not repeated
            return run(latents, when)
        return self.layout.cfg.collect(
            scene.graph_runner(run, latents, when, tokens=scene.batch.seq_shard.share), scene.branches
        )

    def _pass(self, latents: Tensor, timestep: Tensor, scene: DenoiseInputs, cache: StepCache | None) -> Tensor:
        features = sinusoids(timestep, self.config.time_embed_dim)
        time = F.silu(self.timestep_embedder(features[0].to(self.dtype)) + scene.size)
        patches = F.pixel_unshuffle(latents.to(self.dtype), 2)[0]
        x = scene.tokens.clone()
        x[scene.cells] += self.image_projector(patches.flatten(1).T)
        x = scene.batch.seq_shard.mine(x)
        x = run_blocks(self.transformer_blocks, x, (time, scene), cache, scene.batch.seq_shard)
        scale, shift = self.final_modulation(time).chunk(2)
        cells = self.proj_out(self.kernels.normalize(x, Norm(1 + scale, _EPS, "layer", shift)))
        cells = scene.batch.seq_shard.whole(cells)[scene.cells]
        return F.pixel_shuffle(cells.mT.unflatten(2, patches.shape[1:]), 2)
