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
from diptych.request import Request
from diptych.utils.colors import transparency_of
from diptych.utils.images import ImageSource, open_image, open_rgba
from diptych.utils.masks import MARKED_PART, MaskChannel, read_mask

_BLEND_RADIUS = 8  # pixels outside the mask, along each axis, over which the new image fades into the source
_FADE_LEVELS = 32  # the darkest grays of a soft mask, over which it does so instead


def to_pixels(image: Image.Image, height: int, width: int) -> Tensor:
    """Return an image stretched to a size, as a VAE takes it: `[1, channels, height, width]` in -1..1."""
    resized = image.resize((width, height), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)[None].float() / 255 * 2 - 1


def to_image(pixels: Tensor) -> Image.Image:
    """Convert a VAE's output, `[channels, H, W]` in -1..1, to an RGB or RGBA image."""
    levels = (pixels.float() / 2 + 0.5).clamp(0, 1).mul(255).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).contiguous().cpu().numpy())


@dataclass(frozen=True)
class SourceImage:
    """A request's first input image, and the mask of what is repainted in it."""

    image: Image.Image  # RGB, or RGBA for a model that has alpha
    mask: Image.Image | None = None  # of the image's size: 255 where it is repainted, and 0 elsewhere
    mask_channel: MaskChannel | None = None  # the channel that the mask was read from
    alpha: Image.Image | None = None  # an RGB image's transparency, which the result keeps outside the mask
    levels: Image.Image | None = None  # a soft mask's grays; `mask` is then white wherever they are not black

    @classmethod
    def open(cls, source: ImageSource, request: Request, warn: Callable[[str], None], has_alpha: bool = False) -> Self:
        """Read the image and its mask, and check that they belong together."""
        if request.mask is None:
            return cls(open_rgba(source, 1, warn) if has_alpha else open_image(source, 1, warn))
        image = open_image(source, 1, warn, reduce=False, alpha_mode="keep")
        mask, channel = read_mask(request.mask, request.mask_channel, image)
        alpha = transparency_of(image)
        if alpha is not None and ImageChops.invert(alpha) == mask:  # it marks what to repaint, and is no transparency
            alpha = None
        if mask.size != image.size:
            sizes = f"The mask is {mask.width} x {mask.height}, and the first image is {image.width} x {image.height}"
            if abs(mask.width * image.height / (mask.height * image.width) - 1) > 0.01:
                raise InputError(f"{sizes}. Draw the mask at the image's size.")
            warn(f"{sizes}, so the mask is resized.")
        levels = mask.resize(image.size, Image.Resampling.BILINEAR) if request.soft_mask else None
        mask = _fit_mask(mask, image.size) if levels is None else levels.point([0] + [255] * 255)
        if mask.getbbox() is None:
            raise InputError(
                f"The mask has nothing to repaint: it has no {MARKED_PART[channel]} part. Make that part "
                f"{MARKED_PART[channel]}, or set mask_channel to another than {channel!r}."
            )
        colors = open_image(image, 1, warn)
        if has_alpha:
            return cls(open_rgba(colors if alpha is None else image, 1, warn), mask, channel, levels=levels)
        return cls(colors, mask, channel, alpha, levels)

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
        return touched_cells(self.mask, *sampled.shape[2:])

    def composite(self, generated: Image.Image, keeps_size: bool) -> Image.Image:
        """Return the source with the generated image inside the mask, at the source's size if `keeps_size`.

        It is RGBA if the model has alpha, or if the source has transparent parts outside the mask.
        """
        if self.mask is None:
            return generated
        size = self.image.size if keeps_size else generated.size
        source, generated = (image.resize(size, Image.Resampling.LANCZOS) for image in (self.image, generated))
        mask = _fit_mask(self.mask, size)
        if self.levels is None:
            edge = mask.filter(ImageFilter.BoxBlur(_BLEND_RADIUS))  # half on along a straight border, so added twice
            weight = ImageChops.lighter(mask, ImageChops.add(edge, edge))
        else:
            levels = self.levels.resize(size, Image.Resampling.BILINEAR)
            weight = levels.point([min(255 * level // _FADE_LEVELS, 255) for level in range(256)])
            mask = weight.point([0] * 255 + [255])
        if source.mode == "RGBA":
            # The fade is in premultiplied colors, so that none shows from under a transparent part.
            faded = Image.composite(generated.convert("RGBa"), source.convert("RGBa"), weight).convert("RGBA")
            return Image.composite(generated, Image.composite(faded, source, weight.point([0] + [255] * 255)), mask)
        result = Image.composite(generated, source, weight)
        if self.alpha is not None:
            result.putalpha(ImageChops.lighter(self.alpha.resize(size, Image.Resampling.LANCZOS), mask))
        return result if transparency_of(result) else result.convert("RGB")


def touched_cells(mask: Image.Image, rows: int, columns: int) -> Tensor:
    """Return which cells of a grid over a mask hold any of its white, as `[1, 1, rows, columns]`."""
    return cell_levels(mask, rows, columns) > 0


def cell_levels(mask: Image.Image, rows: int, columns: int) -> Tensor:
    """Return the lightest level, from 0 to 1, in each cell of a grid over a mask, as `[1, 1, rows, columns]`."""
    return F.adaptive_max_pool2d(torch.from_numpy(np.array(mask))[None, None].float(), (rows, columns)) / 255


def _fit_mask(mask: Image.Image, size: tuple[int, int]) -> Image.Image:
    return mask.resize(size, Image.Resampling.LANCZOS).point([0] * 128 + [255] * 128)
