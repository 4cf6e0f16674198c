"""The transformer block of Z-Image's DiT, which its ControlNet uses too."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diptych.kernels.attention import RopeAngles
from diptych.kernels.norm import ResidualNorm
from diptych.layers.batch import PassBatch
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import Linear, LoRA, Sequential
from diptych.layers.mlp import MLPNames, SwiGLU
from diptych.layers.norm import RMSNorm
from diptych.layers.self_attention import UnpackedAttention
from diptych.models.z_image.config import DiTConfig

TIME_DIM = 256


class BlockInputs(NamedTuple):
    """What a block takes besides the hidden states: the tokens' positions, and which of them see each other."""

    rope_angles: RopeAngles
    batch: PassBatch
    token_images: Tensor | None = None  # the image of each token that this rank computes; None if there is only one

    def by_token(self, values: Tensor) -> Tensor:
        """Return each token's row of `values`, which has a row for each image."""
        return values if self.token_images is None else values[self.token_images]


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
            self.adaLN_modulation = Sequential(Linear(min(width, TIME_DIM), 4 * width, dtype=build_config.dtype))

    def forward(self, x: Tensor, inputs: BlockInputs, lora: LoRA, time_emb: Tensor | None = None) -> Tensor:
        """`time_emb` has a row for each image."""
        modules = self.attention_norm1, self.attention_norm2, self.ffn_norm1, self.ffn_norm2
        if time_emb is None:
            norms = [module.fused(lora) for module in modules]
        else:
            scales, gates = self.adaLN_modulation(time_emb, lora).unflatten(1, (2, 2, -1)).unbind(2)
            factors = torch.stack([1 + scales, gates.tanh()], 2).flatten(1, 2).unbind(1)
            norms = [
                module.scaled(factor, inputs.token_images, lora)
                for module, factor in zip(modules, factors, strict=True)
            ]
        pre_attention, post_attention, pre_mlp, post_mlp = norms
        attended = self.attention(x, pre_attention, inputs.rope_angles, inputs.batch, lora)
        between = ResidualNorm.of(post_attention, x, pre_mlp)
        update = self.feed_forward(attended, between, lora, inputs.batch.seq_shard)
        return self.kernels.normalize(update, post_mlp, residual=between.total)
