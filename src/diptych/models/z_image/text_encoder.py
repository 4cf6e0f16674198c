"""Qwen3, as far as its last layer but one, whose output describes the prompt."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from diptych.kernels import MANY_TOKENS
from diptych.kernels.attention import Rotation
from diptych.layers.attention import UnpackedAttention
from diptych.layers.backend import Backend
from diptych.layers.batch import Row, SpanBatch
from diptych.layers.feed_forward import SwiGlu
from diptych.layers.linear import Table
from diptych.layers.loading import Destination, Loadable, child_destinations, find_destinations, nest, unused
from diptych.layers.norm import RMSNorm
from diptych.layers.rope import interleaved_rope
from diptych.models.z_image.config import QwenConfig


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
        self.config = config
        self.embed_tokens = Table(config.vocab_size, config.hidden_size, backend.dtype)
        self.layers = nn.ModuleList(Layer(config, backend) for _ in range(last))
        self._left_out = unused(nest({f"layers.{last}": find_destinations(Layer(config, backend))}))
        self._left_out["norm.weight"] = Destination((config.hidden_size,), None)

    def destinations(self) -> dict[str, Destination]:
        return child_destinations(self) | self._left_out

    def forward(self, prompts: Sequence[Sequence[int]]) -> list[Tensor]:
        """For each prompt's ids, `[tokens, width]`."""
        config, table = self.config, self.embed_tokens.weight
        # Padding at the end is seen by no token, and spares a short prompt the compiling of kernels of its own.
        rows = [np.pad(ids, (0, max(MANY_TOKENS - len(ids), 0))) for ids in prompts]
        batch = SpanBatch.pack([Row(np.arange(len(row))[:, None]) for row in rows], table.device)
        theta = config.rope_parameters.rope_theta if config.rope_parameters else config.rope_theta
        rotation = interleaved_rope(batch.positions, config.head_dim, theta)
        x = table[torch.from_numpy(np.concatenate(rows)).to(table.device)]
        for layer in self.layers:
            x = layer(x, rotation, batch)
        return [x[segment.queries][: len(ids)] for segment, ids in zip(batch.segments, prompts, strict=True)]
