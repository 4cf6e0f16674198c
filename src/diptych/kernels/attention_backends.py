"""The attention backends in plain PyTorch, which define the others. `flash_attention.py` has those for GPUs.

A backend runs the attention of prefills and denoising steps. Decoding reads the pool in place, with `attend_paged`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from diptych.kernels.attention import HeadNorm, RopeAngles, Segment, rope, sdpa
from diptych.kernels.matrix import FP8, FP8_MAX, ROTATIONS, rotate

# An energy is a sum of squares over a segment's tokens. These two keep FP8 attention from dividing by one near zero.
ENERGY_FLOOR = 1e-4  # a share of the mean channel's energy, which is added to each channel's
MIN_ENERGY = 1e-12
_SAMPLED_TOKENS = 1024  # about so many of a long segment's queries and keys give their statistics


class AttentionBackend:
    """Attention in plain PyTorch, for any device and dtype. Every other backend is a subclass.

    `q` is `[queries, heads, head_dim]`, and `kv` is `[keys, 2, kv_heads, head_dim]`.
    """

    name = "torch"  # the value of the option `attention_backend`
    label = "PyTorch's attention"

    def why_unavailable(self, device: torch.device) -> str | None:
        """Return the reason why this backend cannot run on a device, or None if it can."""
        return None

    @property
    def exact(self) -> "AttentionBackend":
        """The backend that this one approximates, or itself if it is exact."""
        return self

    def in_fp8(self) -> "AttentionBackend | None":
        """Return the backend that approximates this one in FP8, or None if there is none."""
        return FP8Attention()

    def attend(self, q: Tensor, kv: Tensor, segments: Sequence[Segment]) -> Tensor:
        """Compute attention for segments that cover the queries in order."""
        return torch.cat([_attend(q[queries], kv[keys], causal) for queries, keys, causal in segments])

    def fuses_rope(self, head_dim: int, segments: Sequence[Segment]) -> bool:
        """Return whether to call `rope_and_attend` for a pass without cached KV."""
        return False

    def rope_and_attend(
        self, qkv: Tensor, rotation: RopeAngles, norm: HeadNorm, kv_heads: int, segments: Sequence[Segment]
    ) -> Tensor:
        """Compute `attention.rope` and then `attend`."""
        return self.attend(*rope(qkv, rotation, norm, kv_heads), segments)

    def attend_with_lse(self, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Attend to some of the keys.

        Also return the log-sum-exp of the scores, `[queries, heads]`, by which such partial results are merged.
        """
        keys, values = kv.float().unbind(1)
        scores = torch.einsum("qhgd,khd->qhgk", q.float().unflatten(1, (kv.shape[2], -1)), keys) * q.shape[-1] ** -0.5
        mixed = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), values)
        return mixed.flatten(1, 2).to(q.dtype), scores.logsumexp(-1).flatten(1)


class FP8Attention(AttentionBackend):
    """Rounds the operands of each non-causal segment to FP8. A segment's result does not depend on any other."""

    label = "PyTorch's attention on FP8 operands"

    @property
    def exact(self) -> AttentionBackend:
        return AttentionBackend()

    def attend(self, q: Tensor, kv: Tensor, segments: Sequence[Segment]) -> Tensor:
        parts = []
        for queries, keys, causal in segments:
            operands = (q[queries], kv[keys]) if causal else round_operands(q[queries], kv[keys])
            parts.append(_attend(*operands, causal).to(q.dtype))
        return torch.cat(parts)


def round_operands(q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
    """Return one segment's queries and KV as FP8 attention sees them, in float32.

    Three changes come before the rounding. Each makes outliers matter less, and none changes the softmax:

    1. The keys are centered, which shifts all of a query's scores alike.
    2. Each channel of the queries is multiplied, and that of the keys divided, so that both are equally large.
       Otherwise the next step would let a channel that is large only in the keys drown out the others.
    3. Both are rotated by a Hadamard matrix, which spreads a large channel over many.
    """
    queries = q.float().unflatten(1, (kv.shape[2], -1))  # [tokens, kv_heads, group, head_dim]
    keys, values = kv.float()[:, :, :, None].unbind(1)
    q_step, k_step = sample_step(len(queries)), sample_step(len(keys))
    centered = keys - keys[::k_step].mean(0)
    q_energy = _energy(queries, q_step) + _floor(queries, q_step)
    k_energy = _energy(centered, k_step) + _floor(keys, k_step)
    balance = (k_energy / q_energy) ** 0.25
    balanced_energy, size = (q_energy * k_energy).sqrt(), rotation_size(q.shape[-1])
    queries = _round(rotate(queries * balance, size), balanced_energy)
    keys = _round(rotate(centered / balance, size), balanced_energy)
    values = _round(values, _energy(values, step=1) + MIN_ENERGY)
    return queries.flatten(1, 2), torch.stack([keys, values], 1).squeeze(3)


def rotation_size(head_dim: int) -> int:
    """Return how many channels are rotated together. No block crosses the two halves of a head that RoPE pairs."""
    return next(size for size in ROTATIONS if head_dim // 2 % size == 0)


def sample_step(tokens: int) -> int:
    """Return the distance between the queries or the keys that stand for all. It is odd, unlike most images' widths.

    The QK-norm keeps the others near them in size. Values have no norm, so all of those are read.
    """
    return tokens // _SAMPLED_TOKENS | 1


def _energy(x: Tensor, step: int) -> Tensor:
    """Estimate the sum of squares of each KV head's channels from every `step`-th token: `[kv_heads, 1, head_dim]`."""
    return step * x[::step].square().sum((0, 2))[:, None]


def _floor(x: Tensor, step: int) -> Tensor:
    return ENERGY_FLOOR * _energy(x, step).mean(-1, keepdim=True) + MIN_ENERGY


def _round(x: Tensor, energy: Tensor) -> Tensor:
    """Round to FP8 and back. The root of a head's whole energy bounds its values, however they are rotated."""
    scale = energy.sum(-1, keepdim=True).sqrt() / FP8_MAX
    return (x / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).float() * scale


def _attend(q: Tensor, kv: Tensor, causal: bool) -> Tensor:
    mask = q.new_ones(len(q), len(kv), dtype=torch.bool).tril(len(kv) - len(q)) if causal else None
    return sdpa(q[None], kv[None], mask)[0]
