"""FP8 (e4m3) quantization with one scale for each row: per output channel for weights, per token for activations."""

import torch
from torch import Tensor

from diptych.kernels.matrix import Matrix

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_AMAX = 1e-20  # keeps the scale of an all-zero row above zero


def quantize(x: Tensor, amax: Tensor | None = None) -> Matrix:
    """Round each row to FP8, with the smallest power-of-two scale that brings it into range.

    A floating-point format loses no precision to a power-of-two scale, and such a scale can be changed afterwards
    without rounding again. The MoE kernels rely on that. If `x` is only a shard of each row, pass the whole rows'
    absolute maxima as `amax`.
    """
    amax = (x.abs().amax(-1).float() if amax is None else amax).clamp_min(MIN_AMAX)
    bits = (amax * (1 / FP8_MAX)).view(torch.int32)
    scale = ((bits + 0x007FFFFF) & 0x7F800000).view(torch.float32)  # round the exponent up, and clear the mantissa
    return Matrix((x / scale[..., None]).to(FP8), scale, "fp8")
