"""The transformer blocks of Krea 2's DiT and of its text fusion."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diptych.kernels.attention import RopeAngles
from diptych.kernels.linear import SigmoidGate
from diptych.kernels.norm import InputNorm, Norm, ResidualNorm
from diptych.layers.batch import Batch, PassBatch
from diptych.layers.build_config import BuildConfig
from diptych.layers.linear import ColumnParallelLinear
from diptych.layers.lora import LoRA
from diptych.layers.mlp import MLPNames, SwiGLU
from diptych.layers.norm import RMSNorm
from diptych.layers.self_attention import UnpackedAttention
from diptych.layers.weight_loader import WeightLoader, nest
from diptych.models.krea2.config import BlockSizes

_MLP_NAMES = MLPNames("gate", "up", "down")


class BlockInputs(NamedTuple):
    """What a block takes besides the hidden states: the tokens' positions, and which of them see each other."""

    rope_angles: RopeAngles
    batch: PassBatch
    token_images: Tensor | None = None  # the image of each token that this rank computes; None if there is only one


def modulated(norm: RMSNorm, scale: Tensor, shift: Tensor, inputs: BlockInputs, lora: LoRA) -> Norm:
    """Return `(1 + scale) * norm(x) + shift` as a kernel takes it. `scale` and `shift` have a row for each image."""
    weight = norm.fused(lora).weight
    return Norm(weight.addcmul(weight, scale).to(shift.dtype), norm.eps, "rms", shift, inputs.token_images)


class GatedAttention(UnpackedAttention):
    """Grouped-query attention whose heads' outputs are multiplied by the sigmoid of a further projection."""

    QKV_NAMES, OUTPUT_NAME, NORM_NAMES = ("to_q", "to_k", "to_v"), "to_out.0", ("norm_q", "norm_k")

    def __init__(self, sizes: BlockSizes, build_config: BuildConfig, prefix: str) -> None:
        width, heads = sizes.width, (sizes.heads, sizes.kv_heads, sizes.head_dim)
        super().__init__(0, width, heads, "rms_rope", sizes.eps, build_config, prefix)
        method = build_config.quant.method_for("attention", f"{prefix}.to_gate")
        self.to_gate = ColumnParallelLinear(width, width, build_config, method, unit=width // self.kv_heads)

    def forward(
        self, x: Tensor, norm: InputNorm, rotation: RopeAngles, batch: Batch, lora: LoRA, residual: Tensor | None = None
    ) -> Tensor:
        gather = batch.seq_shard.gather()
        qkv, gate = self.qkv_proj(x, norm, lora, gather), SigmoidGate(self.to_gate(x, norm, lora, gather))
        return self.o_proj(self.attend(qkv, rotation, batch, lora), lora, batch.seq_shard, residual, gate)

    def channel_order(self, head_dim: int) -> Sequence[int]:
        return [*range(0, head_dim, 2), *range(1, head_dim, 2)]  # the checkpoint's RoPE pairs adjacent channels

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return super().weight_loaders() | nest({"to_gate": self.to_gate.weight_loaders()})


class _Block(nn.Module):
    """The layers that both kinds of block have: gated attention and a SwiGLU MLP, each after an RMS norm."""

    def __init__(self, sizes: BlockSizes, build_config: BuildConfig, prefix: str) -> None:
        super().__init__()
        self.norm1 = RMSNorm(sizes.width, sizes.eps, build_config)
        self.norm2 = RMSNorm(sizes.width, sizes.eps, build_config)
        self.attn = GatedAttention(sizes, build_config, f"{prefix}.attn")
        self.ff = SwiGLU(sizes.width, sizes.inner, _MLP_NAMES, build_config, f"{prefix}.ff")


class FusionBlock(_Block):
    """A block of text fusion, which no timestep modulates."""

    def forward(self, x: Tensor, inputs: BlockInputs, lora: LoRA) -> Tensor:
        x = self.attn(x, self.norm1.fused(lora), inputs.rope_angles, inputs.batch, lora, residual=x)
        return self.ff(x, self.norm2.fused(lora), lora, inputs.batch.seq_shard, residual=x)


class TransformerBlock(_Block):
    """A main block. The timestep scales and shifts the input of each sublayer, and gates its output."""

    def __init__(self, sizes: BlockSizes, build_config: BuildConfig, prefix: str) -> None:
        super().__init__(sizes, build_config, prefix)
        self.kernels = build_config.kernels
        self.scale_shift_table = nn.Parameter(torch.empty(6, sizes.width, dtype=build_config.dtype))

    def forward(self, x: Tensor, inputs: BlockInputs, lora: LoRA, time_modulation: Tensor) -> Tensor:
        """`time_modulation` is `[6, images, width]`, and contiguous. All blocks share it, and each adds its table."""
        modulation = time_modulation + self.scale_shift_table[:, None]
        attention_scale, attention_shift, attention_gate, mlp_scale, mlp_shift, mlp_gate = modulation.unbind()
        before_attention = modulated(self.norm1, attention_scale, attention_shift, inputs, lora)
        after_attention = Norm(attention_gate, style="gate", token_types=inputs.token_images)
        before_mlp = modulated(self.norm2, mlp_scale, mlp_shift, inputs, lora)
        after_mlp = Norm(mlp_gate, style="gate", token_types=inputs.token_images)

        attended = self.attn(x, before_attention, inputs.rope_angles, inputs.batch, lora)
        between = ResidualNorm.of(after_attention, x, before_mlp)
        update = self.ff(attended, between, lora, inputs.batch.seq_shard)
        return self.kernels.normalize(update, after_mlp, residual=between.total)
