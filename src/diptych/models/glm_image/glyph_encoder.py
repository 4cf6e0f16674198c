"""GLM-Image's glyph encoder, which is the encoder of ByT5. It reads the text that is to appear in the image."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.layers.embedding import Embedding
from diptych.layers.lora import Linear, LoRA
from diptych.models.glm_image.config import T5Config


class T5Block(nn.Module):
    """Attention with a bias for relative positions, and an MLP. Each has a norm before it and a residual connection."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        width, inner, self.heads = config.d_model, config.num_heads * config.d_kv, config.num_heads
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, config.layer_norm_epsilon) for _ in range(2))
        self.attention = nn.ModuleDict({name: Linear(width, inner, bias=False) for name in "qkv"})
        self.attention["o"] = Linear(inner, width, bias=False)
        inputs = ("wi",) if config.feed_forward_proj == "relu" else ("wi_0", "wi_1")
        self.mlp = nn.ModuleDict({name: Linear(width, config.d_ff, bias=False) for name in inputs})
        self.mlp["wo"] = Linear(config.d_ff, width, bias=False)

    def forward(self, x: Tensor, position_bias: Tensor, lora: LoRA) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (self.attention[name](normed, lora).unflatten(1, (self.heads, -1)).transpose(0, 1) for name in "qkv")
        scores = q @ k.mT + position_bias  # T5 does not scale them
        x = x + self.attention["o"]((scores.softmax(-1) @ v).transpose(0, 1).flatten(1), lora)
        normed = self.mlp_norm(x)
        if "wi" in self.mlp:
            inner = F.relu(self.mlp["wi"](normed, lora))
        else:
            inner = F.gelu(self.mlp["wi_0"](normed, lora), approximate="tanh") * self.mlp["wi_1"](normed, lora)
        return x + self.mlp["wo"](inner, lora)


class GlyphEncoder(nn.Module):
    """Encodes the bytes of quoted texts. `networks.py` gives its weights the checkpoint's names."""

    def __init__(self, config: T5Config, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = Embedding(config.vocab_size, config.d_model, dtype)
        self.relative_attention_bias = Embedding(config.relative_attention_num_buckets, config.num_heads, dtype)
        self.block = nn.ModuleList(T5Block(config) for _ in range(config.num_layers))
        self.final_layer_norm = nn.RMSNorm(config.d_model, config.layer_norm_epsilon)
        self.to(dtype)

    def forward(self, texts: Sequence[Sequence[int]], lora: LoRA) -> Tensor:
        """Encode each text's ids separately, and join the results to `[tokens, width]`."""
        outputs = []
        for ids in texts:
            x = self.embed_tokens.weight[list(ids)]
            position_bias = self.relative_attention_bias.weight[self._buckets(len(ids))].permute(2, 0, 1)
            for block in self.block:
                x = block(x, position_bias, lora)
            outputs.append(self.final_layer_norm(x))
        return torch.cat(outputs)

    def _buckets(self, length: int) -> Tensor:
        """Return the bucket of each key's offset from each query, as `[queries, keys]`.

        Half of the buckets are for later keys. In each half, short distances have a bucket each, and the other buckets
        widen geometrically up to the longest distance that the model tells apart.
        """
        each_side = self.config.relative_attention_num_buckets // 2
        exact, longest = each_side // 2, self.config.relative_attention_max_distance
        offsets = torch.arange(length) - torch.arange(length)[:, None]
        distances = offsets.abs()
        share_of_range = (distances.clamp(min=exact) / exact).log() / math.log(longest / exact)
        widening = (exact + (share_of_range * (each_side - exact)).long()).clamp(max=each_side - 1)
        return torch.where(distances < exact, distances, widening) + each_side * (offsets > 0)
