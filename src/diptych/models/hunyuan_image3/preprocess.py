"""An input image, cut to the pixel as the publisher cuts it: one level's difference can flip an expert."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diptych.models.hunyuan_image3.sizes import Bucket, nearest_bucket

_PATCH = 16


@dataclass(frozen=True)
class InputImage:
    height: int  # of the original
    width: int
    bucket: Bucket
    vae_bytes: Tensor  # [3, bucket height, bucket width]
    vision_bytes: Tensor  # [3, 16 * rows, 16 * columns]

    @classmethod
    def prepare(cls, photo: Image.Image, buckets: Sequence[Bucket], patches: int, stretch: bool) -> "InputImage":
        bucket = nearest_bucket(buckets, photo.height, photo.width)
        fitted = (
            photo.resize((bucket.width, bucket.height), Image.Resampling.LANCZOS) if stretch else _crop(photo, bucket)
        )
        size = [_PATCH * cells for cells in _vision_grid(photo.height, photo.width, patches)]
        # On the bytes and with torch: Pillow's bilinear filter rounds a few values the other way.
        resized = F.interpolate(_bytes(photo)[None], size, mode="bilinear", antialias=True)[0]
        return cls(photo.height, photo.width, bucket, _bytes(fitted), resized)

    @property
    def vision_grid(self) -> tuple[int, int]:
        return self.vision_bytes.shape[1] // _PATCH, self.vision_bytes.shape[2] // _PATCH

    def pixels(self) -> Tensor:
        """For the VAE: `[1, 3, H, W]`."""
        return (self.vae_bytes[None].float() / 255 - 0.5) / 0.5

    def patches(self, count: int) -> Tensor:
        """For the vision tower: `[1, count, 768]`, padded with zeros."""
        rows, columns = self.vision_grid
        cells = (
            ((self.vision_bytes.float() - 127.5) / 127.5)
            .reshape(3, rows, _PATCH, columns, _PATCH)
            .permute(1, 3, 2, 4, 0)
        )
        return F.pad(cells.reshape(1, rows * columns, -1), (0, 0, 0, count - rows * columns))

    def label(self, noise: Tensor) -> int:
        """A negative digest of all that decides this image's keys and values."""
        digest = hashlib.sha256(repr((self.bucket, self.vision_grid)).encode())
        for tensor in (self.vae_bytes, self.vision_bytes, noise.float().cpu()):
            digest.update(tensor.numpy().tobytes())
        return -1 - (int.from_bytes(digest.digest()[:8]) >> 1)


def _bytes(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()


def _crop(photo: Image.Image, bucket: Bucket) -> Image.Image:
    """Scale to cover the bucket, and keep the centre."""
    if photo.height / photo.width < bucket.height / bucket.width:
        width, height = round(bucket.height / photo.height * photo.width), bucket.height
    else:
        width, height = bucket.width, round(bucket.width / photo.width * photo.height)
    left, top = round((width - bucket.width) / 2), round((height - bucket.height) / 2)
    return photo.resize((width, height), Image.Resampling.LANCZOS).crop(
        (left, top, left + bucket.width, top + bucket.height)
    )


def _vision_grid(height: int, width: int, patches: int) -> tuple[int, int]:
    """The largest grid of the image's aspect with at most `patches` cells, by SigLIP 2's bisection."""

    def grid(scale: float) -> tuple[int, int]:
        return math.ceil(height * scale / _PATCH), math.ceil(width * scale / _PATCH)

    low, high = 1e-6, 100.0
    while high - low >= 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if math.prod(grid(middle)) <= patches else (low, middle)
    return grid(low)


def align(picture: Image.Image, bucket: Bucket, inputs: Sequence[InputImage], base: int) -> Image.Image:
    """Undo the stretch of the first input that shares the picture's bucket."""
    source = next((image for image in inputs if image.bucket == bucket), None)
    if source is None or abs(source.height / source.width - bucket.height / bucket.width) < 0.01:
        return picture
    scale = math.sqrt(base**2 / (source.height * source.width))
    return picture.resize((round(source.width * scale), round(source.height * scale)), Image.Resampling.LANCZOS)
