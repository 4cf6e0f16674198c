"""The diffusion transformer. Each guidance branch is a row: its glyphs, then its picture."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.kernels.attention import Rotation
from diptych.kernels.norm import Norm
from diptych.kv.pool import SPARE_PAGE, Integers
from diptych.layers.attention import UnpackedAttention
from diptych.layers.backend import Backend
from diptych.layers.batch import PassBatch, Row, spread_rows
from diptych.layers.linear import ColumnLinear, RowLinear, Table
from diptych.layers.replay import Replay
from diptych.layers.rope import axial_rope
from diptych.layers.step_caches import StepCache, run_blocks
from diptych.layers.timestep import sinusoids
from diptych.models.glm_image.config import DitConfig
from diptych.models.painting import grid_positions

_EPS = 1e-5


class Branch(NamedTuple):
    glyphs: Tensor  # [tokens, text width]
    codes: Tensor | None  # [rows / 2, columns / 2]; None is the unconditional branch's
    past: Integers | None = None  # the pages of the sources that it sees


class Scene(NamedTuple):
    """All that a pass takes besides the latents and the time."""

    tokens: Tensor  # [tokens, width]: projected glyphs and codes
    kinds: Tensor  # for each token that this rank computes, 0 for the picture and 1 for text
    cells: Tensor  # [branches, rows * columns]: where the pictures' tokens are
    size: Tensor  # the size's share of the conditioning
    rotation: Rotation
    batch: PassBatch
    branches: int  # on all ranks; the rest is of this rank's
    replay: Replay


def modulation(vectors: Tensor, kinds: Tensor) -> tuple[Norm, Norm]:
    """From a shift, a scale and a gate for each kind of token: what comes before half a block, and what after."""
    shift, scale, gate = vectors
    return Norm(1 + scale, _EPS, "layer", shift, kinds), Norm(gate, style="gate", kinds=kinds)


def _mlp(inputs: int, width: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), activation, nn.Linear(width, width))


class Attention(UnpackedAttention):
    NAMES = ("to_q", "to_k", "to_v", "to_out.0")


class Block(nn.Module):
    def __init__(self, config: DitConfig, number: int, backend: Backend) -> None:
        super().__init__()
        heads, head_dim = config.num_attention_heads, config.attention_head_dim
        self.kernels, width = backend.kernels, heads * head_dim
        self.modulation = nn.Linear(config.time_embed_dim, 12 * width, dtype=backend.dtype)
        self.attn1 = Attention(number, width, (heads, heads, head_dim), "layer_rope", _EPS, backend, (True, True))
        self.up, self.down = ColumnLinear(width, 4 * width, backend, True), RowLinear(4 * width, width, backend, True)

    def forward(self, x: Tensor, time: Tensor, scene: Scene) -> Tensor:
        first, second = self.modulation(time).view(2, 3, 2, -1)
        norm, gate = modulation(first, scene.kinds)
        x = self.kernels.normalise(self.attn1(x, norm, scene.rotation, scene.batch), gate, residual=x)
        norm, gate = modulation(second, scene.kinds)
        return self.kernels.normalise(self.down(self.up(x, norm), activation="gelu"), gate, residual=x)


class Dit(nn.Module):
    def __init__(self, config: DitConfig, backend: Backend) -> None:
        super().__init__()
        self.config, self.dtype, self.layout, self.kernels = config, backend.dtype, backend.layout, backend.kernels
        width, time, patch = (
            config.num_attention_heads * config.attention_head_dim,
            config.time_embed_dim,
            4 * config.in_channels,
        )
        self.backend, self.replay = backend, Replay(backend)
        self.image_projector = nn.Linear(patch, width)
        self.glyph_projector = _mlp(config.text_embed_dim, width, nn.GELU())
        self.prior_token_embedding = Table(config.prior_vq_quantizer_codebook_size, width, self.dtype)
        self.prior_projector = _mlp(width, width, nn.SiLU())
        self.timestep_embedder = _mlp(time, time, nn.SiLU())
        self.condition_embedder = _mlp(4 * config.condition_dim, time, nn.SiLU())
        self.final_modulation, self.proj_out = nn.Linear(time, 2 * width), nn.Linear(width, patch)
        self.to(self.dtype)
        self.transformer_blocks = nn.ModuleList(Block(config, number, backend) for number in range(config.num_layers))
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

    def scene(
        self, branches: Sequence[Branch], grid: tuple[int, int], pool: Tensor | None, store: Integers | None = None
    ) -> Scene:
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
        batch, kind = spread_rows(rows, self.layout, self.device, pool, store), np.concatenate(kinds)
        crop_and_size = torch.tensor([0, 0, 16 * grid[0], 16 * grid[1]], device=self.device)
        return Scene(
            torch.cat(parts),
            batch.spread.mine(torch.from_numpy(kind).to(self.device)),
            torch.from_numpy(np.flatnonzero(kind == 0).reshape(len(rows), -1)).to(self.device),
            self.condition_embedder(sinusoids(crop_and_size, self.config.condition_dim).flatten().to(self.dtype)),
            axial_rope(batch.positions, [self.config.attention_head_dim // 4] * 2, 10000.0),
            batch,
            len(branches),
            self.replay.fresh(),
        )

    def forward(self, latents: Tensor, timestep: float, scene: Scene, cache: StepCache | None = None) -> Tensor:
        """For `latents [1, C, H, W]`, a velocity for each branch."""
        run, when = (
            functools.partial(self._pass, scene=scene, cache=cache),
            torch.full((1,), timestep, device=self.device),
        )
        if scene.batch.store is not None:  # a source's pass is not repeated
            return run(latents, when)
        return self.layout.cfg.collect(
            scene.replay(run, latents, when, tokens=scene.batch.spread.share), scene.branches
        )

    def _pass(self, latents: Tensor, timestep: Tensor, scene: Scene, cache: StepCache | None) -> Tensor:
        features = sinusoids(timestep, self.config.time_embed_dim)
        time = F.silu(self.timestep_embedder(features[0].to(self.dtype)) + scene.size)
        patches = F.pixel_unshuffle(latents.to(self.dtype), 2)[0]
        x = scene.tokens.clone()
        x[scene.cells] += self.image_projector(patches.flatten(1).T)
        x = scene.batch.spread.mine(x)
        x = run_blocks(self.transformer_blocks, x, (time, scene), cache, scene.batch.spread)
        scale, shift = self.final_modulation(time).chunk(2)
        cells = self.proj_out(self.kernels.normalise(x, Norm(1 + scale, _EPS, "layer", shift)))
        cells = scene.batch.spread.whole(cells)[scene.cells]
        return F.pixel_shuffle(cells.mT.unflatten(2, patches.shape[1:]), 2)
