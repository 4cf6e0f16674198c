"""Converts between PIL images and ComfyUI's tensors, which hold floats from 0 to 1.

An IMAGE is `[batch, height, width, channels]`. A MASK is `[batch, height, width]`, and 1 where the editor has painted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diptych.errors import InputError


class Latents(NamedTuple):
    """The value of a DIPTYCH_LATENT socket. Unlike ComfyUI's LATENT, it is scaled as the denoiser reads it."""

    values: Tensor  # [batch, channels, rows, columns]
    size: tuple[int, int]  # the width and the height of their images


def to_images(batch: Tensor | None) -> list[Image.Image]:
    """Return the images of an IMAGE, or of a MASK in grayscale. An input that is not connected has none."""
    if batch is None:
        return []
    levels = batch.detach().float().clamp(0, 1).mul(255).round().byte().cpu()
    if levels.ndim == 2:  # some nodes make masks without a batch
        levels = levels[None]
    return [Image.fromarray(image.numpy()) for image in (levels.squeeze(3) if levels.ndim == 4 else levels)]


def to_masks(batch: Tensor | None, size: tuple[int, int]) -> list[Image.Image]:
    """Return the masks of a MASK, in which white is repainted. As in ComfyUI, they are stretched to the image."""
    masks = [mask.resize(size, Image.Resampling.BILINEAR) for mask in to_images(batch)]
    if any(mask.getbbox() is None for mask in masks):
        raise InputError(
            "The mask is empty. Right-click the image's node, open it in the mask editor and paint what is to change, "
            "or disconnect the mask."
        )
    return masks


def from_images(images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
    """Return an IMAGE, and a MASK of its transparency, as ComfyUI's Load Image does."""
    if len(sizes := {image.size for image in images}) > 1:
        raise InputError(f"The batch's images came out in {len(sizes)} sizes; set width and height.")
    colors = torch.from_numpy(np.stack([np.asarray(image.convert("RGB")) for image in images])).div(255)
    transparency = torch.zeros(colors.shape[:3])
    for number, image in enumerate(images):
        if image.mode == "RGBA":
            transparency[number] = 1 - torch.from_numpy(np.array(image.getchannel("A"))) / 255
    return colors, transparency
