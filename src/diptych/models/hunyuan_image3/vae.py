"""HunyuanImage-3.0's VAE. It is a video autoencoder, 16x in space and 4x in time, run on an image as four frames.

The frames differ from one another through the padding in time, and share their norms' statistics, so it does not
reduce to a 2D network. Tensors are `[N, C, T, H, W]`, with channels last in memory.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.layers.build_config import BuildConfig
from diptych.layers.meta_init import SkipsInitOnMeta
from diptych.layers.norm import GroupNormSiLU
from diptych.layers.spatial_shards import SpatialShards
from diptych.models.common.vae import ResnetBlock
from diptych.models.hunyuan_image3.config import VaeConfig

FRAMES = 4
_TIME_STRIDES = (1, 1, 2, 2)  # between the encoder's levels
_EPS = 1e-6


def space_to_channels(x: Tensor, frames: int) -> Tensor:
    """Move each block of `frames` x 2 x 2 positions into the channels, where the old channel varies fastest."""
    n, c, t, h, w = x.shape
    blocks = x.movedim(1, -1).reshape(n, t // frames, frames, h // 2, 2, w // 2, 2, c)
    return blocks.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4).movedim(-1, 1)


def channels_to_space(x: Tensor, frames: int) -> Tensor:
    """Undo `space_to_channels`."""
    n, _, t, h, w = x.shape
    blocks = x.movedim(1, -1).reshape(n, t, h, w, frames, 2, 2, -1)
    return blocks.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(n, t * frames, h * 2, w * 2, -1).movedim(-1, 1)


def add_shortcut(y: Tensor, x: Tensor) -> Tensor:
    """Return `y + x`. To match `y`, adjacent channels of `x` are averaged, or each is repeated."""
    y, x = y.movedim(1, -1), x.movedim(1, -1)
    if x.shape[-1] > y.shape[-1]:
        x = x.unflatten(-1, (y.shape[-1], -1)).mean(-1)
    return (y.unflatten(-1, (x.shape[-1], -1)) + x[..., None]).flatten(-2).movedim(-1, 1)


class Conv(SkipsInitOnMeta, nn.Conv3d):
    """A 3 x 3 x 3 convolution with zero padding."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and x.shape[2] > 1:
            return super().forward(x)

        # 2D convolutions over the frames skip the padding in time, and avoid PyTorch's slow 3D kernel for the CPU.
        def spatial(frames: Tensor, kernel_frame: int, bias: Tensor | None = None) -> Tensor:
            flat = F.conv2d(frames.flatten(0, 1), self.weight[:, :, kernel_frame], bias, padding=1)
            return flat.unflatten(0, (len(x), -1))

        frames = x.movedim(1, -1).contiguous().movedim(-1, 2)
        y = spatial(frames, 1, self.bias)
        if x.shape[2] > 1:
            y[:, 1:] += spatial(frames[:, :-1], 0)
            y[:, :-1] += spatial(frames[:, 1:], 2)
        return y.transpose(1, 2)


def _resnet_block(width: int, build_config: BuildConfig) -> ResnetBlock:
    return ResnetBlock(width, width, GroupNormSiLU.GROUPS, build_config, Conv)


class AttentionBlock(nn.Module):
    """Single-head self-attention over all positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(GroupNormSiLU.GROUPS, width, _EPS)
        self.q, self.k, self.v, self.proj_out = (nn.Conv3d(width, width, 1) for _ in range(4))

    def forward(self, x: SpatialShards) -> SpatialShards:
        """Attend from each shard. Every rank computes all keys and values, which are small at this resolution."""

        def project(conv: nn.Conv3d, x: Tensor) -> Tensor:
            return conv(x).flatten(2).mT[:, None].contiguous()

        def attend(x: Tensor, normed: Tensor) -> Tensor:
            attended = F.scaled_dot_product_attention(project(self.q, normed), keys, values)
            return x + self.proj_out(attended[:, 0].mT.reshape(x.shape))

        normed = self.norm(x.all_gather().contiguous())
        keys, values = project(self.k, normed), project(self.v, normed)
        return x.map(attend, x.split_like(normed))


class MidBlock(nn.Sequential):
    """Two residual blocks at the lowest resolution, with attention between them."""

    def __init__(self, width: int, build_config: BuildConfig) -> None:
        super().__init__()
        self.block_1 = _resnet_block(width, build_config)
        self.attn_1 = AttentionBlock(width)
        self.block_2 = _resnet_block(width, build_config)


class Downsample(nn.Module):
    """Halves the height and the width, and divides time by `frames`, by moving positions into the channels."""

    def __init__(self, inputs: int, outputs: int, frames: int) -> None:
        super().__init__()
        self.conv, self.frames = Conv(inputs, outputs // (4 * frames)), frames

    def forward(self, x: SpatialShards) -> SpatialShards:
        def downsample(x: Tensor) -> Tensor:
            return add_shortcut(space_to_channels(self.conv(x), self.frames), space_to_channels(x, self.frames))

        return x.convolve(downsample, reach=2)


class Upsample(nn.Module):
    """Doubles the height and the width, and multiplies time by `frames`, by moving channels into positions."""

    def __init__(self, inputs: int, outputs: int, frames: int) -> None:
        super().__init__()
        self.conv, self.frames = Conv(inputs, outputs * 4 * frames), frames

    def forward(self, x: SpatialShards) -> SpatialShards:
        return x.convolve(lambda x: channels_to_space(add_shortcut(self.conv(x), x), self.frames))


def _levels(
    widths: list[int],
    blocks: int,
    resample: type[Downsample | Upsample],
    strides: tuple[int, ...],
    build_config: BuildConfig,
) -> nn.Sequential:
    """Build a level of residual blocks for each of `widths`. All but the last level end by resampling."""
    levels = nn.Sequential()
    for index, width in enumerate(widths):
        level = nn.Sequential()
        level.block = nn.Sequential(*(_resnet_block(width, build_config) for _ in range(blocks)))
        if index < len(strides):
            name = "downsample" if resample is Downsample else "upsample"
            level.add_module(name, resample(width, widths[index + 1], strides[index]))
        levels.append(level)
    return levels


class Encoder(nn.Module):
    """Maps a video to the mean and the log variance of the latents, joined along the channels."""

    def __init__(self, config: VaeConfig, build_config: BuildConfig) -> None:
        super().__init__()
        widths = config.block_out_channels
        self.conv_in = Conv(3, widths[0])
        self.down = _levels(widths, config.layers_per_block, Downsample, _TIME_STRIDES, build_config)
        self.mid = MidBlock(widths[-1], build_config)
        self.norm_out = GroupNormSiLU(widths[-1], _EPS, build_config)
        self.conv_out = Conv(widths[-1], 2 * config.latent_channels)

    def forward(self, video: SpatialShards) -> Tensor:
        x = self.mid(self.down(video.convolve(self.conv_in)))
        return x.convolve(self.norm_out.normalizer(x), self.conv_out).map(add_shortcut, x).all_gather()


class Decoder(nn.Module):
    """Maps latents to an image."""

    def __init__(self, config: VaeConfig, build_config: BuildConfig) -> None:
        super().__init__()
        widths = config.block_out_channels[::-1]
        self.conv_in = Conv(config.latent_channels, widths[0])
        self.mid = MidBlock(widths[0], build_config)
        self.up = _levels(widths, config.layers_per_block + 1, Upsample, _TIME_STRIDES[::-1], build_config)
        self.norm_out = GroupNormSiLU(widths[-1], _EPS, build_config)
        self.conv_out = Conv(widths[-1], 3)

    def forward(self, z: SpatialShards) -> Tensor:
        """Return only the last frame, which the final convolution computes from the last two."""
        x = self.up(self.mid(z.convolve(self.conv_in).map(add_shortcut, z)))
        return x.convolve(
            lambda x: x[:, :, -2:], self.norm_out.normalizer(x), self.conv_out, lambda x: x[:, :, -1]
        ).all_gather()


class Vae(nn.Module):
    """The whole VAE. Pixels are `[N, 3, H, W]` in -1..1. Latents are `[N, Z, H/16, W/16]`, scaled for the backbone."""

    def __init__(self, config: VaeConfig, build_config: BuildConfig) -> None:
        super().__init__()
        self.scaling_factor, self.build_config = config.scaling_factor, build_config
        self.encoder, self.decoder = Encoder(config, build_config), Decoder(config, build_config)

    @property
    def dtype(self) -> torch.dtype:
        return self.encoder.conv_in.weight.dtype

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior's mean and log variance, which are not scaled yet."""
        video = pixels.to(self.dtype)[:, :, None].expand(-1, -1, FRAMES, -1, -1)
        shards = SpatialShards.for_vae(video, self.build_config, pixels.shape[2] // 16, pixels.shape[2:].numel())
        mean, log_variance = self.encoder(shards).squeeze(2).float().chunk(2, 1)
        return mean, log_variance.clamp(-30, 20)

    def sample(self, posterior: tuple[Tensor, Tensor], noise: Tensor) -> Tensor:
        """Return the scaled latents that standard normal `noise` picks from the posterior."""
        mean, log_variance = posterior
        return (mean + (log_variance / 2).exp() * noise) * self.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        z = (latents / self.scaling_factor).to(self.dtype)[:, :, None]
        return self.decoder(SpatialShards.for_vae(z, self.build_config, z.shape[3], 256 * z.shape[3:].numel())).float()
