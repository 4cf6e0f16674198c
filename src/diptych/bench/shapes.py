"""The built-in model's domain: flat shapes on a pale background, drawn and detected again with plain geometry."""

import colorsys
import random
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

SIDE = 256
KINDS = ("circle", "square", "triangle")
COLORS = {
    "red": (225, 30, 30),
    "orange": (250, 140, 20),
    "yellow": (245, 220, 20),
    "green": (30, 175, 50),
    "blue": (30, 80, 230),
    "purple": (145, 40, 195),
}
BACKGROUND = (244, 242, 236)

_FOREGROUND = 80  # the least difference from the background, in some channel, of a shape's pixel
_MIN_AREA = 40  # in pixels; a region up to this size is noise, and a larger one must be a shape
_MIN_IOU = 0.85  # intersection over union with the ideal shape; a circle and its square have 0.79


class Shape(NamedTuple):
    """A shape and its position in pixels."""

    kind: str
    color: str
    x: float  # the center of its bounding box
    y: float
    radius: float  # half its width


def held_out(prompt: str) -> bool:
    """Return whether a prompt is in the test split: an eighth of all, never trained on, and the only ones scored."""
    return zlib.crc32(" ".join(re.findall(r"\w+", prompt.lower())).encode()) % 8 == 0


def scatter_shapes(
    kinds_and_colors: Sequence[tuple[str, str]], rng: random.Random, radii: tuple[float, float]
) -> list[Shape]:
    """Return a shape for each (kind, color), placed at random so that it is whole and touches no other."""
    while True:
        shapes = []
        for kind, color in kinds_and_colors:
            radius = rng.uniform(*radii)
            x, y = (rng.uniform(radius + 3, SIDE - radius - 3) for _ in range(2))
            shapes.append(Shape(kind, color, x, y, radius))
        pairs = ((a, b) for number, a in enumerate(shapes) for b in shapes[:number])
        if all(max(abs(a.x - b.x), abs(a.y - b.y)) > a.radius + b.radius + 6 for a, b in pairs):
            return shapes


def draw_shapes(shapes: Sequence[Shape], background: tuple[int, int, int] = BACKGROUND) -> Image.Image:
    """Return an image of the shapes."""
    image = Image.new("RGB", (SIDE, SIDE), background)
    for kind, color, x, y, radius in shapes:
        _fill(image, kind, (x - radius, y - radius, x + radius, y + radius), COLORS[color])
    return image


def detect_shapes(image: Image.Image) -> list[Shape]:
    """Return each connected foreground region, left to right. One that is not clearly of `KINDS` is a "blot"."""
    pixels = np.asarray(image.convert("RGB"), dtype=np.int32)
    background = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    foreground = np.abs(pixels - background).max(-1) > _FOREGROUND
    shapes = []
    while foreground.any():
        row, column = np.argwhere(foreground)[0].tolist()
        flooded = Image.fromarray(foreground.astype(np.uint8)).copy()
        ImageDraw.floodfill(flooded, (column, row), 2)
        region = np.asarray(flooded) == 2
        foreground &= ~region
        if region.sum() > _MIN_AREA:
            rows, columns = np.nonzero(region)
            box = region[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
            x, y = (float(along.min() + along.max()) / 2 for along in (columns, rows))
            shapes.append(Shape(_kind(box), _color(pixels[region]), x, y, box.shape[1] / 2))
    return sorted(shapes, key=lambda shape: shape.x)


def _fill(image: Image.Image, kind: str, box: tuple[float, float, float, float], fill: int | tuple[int, ...]) -> None:
    pen, (left, top, right, bottom) = ImageDraw.Draw(image), box
    if kind == "triangle":
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill)
    else:
        (pen.ellipse if kind == "circle" else pen.rectangle)(box, fill)


def _kind(box: "np.typing.NDArray[np.bool]") -> str:
    """Return the kind of shape that best matches a region's mask, which is cropped to its bounding box."""
    height, width = box.shape

    def iou(kind: str) -> float:
        ideal = Image.new("1", (width, height))
        _fill(ideal, kind, (0, 0, width - 1, height - 1), 1)
        return float((box & np.asarray(ideal)).sum() / (box | np.asarray(ideal)).sum())

    best = max(KINDS, key=iou)
    return best if iou(best) >= _MIN_IOU and 0.8 <= height / width <= 1.25 else "blot"


def _color(pixels: "np.typing.NDArray[np.int32]") -> str:
    """Return the name of the color whose hue is nearest to that of the pixels, or "pale"."""
    hue, saturation, _ = colorsys.rgb_to_hsv(*np.median(pixels, axis=0))
    distances = {name: abs((colorsys.rgb_to_hsv(*rgb)[0] - hue + 0.5) % 1 - 0.5) for name, rgb in COLORS.items()}
    return min(distances, key=distances.__getitem__) if saturation > 0.5 else "pale"
