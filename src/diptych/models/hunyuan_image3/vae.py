"""A video autoencoder, 16x in space and 4x in time, used on a picture repeated to four frames.

The frames differ from one another through the padding and share their statistics, so it does not
reduce to a 2D network. Tensors are `[N, C, T, H, W]`, with channels last in memory.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.layers.build_config import BuildConfig
from diptych.layers.norm import GroupNormSiLU
from diptych.layers.spatial_shards import SpatialShards
from diptych.models.hunyuan_image3.config import VaeConfig

FRAMES = 4
_TIME_STRIDES = (1, 1, 2, 2)  # between the encoder's levels
_EPS = 1e-6


def fold(x: Tensor, frames: int) -> Tensor:
    """Move blocks of `frames` x 2 x 2 positions into the channels; the old channel varies fastest."""
    n, c, t, h, w = x.shape
    blocks = x.movedim(1, -1).reshape(n, t // frames, frames, h // 2, 2, w // 2, 2, c)
    return blocks.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4).movedim(-1, 1)


def unfold(x: Tensor, frames: int) -> Tensor:
    n, _, t, h, w = x.shape
    blocks = x.movedim(1, -1).reshape(n, t, h, w, frames, 2, 2, -1)
    return blocks.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(n, t * frames, h * 2, w * 2, -1).movedim(-1, 1)


def add_shortcut(y: Tensor, x: Tensor) -> Tensor:
    """`y + x`, with runs of adjacent channels of `x` averaged, or each repeated, to fit."""
    y, x = y.movedim(1, -1), x.movedim(1, -1)
    if x.shape[-1] > y.shape[-1]:
        x = x.unflatten(-1, (y.shape[-1], -1)).mean(-1)
    return (y.unflatten(-1, (x.shape[-1], -1)) + x[..., None]).flatten(-2).movedim(-1, 1)


class Conv(nn.Conv3d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and x.shape[2] > 1:
            return super().forward(x)

        # Frame by frame, which skips the padding in time, and PyTorch's slow 3D kernel for the CPU.
        def spatial(frames: Tensor, time: int, bias: Tensor | None = None) -> Tensor:
            return F.conv2d(frames.flatten(0, 1), self.weight[:, :, time], bias, padding=1).unflatten(0, (len(x), -1))

        frames = x.movedim(1, -1).contiguous().movedim(-1, 2)
        y = spatial(frames, 1, self.bias)
        if x.shape[2] > 1:
            y[:, 1:] += spatial(frames[:, :-1], 0)
            y[:, :-1] += spatial(frames[:, 1:], 2)
        return y.transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int, build_config: BuildConfig) -> None:
        super().__init__()
        self.norm1, self.conv1 = GroupNormSiLU(width, _EPS, build_config), Conv(width, width)
        self.norm2, self.conv2 = GroupNormSiLU(width, _EPS, build_config), Conv(width, width)

    def forward(self, x: SpatialShards) -> SpatialShards:
        y = x.convolve(self.norm1.fit(x), self.conv1)
        y = y.convolve(self.norm2.fit(y), self.conv2)
        return x.map(torch.add, y)


class AttentionBlock(nn.Module):
    """One head, over all positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(GroupNormSiLU.GROUPS, width, _EPS)
        self.q, self.k, self.v, self.proj_out = (nn.Conv3d(width, width, 1) for _ in range(4))

    def forward(self, x: SpatialShards) -> SpatialShards:
        """Keys and values are made whole on every rank: at this resolution they are small."""

        def tokens(conv: nn.Conv3d, x: Tensor) -> Tensor:
            return conv(x).flatten(2).mT[:, None].contiguous()

        def attend(x: Tensor, normed: Tensor) -> Tensor:
            mixed = F.scaled_dot_product_attention(tokens(self.q, normed), keys, values)
            return x + self.proj_out(mixed[:, 0].mT.reshape(x.shape))

        normed = self.norm(x.whole().contiguous())
        keys, values = tokens(self.k, normed), tokens(self.v, normed)
        return x.map(attend, x.like(normed))


class Middle(nn.Sequential):
    def __init__(self, width: int, build_config: BuildConfig) -> None:
        super().__init__()
        self.block_1, self.attn_1, self.block_2 = (
            Block(width, build_config),
            AttentionBlock(width),
            Block(width, build_config),
        )


class Downsample(nn.Module):
    def __init__(self, inputs: int, outputs: int, frames: int) -> None:
        super().__init__()
        self.conv, self.frames = Conv(inputs, outputs // (4 * frames)), frames

    def forward(self, x: SpatialShards) -> SpatialShards:
        return x.convolve(lambda x: add_shortcut(fold(self.conv(x), self.frames), fold(x, self.frames)), reach=2)


class Upsample(nn.Module):
    def __init__(self, inputs: int, outputs: int, frames: int) -> None:
        super().__init__()
        self.conv, self.frames = Conv(inputs, outputs * 4 * frames), frames

    def forward(self, x: SpatialShards) -> SpatialShards:
        return x.convolve(lambda x: unfold(add_shortcut(self.conv(x), x), self.frames))


def _levels(
    widths: list[int],
    blocks: int,
    resample: type[Downsample | Upsample],
    strides: tuple[int, ...],
    build_config: BuildConfig,
) -> nn.Sequential:
    levels = nn.Sequential()
    for number, width in enumerate(widths):
        level = nn.Sequential()
        level.block = nn.Sequential(*(Block(width, build_config) for _ in range(blocks)))
        if number < len(strides):
            level.add_module(resample.__name__.lower(), resample(width, widths[number + 1], strides[number]))
        levels.append(level)
    return levels


class Encoder(nn.Module):
    def __init__(self, config: VaeConfig, build_config: BuildConfig) -> None:
        super().__init__()
        widths = config.block_out_channels
        self.conv_in = Conv(3, widths[0])
        self.down = _levels(widths, config.layers_per_block, Downsample, _TIME_STRIDES, build_config)
        self.mid = Middle(widths[-1], build_config)
        self.norm_out = GroupNormSiLU(widths[-1], _EPS, build_config)
        self.conv_out = Conv(widths[-1], 2 * config.latent_channels)

    def forward(self, video: SpatialShards) -> Tensor:
        x = self.mid(self.down(video.convolve(self.conv_in)))
        return x.convolve(self.norm_out.fit(x), self.conv_out).map(add_shortcut, x).whole()


class Decoder(nn.Module):
    def __init__(self, config: VaeConfig, build_config: BuildConfig) -> None:
        super().__init__()
        widths = config.block_out_channels[::-1]
        self.conv_in = Conv(config.latent_channels, widths[0])
        self.mid = Middle(widths[0], build_config)
        self.up = _levels(widths, config.layers_per_block + 1, Upsample, _TIME_STRIDES[::-1], build_config)
        self.norm_out = GroupNormSiLU(widths[-1], _EPS, build_config)
        self.conv_out = Conv(widths[-1], 3)

    def forward(self, z: SpatialShards) -> Tensor:
        """The last frame, which the final convolution computes from the last two."""
        x = self.up(self.mid(z.convolve(self.conv_in).map(add_shortcut, z)))
        return x.convolve(lambda x: x[:, :, -2:], self.norm_out.fit(x), self.conv_out, lambda x: x[:, :, -1]).whole()


class Vae(nn.Module):
    """Pixels are `[N, 3, H, W]` in -1..1. Latents are `[N, Z, H/16, W/16]`, on the backbone's scale."""

    def __init__(self, config: VaeConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.scaling_factor, self.build_config = config.scaling_factor, build_config
        self.encoder, self.decoder = Encoder(config, build_config), Decoder(config, build_config)

    @property
    def dtype(self) -> torch.dtype:
        return self.encoder.conv_in.weight.dtype

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and log variance, unscaled."""
        video = pixels.to(self.dtype)[:, :, None].expand(-1, -1, FRAMES, -1, -1)
        strips = SpatialShards.cut(video, self.build_config, pixels.shape[2] // 16, pixels.shape[2:].numel())
        mean, log_variance = self.encoder(strips).squeeze(2).float().chunk(2, 1)
        return mean, log_variance.clamp(-30, 20)

    def sample(self, posterior: tuple[Tensor, Tensor], noise: Tensor) -> Tensor:
        mean, log_variance = posterior
        return (mean + (log_variance / 2).exp() * noise) * self.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        z = (latents / self.scaling_factor).to(self.dtype)[:, :, None]
        return self.decoder(SpatialShards.cut(z, self.build_config, z.shape[3], 256 * z.shape[3:].numel())).float()
