"""The image that denoising starts from, in image to image and in inpainting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageChops, ImageFilter
from torch import Tensor

from diptych.errors import InputError
from diptych.utils.images import ImageSource, open_image, open_mask

_BLEND_RADIUS = 8  # pixels outside the mask, along each axis, over which the new image fades into the source


def to_pixels(image: Image.Image, height: int, width: int) -> Tensor:
    """Return an image stretched to a size, as a VAE takes it: `[1, 3, height, width]` in -1..1."""
    resized = image.resize((width, height), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)[None].float() / 255 * 2 - 1


@dataclass(frozen=True)
class SourceImage:
    """A request's first input image, and the mask of what is repainted in it."""

    image: Image.Image
    mask: Image.Image | None  # of the image's size: 255 where it is repainted, and 0 elsewhere

    @classmethod
    def open(cls, source: ImageSource, mask_source: ImageSource | None, warn: Callable[[str], None]) -> Self:
        """Read the image and its mask, and check that they belong together."""
        image = open_image(source, 1, warn, reduce=mask_source is None)
        if mask_source is None:
            return cls(image, None)
        mask = open_mask(mask_source)
        if mask.size != image.size:
            sizes = f"The mask is {mask.width} x {mask.height}, and the first image is {image.width} x {image.height}"
            if abs(mask.width * image.height / (mask.height * image.width) - 1) > 0.01:
                raise InputError(f"{sizes}. Draw the mask at the image's size.")
            warn(f"{sizes}, so the mask is resized.")
        mask = _fit_mask(mask, image.size)
        if mask.getbbox() is None:
            raise InputError("The mask has nothing to repaint. Make that part white, or else transparent.")
        return cls(image, mask)

    def latent_mask(self, height: int, width: int, pixels_per_latent: int) -> Tensor | None:
        """Return which latents of an image of this size are repainted, as `[1, 1, rows, columns]`.

        As in diffusers, a latent of 8 x 8 pixels goes by its first pixel. For larger latents, and for a mask that is
        so thin that this would miss it, every latent that the mask touches is repainted.
        """
        if self.mask is None:
            return None
        fitted = torch.from_numpy(np.array(_fit_mask(self.mask, (width, height))))
        sampled = fitted[None, None, ::pixels_per_latent, ::pixels_per_latent] > 0
        if pixels_per_latent <= 8 and sampled.any():
            return sampled
        return F.adaptive_max_pool2d(torch.from_numpy(np.array(self.mask))[None, None].float(), sampled.shape[2:]) > 0

    def composite(self, generated: Image.Image, keeps_size: bool) -> Image.Image:
        """Return the source with the generated image inside the mask, at the source's size if `keeps_size`."""
        if self.mask is None:
            return generated
        size = self.image.size if keeps_size else generated.size
        source, generated = (image.resize(size, Image.Resampling.LANCZOS) for image in (self.image, generated))
        mask = _fit_mask(self.mask, size)
        edge = mask.filter(ImageFilter.BoxBlur(_BLEND_RADIUS))  # half on along a straight border, and so added twice
        return Image.composite(generated, source, ImageChops.lighter(mask, ImageChops.add(edge, edge)))


def _fit_mask(mask: Image.Image, size: tuple[int, int]) -> Image.Image:
    return mask.resize(size, Image.Resampling.LANCZOS).point([0] * 128 + [255] * 128)
