"""The MoE transformer that runs both phases: it decodes text, and it denoises image tokens."""

from collections.abc import Sequence

from torch import Tensor, nn

from diptych.kernels.attention import RopeAngles
from diptych.layers.batch import Batch
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.embedding import Embedding
from diptych.layers.linear import LMHead
from diptych.layers.lora import LoRA
from diptych.layers.mlp import MLPNames
from diptych.layers.moe import MoE, MoENames
from diptych.layers.norm import RMSNorm
from diptych.layers.rope import interleaved_rope
from diptych.layers.self_attention import SelfAttention
from diptych.models.hunyuan_image3.config import Config, at_layer
from diptych.runtime.step_cache import StepCache

# Despite its name, gate_and_up_proj has the up projection first.
_EXPERT_NAMES = MLPNames("gate_and_up_proj", "gate_and_up_proj", "down_proj", gate_first=False)
MOE_NAMES = MoENames(router="gate.wg", experts="experts", shared="shared_mlp", mlp=_EXPERT_NAMES)


class DecoderLayer(nn.Module):
    """Grouped-query attention and a mixture of experts, each with a norm before it and a residual connection."""

    def __init__(self, config: Config, layer_index: int, build_config: BuildConfig) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, config.attention_head_dim
        inner = at_layer(config.moe_intermediate_size, layer_index)
        top_k = at_layer(config.moe_topk, layer_index)
        shared = at_layer(config.num_shared_expert, layer_index)
        prefix = f"model.layers.{layer_index}"
        self.input_layernorm = RMSNorm(width, eps, build_config)
        self.self_attn = SelfAttention(
            layer_index, width, (heads, kv_heads, head_dim), "rope_rms", eps, build_config, f"{prefix}.self_attn"
        )
        self.post_attention_layernorm = RMSNorm(width, eps, build_config)
        self.mlp = MoE(width, inner, config.num_experts, top_k, shared, MOE_NAMES, build_config, f"{prefix}.mlp")

    def forward(self, x: Tensor, rope_angles: RopeAngles, batch: Batch, lora: LoRA) -> Tensor:
        x = self.self_attn(x, self.input_layernorm.fused(lora), rope_angles, batch, lora, x)  # x + attention(norm(x))
        return self.mlp(x, self.post_attention_layernorm.fused(lora), lora, batch.seq_shard)  # x + experts(norm(x))


class Backbone(nn.Module):
    """Implements `runtime.model.ARModel`. `Networks.predict` runs the same layers on image tokens."""

    position_axes = 1  # RoPE is 2D, but only text is decoded, and a text token's two coordinates are equal

    def __init__(self, config: Config, build_config: BuildConfig) -> None:
        super().__init__()
        self.config, self.vocab_size = config, config.vocab_size
        self.kernels = build_config.kernels
        self.wte = Embedding(config.vocab_size, config.hidden_size, build_config.dtype)
        layers = [DecoderLayer(config, index, build_config) for index in range(config.num_hidden_layers)]
        self.layers = BlockStack(layers, build_config.layout)
        self.ln_f = RMSNorm(config.hidden_size, config.rms_norm_eps, build_config)
        self.lm_head = LMHead(config.hidden_size, config.vocab_size, build_config, "lm_head")
        self.kv_heads = layers[0].self_attn.kv_heads  # on all ranks
        self.kv_head_numbers: Sequence[int] = layers[0].self_attn.kv_head_numbers
        kv_heads = len(self.kv_head_numbers)
        self.page_shape = self.layers.page_shape(kv_heads, config.attention_head_dim, build_config.dtype)

    def embed(self, ids: Tensor) -> Tensor:
        return self.wte.weight[ids]

    def forward(self, x: Tensor, batch: Batch, lora: LoRA, cache: StepCache | None = None) -> Tensor:
        """Run `[tokens, width]` through all layers. `logits` applies `ln_f`, since the image head does not."""
        rope_angles = interleaved_rope(batch.positions, self.config.attention_head_dim, self.config.rope_theta)
        return self.layers(x, rope_angles, batch, lora, batch=batch, cache=cache)

    def logits(self, hidden: Tensor, lora: LoRA) -> Tensor:
        return self.lm_head(hidden, self.ln_f.fused(lora), lora)
