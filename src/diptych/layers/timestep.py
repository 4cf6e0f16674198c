"""Sinusoidal embeddings of timesteps and other scalars."""

import math

import torch
from torch import Tensor


def sinusoids(values: Tensor, width: int) -> Tensor:
    """Embed `values [N]` as float32 `[N, width]`: cosines and then sines, with periods up to 10,000."""
    steps = torch.arange(width // 2, dtype=torch.float32, device=values.device)
    angles = values.float()[:, None] * (-math.log(10000) * steps / (width // 2)).exp()
    return torch.cat([angles.cos(), angles.sin()], 1)
