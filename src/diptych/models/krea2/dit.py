"""Krea 2's single-stream diffusion transformer (DiT).

Each guidance branch is one sequence with full attention: the text's tokens, and then the image's.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.layers.batch import Row, shard_rows
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.embedding import sinusoids
from diptych.layers.lora import Linear, LoRA
from diptych.layers.norm import RMSNorm
from diptych.layers.rope import Grid, axial_rope, grid_positions
from diptych.layers.weight_loader import LoadableModule, WeightLoader, child_weight_loaders
from diptych.models.krea2.blocks import BlockInputs, TransformerBlock, modulated
from diptych.models.krea2.config import PATCH_SIZE, DiTConfig
from diptych.models.krea2.text_fusion import TextFusion
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.step_cache import StepCache

NORM_WEIGHT = re.compile(r"\.norm(1|2|_q|_k)?\.weight$")  # the checkpoint stores these scales minus one


def _patchify(latents: Tensor) -> Tensor:
    """Turn `[1, C, H, W]` into a row for each patch, in which the channel varies slowest."""
    return F.pixel_unshuffle(latents, PATCH_SIZE).flatten(2)[0].T


def _unpatchify(patches: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo `_patchify` for a sequence that ends with an image's patches."""
    rows, columns = shape[2] // PATCH_SIZE, shape[3] // PATCH_SIZE
    return F.pixel_shuffle(patches[-rows * columns :].T.reshape(1, -1, rows, columns), PATCH_SIZE)


def _plus_one(loader: WeightLoader) -> WeightLoader:
    """Return a loader that stores one more than the checkpoint's values."""
    load = loader.load
    return loader if load is None else loader._replace(load=lambda stored: load(stored.float() + 1))


class GuidanceBranch(NamedTuple):
    """What one branch of classifier-free guidance is conditioned on."""

    text: Tensor  # from `embed_text`
    grid: Grid


class DenoiseInputs(NamedTuple):
    """Everything that a pass takes besides the latents and the scalars. Its rows are this rank's guidance branches."""

    total_branches: Sequence[int]  # of each image, on all ranks
    row_images: Sequence[int]  # the image of each row
    texts: Sequence[Tensor]  # of each row
    blocks: BlockInputs


class Projection(nn.Module):
    """Two linear layers with GELU between them."""

    def __init__(self, inputs: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear_1 = Linear(inputs, width, dtype=dtype)
        self.linear_2 = Linear(width, width, dtype=dtype)

    def forward(self, x: Tensor, lora: LoRA) -> Tensor:
        return self.linear_2(F.gelu(self.linear_1(x, lora), approximate="tanh"), lora)


class TextProjection(Projection):
    """Normalizes the fused text, and projects it to the DiT's width."""

    def __init__(self, config: DiTConfig, build_config: BuildConfig) -> None:
        super().__init__(config.text_hidden_dim, config.width, build_config.dtype)
        self.norm = RMSNorm(config.text_hidden_dim, config.norm_eps, build_config)

    def forward(self, x: Tensor, lora: LoRA) -> Tensor:
        return super().forward(self.norm(x, lora), lora)


class FinalLayer(nn.Module):
    """Projects hidden states to patches of latents, after a norm that the timestep scales and shifts."""

    def __init__(self, config: DiTConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.kernels = build_config.kernels
        self.scale_shift_table = nn.Parameter(torch.empty(2, config.width, dtype=build_config.dtype))
        self.norm = RMSNorm(config.width, config.norm_eps, build_config)
        self.linear = Linear(config.width, config.in_channels, dtype=build_config.dtype)

    def forward(self, x: Tensor, inputs: BlockInputs, lora: LoRA, time_emb: Tensor) -> Tensor:
        scale, shift = (time_emb + self.scale_shift_table[:, None]).unbind()
        return self.linear(self.kernels.normalize(x, modulated(self.norm, scale, shift, inputs, lora)), lora)


class Krea2DiT(LoadableModule):
    """Implements `runtime.work.Denoiser`. Its modules have diffusers' names."""

    def __init__(self, config: DiTConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.config, self.build_config, self.layout = config, build_config, build_config.layout
        self.width, dtype = config.width, build_config.dtype
        self.img_in = Linear(config.in_channels, self.width, dtype=dtype)
        self.time_embed = Projection(config.timestep_embed_dim, self.width, dtype)
        self.time_mod_proj = Linear(self.width, 6 * self.width, dtype=dtype)
        self.text_fusion = TextFusion(config, build_config)
        self.txt_in = TextProjection(config, build_config)
        blocks = [
            TransformerBlock(config.main_block, build_config, f"transformer.transformer_blocks.{number}")
            for number in range(config.num_layers)
        ]
        self.transformer_blocks = BlockStack(blocks, self.layout)
        self.final_layer = FinalLayer(config, build_config)
        self.graph_runner = CudaGraphRunner(build_config)
        for module in self.modules():
            if isinstance(module, RMSNorm):
                module.float()  # in bfloat16, adding the one would round small scales away

    @property
    def device(self) -> torch.device:
        return self.img_in.weight.device

    def weight_loaders(self) -> dict[str, WeightLoader]:
        loaders = child_weight_loaders(self)
        return {name: _plus_one(loader) if NORM_WEIGHT.search(name) else loader for name, loader in loaders.items()}

    def embed_text(self, features: Tensor, lora: LoRA) -> Tensor:
        """Fuse and project the text encoder's `[tokens, layers, width]`. No timestep enters, so it is done once."""
        return self.txt_in(self.text_fusion(features.to(self.device, self.build_config.dtype), lora), lora)

    def denoise_inputs(self, images: Sequence[Sequence[GuidanceBranch]], lora: LoRA) -> DenoiseInputs:
        """Lay out the rows of this rank's guidance branches.

        All text is at the position (0, 0, 0), and the patch in row i and column j is at (0, i, j).
        """
        row_images, texts, rows = [], [], []
        for number, branches in enumerate(images):
            for text, grid in self.layout.cfg.shard_items(branches):
                positions = np.pad(grid_positions(*grid), ((len(text), 0), (1, 0)))
                row_images.append(number)
                texts.append(text)
                rows.append(Row(positions, [(0, len(positions))]))
        batch = shard_rows(rows, self.layout, self.device)
        angles = axial_rope(batch.positions, [size // 2 for size in self.config.axes_dims_rope], self.config.rope_theta)
        token_images = None
        if len(images) > 1:
            of_all_tokens = torch.from_numpy(np.repeat(row_images, [len(row.positions) for row in rows]))
            token_images = batch.seq_shard.split(of_all_tokens.to(self.device))
        total_branches = [len(branches) for branches in images]
        return DenoiseInputs(total_branches, row_images, texts, BlockInputs(angles, batch, token_images))

    def predict(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: DenoiseInputs, cache: StepCache | None, lora: LoRA
    ) -> list[Tensor]:
        """Return each image's velocities. Its one scalar is its timestep, which is 1000 times sigma."""
        run = functools.partial(self._predict_local, cache=cache)
        tokens = inputs.blocks.batch.seq_shard.local_tokens
        local = self.graph_runner(run, latents, scalars, inputs, lora=lora, tokens=tokens)
        return [self.layout.cfg.gather_items(x, count) for x, count in zip(local, inputs.total_branches, strict=True)]

    def _predict_local(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: DenoiseInputs, cache: StepCache | None, lora: LoRA
    ) -> list[Tensor]:
        """Return the velocities of this rank's branches of each image."""
        dtype, seq_shard = self.build_config.dtype, inputs.blocks.batch.seq_shard
        time_emb = self.time_embed(sinusoids(scalars[:, 0], self.config.timestep_embed_dim).to(dtype), lora)
        by_image = self.time_mod_proj(F.gelu(time_emb, approximate="tanh"), lora)
        time_modulation = by_image.unflatten(1, (6, -1)).transpose(0, 1).contiguous()
        images = [self.img_in(_patchify(x).to(dtype), lora) for x in latents]
        rows = [(text, images[number]) for text, number in zip(inputs.texts, inputs.row_images, strict=True)]

        x = seq_shard.split(torch.cat([part for row in rows for part in row]))
        x = self.transformer_blocks(x, inputs.blocks, lora, time_modulation, batch=inputs.blocks.batch, cache=cache)
        patches = seq_shard.all_gather(self.final_layer(x, inputs.blocks, lora, time_emb))

        velocities: list[list[Tensor]] = [[] for _ in latents]
        row_lengths = [len(text) + len(image) for text, image in rows]
        for number, row in zip(inputs.row_images, patches.split(row_lengths), strict=True):
            velocities[number].append(_unpatchify(row, latents[number].shape))
        return [torch.cat(branches) for branches in velocities]
