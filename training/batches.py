"""Lessons as tensors of fixed shapes, laid out by the package's own template, and their pictures."""

import colorsys
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from checkpoint import SYSTEM_PROMPTS
from data import Lesson, Teacher
from diptych.bench.shapes import COLORS, GROUND, KINDS, SIDE, Shape, held_out
from diptych.models.hunyuan_image3.preprocess import InputImage
from diptych.models.hunyuan_image3.sequence import Tokens
from diptych.models.hunyuan_image3.template import MessagePart, Template

CELLS, VISION_ROWS, IGNORED = 256, 16, -100
_VAE_ROWS = 2
# Shades that people call by each name: hue in degrees, and the least brightness.
SHADES = {"red": (-10, 8, 0.7), "orange": (24, 40, 0.88), "yellow": (48, 62, 0.85)}
SHADES |= {"green": (100, 150, 0.48), "blue": (205, 242, 0.65), "purple": (266, 302, 0.48)}


class Course(NamedTuple):
    """One kind of lesson. A row is: words and padding, then the input image, then the picture.

    That is not the order of the sequence, which the positions and the mask carry instead.
    """

    name: str
    rows: int
    length: int
    reads: bool
    paints: bool

    @property
    def words(self) -> int:
        return self.length - self.reads * (1 + CELLS + VISION_ROWS) - self.paints * (1 + CELLS)


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, template: Template, courses: Sequence[Course], seed: int) -> None:
        self.template, self.courses, self.seed = template, courses, seed
        self.image = InputImage(SIDE, SIDE, template.square, torch.empty(0), torch.empty(3, 64, 64))
        template.tokenizer.encode = functools.lru_cache(1000)(template.tokenizer.encode)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        worker = torch.utils.data.get_worker_info()
        self.teacher = Teacher(f"training {self.seed} {worker and worker.id}")
        while True:
            scenes = [self._scene(self.teacher.denoise_inputs())[0] for _ in range(_VAE_ROWS)]
            batch = {"scenes": torch.from_numpy(np.stack(scenes))}
            for course in self.courses:
                rows = [self._row(course) for _ in range(course.rows)]
                batch |= {
                    f"{course.name}.{key}": torch.from_numpy(np.stack([row[key] for row in rows])) for key in rows[0]
                }
            yield batch

    def _row(self, course: Course) -> dict[str, np.ndarray]:
        while True:
            lesson = getattr(self.teacher, course.name)()
            prompt = self.teacher.with_stray_word(lesson.prompt)
            if course.paints and (held_out(lesson.prompt) or held_out(prompt)):
                continue
            tokens, taught = self._sequence(prompt, lesson, course)
            images = [np.arange(start - 1, stop) for start, stop in tokens.spans]
            if course.reads:
                images[0] = np.delete(images[0], 1 + CELLS)  # <joint_img_sep> is a word
            words = np.delete(np.arange(len(tokens)), np.concatenate([*images, []]).astype(int))
            if len(words) <= course.words:
                break
        # Padding stands after the end of the sequence, where nothing sees it.
        padding = course.words - len(words)
        order = np.concatenate([words, np.full(padding, len(tokens)), *images])
        ids, reach = np.array([*tokens.ids, 0, 0]), np.arange(len(tokens) + 1)
        for start, stop in tokens.spans:
            reach[start:stop] = stop - 1
        spoken = order[: course.words]
        source, target = self._scene(lesson.source, lesson.target) if course.reads else self._scene(None, lesson.target)
        return {
            "ids": ids[spoken],
            "labels": np.where(np.isin(spoken + 1, taught), ids[spoken + 1], IGNORED),
            "places": np.column_stack(
                [tokens.positions()[order.clip(max=len(tokens) - 1)], order, reach[order]]
            ).astype(np.int16),
            "scenes": np.stack([source, target]),
        }

    def _sequence(self, prompt: str, lesson: Lesson, course: Course) -> tuple[Tokens, list[int]]:
        """The tokens, and the indices of those that the model must learn to write."""
        teacher, template = self.teacher, self.template
        systems = list(SYSTEM_PROMPTS.values())
        system = systems[0] if teacher.chance(0.85) else teacher.choice([*systems, "", ""])
        parts = [MessagePart("system", system)] * bool(system) + [MessagePart("user", self.image)] * course.reads
        head = template.head([*parts, MessagePart("user", prompt)])
        if not course.paints:
            tokens = head + Tokens(tuple(template.tokenizer.encode(f"{lesson.text}<|endoftext|>")))
            return tokens, list(range(len(head), len(tokens)))
        thought, recaption = f"<think>{lesson.thought}</think>", f"<recaption>{lesson.text}</recaption>"
        reasoning = template.reasoning(teacher.choice([thought + recaption] * 15 + [recaption] * 2 + ["", "", thought]))
        tokens = head + reasoning + template.before_picture(template.square)
        taught = [len(head) + at for start, stop in reasoning.blanks for at in range(start, stop + 1)]
        if teacher.chance(0.08):
            tokens, taught = tokens.unconditional(template.blank), []
        return tokens + template.picture(template.square), [*taught, len(tokens) - 1]

    def _scene(self, source: Sequence[Shape] | None, target: Sequence[Shape | None] = ()) -> np.ndarray:
        """Source and target, each `[4, 9]`: the ground's colour, then up to three shapes.

        A shape is r, g, b, x, y, half its width, half its height, and the numbers of its kind and colour.
        """
        teacher, scenes = self.teacher, np.zeros((2, 4, 9), np.float32)
        tidy = source is None or teacher.chance(0.3)  # as the model itself paints
        pale = teacher.uniform(222, 262)
        scenes[:, 0, :3] = GROUND if tidy else [min(pale + teacher.uniform(-8, 8), 255) for _ in range(3)]
        for number in range(max(len(source or ()), len(target))):
            old, new = source[number] if source else None, target[number] if target else None
            shade = COLORS[(old or new).color] if tidy else self._shade(old.color)
            squat = 0.92 if tidy else teacher.uniform(0.72, 1.06)
            for scene, shape in zip(scenes, (old, new), strict=True):
                if shape is not None:
                    rgb = shade if shape.color == (old or new).color else COLORS[shape.color]
                    height = shape.radius * (
                        1 if shape.kind != "triangle" else squat if shape.kind == (old or new).kind else 0.92
                    )
                    classes = KINDS.index(shape.kind), list(COLORS).index(shape.color)
                    scene[1 + number] = *rgb, shape.x, shape.y, shape.radius, height, *classes
        return scenes

    def _shade(self, color: str) -> list[float]:
        low, high, darkest = SHADES[color]
        hue, saturation, value = (self.teacher.uniform(*span) for span in ((low, high), (0.68, 1.08), (darkest, 1.06)))
        return [255 * part for part in colorsys.hsv_to_rgb(hue / 360 % 1, min(saturation, 1), min(value, 1))]


def coverage(scenes: Tensor, side: int) -> Tensor:
    """`[N, 3, side, side]`: how much of each pixel each shape covers."""
    x, y, width, height, kind = scenes[:, 1:, 3:8, None, None].unbind(2)
    centres = (torch.arange(side, device=scenes.device) + 0.5) * (SIDE / side)
    dx, dy = (centres - x).abs(), centres[:, None] - y
    slope = (2 * height * dx - width * (dy + height)) / (4 * height**2 + width**2 + 1e-6).sqrt()
    box = torch.where(kind == 1, (dx - width).maximum(dy.abs() - height), slope.maximum(dy - height))
    outside = torch.where(kind == 0, dx.hypot(dy) - width, box)
    return (0.5 - outside * (side / SIDE)).clamp(0, 1) * (width > 0)


def render(scenes: Tensor, side: int) -> Tensor:
    """`[N, 3, side, side]`, from -1 to 1."""
    colours = scenes[:, :, :3, None, None] / 127.5 - 1
    return colours[:, 0] + (coverage(scenes, side)[:, :, None] * (colours[:, 1:] - colours[:, :1])).sum(1)


def to_latents(pixels: Tensor) -> Tensor:
    """The latent space that the VAE is taught: the picture at 32 x 32 in red, green, blue and grey.

    Fixing it in advance lets the VAE and the backbone learn apart.
    """
    small = F.avg_pool2d(pixels, pixels.shape[-1] // 32) - 0.9
    small = torch.cat([small, small.mean(1, keepdim=True)], 1)
    return small.unflatten(2, (16, 2)).unflatten(4, (16, 2)).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
