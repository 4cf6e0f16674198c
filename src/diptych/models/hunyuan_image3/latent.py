"""Between latents and tokens: small convolutional networks, conditioned on the timestep."""

import torch.nn.functional as F
from torch import Tensor, nn

from diptych.layers.backend import Backend
from diptych.layers.norm import GroupNormSiLU
from diptych.layers.timestep import sinusoids

_EPS = 1e-5


class ScalarEmbedding(nn.Module):
    """Numbers on the scale 0 to 1000, `[N]`, as vectors `[N, width]`."""

    FREQUENCIES = 128

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(2 * self.FREQUENCIES, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, values: Tensor) -> Tensor:
        return self.mlp(sinusoids(values, 2 * self.FREQUENCIES).to(next(self.parameters()).dtype))


class TimedBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int, backend: Backend) -> None:
        super().__init__()
        self.norm1 = GroupNormSiLU(inputs, _EPS, backend)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.modulation = nn.Linear(width, 2 * outputs)
        self.norm2 = GroupNormSiLU(outputs, _EPS, backend)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.skip(x) + self.conv2(self.norm2(self.conv1(self.norm1(x)), self.modulation(F.silu(time))))


class ToTokens(nn.Module):
    def __init__(self, channels: int, inner: int, width: int, backend: Backend) -> None:
        super().__init__()
        self.time = ScalarEmbedding(width)
        self.conv = nn.Conv2d(channels, inner, 3, padding=1)
        self.block = TimedBlock(inner, width, width, backend)

    def forward(self, latents: Tensor, timesteps: Tensor) -> Tensor:
        """`[N, channels, rows, columns]` to `[N, rows * columns, width]`."""
        return self.block(self.conv(latents.to(self.conv.weight.dtype)), self.time(timesteps)).flatten(2).mT


class ToVelocity(nn.Module):
    def __init__(self, channels: int, inner: int, width: int, backend: Backend) -> None:
        super().__init__()
        self.time = ScalarEmbedding(width)
        self.block = TimedBlock(width, inner, width, backend)
        self.norm = GroupNormSiLU(inner, _EPS, backend)
        self.conv = nn.Conv2d(inner, channels, 3, padding=1)

    def forward(self, tokens: Tensor, timesteps: Tensor) -> Tensor:
        """`[N, rows, columns, width]` to `[N, channels, rows, columns]`."""
        return self.conv(self.norm(self.block(tokens.contiguous().movedim(-1, 1), self.time(timesteps))))
