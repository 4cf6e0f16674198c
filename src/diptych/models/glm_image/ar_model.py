"""GLM-Image's AR model: a dense transformer that generates an image as a grid of VQ codes."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from diptych.kernels.attention import RopeAngles
from diptych.kernels.norm import InputNorm, ResidualNorm
from diptych.layers.batch import Batch
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.embedding import Embedding
from diptych.layers.linear import LMHead
from diptych.layers.lora import LoRA
from diptych.layers.micro_batches import States
from diptych.layers.mlp import MLPNames, SwiGLU
from diptych.layers.norm import RMSNorm
from diptych.layers.rope import sectioned_rope
from diptych.layers.self_attention import UnpackedAttention
from diptych.models.glm_image.config import ARConfig

_LAYERS = "vision_language_encoder.model.language_model.layers"  # their name in the checkpoint
_MLP_NAMES = MLPNames("gate_up_proj", "gate_up_proj", "down_proj")


class PartialRopeAttention(UnpackedAttention):
    """Grouped-query attention in which RoPE rotates only some of each head's channels."""

    def __init__(self, config: ARConfig, layer_index: int, build_config: BuildConfig) -> None:
        heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        prefix, biases = f"{_LAYERS}.{layer_index}.self_attn", (config.attention_bias, False)
        super().__init__(layer_index, config.hidden_size, heads, "rope", 0.0, build_config, prefix, biases)
        self.rotary_pairs = sum(config.rope_parameters.mrope_section)

    def channel_order(self, head_dim: int) -> Sequence[int]:
        """Move the two halves of the rotary channels, which come first in the checkpoint, to the head's two halves.

        The channels that do not rotate fill up each half.
        """
        pairs = self.rotary_pairs
        middle = pairs + head_dim // 2
        return [*range(pairs), *range(2 * pairs, middle), *range(pairs, 2 * pairs), *range(middle, head_dim)]


class DecoderLayer(nn.Module):
    """Attention and a SwiGLU MLP, each with a norm before it and another before its residual add."""

    def __init__(self, config: ARConfig, layer_index: int, build_config: BuildConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.self_attn = PartialRopeAttention(config, layer_index, build_config)
        self.mlp = SwiGLU(width, config.intermediate_size, _MLP_NAMES, build_config, f"{_LAYERS}.{layer_index}.mlp")
        self.input_layernorm = RMSNorm(width, config.rms_norm_eps, build_config)
        self.post_self_attn_layernorm = RMSNorm(width, config.rms_norm_eps, build_config)
        self.post_attention_layernorm = RMSNorm(width, config.rms_norm_eps, build_config)
        self.post_mlp_layernorm = RMSNorm(width, config.rms_norm_eps, build_config)

    def forward(
        self, x: Tensor, norm: InputNorm, rope_angles: RopeAngles, batch: Batch, lora: LoRA
    ) -> tuple[Tensor, Tensor]:
        """Return the MLP's output and the residual stream, to which the caller adds it after `post_mlp_layernorm`.

        That lets the next layer's first kernel do it. `x` is the previous layer's output, or else the embeddings.
        """
        attended = self.self_attn(x, norm, rope_angles, batch, lora)
        residual = norm.total if isinstance(norm, ResidualNorm) else x
        post_attention, pre_mlp = self.post_self_attn_layernorm.fused(lora), self.post_attention_layernorm.fused(lora)
        between = ResidualNorm.of(post_attention, residual, pre_mlp)
        return self.mlp(attended, between, lora, batch.seq_shard), between.total


class GlmARModel(nn.Module):
    """Implements `runtime.model.ARModel`. It reads text and codes, and its logits cover only the vision vocabulary."""

    position_axes = 3  # time, row and column

    def __init__(self, config: ARConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.config, self.vocab_size = config, config.vision_vocab_size
        self.kernels = build_config.kernels
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, build_config.dtype)
        layers = [DecoderLayer(config, index, build_config) for index in range(config.num_hidden_layers)]
        self.layers = BlockStack(layers, build_config.layout)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, build_config)
        self.lm_head = LMHead(config.hidden_size, self.vocab_size, build_config, "vision_language_encoder.lm_head")
        self.kv_head_numbers: Sequence[int] = layers[0].self_attn.kv_head_numbers
        kv_heads = len(self.kv_head_numbers)
        self.page_shape = self.layers.page_shape(kv_heads, config.head_dim, build_config.dtype)

    def embed(self, ids: Tensor) -> Tensor:
        return self.embed_tokens.weight[ids]

    def forward(self, x: Tensor, batch: Batch, lora: LoRA) -> Tensor:
        rope = self.config.rope_parameters
        rope_angles = sectioned_rope(batch.positions, rope.mrope_section, self.config.head_dim, rope.rope_theta)
        return self.layers(x, rope_angles, batch, lora, batch=batch, run_range=self._run_layers)

    def _run_layers(self, numbers: range, states: States, rope_angles: RopeAngles, batch: Batch, lora: LoRA) -> States:
        (x,), layers = states, [self.layers[number] for number in numbers]
        x, residual = layers[0](x, layers[0].input_layernorm.fused(lora), rope_angles, batch, lora)
        for previous, layer in pairwise(layers):
            norm = ResidualNorm.of(previous.post_mlp_layernorm.fused(lora), residual, layer.input_layernorm.fused(lora))
            x, residual = layer(x, norm, rope_angles, batch, lora)
        return (layers[-1].post_mlp_layernorm(x, lora, residual),)

    def logits(self, hidden: Tensor, lora: LoRA) -> Tensor:
        return self.lm_head(hidden, self.norm.fused(lora), lora)
