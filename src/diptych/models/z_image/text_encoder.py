"""Qwen3, as far as its last layer but one, whose output describes the prompt."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diptych.kernels.attention import RopeAngles, Segment
from diptych.layers.attention import UnpackedAttention
from diptych.layers.batch import SpanBatch
from diptych.layers.build_config import BuildConfig
from diptych.layers.embedding import Embedding
from diptych.layers.mlp import MLPNames, SwiGLU
from diptych.layers.norm import RMSNorm
from diptych.layers.rope import interleaved_rope
from diptych.layers.weight_loader import (
    LoadableModule,
    WeightLoader,
    child_weight_loaders,
    find_weight_loaders,
    nest,
    unused,
)
from diptych.models.z_image.config import QwenConfig
from diptych.runtime.cuda_graph import CudaGraphRunner

_MULTIPLE = 32
_MLP_NAMES = MLPNames("gate_proj", "up_proj", "down_proj")


class Layer(nn.Module):
    def __init__(self, config: QwenConfig, number: int, build_config: BuildConfig) -> None:
        super().__init__()
        width, eps, prefix = config.hidden_size, config.rms_norm_eps, f"text_encoder.layers.{number}"
        heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.input_layernorm, self.post_attention_layernorm = (RMSNorm(width, eps, build_config) for _ in range(2))
        self.self_attn = UnpackedAttention(0, width, heads, "rms_rope", eps, build_config, f"{prefix}.self_attn")
        self.mlp = SwiGLU(width, config.intermediate_size, _MLP_NAMES, build_config, f"{prefix}.mlp")

    def forward(self, x: Tensor, rotation: RopeAngles, batch: SpanBatch) -> Tensor:
        x = self.self_attn(x, self.input_layernorm.fused, rotation, batch, x)
        return self.mlp(x, self.post_attention_layernorm.fused, x)


class TextEncoder(LoadableModule):
    """Encodes a prompt. It stays unquantized: it takes little of the time, and the whole image depends on it."""

    def __init__(self, config: QwenConfig, build_config: BuildConfig) -> None:
        super().__init__()
        build_config = dataclasses.replace(build_config, quant=build_config.quant.without_roles())
        last = config.num_hidden_layers - 1
        self.config, self.graph_runner = config, CudaGraphRunner(build_config)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, build_config.dtype)
        self.layers = nn.ModuleList(Layer(config, number, build_config) for number in range(last))
        self._left_out = unused(nest({f"layers.{last}": find_weight_loaders(Layer(config, last, build_config))}))
        self._left_out["norm.weight"] = WeightLoader((config.hidden_size,), None)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return child_weight_loaders(self) | self._left_out

    def forward(self, ids: Sequence[int]) -> Tensor:
        """`[tokens, width]`. Padding at the end is seen by no token, and lets a few graphs serve all lengths."""
        padded = torch.tensor([*ids, *[0] * (-len(ids) % _MULTIPLE)], device=self.embed_tokens.weight.device)
        return self.graph_runner(self._encode, padded, tokens=len(padded))[: len(ids)]

    def _encode(self, ids: Tensor) -> Tensor:
        config, slot_mapping, whole = self.config, torch.arange(len(ids), device=ids.device), slice(len(ids))
        batch = SpanBatch(
            slot_mapping[:, None], [Segment(whole, whole, causal=True)], slot_mapping, slot_mapping, None, None
        )
        theta = config.rope_parameters.rope_theta if config.rope_parameters else config.rope_theta
        rotation = interleaved_rope(batch.positions, config.head_dim, theta)
        x = self.embed_tokens.weight[ids]
        for layer in self.layers:
            x = layer(x, rotation, batch)
        return x
