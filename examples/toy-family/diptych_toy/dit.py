"""Toy's diffusion transformer (DiT).

Each guidance branch is one sequence with full attention: a token for the timestep and the brightness, the prompt's
bytes, and the image's patches. The network predicts the clean patches, from which the velocity follows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from diptych.kernels.attention import RopeAngles
from diptych.layers.batch import PassBatch, Row, shard_rows
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.embedding import Embedding, sinusoids
from diptych.layers.lora import Linear, LoRA
from diptych.layers.mlp import MLPNames, SwiGLU
from diptych.layers.norm import RMSNorm
from diptych.layers.rope import Grid, axial_rope, grid_positions
from diptych.layers.self_attention import SelfAttention
from diptych.models.common.config import ConfigFile
from diptych.runtime.step_cache import StepCache

PATCH = 16  # pixels along each side of a token
HEAD_DIM = 32
EPS = 1e-6


class Config(ConfigFile):
    """The keys of config.json, with the preset's values."""

    NAME = "config.json"

    num_layers: PositiveInt = 2
    num_heads: PositiveInt = 4


class Branch(NamedTuple):
    """What one guidance branch of an image is conditioned on."""

    text: Tensor  # from `embed_text`
    grid: Grid


class Inputs(NamedTuple):
    """What stays the same from step to step."""

    branch_counts: list[int]  # of each image, on all ranks
    branches: list[Sequence[Branch]]  # of each image, on this rank
    angles: RopeAngles
    batch: PassBatch


class Block(nn.Module):
    """Attention and an MLP. The layers beneath it shard, quantize and apply the LoRA."""

    def __init__(self, heads: int, build_config: BuildConfig, prefix: str) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.attention_norm = RMSNorm(width, EPS, build_config)
        self.attention = SelfAttention(
            layer=0,  # its place in the KV cache, which Toy does not use
            width=width,
            heads=(heads, heads, HEAD_DIM),
            style="rope",
            eps=EPS,
            build_config=build_config,
            prefix=f"{prefix}.attention",
        )
        self.mlp_norm = RMSNorm(width, EPS, build_config)
        self.mlp = SwiGLU(width, 2 * width, MLPNames("gate", "up", "down"), build_config, f"{prefix}.mlp")

    def forward(self, x: Tensor, inputs: Inputs, lora: LoRA) -> Tensor:
        x = self.attention(x, self.attention_norm.fused(lora), inputs.angles, inputs.batch, lora, residual=x)
        return self.mlp(x, self.mlp_norm.fused(lora), lora, inputs.batch.seq_shard, residual=x)


class ToyDiT(nn.Module):
    """Implements `diptych.runtime.work.Denoiser`. Its modules have the checkpoint's names."""

    def __init__(self, config: Config, build_config: BuildConfig) -> None:
        super().__init__()
        self.build_config = build_config
        self.width = config.num_heads * HEAD_DIM
        width, dtype = self.width, build_config.dtype
        self.text_embedding = Embedding(256, width, dtype)
        self.scalars_in = Linear(2 * width, width, dtype=dtype)
        self.patches_in = Linear(3 * PATCH**2, width, dtype=dtype)
        blocks = [Block(config.num_heads, build_config, f"blocks.{number}") for number in range(config.num_layers)]
        self.blocks = BlockStack(blocks, build_config.layout)
        self.norm = RMSNorm(width, EPS, build_config)
        self.patches_out = Linear(width, 3 * PATCH**2, dtype=dtype)

    @property
    def device(self) -> torch.device:
        return self.patches_out.weight.device

    def embed_text(self, text: bytes) -> Tensor:
        return self.text_embedding.weight[list(text)]

    def denoise_inputs(self, images: Sequence[Sequence[Branch]], lora: LoRA) -> Inputs:
        """Lay out a pass. CFG parallelism splits each image's branches, and sequence parallelism splits the tokens."""
        layout = self.build_config.layout
        branches = [layout.cfg.shard_items(image) for image in images]
        rows = [_row(branch) for image in branches for branch in image]
        batch = shard_rows(rows, layout, self.device)
        angles = axial_rope(batch.positions, pairs=(8, 4, 4), theta=1000)
        return Inputs([len(image) for image in images], branches, angles, batch)

    def predict(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: Inputs, cache: StepCache | None, lora: LoRA
    ) -> list[Tensor]:
        """Return each image's velocities, with a row for each branch. Its scalars are its sigma and its brightness."""
        dtype, shard = self.build_config.dtype, inputs.batch.seq_shard
        embedded = sinusoids(10 * scalars.flatten(), self.width).view(len(scalars), -1)
        conditions = self.scalars_in(embedded.to(dtype), lora)
        sequences = []
        for image, condition, branches in zip(latents, conditions, inputs.branches, strict=True):
            patches = self.patches_in(_patchify(image).to(dtype), lora)
            sequences += [torch.cat([condition[None], branch.text, patches]) for branch in branches]

        x = self.blocks(shard.split(torch.cat(sequences)), inputs, lora, batch=inputs.batch, cache=cache)
        x = shard.all_gather(self.patches_out(self.norm(x, lora), lora))

        outputs = iter(x.split([len(sequence) for sequence in sequences]))
        velocities = []
        for number, image in enumerate(latents):
            clean = torch.cat([_unpatchify(next(outputs), branch.grid) for branch in inputs.branches[number]])
            clean = self.build_config.layout.cfg.gather_items(clean, inputs.branch_counts[number])
            sigma = scalars[number, 0]
            velocities.append((image - clean) / sigma)
        return velocities


def _row(branch: Branch) -> Row:
    """Return a branch's positions for RoPE. Text counts along the first axis, and patches along the other two."""
    text = np.arange(1, len(branch.text) + 2)[:, None] * [1, 0, 0]
    patches = np.insert(grid_positions(*branch.grid), 0, 0, axis=1)
    positions = np.concatenate([text, patches])
    return Row(positions, spans=[(0, len(positions))])


def _patchify(image: Tensor) -> Tensor:
    """Turn `[1, 3, H, W]` into a row for each patch."""
    return F.pixel_unshuffle(image, PATCH).flatten(2)[0].T


def _unpatchify(sequence: Tensor, grid: Grid) -> Tensor:
    """Undo `_patchify` for a sequence that ends with an image's patches."""
    rows, columns = grid
    patches = sequence[-rows * columns :]
    return F.pixel_shuffle(patches.T.reshape(1, -1, rows, columns), PATCH)
