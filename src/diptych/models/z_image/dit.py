"""Z-Image's single-stream diffusion transformer (DiT).

Refiner blocks first process the image's tokens and the caption's separately. The main blocks then see each guidance
branch as one sequence with full attention: the image's tokens, and then the caption's.
"""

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
from diptych.models.common.grid import Grid, grid_positions
from diptych.models.z_image.config import DiTConfig
from diptych.parallel import Layout
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.step_cache import StepCache, run_blocks

PAD_MULTIPLE = 32  # captions and images are padded to a multiple of it, with learned tokens that are not masked
_TIME_DIM = 256


def padded_length(tokens: int) -> int:
    return tokens + -tokens % PAD_MULTIPLE


def _pad(x: Tensor, token: Tensor) -> Tensor:
    return torch.cat([x, token.expand(padded_length(len(x)) - len(x), -1)])


class AttentionInputs(NamedTuple):
    """What attention takes besides the hidden states: the tokens' positions, and which of them see each other."""

    rope_angles: RopeAngles
    batch: PassBatch


class DenoiseInputs(NamedTuple):
    """Everything that a denoising step takes besides the latents and the timestep, for this rank's branches."""

    total_branches: int  # on all ranks
    captions: Sequence[Tensor]  # from `embed_caption`, one for each branch
    image: AttentionInputs  # for the noise refiner
    joint: AttentionInputs  # for the main blocks


class JointAttention(UnpackedAttention):
    """Attention with an RMS norm on queries and keys, under diffusers' names for its layers."""

    QKV_NAMES, OUTPUT_NAME, NORM_NAMES = ("to_q", "to_k", "to_v"), "to_out.0", ("norm_q", "norm_k")

    def channel_order(self, head_dim: int) -> Sequence[int]:
        return [*range(0, head_dim, 2), *range(1, head_dim, 2)]  # the checkpoint's RoPE pairs adjacent channels


class TransformerBlock(nn.Module):
    """Attention and a SwiGLU MLP, each with a norm before it and a norm after it.

    If the block is `modulated`, the timestep scales the norms before and gates the norms after.
    """

    def __init__(self, config: DiTConfig, build_config: BuildConfig, prefix: str, modulated: bool) -> None:
        super().__init__()
        self.kernels, width, heads = build_config.kernels, config.dim, config.n_heads
        self.attention = JointAttention(
            0, width, (heads, heads, width // heads), "rms_rope", 1e-5, build_config, f"{prefix}.attention"
        )
        self.feed_forward = SwiGLU(
            width, int(width / 3 * 8), MLPNames("w1", "w3", "w2"), build_config, f"{prefix}.feed_forward"
        )
        self.attention_norm1 = RMSNorm(width, config.norm_eps, build_config)
        self.attention_norm2 = RMSNorm(width, config.norm_eps, build_config)
        self.ffn_norm1 = RMSNorm(width, config.norm_eps, build_config)
        self.ffn_norm2 = RMSNorm(width, config.norm_eps, build_config)
        if modulated:
            self.adaLN_modulation = nn.Sequential(nn.Linear(min(width, _TIME_DIM), 4 * width, dtype=build_config.dtype))

    def forward(self, x: Tensor, attention_inputs: AttentionInputs, time_emb: Tensor | None = None) -> Tensor:
        modules = self.attention_norm1, self.attention_norm2, self.ffn_norm1, self.ffn_norm2
        if time_emb is None:
            norms = [module.fused for module in modules]
        else:
            scales, gates = self.adaLN_modulation(time_emb).view(2, 2, -1).unbind(1)
            factors = torch.stack([1 + scales, gates.tanh()], 1).flatten(0, 1)
            norms = [module.scaled(factor) for module, factor in zip(modules, factors, strict=True)]
        pre_attention, post_attention, pre_mlp, post_mlp = norms
        x = self.kernels.normalize(self.attention(x, pre_attention, *attention_inputs), post_attention, residual=x)
        return self.kernels.normalize(self.feed_forward(x, pre_mlp), post_mlp, residual=x)


class FinalLayer(nn.Module):
    """Projects hidden states to patches of latents, after a layer norm that the timestep scales."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(min(width, _TIME_DIM), width))

    def forward(self, x: Tensor, time_emb: Tensor) -> Tensor:
        return self.linear(F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + self.adaLN_modulation(time_emb)))


class ZImageDiT(nn.Module):
    """Predicts the flow from noise toward the image. Its modules have the checkpoint's names."""

    def __init__(self, config: DiTConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.config, self.build_config, self.layout = config, build_config, build_config.layout
        width, dtype = config.dim, build_config.dtype
        patch_dim = 4 * config.in_channels  # 2 x 2 latents; the key "2-1" names that patch size, and one frame
        time_mlp = nn.Sequential(nn.Linear(_TIME_DIM, 1024), nn.SiLU(), nn.Linear(1024, min(width, _TIME_DIM)))
        self.t_embedder = nn.ModuleDict({"mlp": time_mlp}).to(dtype)
        self.all_x_embedder = nn.ModuleDict({"2-1": nn.Linear(patch_dim, width, dtype=dtype)})
        self.cap_embedder = nn.Sequential(
            RMSNorm(config.cap_feat_dim, config.norm_eps, build_config),
            nn.Linear(config.cap_feat_dim, width, dtype=dtype),
        )
        self.x_pad_token, self.cap_pad_token = (nn.Parameter(torch.empty(1, width, dtype=dtype)) for _ in range(2))

        def blocks(name: str, count: int, modulated: bool) -> nn.ModuleList:
            return nn.ModuleList(
                TransformerBlock(config, build_config, f"transformer.{name}.{n}", modulated) for n in range(count)
            )

        self.noise_refiner = blocks("noise_refiner", config.n_refiner_layers, modulated=True)
        self.context_refiner = blocks("context_refiner", config.n_refiner_layers, modulated=False)
        self.layers = blocks("layers", config.n_layers, modulated=True)
        self.all_final_layer = nn.ModuleDict({"2-1": FinalLayer(width, patch_dim)}).to(dtype)
        self.graph_runner = CudaGraphRunner(build_config)

    def embed_caption(self, features: Tensor) -> Tensor:
        """Project, pad and refine the text encoder's `[tokens, width]`. No timestep enters, so it is done once."""
        x = _pad(self.cap_embedder(features.to(self.cap_pad_token)), self.cap_pad_token)
        attention_inputs = self._attention_inputs([self._caption_positions(len(x))], None)
        for block in self.context_refiner:
            x = block(x, attention_inputs)
        return x

    def denoise_inputs(self, captions: Sequence[Tensor], grid: Grid) -> DenoiseInputs:
        """Prepare what all steps share, with a guidance branch for each caption.

        On RoPE's first axis the image comes right after its caption, so its positions differ between branches.
        """
        local_captions = self.layout.cfg.shard_items(captions)
        rows_and_columns = grid_positions(*grid)
        image_positions, joint_positions = [], []
        for caption in local_captions:
            positions = np.zeros((padded_length(len(rows_and_columns)), 3), np.int64)
            positions[: len(rows_and_columns)] = np.insert(rows_and_columns, 0, len(caption) + 1, axis=1)
            image_positions.append(positions)
            joint_positions.append(np.concatenate([positions, self._caption_positions(len(caption))]))
        image = self._attention_inputs(image_positions, self.layout)
        joint = self._attention_inputs(joint_positions, self.layout)
        return DenoiseInputs(len(captions), local_captions, image, joint)

    def forward(
        self, latents: Tensor, progress: Tensor, inputs: DenoiseInputs, cache: StepCache | None = None
    ) -> Tensor:
        """Return each branch's prediction, `[branches, C, H, W]`, for latents `[1, C, H, W]`.

        Z-Image's time runs the other way: `progress`, of shape `[1]`, is 1 - sigma, and the output is minus the
        velocity.
        """
        run = functools.partial(self._forward_local, cache=cache)
        predictions = self.graph_runner(
            run, latents, progress, inputs, tokens=inputs.joint.batch.seq_shard.local_tokens
        )
        return self.layout.cfg.gather_items(predictions, inputs.total_branches)

    def _forward_local(
        self, latents: Tensor, progress: Tensor, inputs: DenoiseInputs, cache: StepCache | None
    ) -> Tensor:
        """Return the predictions of this rank's branches."""
        dtype, captions = self.x_pad_token.dtype, inputs.captions
        image_shard, joint_shard = inputs.image.batch.seq_shard, inputs.joint.batch.seq_shard
        rows, columns = (size // 2 for size in latents.shape[2:])
        time_emb = self.t_embedder["mlp"](sinusoids(progress * self.config.t_scale, _TIME_DIM).to(dtype))

        # Patchify the latents, and refine them without the captions.
        patches = latents.view(-1, rows, 2, columns, 2).permute(1, 3, 2, 4, 0).reshape(rows * columns, -1)
        image_tokens = _pad(self.all_x_embedder["2-1"](patches.to(dtype)), self.x_pad_token)
        x = image_shard.split(image_tokens.repeat(len(captions), 1))
        for block in self.noise_refiner:
            x = block(x, inputs.image, time_emb)

        # Append each branch's caption to its image, and run the main blocks.
        pairs = zip(image_shard.all_gather(x).chunk(len(captions)), captions, strict=True)
        x = joint_shard.split(torch.cat([tokens for pair in pairs for tokens in pair]))
        x = run_blocks(self.layers, x, (inputs.joint, time_emb), cache, joint_shard)

        # Drop the padding and the captions, and unpatchify.
        output = joint_shard.all_gather(self.all_final_layer["2-1"](x, time_emb))
        branches = output.split([len(image_tokens) + len(caption) for caption in captions])
        patches = torch.stack([branch[: rows * columns] for branch in branches])
        patches = patches.view(len(branches), rows, columns, 2, 2, -1)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, *latents.shape[1:])

    def _caption_positions(self, tokens: int) -> Integers:
        """Return `[tokens, 3]`. A caption counts from 1 along the first axis."""
        return np.arange(1, tokens + 1)[:, None] * np.array([1, 0, 0])

    def _attention_inputs(self, sequences: Sequence[Integers], layout: Layout | None) -> AttentionInputs:
        """Batch sequences, given by their positions, with full attention in each. Without a layout, none is sharded."""
        rows = [Row(positions, [(0, len(positions))]) for positions in sequences]
        batch = shard_rows(rows, layout, self.x_pad_token.device)
        pairs = [size // 2 for size in self.config.axes_dims]
        return AttentionInputs(axial_rope(batch.positions, pairs, self.config.rope_theta), batch)
