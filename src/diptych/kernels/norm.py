"""Normalisation, as plain PyTorch."""

from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    """`standardised(x) * weight + shift`, in the form in which a kernel takes it to fuse it with its own work.

    With `kinds`, which holds a number for each token, `weight` and `shift` have a row for each kind of token.
    """

    weight: Tensor
    eps: float = 0.0
    style: Literal["rms", "layer", "gate"] = "rms"  # a gate only multiplies
    shift: Tensor | None = None
    kinds: Tensor | None = None


def normalise(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    """`residual + norm(x)`. The last axis is standardised in float32, and cast back before it meets the weight."""
    wide, rows = x.float(), ... if norm.kinds is None else norm.kinds
    if norm.style == "layer":
        wide = wide - wide.mean(-1, keepdim=True)
    if norm.style != "gate":
        wide = wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    y, weight = wide.to(x.dtype), norm.weight[rows]
    y = weight * y if norm.shift is None else norm.shift[rows].addcmul(weight, y)
    return y if residual is None else residual + y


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
