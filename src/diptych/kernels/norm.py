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
    # Statistics by hand: the channels-last CPU kernel of `F.group_norm` is off by 1e-4 on large images.
    last = x.float().movedim(1, -1)
    flat = last.reshape(len(x), -1, x.shape[1])

    def over_groups(per_channel: Tensor) -> Tensor:
        return per_channel.view(len(x), groups, -1).mean(2).repeat_interleave(x.shape[1] // groups, 1)

    centred = flat - over_groups(flat.mean(1))[:, None]
    gain = weight * (over_groups(centred.square().mean(1)) + eps).rsqrt()
    return F.silu(bias[..., None, :].addcmul(centred, gain[:, None])).view_as(last).movedim(-1, 1).to(x.dtype)
