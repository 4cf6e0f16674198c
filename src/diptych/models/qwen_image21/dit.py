"""Qwen-Image-2.1's single-stream diffusion transformer (DiT).

A sequence is a prefix of text and reference images, and then the image that is denoised. Attention is causal, except
that each image sees all of itself. The prefix is always modulated with the time 0, so its KV is the same at every step:
it is prefilled into the pool once, and a step computes only the image's tokens.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.kernels.attention import RopeAngles
from diptych.kernels.norm import Norm, ResidualNorm
from diptych.layers.batch import PassBatch, Row, SpanBatch, shard_rows
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.embedding import sinusoids
from diptych.layers.lora import Linear, LoRA, Sequential
from diptych.layers.mlp import MLPNames, SwiGLU
from diptych.layers.norm import RMSNorm
from diptych.layers.rope import axial_rope
from diptych.layers.self_attention import UnpackedAttention
from diptych.layers.sequence_parallel import SequenceShard
from diptych.models.qwen_image21.config import DiTConfig
from diptych.models.qwen_image21.padding import pad_text_prefill
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.step_cache import StepCache

_TIME_FEATURES = 256
_ROPE_THETA = 10000.0


class GuidanceBranch(NamedTuple):
    """What one branch of classifier-free guidance is conditioned on."""

    row: Row  # the positions of the image's tokens, and the pages of the prefix before them
    pool: Tensor


class DenoiseInputs(NamedTuple):
    """Everything that a pass takes besides the latents and the timesteps. Its rows are this rank's branches."""

    total_branches: Sequence[int]  # of each image, on all ranks
    row_images: Sequence[int]  # the image of each row
    token_images: Tensor | None  # the image of each token that this rank computes; None if there is only one
    rope_angles: RopeAngles
    batch: PassBatch
    graph_runner: CudaGraphRunner


class Modulation(NamedTuple):
    """The scaled layer norm before each sublayer, and the gate after it. All blocks share one modulation."""

    attention_norm: Norm
    attention_gate: Norm
    mlp_norm: Norm
    mlp_gate: Norm


class JointAttention(UnpackedAttention):
    """Attention with an RMS norm on queries and keys, under diffusers' names for its layers."""

    QKV_NAMES, OUTPUT_NAME, NORM_NAMES = ("to_q", "to_k", "to_v"), "to_out.0", ("norm_q", "norm_k")

    def channel_order(self, head_dim: int) -> Sequence[int]:
        return [*range(0, head_dim, 2), *range(1, head_dim, 2)]  # the checkpoint's RoPE pairs adjacent channels


class TransformerBlock(nn.Module):
    """Attention and a SwiGLU MLP, each modulated and gated by the timestep."""

    def __init__(self, config: DiTConfig, layer: int, build_config: BuildConfig) -> None:
        super().__init__()
        self.kernels, prefix = build_config.kernels, f"transformer.transformer_blocks.{layer}"
        heads = config.num_attention_heads, config.num_attention_heads, config.attention_head_dim
        self.attn = JointAttention(layer, config.width, heads, "rms_rope", config.eps, build_config, f"{prefix}.attn")
        names = MLPNames(gate="gate_layer", up="proj", down="out")
        self.img_mlp = SwiGLU(config.width, config.mlp_ratio * config.width, names, build_config, f"{prefix}.img_mlp")

    def forward(self, x: Tensor, modulation: Modulation, angles: RopeAngles, batch: PassBatch, lora: LoRA) -> Tensor:
        attended = self.attn(x, modulation.attention_norm, angles, batch, lora)
        between = ResidualNorm.of(modulation.attention_gate, x, modulation.mlp_norm)
        update = self.img_mlp(attended, between, lora, batch.seq_shard)
        return self.kernels.normalize(update, modulation.mlp_gate, residual=between.total)


class TextProjection(nn.Module):
    """Turns the text encoder's features into tokens of the DiT."""

    def __init__(self, config: DiTConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.text_norm = RMSNorm(config.context_in_dim, config.eps, build_config)  # its weight is the scale minus 1
        self.in_layer = Linear(config.context_in_dim, config.width, bias=False, dtype=build_config.dtype)
        self.out_layer = Linear(config.width, config.width, bias=False, dtype=build_config.dtype)

    def forward(self, features: Tensor, lora: LoRA) -> Tensor:
        norm = self.text_norm.fused(lora)
        x = F.rms_norm(features.float(), norm.weight.shape, 1 + norm.weight.float(), norm.eps).to(norm.weight.dtype)
        return self.out_layer(F.gelu(self.in_layer(x, lora), approximate="tanh"), lora)


class QwenImageDiT(nn.Module):
    """Implements `runtime.work.Denoiser` and `runtime.model.PrefillModel`. Its modules have the checkpoint's names."""

    def __init__(self, config: DiTConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.config, self.build_config = config, build_config
        self.dtype, self.layout, self.kernels = build_config.dtype, build_config.layout, build_config.kernels
        self.width = width = config.width
        linear = functools.partial(Linear, bias=False, dtype=self.dtype)
        time_mlp = nn.ModuleDict({"linear_1": linear(_TIME_FEATURES, width), "linear_2": linear(width, width)})
        self.time_text_embed = nn.ModuleDict({"timestep_embedder": time_mlp})
        self.txt_in = TextProjection(config, build_config)
        self.img_in = linear(config.in_channels, width)
        self.modulation = Sequential(nn.SiLU(), linear(width, 4 * width))
        self.transformer_blocks = BlockStack(
            (TransformerBlock(config, layer, build_config) for layer in range(config.num_layers)), self.layout
        )
        self.norm_out = nn.ModuleDict({"linear": linear(width, width)})
        self.proj_out = linear(width, config.in_channels)
        self.graph_runner = CudaGraphRunner(build_config)
        # The pool holds the heads that this rank attends with.
        heads = self.layout.ulysses.span(len(self.layout.tensor.span(config.num_attention_heads)))
        self.page_shape = self.transformer_blocks.page_shape(len(heads), config.attention_head_dim, self.dtype)

    @property
    def device(self) -> torch.device:
        return self.proj_out.weight.device

    def embed_text(self, features: Tensor, lora: LoRA) -> Tensor:
        """Return the tokens of the text encoder's `[tokens, width]`."""
        return self.txt_in(features.to(self.device), lora)

    def embed_latents(self, latents: Tensor, lora: LoRA) -> Tensor:
        """Return a token for each cell of `[1, C, H, W]`, row by row."""
        return self.img_in(latents[0].flatten(1).T.to(self.device, self.dtype), lora)

    def forward(self, x: Tensor, batch: SpanBatch, lora: LoRA) -> None:
        """Prefill: write the KV of a prefix's tokens where `batch` says.

        Text alone runs in a CUDA graph. A pass with a reference image is long enough to keep the GPU busy without one.
        """
        if not all(segment.causal for segment in batch.segments):
            self._prefill(x, batch, lora)
            return
        x, padded = pad_text_prefill(x, batch)

        def run(x: Tensor, without_pool: SpanBatch, lora: LoRA) -> None:  # a graph copies its arguments
            self._prefill(x, replace(without_pool, pool=batch.pool), lora)

        self.graph_runner(run, x, replace(padded, pool=None), lora=lora, tokens=len(x))

    def _prefill(self, x: Tensor, batch: SpanBatch, lora: LoRA) -> None:
        """Every rank of a ring or of CFG parallelism needs the KV of all tokens, so only Ulysses splits them."""
        seq_shard = SequenceShard(len(x), sequence=self.layout.ulysses, ulysses=self.layout.ulysses)
        modulation = self._modulation(self._embed_time(x.new_zeros(1), lora), None, lora)
        batch = replace(batch, seq_shard=seq_shard)
        self.transformer_blocks(seq_shard.split(x), modulation, self._rope_angles(batch), batch, lora, batch=batch)

    def denoise_inputs(self, images: Sequence[Sequence[GuidanceBranch]], lora: LoRA) -> DenoiseInputs:
        """Lay out the rows of this rank's guidance branches."""
        local = [self.layout.cfg.shard_items(branches) for branches in images]
        rows = [branch.row for branches in local for branch in branches]
        row_images = [number for number, branches in enumerate(local) for _ in branches]
        batch = shard_rows(rows, self.layout, self.device, images[0][0].pool)
        token_images = None
        if len(images) > 1:
            numbers = np.repeat(row_images, [len(row.positions) for row in rows])
            token_images = batch.seq_shard.split(torch.from_numpy(numbers).to(self.device))
        return DenoiseInputs(
            total_branches=[len(branches) for branches in images],
            row_images=row_images,
            token_images=token_images,
            rope_angles=self._rope_angles(batch),
            batch=batch,
            graph_runner=self.graph_runner.for_batch(),
        )

    def predict(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: DenoiseInputs, cache: StepCache | None, lora: LoRA
    ) -> list[Tensor]:
        """Return each image's velocities. Its only scalar is its timestep."""
        run = functools.partial(self._predict_local, inputs=inputs, cache=cache)
        local = inputs.graph_runner(run, latents, scalars, lora=lora, tokens=inputs.batch.seq_shard.local_tokens)
        return [self.layout.cfg.gather_items(x, count) for x, count in zip(local, inputs.total_branches, strict=True)]

    def _predict_local(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: DenoiseInputs, cache: StepCache | None, lora: LoRA
    ) -> list[Tensor]:
        """Return the velocities of this rank's branches of each image."""
        seq_shard, time_emb = inputs.batch.seq_shard, self._embed_time(scalars[:, 0], lora)
        cells = [latents[number][0].flatten(1).T for number in inputs.row_images]
        x = self.img_in(seq_shard.split(torch.cat(cells).to(self.dtype)), lora)
        modulation = self._modulation(time_emb, inputs.token_images, lora)
        arguments = modulation, inputs.rope_angles, inputs.batch, lora
        x = self.transformer_blocks(x, *arguments, batch=inputs.batch, cache=cache)

        final_norm = self._layer_norm(self.norm_out["linear"](F.silu(time_emb), lora), inputs.token_images)
        output = seq_shard.all_gather(self.proj_out(self.kernels.normalize(x, final_norm), lora))
        by_image: list[list[Tensor]] = [[] for _ in latents]
        for number, row in zip(inputs.row_images, output.split([len(own) for own in cells]), strict=True):
            by_image[number].append(row.T.reshape(latents[number].shape))
        return [torch.cat(branches) for branches in by_image]

    def _embed_time(self, timesteps: Tensor, lora: LoRA) -> Tensor:
        first, second = self.time_text_embed["timestep_embedder"].children()
        return second(F.silu(first(sinusoids(timesteps, _TIME_FEATURES).to(self.dtype), lora)), lora)

    def _modulation(self, time_emb: Tensor, token_images: Tensor | None, lora: LoRA) -> Modulation:
        """`time_emb` has a row for each image."""
        attention_scale, attention_gate, mlp_scale, mlp_gate = self.modulation(time_emb, lora).chunk(4, 1)

        def gate(values: Tensor) -> Norm:
            return Norm(values.tanh().contiguous(), style="gate", token_types=token_images)

        return Modulation(
            attention_norm=self._layer_norm(attention_scale, token_images),
            attention_gate=gate(attention_gate),
            mlp_norm=self._layer_norm(mlp_scale, token_images),
            mlp_gate=gate(mlp_gate),
        )

    def _layer_norm(self, scale: Tensor, token_images: Tensor | None) -> Norm:
        return Norm((1 + scale).contiguous(), self.config.eps, "layer", token_types=token_images)

    def _rope_angles(self, batch: PassBatch) -> RopeAngles:
        return axial_rope(batch.positions, [size // 2 for size in self.config.axes_dims_rope], _ROPE_THETA)
