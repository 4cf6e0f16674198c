"""Prepares input images exactly as the publisher does.

A difference of one level in one pixel can change the experts that a token is routed to.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diptych.models.hunyuan_image3.buckets import Bucket, nearest_bucket
from diptych.utils.images import original_size

_PATCH = 16


@dataclass(frozen=True)
class InputImage:
    """An input image, resized for each of the two networks that read it. The tensors are uint8."""

    height: int  # of the original
    width: int
    bucket: Bucket
    vae_bytes: Tensor  # [3, bucket height, bucket width]
    vision_bytes: Tensor  # [3, 16 * rows, 16 * columns]

    @classmethod
    def prepare(cls, image: Image.Image, buckets: Sequence[Bucket], patches: int, stretch: bool) -> "InputImage":
        """Fit the image to its bucket, by stretching or by cropping, and to at most `patches` patches."""
        width, height = original_size(image)
        bucket = nearest_bucket(buckets, height, width)
        if stretch:
            fitted = image.resize((bucket.width, bucket.height), Image.Resampling.LANCZOS)
        else:
            fitted = _resize_and_crop(image, bucket)
        size = [_PATCH * count for count in _vision_grid(height, width, patches)]
        # This must be torch's filter on uint8. Pillow's bilinear filter rounds a few values the other way.
        resized = F.interpolate(_to_uint8(image)[None], size, mode="bilinear", antialias=True)[0]
        return cls(height, width, bucket, _to_uint8(fitted), resized)

    @property
    def vision_grid(self) -> tuple[int, int]:
        return self.vision_bytes.shape[1] // _PATCH, self.vision_bytes.shape[2] // _PATCH

    def pixels(self) -> Tensor:
        """Return the VAE's input: `[1, 3, H, W]` in -1..1."""
        return (self.vae_bytes[None].float() / 255 - 0.5) / 0.5

    def patches(self, count: int) -> Tensor:
        """Return the vision tower's input: `[1, count, 768]`, padded with zeros."""
        rows, columns = self.vision_grid
        normalized = (self.vision_bytes.float() - 127.5) / 127.5
        patches = normalized.reshape(3, rows, _PATCH, columns, _PATCH).permute(1, 3, 2, 4, 0)
        return F.pad(patches.reshape(1, rows * columns, -1), (0, 0, 0, count - rows * columns))

    def token_key(self, noise: Tensor) -> int:
        """Return a hash of everything that decides this image's KV. It is negative, so that it equals no token id."""
        digest = hashlib.sha256(repr((self.bucket, self.vision_grid)).encode())
        for tensor in (self.vae_bytes, self.vision_bytes, noise.float().cpu()):
            digest.update(tensor.numpy().tobytes())
        return -1 - (int.from_bytes(digest.digest()[:8]) >> 1)


def _to_uint8(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()


def _resize_and_crop(image: Image.Image, bucket: Bucket) -> Image.Image:
    """Scale the image to cover the bucket, and keep its center."""
    if image.height / image.width < bucket.height / bucket.width:
        width, height = round(bucket.height / image.height * image.width), bucket.height
    else:
        width, height = bucket.width, round(bucket.width / image.width * image.height)
    left, top = round((width - bucket.width) / 2), round((height - bucket.height) / 2)
    resized = image.resize((width, height), Image.Resampling.LANCZOS)
    return resized.crop((left, top, left + bucket.width, top + bucket.height))


def _vision_grid(height: int, width: int, patches: int) -> tuple[int, int]:
    """Return the largest grid with the image's aspect ratio and at most `patches` patches, by SigLIP 2's bisection."""

    def grid(scale: float) -> tuple[int, int]:
        return math.ceil(height * scale / _PATCH), math.ceil(width * scale / _PATCH)

    low, high = 1e-6, 100.0
    while high - low >= 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if math.prod(grid(middle)) <= patches else (low, middle)
    return grid(low)


def restore_aspect_ratio(output: Image.Image, bucket: Bucket, inputs: Sequence[InputImage], base: int) -> Image.Image:
    """Resize a generated image to the aspect ratio that the first input image in its bucket had before stretching."""
    source = next((image for image in inputs if image.bucket == bucket), None)
    if source is None or abs(source.height / source.width - bucket.height / bucket.width) < 0.01:
        return output
    scale = math.sqrt(base**2 / (source.height * source.width))
    return output.resize((round(source.width * scale), round(source.height * scale)), Image.Resampling.LANCZOS)
