"""Opens input images, and converts whatever a camera or an editor saved to upright 8-bit RGB."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from diptych.errors import InputError

ImageSource = str | os.PathLike[str] | bytes | bytearray | Image.Image

MAX_PIXELS = 80_000_000
MAX_ASPECT = 64
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(source: ImageSource, number: int | str, warn: Callable[[str], None]) -> Image.Image:
    """Decode an image to RGB. Its content decides its format, whatever its name, and a PIL image is not modified.

    `number` counts the request's images from 1, for messages. It may also be a name, such as "The control image".
    """
    with _opened(source, number, MAX_PIXELS) as (image, name):
        if getattr(image, "is_animated", False) and image.format != "MPO":  # MPO: a JPEG and its preview
            warn(f"{name} has several frames; only one is used.")
        return _to_rgb(_apply_exif_orientation(image), name, warn)


def check_header(source: ImageSource, number: int | str, max_pixels: int) -> None:
    """Refuse a file that is not an image or is too large, without decoding its pixels."""
    with _opened(source, number, max_pixels):
        pass


@contextmanager
def _opened(source: ImageSource, number: int | str, max_pixels: int) -> Iterator[tuple[Image.Image, str]]:
    """Yield the lazily opened image and its name for messages. Any failure in the block becomes an `InputError`."""
    name = number if isinstance(number, str) else f"Image {number}"
    name += f" ({os.fspath(source)})" if isinstance(source, str | os.PathLike) else ""
    try:
        with ExitStack() as stack:
            if isinstance(source, Image.Image):
                image = source
            else:
                file = io.BytesIO(source) if isinstance(source, bytes | bytearray) else os.path.expanduser(source)
                Image.init()
                image = stack.enter_context(Image.open(file, formats=[f for f in FORMATS if f in Image.OPEN]))
            _check_size(image, name, max_pixels)
            yield image, name
    except (InputError, MemoryError):
        raise
    except FileNotFoundError:
        hint = "download it first" if str(source).startswith(("http://", "https://")) else "check the path"
        raise InputError(f"{name} does not exist; {hint}.") from None
    except (IsADirectoryError, PermissionError) as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is damaged or not an image. These formats work: {', '.join(FORMATS)}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{name} has more than the limit of {max_pixels:,} pixels; scale it down.") from None
    except Exception as error:  # each of Pillow's decoders has its own way of failing
        raise InputError(f"{name} is truncated or damaged ({error}); save or copy it again.") from error


def _check_size(image: Image.Image, name: str, max_pixels: int) -> None:
    size = f"{name} is {image.width} x {image.height}"
    if image.width * image.height > max_pixels:
        raise InputError(f"{size}, more than the limit of {max_pixels:,} pixels; scale it down.")
    if not 0 < max(image.size) <= MAX_ASPECT * min(image.size):
        raise InputError(f"{size}; crop it so that one side is at most {MAX_ASPECT} times the other.")


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Return the image turned upright.

    `ImageOps.exif_transpose` would not do: it writes all tags back, and fails on any that a camera mistyped.
    """
    image.load()
    transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if transpose is None else image.transpose(transpose)


def _to_rgb(image: Image.Image, name: str, warn: Callable[[str], None]) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255 instead of scaling them
        import numpy as np

        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        ranges = {"F": (1, 255), "I": (255,)}.get(image.mode, ())  # these modes do not state their range
        white = next((top for top in ranges if values.max() <= top), 65535)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        if image.getchannel("A").getextrema()[0] != 255:
            warn(f"{name} has transparent parts; the model sees the colors stored under them.")
    return image.convert("RGB")


def open_mask(source: ImageSource) -> Image.Image:
    """Decode a mask to grayscale in which white is repainted. If it has transparent parts, those become the white."""
    with _opened(source, "The mask", MAX_PIXELS) as (image, name):
        image = _apply_exif_orientation(image)
        if image.has_transparency_data and (alpha := image.convert("RGBA").getchannel("A")).getextrema()[0] != 255:
            return ImageOps.invert(alpha)
        return _to_rgb(image, name, lambda warning: None).convert("L")
