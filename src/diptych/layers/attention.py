"""Self-attention over the KV pool."""

import torch
from torch import Tensor, nn

from diptych.kernels.attention import Rotation
from diptych.layers.backend import Backend
from diptych.layers.batch import Batch, PagedBatch
from diptych.layers.linear import ColumnLinear, RowLinear
from diptych.layers.norm import RMSNorm


def interleaved_rope(positions: Tensor, head_dim: int, theta: float) -> Rotation:
    """Frequencies take turns among the axes of `positions [tokens, axes]`."""
    steps = torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions.device)
    frequencies = 1 / theta ** (steps / head_dim)
    angles = positions.repeat(1, len(steps))[:, : len(steps)] * frequencies
    return Rotation(angles.cos(), angles.sin())


class Attention(nn.Module):
    """Grouped-query attention with RoPE and then QK-norm. Rows of `qkv_proj` are grouped by KV head."""

    def __init__(
        self, layer: int, width: int, heads: int, kv_heads: int, head_dim: int, eps: float, backend: Backend
    ) -> None:
        super().__init__()
        self.layer, self.kernels = layer, backend.kernels
        self.kv_shape = (2, backend.layout.tensor.share(kv_heads, "KV heads"), head_dim)
        self.qkv_proj = ColumnLinear(width, (heads + 2 * kv_heads) * head_dim, backend)
        self.o_proj = RowLinear(heads * head_dim, width, backend)
        self.query_layernorm = RMSNorm(head_dim, eps, backend)
        self.key_layernorm = RMSNorm(head_dim, eps, backend)

    def forward(self, x: Tensor, norm: RMSNorm, rotation: Rotation, batch: Batch) -> Tensor:
        """`x + attention(norm(x))`."""
        qkv = self.qkv_proj(x, norm)

        def queries(kv: Tensor) -> Tensor:
            norms = self.query_layernorm.fused, self.key_layernorm.fused
            return self.kernels.rotate(qkv, rotation, *norms, kv, batch.places)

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
        return self.o_proj(mixed.flatten(1), x)
