"""Input images, as cameras and editors save them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from diptych import InputError
from diptych.utils.images import open_image
from support import levels

_Y, _X = np.mgrid[:48, :80]
IMAGE = Image.fromarray(np.stack([_X * 3, _Y * 5, _X + _Y], -1).astype(np.uint8))
GRAY = IMAGE.convert("L")


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def opened(source):
    warnings = []
    rgb = open_image(source, 1, warnings.append)
    assert rgb.mode == "RGB"
    return rgb, warnings


@pytest.mark.parametrize(
    ("data", "expected", "loss"),
    [
        (saved(IMAGE, "PNG"), IMAGE, 0),
        (saved(IMAGE.convert("RGBA"), "PNG"), IMAGE, 0),
        (saved(IMAGE.quantize(256), "PNG"), IMAGE.quantize(256), 0),
        (saved(IMAGE.quantize(256), "GIF"), IMAGE.quantize(256), 0),
        (saved(GRAY, "PNG"), GRAY, 0),
        (saved(GRAY.convert("LA"), "PNG"), GRAY, 0),
        (saved(GRAY.convert("1"), "PNG"), GRAY.convert("1"), 0),
        (saved(Image.fromarray(np.asarray(GRAY, np.uint16) * 257), "PNG"), GRAY, 0),
        (saved(Image.fromarray((np.asarray(GRAY, np.uint16) * 257).astype(">u2")), "TIFF"), GRAY, 0),
        (saved(Image.fromarray(np.asarray(GRAY, np.int32) * 257), "TIFF"), GRAY, 0),
        (saved(Image.fromarray(np.asarray(GRAY, np.float32) / 255), "TIFF"), GRAY, 0),
        (saved(IMAGE.convert("CMYK"), "TIFF"), IMAGE, 0),
        (saved(IMAGE.convert("CMYK"), "JPEG", quality=98), IMAGE, 4),
        (saved(IMAGE, "WEBP", lossless=True), IMAGE, 0),
        (saved(IMAGE, "AVIF", quality=100), IMAGE, 8),
        (saved(IMAGE, "BMP"), IMAGE, 0),
    ],
    ids=lambda value: "",
)
def test_formats_and_modes(data, expected, loss, tmp_path):
    path = tmp_path / "Schnee 雪.jpg"  # whatever it holds
    path.write_bytes(data)
    for source in (data, path, str(path), Image.open(io.BytesIO(data))):
        rgb, warnings = opened(source)
        assert levels(rgb, expected.convert("RGB")) <= loss
        assert warnings == []


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_exif_rotation(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned right
    data = saved(IMAGE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=100 if kind != "TIFF" else None)
    assert levels(opened(data)[0], IMAGE) <= 12


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_even_beside_a_mistyped_tag(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(IMAGE, "JPEG", exif=exif))))
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, orientation, 0x011A, 2, 3, b"72", 0)  # a resolution as text
    assert levels(opened(saved(IMAGE, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags))[0], expected) == 0


def test_alpha_is_discarded_with_a_warning():
    image = IMAGE.copy()
    image.putalpha(GRAY)
    rgb, warnings = opened(image)
    assert levels(rgb, IMAGE) == 0
    assert "transparent" in warnings[0]
    assert image.mode == "RGBA"


def test_an_animation_gives_its_first_frame_with_a_warning():
    rgb, warnings = opened(saved(IMAGE, "PNG", save_all=True, append_images=[IMAGE.rotate(180)]))
    assert levels(rgb, IMAGE) == 0
    assert "several frames" in warnings[0]


def claiming(width, height):
    """A small PNG whose header claims a size."""
    data = saved(IMAGE, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((saved(IMAGE, kind)[:-60], "damaged") for kind in ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP")),
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "These formats work"),
        (claiming(10_000, 10_000), "limit of 80,000,000 pixels"),
        (claiming(100_000, 100_000), "limit of 80,000,000 pixels"),
        (Image.new("RGB", (1, 5000)), "at most 64 times"),
        (Image.new("RGB", (0, 0)), "is 0 x 0"),
        ("no such image.png", r"\(no such image.png\) does not exist"),
        ("https://example.invalid/fox.png", "download it first"),
        (".", "cannot be read"),
    ],
    ids=lambda value: "",
)
def test_bad_images_are_refused(source, message):
    with pytest.raises(InputError, match=f"^Image 1.*{message}"):
        opened(source)
