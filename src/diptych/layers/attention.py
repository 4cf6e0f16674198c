"""Self-attention over the KV pool."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from diptych.errors import InputError
from diptych.kernels.attention import HeadNorm, HeadStyle, RopeAngles
from diptych.kernels.norm import Norm
from diptych.kv.pool import Integers
from diptych.layers.batch import Batch, PagedBatch, SpanBatch
from diptych.layers.build_config import BuildConfig
from diptych.layers.linear import ColumnParallelLinear, RowParallelLinear, scaled
from diptych.layers.norm import RMSNorm
from diptych.layers.ring_attention import attend_in_ring
from diptych.layers.weight_loader import LoadableModule, WeightLoader, child_weight_loaders, nest


def repeated_kv_heads(queries: int, kv_heads: int, parts: int) -> int:
    """How many there are once each is repeated, with a share of its queries, so that `parts` ranks can split them."""
    counts = [count for count in range(kv_heads, queries + 1, kv_heads) if queries % count == 0 and count >= parts]
    if not counts:
        raise InputError(f"{queries} attention heads cannot be split {parts} ways")
    return next((count for count in counts if count % parts == 0), counts[0])


class Attention(LoadableModule):
    """Grouped-query attention. Rows of `qkv_proj` are grouped by KV head; `layer` is its place in the pool."""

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
        biases: tuple[bool, bool] = (False, False),  # on the way in, and out
    ) -> None:
        super().__init__()
        self.layer, self.kernels, self.heads, self.style, self.eps = layer, build_config.kernels, heads, style, eps
        queries, kv_heads, head_dim = heads
        self.fp8 = build_config.fp8_attention  # only in passes that paint
        self.kv_heads = repeated_kv_heads(queries, kv_heads, build_config.layout.head_parts)
        self.held = build_config.layout.tensor.span(self.kv_heads)
        self.kv_head_numbers = [head * kv_heads // self.kv_heads for head in self.held]  # the checkpoint's
        inward, outward = ((queries // self.kv_heads + more) * head_dim for more in (2, 0))  # for each KV head
        qkv_method = build_config.quant.method_for("attention", *(f"{prefix}.{name}" for name in self.QKV_NAMES))
        o_method = build_config.quant.method_for("attention", f"{prefix}.{self.OUTPUT_NAME}")
        self.qkv_proj = ColumnParallelLinear(
            width, self.kv_heads * inward, build_config, qkv_method, biases[0], scaled(self.held, inward)
        )
        self.o_proj = RowParallelLinear(
            queries * head_dim, width, build_config, o_method, biases[1], scaled(self.held, outward)
        )
        if "rms" in style:
            self.query_layernorm = RMSNorm(head_dim, eps, build_config)
            self.key_layernorm = RMSNorm(head_dim, eps, build_config)

    def forward(
        self, x: Tensor, norm: Norm, rotation: RopeAngles, batch: Batch, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + attention(norm(x))`."""
        qkv = self.qkv_proj(x, norm)
        weights = (self.query_layernorm.weight, self.key_layernorm.weight) if "rms" in self.style else ()

        def queries(kv: Tensor) -> Tensor:
            return self.kernels.rope_and_cache(
                qkv, rotation, HeadNorm(self.style, self.eps, *weights), kv, batch.slot_mapping
            )

        if isinstance(batch, PagedBatch):
            pool = batch.pool[self.layer]
            return self.o_proj(self.kernels.attend_paged(queries(pool), pool, batch.tables).flatten(1), residual)

        qkv = batch.seq_shard.to_heads(qkv, len(self.held))[: len(batch.positions)]
        kv_shape = 2, len(batch.seq_shard.ulysses.span(len(self.held))), self.heads[2]
        if isinstance(batch, SpanBatch):
            if batch.pool is None:
                context = qkv.new_empty(len(batch.context), *kv_shape)
            else:
                context = batch.pool[self.layer].index_select(0, batch.context)
            fp8 = self.fp8 and batch.store is None and not all(segment.causal for segment in batch.segments)
            mixed = self.kernels.attend(queries(context), context, batch.segments, fp8)
            if batch.pool is not None and batch.store is not None:
                batch.pool[self.layer, batch.store] = context[batch.slot_mapping]
        else:
            block = qkv.new_empty(len(qkv), *kv_shape)
            mixed = attend_in_ring(self.kernels, queries(block), block, batch, self.layer)
        return self.o_proj(batch.seq_shard.to_tokens(mixed.flatten(1), len(self.held)), residual)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        """The checkpoint's matrix is packed as ours is, but repeats no head."""
        (queries, kv_heads, head_dim), (theirs, ours) = self.heads, self._slots()
        group = queries // kv_heads
        first_query = theirs[0] // group * (group + 2) + theirs[0] % group
        slots = np.concatenate([first_query, theirs[1] * (group + 2) + group, theirs[2] * (group + 2) + group + 1], 1)
        packed = self.qkv_proj.fused_weight_loaders(
            (queries + 2 * kv_heads) * head_dim, self._rows(slots), self._rows(np.hstack(ours))
        )
        return child_weight_loaders(self) | nest({"qkv_proj": packed})

    def _slots(self) -> tuple[list[Integers], list[Integers]]:
        """For queries, keys and values: the checkpoint's numbers of this rank's heads, and their slots here."""
        queries, held = self.heads[0], np.array(self.held)[:, None]
        group, original = queries // self.kv_heads, np.array(self.kv_head_numbers)[:, None]
        slots = np.arange(len(held) * (group + 2)).reshape(len(held), -1)
        return [held * group + np.arange(group), original, original], np.hsplit(slots, [group, group + 1])

    def _rows(self, heads: Integers, channels: Sequence[int] | None = None) -> Integers:
        return heads[..., None] * self.heads[2] + np.array(channels or range(self.heads[2]))


class UnpackedAttention(Attention):
    """For checkpoints that keep queries, keys and values apart."""

    QKV_NAMES = ("q_proj", "k_proj", "v_proj")
    NORM_NAMES = ("q_norm", "k_norm")

    def channel_order(self, head_dim: int) -> Sequence[int]:
        """The checkpoint's channels of a head, so ordered that RoPE pairs j with j + head_dim / 2.

        Scores do not change, since queries and keys are reordered alike.
        """
        return range(head_dim)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        queries, kv_heads, head_dim = self.heads
        order = list(self.channel_order(head_dim))

        def gains(norm: RMSNorm) -> dict[str, WeightLoader]:
            return {"weight": WeightLoader((head_dim,), lambda whole: norm.weight.copy_(whole[order]))}

        three = zip((queries, kv_heads, kv_heads), (order, order, None), *self._slots(), strict=True)
        parts = [
            self.qkv_proj.fused_weight_loaders(count * head_dim, self._rows(theirs, channels), self._rows(ours))
            for count, channels, theirs, ours in three
        ]
        parts.append(self.o_proj.weight_loaders())
        if "rms" in self.style:
            parts += [gains(self.query_layernorm), gains(self.key_layernorm)]
        return nest(dict(zip((*self.QKV_NAMES, self.OUTPUT_NAME, *self.NORM_NAMES), parts, strict=False)))
