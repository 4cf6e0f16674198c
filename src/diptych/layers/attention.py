"""Self-attention over the KV pool."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from diptych.errors import InputError
from diptych.kernels.attention import HeadNorm, HeadStyle, Rotation
from diptych.kernels.norm import Norm
from diptych.kv.pool import Integers
from diptych.layers.backend import Backend
from diptych.layers.batch import Batch, PagedBatch, SpanBatch
from diptych.layers.linear import ColumnLinear, RowLinear, scaled
from diptych.layers.loading import Destination, Loadable, child_destinations, nest
from diptych.layers.norm import RMSNorm
from diptych.layers.ring import attend_in_ring


def repeated_kv_heads(queries: int, kv_heads: int, parts: int) -> int:
    """How many there are once each is repeated, with a share of its queries, so that `parts` ranks can split them."""
    counts = [count for count in range(kv_heads, queries + 1, kv_heads) if queries % count == 0 and count >= parts]
    if not counts:
        raise InputError(f"{queries} attention heads cannot be split {parts} ways")
    return next((count for count in counts if count % parts == 0), counts[0])


class Attention(Loadable):
    """Grouped-query attention. Rows of `qkv_proj` are grouped by KV head; `layer` is its place in the pool."""

    def __init__(
        self,
        layer: int,
        width: int,
        heads: tuple[int, int, int],  # query heads, KV heads, and the size of one
        style: HeadStyle,
        eps: float,
        backend: Backend,
        biases: tuple[bool, bool] = (False, False),  # on the way in, and out
    ) -> None:
        super().__init__()
        self.layer, self.kernels, self.heads, self.style, self.eps = layer, backend.kernels, heads, style, eps
        queries, kv_heads, head_dim = heads
        self.fp8 = backend.fp8_attention  # only in passes that paint
        self.kv_heads = repeated_kv_heads(queries, kv_heads, backend.layout.head_parts)
        self.held = backend.layout.tensor.span(self.kv_heads)
        self.kv_head_numbers = [head * kv_heads // self.kv_heads for head in self.held]  # the checkpoint's
        inward, outward = ((queries // self.kv_heads + more) * head_dim for more in (2, 0))  # for each KV head
        self.qkv_proj = ColumnLinear(width, self.kv_heads * inward, backend, biases[0], scaled(self.held, inward))
        self.o_proj = RowLinear(queries * head_dim, width, backend, biases[1], scaled(self.held, outward))
        if "rms" in style:
            self.query_layernorm = RMSNorm(head_dim, eps, backend)
            self.key_layernorm = RMSNorm(head_dim, eps, backend)

    def forward(
        self, x: Tensor, norm: Norm, rotation: Rotation, batch: Batch, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + attention(norm(x))`."""
        qkv = self.qkv_proj(x, norm)
        weights = (self.query_layernorm.weight, self.key_layernorm.weight) if "rms" in self.style else ()

        def queries(kv: Tensor) -> Tensor:
            return self.kernels.rotate(qkv, rotation, HeadNorm(self.style, self.eps, *weights), kv, batch.places)

        if isinstance(batch, PagedBatch):
            pool = batch.pool[self.layer]
            return self.o_proj(self.kernels.attend_paged(queries(pool), pool, batch.tables).flatten(1), residual)

        qkv = batch.spread.to_heads(qkv, len(self.held))[: len(batch.positions)]
        kv_shape = 2, len(batch.spread.ulysses.span(len(self.held))), self.heads[2]
        if isinstance(batch, SpanBatch):
            if batch.pool is None:
                context = qkv.new_empty(len(batch.context), *kv_shape)
            else:
                context = batch.pool[self.layer].index_select(0, batch.context)
            fp8 = self.fp8 and batch.store is None and not all(segment.causal for segment in batch.segments)
            mixed = self.kernels.attend(queries(context), context, batch.segments, fp8)
            if batch.pool is not None and batch.store is not None:
                batch.pool[self.layer, batch.store] = context[batch.places]
        else:
            block = qkv.new_empty(len(qkv), *kv_shape)
            mixed = attend_in_ring(self.kernels, queries(block), block, batch, self.layer)
        return self.o_proj(batch.spread.to_tokens(mixed.flatten(1), len(self.held)), residual)

    def destinations(self) -> dict[str, Destination]:
        """The checkpoint's matrix is packed as ours is, but repeats no head."""
        (queries, kv_heads, head_dim), (theirs, ours) = self.heads, self._slots()
        group = queries // kv_heads
        first_query = theirs[0] // group * (group + 2) + theirs[0] % group
        slots = np.concatenate([first_query, theirs[1] * (group + 2) + group, theirs[2] * (group + 2) + group + 1], 1)
        packed = self.qkv_proj.part((queries + 2 * kv_heads) * head_dim, self._rows(slots), self._rows(np.hstack(ours)))
        return child_destinations(self) | nest({"qkv_proj": packed})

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

    NAMES: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")

    def channel_order(self, head_dim: int) -> Sequence[int]:
        """The checkpoint's channels of a head, so ordered that RoPE pairs j with j + head_dim / 2.

        Scores do not change, since queries and keys are reordered alike.
        """
        return range(head_dim)

    def destinations(self) -> dict[str, Destination]:
        queries, kv_heads, head_dim = self.heads
        order = list(self.channel_order(head_dim))

        def gains(norm: RMSNorm) -> dict[str, Destination]:
            return {"weight": Destination((head_dim,), lambda whole: norm.weight.copy_(whole[order]))}

        three = zip((queries, kv_heads, kv_heads), (order, order, None), *self._slots(), strict=True)
        parts = [
            self.qkv_proj.part(count * head_dim, self._rows(theirs, channels), self._rows(ours))
            for count, channels, theirs, ours in three
        ]
        parts.append(self.o_proj.destinations())
        if "rms" in self.style:
            parts += [gains(self.query_layernorm), gains(self.key_layernorm)]
        return nest(dict(zip(self.NAMES, parts, strict=False)))
