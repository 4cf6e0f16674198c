"""Normalisation, as plain PyTorch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    """An RMS norm, in the form in which a kernel takes it to fuse it with its own work."""

    weight: Tensor
    eps: float


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Normalise the last axis in float32, cast back, then apply the weight."""
    wide = x.float()
    return norm.weight * (wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()).to(x.dtype)


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    """`silu(group_norm(x))` for `x [N, C, ...]`. `weight` and `bias` are `[C]` or `[N, C]`."""
    shape = (-1, x.shape[1]) + (1,) * (x.ndim - 2)
    # The channels-last CPU kernel sums less accurately than the contiguous one.
    normed = F.group_norm(x.float().contiguous(), groups, eps=eps)
    return F.silu(bias.float().view(shape).addcmul(normed, weight.float().view(shape))).to(x.dtype)
