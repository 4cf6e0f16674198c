"""The 2D VAE of diffusers' pipelines, `AutoencoderKL`, and what it shares with the VAEs of `wan_vae.py`.

Tensors are `[N, C, H, W]`. They pass through the layers as `SpatialShards`, so that the same code runs whole, tiled,
or split among ranks. Modules have diffusers' names.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import Linear, LoRA, Sequential
from diptych.layers.meta_init import SkipsInitOnMeta
from diptych.layers.norm import GroupNormSiLU
from diptych.layers.spatial_shards import SpatialShards, strip_bytes
from diptych.models.common.config import ConfigModel
from diptych.models.common.request_parser import DEFAULT_SIDE
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.work import DECODE, DECODE_IMAGE, ENCODE, PIXELS_PER_COST, PREFILL

_EPS = 1e-6
_MOST_GRAPH_PIXELS = 512**2
_LIVE_TENSORS = 4.5  # peak memory in full-resolution tensors, with convolution workspace and allocator slack
_LIVE_DIT_TENSORS = 20  # the peak memory of a forward pass, in tensors of the size of the hidden states
_USUAL_STEP = 2 * (DEFAULT_SIDE // 16) ** 2  # the image tokens of two guidance branches at the default size
_USUAL_PREFILL = 4096  # tokens of a long prompt with input images; an AR model is as wide as its DiT

ConvType = Callable[[int, int], nn.Module]  # builds a convolution from its numbers of input and output channels


class AutoencoderConfig(ConfigModel):
    """The contents of `vae/config.json`."""

    block_out_channels: list[PositiveInt] = Field(min_length=4, max_length=4)
    latent_channels: PositiveInt
    layers_per_block: PositiveInt
    norm_num_groups: PositiveInt = 32
    mid_block_add_attention: bool = True
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True
    scaling_factor: PositiveFloat = 0.18215
    shift_factor: float | None = None
    latents_mean: list[float] | None = None
    latents_std: list[float] | None = None
    act_fn: Literal["silu"] = "silu"

    def model_post_init(self, context: Any) -> None:
        if any(len(values) != self.latent_channels for values in (self.latents_mean, self.latents_std) if values):
            raise ValueError("latents_mean and latents_std should have a value for each latent channel")


class Conv2d(SkipsInitOnMeta, nn.Conv2d):
    """A convolution that keeps the image's size. With `upsample`, it first doubles the size by repeating pixels."""

    def __init__(
        self, inputs: int, outputs: int, build_config: BuildConfig, size: int = 3, upsample: bool = False
    ) -> None:
        super().__init__(inputs, outputs, size, padding=size // 2)
        self.kernels, self.upsample = build_config.kernels, upsample

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        return self.kernels.conv2d(x, self.weight, self.bias, self.upsample)


class ResnetBlock(nn.Module):
    """Two convolutions, each after a group norm and SiLU, with a residual connection. By default they are 3 x 3."""

    def __init__(
        self, inputs: int, outputs: int, groups: int, build_config: BuildConfig, conv: ConvType | None = None
    ) -> None:
        super().__init__()
        conv = conv or functools.partial(Conv2d, build_config=build_config)
        self.norm1 = GroupNormSiLU(inputs, _EPS, build_config, groups)
        self.conv1 = conv(inputs, outputs)
        self.norm2 = GroupNormSiLU(outputs, _EPS, build_config, groups)
        self.conv2 = conv(outputs, outputs)
        self.conv_shortcut = nn.Identity() if inputs == outputs else Conv2d(inputs, outputs, build_config, size=1)

    def forward(self, x: SpatialShards) -> SpatialShards:
        y = x.convolve(self.norm1.normalizer(x), self.conv1)
        y = y.convolve(self.norm2.normalizer(y), self.conv2)
        return x.map(lambda x, y: self.conv_shortcut(x) + y, y)


class AttentionBlock(nn.Module):
    """Single-head self-attention over all positions."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.group_norm = nn.GroupNorm(groups, width, _EPS)
        self.to_q, self.to_k, self.to_v = (Linear(width, width) for _ in range(3))
        self.to_out = Sequential(Linear(width, width))

    def forward(self, x: SpatialShards, lora: LoRA) -> SpatialShards:
        """Attend from each shard. Every rank computes all keys and values, which are small at this resolution."""
        normed = self.group_norm(x.all_gather().contiguous())
        keys, values = (project(normed.flatten(2).mT[:, None], lora) for project in (self.to_k, self.to_v))

        def attend(x: Tensor, normed: Tensor) -> Tensor:
            attended = F.scaled_dot_product_attention(self.to_q(normed.flatten(2).mT[:, None], lora), keys, values)
            return x + self.to_out(attended[:, 0], lora).mT.unflatten(2, x.shape[2:])

        return x.map(attend, x.split_like(normed))


class MidBlock(nn.Module):
    """Two residual blocks at the lowest resolution, with optional attention between them."""

    def __init__(self, config: AutoencoderConfig, build_config: BuildConfig) -> None:
        super().__init__()
        width, groups = config.block_out_channels[-1], config.norm_num_groups
        self.resnets = nn.ModuleList(ResnetBlock(width, width, groups, build_config) for _ in range(2))
        self.attentions = nn.Sequential()
        if config.mid_block_add_attention:
            self.attentions.append(AttentionBlock(width, groups))

    def forward(self, x: SpatialShards, lora: LoRA) -> SpatialShards:
        x = self.resnets[0](x)
        for attention in self.attentions:
            x = attention(x, lora)
        return self.resnets[1](x)


class Downsample(nn.Module):
    """Halves the height and the width with a strided convolution."""

    def __init__(self, width: int, build_config: BuildConfig) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: SpatialShards) -> SpatialShards:
        return x.convolve(lambda x: F.pad(x, (0, 1, 0, 1)), self.conv, reach=2)


class Upsample(nn.Module):
    """Doubles the height and the width by repeating pixels, and then convolves."""

    def __init__(self, width: int, build_config: BuildConfig) -> None:
        super().__init__()
        self.conv = Conv2d(width, width, build_config, upsample=True)

    def forward(self, x: SpatialShards) -> SpatialShards:
        return x.convolve(self.conv)


def _levels(
    widths: list[int], blocks: int, resample: type[Downsample | Upsample], groups: int, build_config: BuildConfig
) -> nn.Sequential:
    """Build a level of residual blocks for each of `widths`. All but the last level end by resampling."""
    levels = nn.Sequential()
    for index, width in enumerate(widths):
        inputs = [widths[max(index - 1, 0)], *[width] * (blocks - 1)]
        level = nn.Sequential()
        level.resnets = nn.Sequential(*(ResnetBlock(channels, width, groups, build_config) for channels in inputs))
        if index < len(widths) - 1:
            name = "downsamplers" if resample is Downsample else "upsamplers"
            level.add_module(name, nn.Sequential(resample(width, build_config)))
        levels.append(level)
    return levels


class Encoder(nn.Module):
    """Maps pixels to the mean and the log variance of the latents, joined along the channels."""

    def __init__(self, config: AutoencoderConfig, build_config: BuildConfig) -> None:
        super().__init__()
        widths, groups = config.block_out_channels, config.norm_num_groups
        self.conv_in = Conv2d(3, widths[0], build_config)
        self.down_blocks = _levels(widths, config.layers_per_block, Downsample, groups, build_config)
        self.mid_block = MidBlock(config, build_config)
        self.conv_norm_out = GroupNormSiLU(widths[-1], _EPS, build_config, groups)
        self.conv_out = Conv2d(widths[-1], 2 * config.latent_channels, build_config)

    def forward(self, pixels: SpatialShards, lora: LoRA) -> Tensor:
        x = self.mid_block(self.down_blocks(pixels.convolve(self.conv_in)), lora)
        return x.convolve(self.conv_norm_out.normalizer(x), self.conv_out).all_gather()


class Decoder(nn.Module):
    """Maps latents to pixels."""

    def __init__(self, config: AutoencoderConfig, build_config: BuildConfig) -> None:
        super().__init__()
        widths, groups = config.block_out_channels[::-1], config.norm_num_groups
        self.conv_in = Conv2d(config.latent_channels, widths[0], build_config)
        self.mid_block = MidBlock(config, build_config)
        self.up_blocks = _levels(widths, config.layers_per_block + 1, Upsample, groups, build_config)
        self.conv_norm_out = GroupNormSiLU(widths[-1], _EPS, build_config, groups)
        self.conv_out = Conv2d(widths[-1], 3, build_config)

    def forward(self, latents: SpatialShards, lora: LoRA) -> Tensor:
        x = self.up_blocks(self.mid_block(latents.convolve(self.conv_in), lora))
        return x.convolve(self.conv_norm_out.normalizer(x), self.conv_out).all_gather()


class BaseAutoencoder(nn.Module):
    """Runs a VAE's networks, which a subclass builds: whole, in strips, or in a CUDA graph. Pixels are in -1..1.

    A latent stands for `pixels_per_latent` pixels along each side. `widest` is the most channels that a tensor has at
    the image's full resolution.
    """

    encoder: nn.Module
    quant_conv: nn.Module
    post_quant_conv: nn.Module
    decoder: nn.Module

    def __init__(self, build_config: BuildConfig, pixels_per_latent: int, widest: int) -> None:
        super().__init__()
        self.build_config, self.pixels_per_latent, self._widest = build_config, pixels_per_latent, widest
        self.dtype = build_config.dtype  # and not `vae_dtype`, since these networks can overflow float16
        self.graph_runner = CudaGraphRunner(build_config)
        is_whole = not build_config.vae_tiling and build_config.layout.vae_patches.size == 1
        self._captures = self.graph_runner.enabled and is_whole

    def _convert_weights(self) -> None:
        self.to(self.dtype)
        if self.build_config.kernels.tuned:  # the memory format of cuDNN's fastest convolutions
            nn.utils.convert_conv2d_weight_memory_format(self, torch.channels_last)

    def activation_bytes(self, pixels: int) -> int:
        """Estimate the peak memory of encoding or decoding an image with this many pixels, beside the graphs' pool."""
        pixels += _MOST_GRAPH_PIXELS if self._captures else 0
        largest = pixels * self._widest * self.dtype.itemsize
        return strip_bytes(int(_LIVE_TENSORS * largest), self.build_config)

    def encode(self, pixels: Tensor, lora: LoRA) -> tuple[Tensor, Tensor]:
        """Return the posterior's mean and log variance, which are not scaled or shifted yet."""
        latent_rows = pixels.shape[2] // self.pixels_per_latent
        shards = SpatialShards.for_vae(pixels.to(self.dtype), self.build_config, latent_rows, pixels.shape[2:].numel())
        mean, log_variance = self.quant_conv(self.encoder(shards, lora)).float().chunk(2, 1)
        return mean, log_variance.clamp(-30, 20)

    def decode(self, latents: Tensor, lora: LoRA) -> Tensor:
        """Return the pixels for latents whose scaling and shift have been undone."""
        # A small image's kernels finish sooner than Python launches them. A large one's graph would hold gigabytes.
        if self._captures and self._pixels_of(latents) <= _MOST_GRAPH_PIXELS:
            return self.graph_runner(self._decode, latents, lora=lora, tokens=0)
        return self._decode(latents, lora)

    def _decode(self, latents: Tensor, lora: LoRA) -> Tensor:
        x = self.post_quant_conv(latents.to(self.dtype))
        return self.decoder(SpatialShards.for_vae(x, self.build_config, x.shape[2], self._pixels_of(x)), lora)

    def _pixels_of(self, latents: Tensor) -> int:
        return self.pixels_per_latent**2 * latents.shape[2:].numel()


class Autoencoder(BaseAutoencoder):
    """The whole of `AutoencoderKL`."""

    def __init__(self, config: AutoencoderConfig, build_config: BuildConfig) -> None:
        super().__init__(build_config, pixels_per_latent=8, widest=config.block_out_channels[1])
        self.config, channels = config, config.latent_channels
        self.encoder = Encoder(config, build_config)
        self.quant_conv = nn.Conv2d(2 * channels, 2 * channels, 1) if config.use_quant_conv else nn.Identity()
        self.post_quant_conv = nn.Conv2d(channels, channels, 1) if config.use_post_quant_conv else nn.Identity()
        self.decoder = Decoder(config, build_config)
        self._convert_weights()


def activation_bytes(vae: BaseAutoencoder, dit_width: int, work: str, tokens: int) -> int:
    """Implement `Model.activation_bytes` for a dense DiT and a VAE."""
    vae_bytes = vae.activation_bytes(max(DEFAULT_SIDE**2, tokens * PIXELS_PER_COST))
    usual_tokens = _USUAL_PREFILL if work in (PREFILL, DECODE) else _USUAL_STEP
    dit_bytes = max(tokens, usual_tokens) * _LIVE_DIT_TENSORS * dit_width * vae.dtype.itemsize
    if work == DECODE_IMAGE:
        return vae_bytes
    if work == ENCODE:  # it may run either network
        return max(vae_bytes, dit_bytes)
    return dit_bytes
