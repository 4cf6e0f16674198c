"""4-bit codes for INT8 weights, as in ComfyUI's `asym_w4a8_int8`.

A code picks one of a codebook's 16 levels, and each group of columns has an FP8 scale. The INT8 value is
`round(level * group_scale)`. A byte holds the code of an even column in its low half, and the next in its high half.
"""

import math

import torch
from torch import Tensor

GROUP_SIZE = 16  # of the weights that we quantize; the kernels also take any multiple of it
UNPACKED_BYTES = 2**29  # about the most that the GEMM unpacks at a time

# The levels with the least squared error for groups of 16 Gaussian weights, which the rotation makes of any weights.
_POSITIVE_LEVELS = (0.0475, 0.1437, 0.2435, 0.3500, 0.4680, 0.6046, 0.7689, 0.9813)
CODEBOOK = (*(-level for level in reversed(_POSITIVE_LEVELS)), *_POSITIVE_LEVELS)

_REFITS = 2  # of each group's scale by least squares; more gain under 0.01% of error


def unpacking_runs(shape: tuple[int, ...]) -> list[range]:
    """Split a stack of experts into the runs that the GEMM unpacks at a time, so that its buffer stays small."""
    experts, rows, columns = shape
    length = math.ceil(experts / math.ceil(experts * rows * columns / UNPACKED_BYTES))
    return [range(first, min(first + length, experts)) for first in range(0, experts, length)]


def make_table(codebook: Tensor) -> Tensor:
    """Return the INT8 value for each byte of a group scale and each code: `[256, 16]`."""
    scales = torch.arange(256, device=codebook.device).to(torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    return (scales[:, None] * codebook.float()).round().clamp(-127, 127).to(torch.int8)


def pack(scaled: Tensor) -> tuple[Tensor, Tensor]:
    """Return the packed codes and the group scales' bytes that come nearest to rows in INT8's range."""
    groups = scaled.unflatten(-1, (-1, GROUP_SIZE))
    levels = torch.tensor(CODEBOOK, device=scaled.device)
    edges = (levels[1:] + levels[:-1]) / 2

    def nearest_codes(scale: Tensor) -> Tensor:
        return torch.bucketize(groups / scale.clamp_min(1e-6), edges, out_int32=True)

    scale = groups.abs().amax(-1, keepdim=True)
    for _ in range(_REFITS):
        chosen = levels[nearest_codes(scale)]
        scale = (chosen * groups).sum(-1, keepdim=True) / chosen.square().sum(-1, keepdim=True)
    stored_scale = scale.clamp_max(448).to(torch.float8_e4m3fn)
    codes = nearest_codes(stored_scale.float()).flatten(-2).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, stored_scale.view(torch.uint8).squeeze(-1)


def unpack(packed: Tensor, group_scale: Tensor, table: Tensor) -> Tensor:
    """Return the INT8 values of packed codes `[..., rows, columns / 2]`. `table` is `[..., 256, 16]`."""
    codes = torch.stack([packed & 15, packed >> 4], -1).view(*group_scale.shape, -1)
    entries = group_scale.long()[..., None] * 16 + codes
    return table.flatten(-2).gather(-1, entries.flatten(-3)).view(*packed.shape[:-1], -1)
