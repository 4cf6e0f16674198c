"""The positions of an image's tokens, and rotary position embeddings (RoPE) over several axes.

Angles are computed on the device, so a CUDA graph can hold that.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.attention import RopeAngles
from diptych.kv.pool import Integers

Grid = tuple[int, int]
"""An image's size in tokens: rows, and then columns."""


def grid_positions(rows: int, columns: int) -> Integers:
    """Return each token's row and column, as `[rows * columns, 2]` in row-major order."""
    return np.indices((rows, columns)).reshape(2, -1).T


def _frequencies(pairs: int, theta: float, device: torch.device) -> Tensor:
    return 1 / theta ** (torch.arange(pairs, dtype=torch.float32, device=device) / pairs)


def interleaved_rope(positions: Tensor, head_dim: int, theta: float) -> RopeAngles:
    """Return angles whose frequencies take turns among the axes of `positions [tokens, axes]`."""
    pairs = head_dim // 2
    angles = positions.repeat(1, pairs)[:, :pairs] * _frequencies(pairs, theta, positions.device)
    return RopeAngles(angles.cos(), angles.sin())


def axial_rope(positions: Tensor, pairs: Sequence[int], theta: float) -> RopeAngles:
    """Return angles in which axis i has `pairs[i]` channel pairs, and spans the whole range of frequencies."""
    runs = zip(positions.split(1, 1), pairs, strict=True)
    angles = torch.cat([axis * _frequencies(count, theta, positions.device) for axis, count in runs], 1)
    return RopeAngles(angles.cos(), angles.sin())


@functools.cache
def _sections(pairs: tuple[int, ...], head_dim: int, theta: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the axis and the frequency of each channel pair.

    They are kept, because a decode step would spend nine kernels on them. An eager pass computes them, since one always
    precedes the capture of a decode step.
    """
    unrotated = 0, head_dim // 2 - sum(pairs)
    axes = torch.from_numpy(np.repeat(np.arange(len(pairs)), pairs)).to(device)
    return F.pad(axes, unrotated), F.pad(_frequencies(sum(pairs), theta, device), unrotated)


def sectioned_rope(positions: Tensor, pairs: Sequence[int], head_dim: int, theta: float) -> RopeAngles:
    """Return M-RoPE's angles: axis i has the next `pairs[i]` frequencies of one range. Other pairs are not rotated."""
    axes, frequencies = _sections(tuple(pairs), head_dim, theta, positions.device)
    angles = positions.index_select(1, axes) * frequencies
    return RopeAngles(angles.cos(), angles.sin())
