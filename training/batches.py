"""Turns examples into batches of fixed shapes, laid out by the package's own template, and renders their images."""

import colorsys
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from checkpoint import SYSTEM_PROMPTS
from data import Example, ExampleGenerator
from diptych.bench.shapes import BACKGROUND, COLORS, KINDS, SIDE, Shape, held_out
from diptych.models.hunyuan_image3.preprocess import InputImage
from diptych.models.hunyuan_image3.sequence import TokenSequence
from diptych.models.hunyuan_image3.template import ChatTemplate, MessagePart

IMAGE_TOKENS, VISION_TOKENS, IGNORED = 256, 16, -100
_VAE_ROWS = 2
# The shades that people call by each name: the range of hues in degrees, and the least brightness.
SHADES = {"red": (-10, 8, 0.7), "orange": (24, 40, 0.88), "yellow": (48, 62, 0.85)}
SHADES |= {"green": (100, 150, 0.48), "blue": (205, 242, 0.65), "purple": (266, 302, 0.48)}


class Task(NamedTuple):
    """One kind of example, with the shape of its part of a batch.

    A row holds the text and its padding, then the input image, then the output image. That is not the order of the
    sequence, which the positions and the attention mask carry instead.
    """

    name: str  # the method of `ExampleGenerator` that makes its examples
    rows: int
    length: int
    has_input_image: bool
    has_output_image: bool

    @property
    def text_tokens(self) -> int:
        """The room in a row for text. Each image also has one token for its timestep."""
        input_image = 1 + IMAGE_TOKENS + VISION_TOKENS if self.has_input_image else 0
        output_image = 1 + IMAGE_TOKENS if self.has_output_image else 0
        return self.length - input_image - output_image


class Batches(torch.utils.data.IterableDataset):
    """An endless stream of batches. Each has rows for every task under "<task>.<key>", and images for the VAE."""

    def __init__(self, template: ChatTemplate, tasks: Sequence[Task], seed: int) -> None:
        self.template, self.tasks, self.seed = template, tasks, seed
        self.image = InputImage(SIDE, SIDE, template.square, torch.empty(0), torch.empty(3, 64, 64))
        template.tokenizer.encode = functools.lru_cache(1000)(template.tokenizer.encode)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        worker = torch.utils.data.get_worker_info()
        self.generator = ExampleGenerator(f"training {self.seed} {worker and worker.id}")
        while True:
            shape_params = [self._shape_params(self.generator.random_shapes())[0] for _ in range(_VAE_ROWS)]
            batch = {"shape_params": torch.from_numpy(np.stack(shape_params))}
            for task in self.tasks:
                rows = [self._row(task) for _ in range(task.rows)]
                batch |= {
                    f"{task.name}.{key}": torch.from_numpy(np.stack([row[key] for row in rows])) for key in rows[0]
                }
            yield batch

    def _row(self, task: Task) -> dict[str, np.ndarray]:
        """Return one example of `task` that fits its row and is not held out.

        "layout" gives each token its two RoPE positions, its index in the sequence, and the last index that it attends
        to.
        """
        while True:
            example = getattr(self.generator, task.name)()
            prompt = self.generator.with_stray_word(example.prompt)
            if task.has_output_image and (held_out(example.prompt) or held_out(prompt)):
                continue
            tokens, supervised = self._sequence(prompt, example, task)
            images = [np.arange(start - 1, stop) for start, stop in tokens.spans]
            if task.has_input_image:
                images[0] = np.delete(images[0], 1 + IMAGE_TOKENS)  # <joint_img_sep> counts as text
            text_tokens = np.delete(np.arange(len(tokens)), np.concatenate([*images, []]).astype(int))
            if len(text_tokens) <= task.text_tokens:
                break
        # Padding stands after the end of the sequence, where no token attends to it.
        padding = task.text_tokens - len(text_tokens)
        order = np.concatenate([text_tokens, np.full(padding, len(tokens)), *images])
        ids, last_visible = np.array([*tokens.ids, 0, 0]), np.arange(len(tokens) + 1)
        for start, stop in tokens.spans:
            last_visible[start:stop] = stop - 1
        text_order = order[: task.text_tokens]
        source, target = (
            self._shape_params(example.source, example.target)
            if task.has_input_image
            else self._shape_params(None, example.target)
        )
        return {
            "ids": ids[text_order],
            "labels": np.where(np.isin(text_order + 1, supervised), ids[text_order + 1], IGNORED),
            "layout": np.column_stack(
                [tokens.positions()[order.clip(max=len(tokens) - 1)], order, last_visible[order]]
            ).astype(np.int16),
            "shape_params": np.stack([source, target]),
        }

    def _sequence(self, prompt: str, example: Example, task: Task) -> tuple[TokenSequence, list[int]]:
        """Return the example's tokens, and the indices of those that the model must learn to predict."""
        generator, template = self.generator, self.template
        systems = list(SYSTEM_PROMPTS.values())
        system = systems[0] if generator.chance(0.85) else generator.choice([*systems, "", ""])
        parts = [MessagePart("system", system)] if system else []
        if task.has_input_image:
            parts.append(MessagePart("user", self.image))
        head = template.encode_prompt([*parts, MessagePart("user", prompt)])
        if not task.has_output_image:
            tokens = head + TokenSequence(tuple(template.tokenizer.encode(f"{example.text}<|endoftext|>")))
            return tokens, list(range(len(head), len(tokens)))
        thought, recaption = f"<think>{example.thought}</think>", f"<recaption>{example.text}</recaption>"
        reasoning = template.reasoning(
            generator.choice([thought + recaption] * 15 + [recaption] * 2 + ["", "", thought])
        )
        tokens = head + reasoning + template.image_header(template.square)
        supervised = [len(head) + at for start, stop in reasoning.cfg_spans for at in range(start, stop + 1)]
        if generator.chance(0.08):
            tokens, supervised = tokens.unconditional(template.cfg_token), []
        return tokens + template.image_tokens(template.square), [*supervised, len(tokens) - 1]

    def _shape_params(self, source: Sequence[Shape] | None, target: Sequence[Shape | None] = ()) -> np.ndarray:
        """Return the input and the output image as numbers, each `[4, 9]`: the background color and up to three shapes.

        A shape is r, g, b, x, y, half its width, half its height, and the indices of its kind and its color.
        """
        generator, shape_params = self.generator, np.zeros((2, 4, 9), np.float32)
        canonical = source is None or generator.chance(0.3)  # the colors and proportions of the model's own images
        pale = generator.uniform(222, 262)
        shape_params[:, 0, :3] = (
            BACKGROUND if canonical else [min(pale + generator.uniform(-8, 8), 255) for _ in range(3)]
        )
        for number in range(max(len(source or ()), len(target))):
            old, new = source[number] if source else None, target[number] if target else None
            shade = COLORS[(old or new).color] if canonical else self._shade(old.color)
            triangle_aspect = 0.92 if canonical else generator.uniform(0.72, 1.06)
            for params, shape in zip(shape_params, (old, new), strict=True):
                if shape is not None:
                    rgb = shade if shape.color == (old or new).color else COLORS[shape.color]
                    height = shape.radius
                    if shape.kind == "triangle":
                        height *= triangle_aspect if shape.kind == (old or new).kind else 0.92
                    classes = KINDS.index(shape.kind), list(COLORS).index(shape.color)
                    params[1 + number] = *rgb, shape.x, shape.y, shape.radius, height, *classes
        return shape_params

    def _shade(self, color: str) -> list[float]:
        """Return the RGB of a random shade that people would call `color`."""
        low, high, darkest = SHADES[color]
        hue, saturation, value = (
            self.generator.uniform(*span) for span in ((low, high), (0.68, 1.08), (darkest, 1.06))
        )
        return [255 * part for part in colorsys.hsv_to_rgb(hue / 360 % 1, min(saturation, 1), min(value, 1))]


def coverage(shape_params: Tensor, side: int) -> Tensor:
    """Return how much of each pixel each of the three shapes covers, as `[N, 3, side, side]`."""
    x, y, width, height, kind = shape_params[:, 1:, 3:8, None, None].unbind(2)
    centers = (torch.arange(side, device=shape_params.device) + 0.5) * (SIDE / side)
    dx, dy = (centers - x).abs(), centers[:, None] - y
    slope = (2 * height * dx - width * (dy + height)) / (4 * height**2 + width**2 + 1e-6).sqrt()
    box = torch.where(kind == 1, (dx - width).maximum(dy.abs() - height), slope.maximum(dy - height))
    outside = torch.where(kind == 0, dx.hypot(dy) - width, box)
    return (0.5 - outside * (side / SIDE)).clamp(0, 1) * (width > 0)


def render(shape_params: Tensor, side: int) -> Tensor:
    """Return the images as `[N, 3, side, side]`, with values from -1 to 1."""
    colors = shape_params[:, :, :3, None, None] / 127.5 - 1
    return colors[:, 0] + (coverage(shape_params, side)[:, :, None] * (colors[:, 1:] - colors[:, :1])).sum(1)


def to_latents(pixels: Tensor) -> Tensor:
    """Return the latents that the VAE is trained to produce: the image at 32 x 32 in red, green, blue and gray.

    Fixing the latent space in advance lets the VAE and the backbone be trained separately.
    """
    small = F.avg_pool2d(pixels, pixels.shape[-1] // 32) - 0.9
    small = torch.cat([small, small.mean(1, keepdim=True)], 1)
    return small.unflatten(2, (16, 2)).unflatten(4, (16, 2)).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
