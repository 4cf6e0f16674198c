"""The single-stream diffusion transformer. Each guidance branch is a row: its picture, then its caption."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.kernels.attention import RopeAngles
from diptych.kv.pool import Integers
from diptych.layers.attention import UnpackedAttention
from diptych.layers.batch import PassBatch, Row, shard_rows
from diptych.layers.build_config import BuildConfig
from diptych.layers.mlp import MLPNames, SwiGLU
from diptych.layers.norm import RMSNorm
from diptych.layers.rope import axial_rope
from diptych.layers.timestep import sinusoids
from diptych.models.common.diffusion import grid_positions
from diptych.models.z_image.config import DitConfig
from diptych.parallel import Layout
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.step_cache import StepCache, run_blocks

_MULTIPLE = 32  # captions and pictures are padded to it, with learned tokens that all others attend to
_TIME_WIDTH = 256


def padded_length(tokens: int) -> int:
    return tokens + -tokens % _MULTIPLE


def _pad(x: Tensor, token: Tensor) -> Tensor:
    return torch.cat([x, token.expand(padded_length(len(x)) - len(x), -1)])


class Places(NamedTuple):
    rotation: RopeAngles
    batch: PassBatch


class Branches(NamedTuple):
    """All that a pass takes besides the latents and the time."""

    in_all: int
    captions: Sequence[Tensor]  # of this rank's branches
    pictures: Places
    joint: Places


class Attention(UnpackedAttention):
    QKV_NAMES, OUTPUT_NAME, NORM_NAMES = ("to_q", "to_k", "to_v"), "to_out.0", ("norm_q", "norm_k")

    def channel_order(self, head_dim: int) -> Sequence[int]:
        return [*range(0, head_dim, 2), *range(1, head_dim, 2)]  # RoPE turns adjacent pairs


class Block(nn.Module):
    """Norms before and after both halves. Time scales the first and gates the second."""

    def __init__(self, config: DitConfig, build_config: BuildConfig, prefix: str, timed: bool) -> None:
        super().__init__()
        self.kernels, width, heads = build_config.kernels, config.dim, config.n_heads
        self.attention = Attention(
            0, width, (heads, heads, width // heads), "rms_rope", 1e-5, build_config, f"{prefix}.attention"
        )
        self.feed_forward = SwiGLU(
            width, int(width / 3 * 8), MLPNames("w1", "w3", "w2"), build_config, f"{prefix}.feed_forward"
        )
        self.attention_norm1, self.attention_norm2, self.ffn_norm1, self.ffn_norm2 = (
            RMSNorm(width, config.norm_eps, build_config) for _ in range(4)
        )
        if timed:
            self.adaLN_modulation = nn.Sequential(
                nn.Linear(min(width, _TIME_WIDTH), 4 * width, dtype=build_config.dtype)
            )

    def forward(self, x: Tensor, places: Places, time: Tensor | None = None) -> Tensor:
        modules = self.attention_norm1, self.attention_norm2, self.ffn_norm1, self.ffn_norm2
        if time is None:
            norms = [module.fused for module in modules]
        else:
            scales, gates = self.adaLN_modulation(time).view(2, 2, -1).unbind(1)
            factors = torch.stack([1 + scales, gates.tanh()], 1).flatten(0, 1)
            norms = [module.scaled(factor) for module, factor in zip(modules, factors, strict=True)]
        x = self.kernels.normalize(self.attention(x, norms[0], *places), norms[1], residual=x)
        return self.kernels.normalize(self.feed_forward(x, norms[2]), norms[3], residual=x)


class FinalLayer(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(min(width, _TIME_WIDTH), width))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.linear(F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + self.adaLN_modulation(time)))


class Dit(nn.Module):
    def __init__(self, config: DitConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.config, width, patch, dtype = config, config.dim, 4 * config.in_channels, build_config.dtype
        time = nn.Sequential(nn.Linear(_TIME_WIDTH, 1024), nn.SiLU(), nn.Linear(1024, min(width, _TIME_WIDTH)))
        self.t_embedder = nn.ModuleDict({"mlp": time}).to(dtype)
        self.all_x_embedder = nn.ModuleDict({"2-1": nn.Linear(patch, width, dtype=dtype)})
        self.cap_embedder = nn.Sequential(
            RMSNorm(config.cap_feat_dim, config.norm_eps, build_config),
            nn.Linear(config.cap_feat_dim, width, dtype=dtype),
        )
        self.x_pad_token, self.cap_pad_token = (nn.Parameter(torch.empty(1, width, dtype=dtype)) for _ in range(2))

        def blocks(name: str, count: int, timed: bool) -> nn.ModuleList:
            return nn.ModuleList(Block(config, build_config, f"transformer.{name}.{n}", timed) for n in range(count))

        self.noise_refiner = blocks("noise_refiner", config.n_refiner_layers, timed=True)
        self.context_refiner = blocks("context_refiner", config.n_refiner_layers, timed=False)
        self.layers = blocks("layers", config.n_layers, timed=True)
        self.all_final_layer = nn.ModuleDict({"2-1": FinalLayer(width, patch)}).to(dtype)
        self.build_config, self.layout, self.graph_runner = (
            build_config,
            build_config.layout,
            CudaGraphRunner(build_config),
        )

    def caption(self, features: Tensor) -> Tensor:
        """From the text encoder's `[tokens, width]`. No time enters, so it is made once."""
        x = _pad(self.cap_embedder(features.to(self.cap_pad_token)), self.cap_pad_token)
        places = self._places([self._caption_positions(len(x))], None)
        for block in self.context_refiner:
            x = block(x, places)
        return x

    def branches(self, captions: Sequence[Tensor], grid: tuple[int, int]) -> Branches:
        """A picture's place on the first axis follows its caption, so it differs between branches."""
        cells, pictures, joint = grid_positions(*grid), [], []
        count, captions = len(captions), self.layout.cfg.deal(captions)
        for caption in captions:
            positions = np.zeros((padded_length(len(cells)), 3), np.int64)
            positions[: len(cells)] = np.insert(cells, 0, len(caption) + 1, axis=1)
            pictures.append(positions)
            joint.append(np.concatenate([positions, self._caption_positions(len(caption))]))
        return Branches(count, captions, self._places(pictures, self.layout), self._places(joint, self.layout))

    def forward(self, latents: Tensor, progress: Tensor, branches: Branches, cache: StepCache | None = None) -> Tensor:
        """For `latents [1, C, H, W]` at `progress [1]`, which is 1 - sigma: each branch's way towards the picture."""
        run = functools.partial(self._pass, cache=cache)
        ways = self.graph_runner(run, latents, progress, branches, tokens=branches.joint.batch.seq_shard.share)
        return self.layout.cfg.collect(ways, branches.in_all)

    def _pass(self, latents: Tensor, progress: Tensor, branches: Branches, cache: StepCache | None) -> Tensor:
        dtype, (rows, columns) = self.x_pad_token.dtype, (size // 2 for size in latents.shape[2:])
        time = self.t_embedder["mlp"](sinusoids(progress * self.config.t_scale, _TIME_WIDTH).to(dtype))
        patches = latents.view(-1, rows, 2, columns, 2).permute(1, 3, 2, 4, 0).reshape(rows * columns, -1)
        cells = _pad(self.all_x_embedder["2-1"](patches.to(dtype)), self.x_pad_token)
        pictures, joint, captions = branches.pictures.batch.seq_shard, branches.joint.batch.seq_shard, branches.captions
        x = pictures.mine(cells.repeat(len(captions), 1))
        for block in self.noise_refiner:
            x = block(x, branches.pictures, time)
        pairs = zip(pictures.whole(x).chunk(len(captions)), captions, strict=True)
        x = joint.mine(torch.cat([part for pair in pairs for part in pair]))
        x = run_blocks(self.layers, x, (branches.joint, time), cache, joint)
        each = joint.whole(self.all_final_layer["2-1"](x, time)).split([len(cells) + len(text) for text in captions])
        patches = torch.stack([row[: rows * columns] for row in each]).view(len(each), rows, columns, 2, 2, -1)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, *latents.shape[1:])

    def _caption_positions(self, tokens: int) -> Integers:
        return np.arange(1, tokens + 1)[:, None] * np.array([1, 0, 0])

    def _places(self, rows: Sequence[Integers], layout: Layout | None) -> Places:
        batch = shard_rows([Row(row, [(0, len(row))]) for row in rows], layout, self.x_pad_token.device)
        pairs = [size // 2 for size in self.config.axes_dims]
        return Places(axial_rope(batch.positions, pairs, self.config.rope_theta), batch)
