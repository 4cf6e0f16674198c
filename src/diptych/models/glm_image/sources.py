"""Input images, resized once so that the AR model and the VAE agree on their grid."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diptych.errors import InputError
from diptych.models.common.diffusion import round_to
from diptych.models.glm_image.config import ProcessorConfig

PIXELS_PER_CODE = 32

_MOST_ASPECT = 4


def fitted_size(height: int, width: int, config: ProcessorConfig) -> tuple[int, int]:
    """The nearest that the publisher's processor would only halve."""
    least, most = config.sides
    scale = min(max(least / min(height, width), 1), most / max(height, width))
    return round_to(height * scale, PIXELS_PER_CODE, least, most), round_to(width * scale, PIXELS_PER_CODE, least, most)


class Source(NamedTuple):
    pixels: Tensor  # [1, 3, height, width] in -1..1, for the VAE
    view: Tensor  # [3, height / 2, width / 2], for the vision tower

    @property
    def grid(self) -> tuple[int, int]:
        """Of codes."""
        return self.pixels.shape[2] // PIXELS_PER_CODE, self.pixels.shape[3] // PIXELS_PER_CODE

    @classmethod
    def prepare(cls, photo: Image.Image, number: int, config: ProcessorConfig, warn: Callable[[str], None]) -> "Source":
        name = f"Image {number} is {photo.width} x {photo.height}"
        if max(photo.size) > _MOST_ASPECT * min(photo.size):
            raise InputError(
                f"{name}; for GLM-Image, crop it so that one side is at most {_MOST_ASPECT} times the other."
            )
        height, width = fitted_size(photo.height, photo.width, config)
        if (width, height) != photo.size:
            warn(
                f"{name}, and is resized to {width} x {height}: GLM-Image reads sides that are multiples of "
                f"{PIXELS_PER_CODE}, from {config.sides[0]} to {config.sides[1]}."
            )
            photo = photo.resize((width, height), Image.Resampling.LANCZOS)
        half = photo.resize((width // 2, height // 2), Image.Resampling(config.resample))
        whole, view = (torch.from_numpy(np.array(image)) / 255 for image in (photo, half))
        view = (view - torch.tensor(config.image_mean)) / torch.tensor(config.image_std)
        return cls((2 * whole - 1).permute(2, 0, 1)[None], view.permute(2, 0, 1))
