"""Self-attention over the KV pool."""

from collections.abc import Sequence

from torch import Tensor, nn

from diptych.kernels.attention import HeadNorm, HeadStyle, Rotation
from diptych.kernels.norm import Norm
from diptych.layers.backend import Backend
from diptych.layers.batch import Batch, PagedBatch
from diptych.layers.linear import ColumnLinear, RowLinear
from diptych.layers.loading import Destination, Loadable, nest
from diptych.layers.norm import RMSNorm


class Attention(nn.Module):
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
        self.kv_shape = (2, backend.layout.tensor.share(kv_heads, "KV heads"), head_dim)
        self.qkv_proj = ColumnLinear(width, (queries + 2 * kv_heads) * head_dim, backend, biases[0])
        self.o_proj = RowLinear(queries * head_dim, width, backend, biases[1])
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
            mixed = self.kernels.attend_paged(queries(pool), pool, batch.tables)
        else:
            if batch.pool is None:
                context = qkv.new_empty(len(batch.context), *self.kv_shape)
            else:
                context = batch.pool[self.layer].index_select(0, batch.context)
            mixed = self.kernels.attend(queries(context), context, batch.segments)
            if batch.pool is not None and batch.store is not None:
                batch.pool[self.layer, batch.store] = context[batch.places]
        return self.o_proj(mixed.flatten(1), residual)


class UnpackedAttention(Attention, Loadable):
    """For checkpoints that keep queries, keys and values apart."""

    NAMES: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")

    def channel_order(self, head_dim: int) -> Sequence[int]:
        """The checkpoint's channels of a head, so ordered that RoPE pairs j with j + head_dim / 2.

        Scores do not change, since queries and keys are reordered alike.
        """
        return range(head_dim)

    def destinations(self) -> dict[str, Destination]:
        queries, kv_heads, head_dim = self.heads
        group, order = queries // kv_heads, list(self.channel_order(head_dim))

        def projection(first: int, count: int, channels: list[int] | slice) -> dict[str, Destination]:
            return self.qkv_proj.part(
                kv_heads * count * head_dim,
                (self.kv_shape[1], group + 2, head_dim),
                (slice(None), slice(first, first + count)),
                lambda whole: whole.unflatten(0, (kv_heads, count, head_dim))[:, :, channels],
            )

        def gains(norm: RMSNorm) -> dict[str, Destination]:
            return {"weight": Destination((head_dim,), lambda whole: norm.weight.copy_(whole[order]))}

        parts = [projection(0, group, order), projection(group, 1, order), projection(group + 1, 1, slice(None))]
        parts.append(self.o_proj.destinations())
        if "rms" in self.style:
            parts += [gains(self.query_layernorm), gains(self.key_layernorm)]
        return nest(dict(zip(self.NAMES, parts, strict=False)))
