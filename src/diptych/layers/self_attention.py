"""The upper level of attention: a model's tensor-parallel projections and its QK-norm, around `Attention`."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from diptych.errors import InputError
from diptych.kernels.attention import HeadNorm, HeadStyle, RopeAngles
from diptych.kernels.linear import LoRAWeights
from diptych.kernels.norm import InputNorm
from diptych.kv.pool import Integers
from diptych.layers.attention import Attention
from diptych.layers.batch import Batch
from diptych.layers.build_config import BuildConfig
from diptych.layers.linear import ColumnParallelLinear, RowParallelLinear
from diptych.layers.lora import LoRA
from diptych.layers.norm import RMSNorm
from diptych.layers.weight_loader import LoadableModule, LoRAShard, WeightLoader, child_weight_loaders, nest


def repeated_kv_heads(queries: int, kv_heads: int, parts: int) -> int:
    """Return the number of KV heads after replicating them so that `parts` ranks can split them.

    Each copy of a KV head takes a share of its query heads.
    """
    counts = [count for count in range(kv_heads, queries + 1, kv_heads) if queries % count == 0 and count >= parts]
    if not counts:
        raise InputError(f"{queries} attention heads cannot be split {parts} ways")
    return next((count for count in counts if count % parts == 0), counts[0])


class SelfAttention(LoadableModule):
    """Grouped-query attention with a fused QKV projection, whose rows are grouped by KV head.

    `layer` is its index in the KV pool, and `prefix` is its name in the checkpoint.
    """

    # The checkpoint's names for the input projections and the output projection.
    QKV_NAMES: tuple[str, ...] = ("qkv_proj",)
    OUTPUT_NAME = "o_proj"

    def __init__(
        self,
        layer: int,
        width: int,
        heads: tuple[int, int, int],  # query heads, KV heads, and the size of one
        style: HeadStyle,
        eps: float,
        build_config: BuildConfig,
        prefix: str,
        biases: tuple[bool, bool] = (False, False),  # of the QKV projection and of the output projection
    ) -> None:
        super().__init__()
        self.heads, self.style, self.eps = heads, style, eps
        queries, kv_heads, head_dim = heads
        self.kv_heads = repeated_kv_heads(queries, kv_heads, build_config.layout.kv_head_shards)
        self.held = build_config.layout.tensor.span(self.kv_heads)
        self.kv_head_numbers = [head * kv_heads // self.kv_heads for head in self.held]  # in the checkpoint
        self.attention = Attention(layer, len(self.held), build_config)
        group = queries // self.kv_heads
        qkv_width, out_width = (group + 2) * head_dim, group * head_dim  # the features of one KV head
        qkv_method = build_config.quant.method_for("attention", *(f"{prefix}.{name}" for name in self.QKV_NAMES))
        o_method = build_config.quant.method_for("attention", f"{prefix}.{self.OUTPUT_NAME}")
        self.qkv_proj = ColumnParallelLinear(
            width, self.kv_heads * qkv_width, build_config, qkv_method, biases[0], qkv_width
        )
        self.o_proj = RowParallelLinear(queries * head_dim, width, build_config, o_method, biases[1], out_width)
        if "rms" in style:
            self.query_layernorm = RMSNorm(head_dim, eps, build_config)
            self.key_layernorm = RMSNorm(head_dim, eps, build_config)

    def forward(
        self, x: Tensor, norm: InputNorm, rotation: RopeAngles, batch: Batch, lora: LoRA, residual: Tensor | None = None
    ) -> Tensor:
        """Return `residual + attention(norm(x))`."""
        qkv = self.qkv_proj(x, norm, lora, batch.seq_shard.gather())
        return self.o_proj(self.attend(qkv, rotation, batch, lora), lora, batch.seq_shard, residual)

    def attend(self, qkv: Tensor, rotation: RopeAngles, batch: Batch, lora: LoRA) -> Tensor:
        """Return the outputs of this rank's heads, between the two projections."""
        head_norms = (self.query_layernorm, self.key_layernorm) if "rms" in self.style else ()
        head_norm = HeadNorm(self.style, self.eps, *(each.fused(lora).weight for each in head_norms))
        return self.attention(qkv, head_norm, rotation, batch)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        """Return loaders for a checkpoint whose QKV matrix is packed as ours is, but has no replicated heads."""
        queries, kv_heads, head_dim = self.heads
        (query_heads, key_heads, value_heads), ours = self._head_indices()
        group = queries // kv_heads
        stride = group + 2  # each KV head packs its query heads, its key and its value
        packed_queries = query_heads // group * stride + query_heads % group
        theirs = np.hstack([packed_queries, key_heads * stride + group, value_heads * stride + group + 1])
        packed = self.qkv_proj.fused_weight_loaders(
            kv_heads * stride * head_dim, self._rows(theirs), self._rows(np.hstack(ours))
        )
        return child_weight_loaders(self) | nest({"qkv_proj": packed})

    def _head_indices(self) -> tuple[list[Integers], list[Integers]]:
        """Return this rank's query, key and value heads: by their numbers in the checkpoint, and in `qkv_proj`."""
        queries, held = self.heads[0], np.array(self.held)[:, None]
        group, original = queries // self.kv_heads, np.array(self.kv_head_numbers)[:, None]
        indices = np.arange(len(held) * (group + 2)).reshape(len(held), -1)
        return [held * group + np.arange(group), original, original], np.hsplit(indices, [group, group + 1])

    def _rows(self, heads: Integers, channels: Sequence[int] | None = None) -> Integers:
        """Return the matrix rows of some heads, with each head's channels in the given order."""
        return heads[..., None] * self.heads[2] + np.array(channels or range(self.heads[2]))


class UnpackedAttention(SelfAttention):
    """The same attention, for checkpoints that store the query, key and value projections apart."""

    QKV_NAMES = ("q_proj", "k_proj", "v_proj")
    NORM_NAMES = ("q_norm", "k_norm")

    def channel_order(self, head_dim: int) -> Sequence[int]:
        """Return the order in which to load a head's channels, so that RoPE pairs channel j with j + head_dim / 2.

        Scores do not change, since queries and keys are reordered alike.
        """
        return range(head_dim)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        queries, kv_heads, head_dim = self.heads
        order = list(self.channel_order(head_dim))

        def gains(norm: RMSNorm) -> dict[str, WeightLoader]:
            def shard_lora(lora: LoRAWeights) -> list[LoRAShard]:
                return [(norm, "weight", lora._replace(up=lora.up[order]))]

            return {
                "weight": WeightLoader((head_dim,), lambda whole: norm.weight.copy_(whole[order]), None, shard_lora)
            }

        head_counts, channel_orders = (queries, kv_heads, kv_heads), (order, order, None)
        projections = zip(head_counts, channel_orders, *self._head_indices(), strict=True)
        parts = [
            self.qkv_proj.fused_weight_loaders(count * head_dim, self._rows(theirs, channels), self._rows(ours))
            for count, channels, theirs, ours in projections
        ]
        parts.append(self.o_proj.weight_loaders())
        if "rms" in self.style:
            parts += [gains(self.query_layernorm), gains(self.key_layernorm)]
        return nest(dict(zip((*self.QKV_NAMES, self.OUTPUT_NAME, *self.NORM_NAMES), parts, strict=False)))
