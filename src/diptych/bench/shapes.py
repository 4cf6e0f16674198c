"""The built-in model's world: flat shapes on a pale ground, drawn and read back with plain geometry."""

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
GROUND = (244, 242, 236)

_INK = 80  # how far a channel of a shape's pixel is from the ground, at least
_SPECK = 40  # pixels; anything larger that is no shape spoils the picture
_LIKENESS = 0.85  # intersection over union with the ideal shape; a circle and its square have 0.79


class Shape(NamedTuple):
    kind: str
    color: str
    x: float  # the centre of its bounding box
    y: float
    radius: float  # half its width


def held_out(prompt: str) -> bool:
    """Training never sees these prompts, an eighth of all, and scoring uses no others."""
    return zlib.crc32(" ".join(re.findall(r"\w+", prompt.lower())).encode()) % 8 == 0


def scatter(looks: Sequence[tuple[str, str]], rng: random.Random, radii: tuple[float, float]) -> list[Shape]:
    """Place a shape of each (kind, colour) anywhere, whole and apart from the others."""
    while True:
        shapes = []
        for kind, color in looks:
            radius = rng.uniform(*radii)
            x, y = (rng.uniform(radius + 3, SIDE - radius - 3) for _ in range(2))
            shapes.append(Shape(kind, color, x, y, radius))
        pairs = ((a, b) for number, a in enumerate(shapes) for b in shapes[:number])
        if all(max(abs(a.x - b.x), abs(a.y - b.y)) > a.radius + b.radius + 6 for a, b in pairs):
            return shapes


def draw(shapes: Sequence[Shape], ground: tuple[int, int, int] = GROUND) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), ground)
    for kind, color, x, y, radius in shapes:
        _fill(picture, kind, (x - radius, y - radius, x + radius, y + radius), COLORS[color])
    return picture


def read(picture: Image.Image) -> list[Shape]:
    """Every patch of ink, left to right. Its kind is "blot" unless it is clearly one of `KINDS`."""
    pixels = np.asarray(picture.convert("RGB"), dtype=np.int32)
    ground = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    ink = np.abs(pixels - ground).max(-1) > _INK
    shapes = []
    while ink.any():
        row, column = np.argwhere(ink)[0].tolist()
        flooded = Image.fromarray(ink.astype(np.uint8)).copy()
        ImageDraw.floodfill(flooded, (column, row), 2)
        patch = np.asarray(flooded) == 2
        ink &= ~patch
        if patch.sum() > _SPECK:
            rows, columns = np.nonzero(patch)
            box = patch[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
            x, y = (float(along.min() + along.max()) / 2 for along in (columns, rows))
            shapes.append(Shape(_kind(box), _color(pixels[patch]), x, y, box.shape[1] / 2))
    return sorted(shapes, key=lambda shape: shape.x)


def _fill(picture: Image.Image, kind: str, box: tuple[float, float, float, float], fill: int | tuple[int, ...]) -> None:
    pen, (left, top, right, bottom) = ImageDraw.Draw(picture), box
    if kind == "triangle":
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill)
    else:
        (pen.ellipse if kind == "circle" else pen.rectangle)(box, fill)


def _kind(box: "np.typing.NDArray[np.bool]") -> str:
    height, width = box.shape

    def likeness(kind: str) -> float:
        ideal = Image.new("1", (width, height))
        _fill(ideal, kind, (0, 0, width - 1, height - 1), 1)
        return float((box & np.asarray(ideal)).sum() / (box | np.asarray(ideal)).sum())

    best = max(KINDS, key=likeness)
    return best if likeness(best) >= _LIKENESS and 0.8 <= height / width <= 1.25 else "blot"


def _color(pixels: "np.typing.NDArray[np.int32]") -> str:
    hue, saturation, _ = colorsys.rgb_to_hsv(*np.median(pixels, axis=0))
    distances = {name: abs((colorsys.rgb_to_hsv(*rgb)[0] - hue + 0.5) % 1 - 0.5) for name, rgb in COLORS.items()}
    return min(distances, key=distances.__getitem__) if saturation > 0.5 else "pale"
