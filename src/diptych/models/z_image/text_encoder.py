"""Qwen3, as far as its last layer but one, whose output describes the prompt."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diptych.kernels.attention import Rotation, Segment
from diptych.layers.attention import UnpackedAttention
from diptych.layers.backend import Backend
from diptych.layers.batch import SpanBatch
from diptych.layers.feed_forward import SwiGlu
from diptych.layers.linear import Table
from diptych.layers.loading import Destination, Loadable, child_destinations, find_destinations, nest, unused
from diptych.layers.norm import RMSNorm
from diptych.layers.replay import Replay
from diptych.layers.rope import interleaved_rope
from diptych.models.z_image.config import QwenConfig

_MULTIPLE = 32


class Layer(nn.Module):
    def __init__(self, config: QwenConfig, backend: Backend) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.input_layernorm, self.post_attention_layernorm = (RMSNorm(width, eps, backend) for _ in range(2))
        self.self_attn = UnpackedAttention(0, width, heads, "rms_rope", eps, backend)
        self.mlp = SwiGlu(width, config.intermediate_size, ("gate_proj", "up_proj", "down_proj"), backend)

    def forward(self, x: Tensor, rotation: Rotation, batch: SpanBatch) -> Tensor:
        x = self.self_attn(x, self.input_layernorm.fused, rotation, batch, x)
        return self.mlp(x, self.post_attention_layernorm.fused, x)


class TextEncoder(Loadable):
    """Never in FP8: it is a small share of the time, and the whole picture rests on it."""

    def __init__(self, config: QwenConfig, backend: Backend) -> None:
        super().__init__()
        backend, last = dataclasses.replace(backend, fp8=False), config.num_hidden_layers - 1
        self.config, self.replay = config, Replay(backend)
        self.embed_tokens = Table(config.vocab_size, config.hidden_size, backend.dtype)
        self.layers = nn.ModuleList(Layer(config, backend) for _ in range(last))
        self._left_out = unused(nest({f"layers.{last}": find_destinations(Layer(config, backend))}))
        self._left_out["norm.weight"] = Destination((config.hidden_size,), None)

    def destinations(self) -> dict[str, Destination]:
        return child_destinations(self) | self._left_out

    def forward(self, ids: Sequence[int]) -> Tensor:
        """`[tokens, width]`. Padding at the end is seen by no token, and lets a few graphs serve all lengths."""
        padded = torch.tensor([*ids, *[0] * (-len(ids) % _MULTIPLE)], device=self.embed_tokens.weight.device)
        return self.replay(self._encode, padded, tokens=len(padded))[: len(ids)]

    def _encode(self, ids: Tensor) -> Tensor:
        config, places, whole = self.config, torch.arange(len(ids), device=ids.device), slice(len(ids))
        batch = SpanBatch(places[:, None], [Segment(whole, whole, causal=True)], places, places, None, None)
        theta = config.rope_parameters.rope_theta if config.rope_parameters else config.rope_theta
        rotation = interleaved_rope(batch.positions, config.head_dim, theta)
        x = self.embed_tokens.weight[ids]
        for layer in self.layers:
            x = layer(x, rotation, batch)
        return x
