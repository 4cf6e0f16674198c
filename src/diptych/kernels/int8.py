"""Symmetric INT8 quantization with one scale for each row, after a Hadamard rotation."""

from collections.abc import Callable

import torch
from torch import Tensor

from diptych.kernels.fp8 import MIN_AMAX
from diptych.kernels.hadamard import rotate
from diptych.kernels.matrix import Matrix

INT8_MAX = 127


def rotate_and_scale(
    x: Tensor, rotation: int, reduce_amax: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Return the rotated rows of `x`, divided by the scales that bring them into INT8's range, and those scales.

    If `x` is only a shard of each row, `reduce_amax` turns the shard's absolute maxima into the whole rows'.
    """
    rotated = rotate(x, rotation)
    amax = rotated.abs().amax(-1)
    scale = (reduce_amax(amax) if reduce_amax else amax).clamp_min(MIN_AMAX) * (1 / INT8_MAX)
    return rotated / scale[..., None], scale


def quantize(x: Tensor, rotation: int) -> Matrix:
    """Rotate each row and round it to INT8."""
    scaled, scale = rotate_and_scale(x, rotation)
    return Matrix(scaled.round().to(torch.int8), scale, "int8", rotation)
