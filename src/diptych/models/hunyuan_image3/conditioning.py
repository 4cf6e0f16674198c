"""Input images as embeddings, and a token sequence as the prefix that the backbone reads."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.preprocess import InputImage
from diptych.models.hunyuan_image3.sequence import Tokens
from diptych.runtime.flow_matching import require_finite
from diptych.runtime.work import Encode, Prefix, Steps

_PARTS = ("mean", "log variance", "vision")


class EncodedImage(NamedTuple):
    """All that is known of an input image before a seed is."""

    source: InputImage
    posterior: tuple[Tensor, Tensor]
    vision: Tensor  # [rows, width]


def as_tensors(images: Sequence[EncodedImage]) -> dict[str, Tensor]:
    return {
        f"{part} {number}": tensor
        for number, image in enumerate(images)
        for part, tensor in zip(_PARTS, (*image.posterior, image.vision), strict=True)
    }


def encode_images(
    networks: Networks, inputs: Sequence[InputImage], known: Mapping[str, Tensor] | None = None
) -> Steps[list[EncodedImage]]:
    """`known` is from `as_tensors`, and spares the work."""

    def encode(image: InputImage) -> EncodedImage:
        posterior = networks.vae.encode(image.pixels().to(networks.device))
        require_finite(posterior[0], "The latents of an input image")
        patches = image.patches(networks.backbone.config.vit_processor.max_num_patches)
        return EncodedImage(image, posterior, networks.vision(patches.to(networks.device), image.vision_grid)[0])

    encoded = []
    for number, image in enumerate(inputs):
        if known:
            mean, log_variance, vision = (known[f"{part} {number}"] for part in _PARTS)
            encoded.append(EncodedImage(image, (mean, log_variance), vision))
        else:
            encoded.append((yield Encode(functools.partial(encode, image), 2 * image.bucket.tokens)))
    return encoded


class Conditioning:
    """What one seed makes of the input images.

    One generator gives each image's posterior noise in turn and then the picture's noise, as the
    publisher's does. Both phases use this sample, which is what makes their keys and values equal.
    """

    def __init__(self, networks: Networks, images: Sequence[EncodedImage], seed: int) -> None:
        self._networks, self._images = networks, images
        self._generator = torch.Generator(networks.device).manual_seed(seed)
        self._noises = [self._draw(image.source.bucket.grid, networks.vae.dtype) for image in images]
        self._token_keys = [image.source.label(noise) for image, noise in zip(images, self._noises, strict=True)]

    def picture_noise(self, grid: tuple[int, int]) -> Tensor:
        return self._draw(grid, torch.bfloat16)  # whatever the model's dtype

    def prefix(self, tokens: Tokens, length: int | None = None) -> Prefix:
        """The first `length` of `tokens`, each of whose spans is an input image."""
        ids = np.array(tokens.ids[:length], dtype=np.int64)
        token_keys = ids.copy()
        for (start, stop), label in zip(tokens.spans, self._token_keys, strict=True):
            token_keys[start - 1 : stop] = label  # from its <timestep> token on

        def embed() -> Tensor:
            networks = self._networks
            x = networks.backbone.embed(torch.from_numpy(ids).to(networks.device))
            for (start, stop), image, noise in zip(tokens.spans, self._images, self._noises, strict=True):
                latent = networks.embed_clean(networks.vae.sample(image.posterior, noise))
                x[start - 1 : start - 1 + len(latent)] = latent
                x[stop - len(image.vision) : stop] = image.vision
            return x

        return Prefix(token_keys, tokens.positions()[:length], tokens.spans, embed)

    def _draw(self, grid: tuple[int, int], dtype: torch.dtype) -> Tensor:
        channels = self._networks.backbone.config.vae.latent_channels
        return torch.randn(1, channels, *grid, generator=self._generator, device=self._networks.device, dtype=dtype)
