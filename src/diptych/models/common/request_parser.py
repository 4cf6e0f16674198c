"""Helpers that turn a request's fields into checked values, and the parser of families that take a single prompt."""

import bisect
import math
import reprlib
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor

from diptych.errors import InputError
from diptych.family import no_effect
from diptych.request import MAX_SIDE, Request, fields_in_use, parse_aspect_ratio
from diptych.utils.images import ImageSource, original_size

DEFAULT_SIDE = 1024  # in pixels
_LARGEST_DEFAULT_AREA = 2048**2  # the most that the models were trained on
_SAME_SHAPE = 0.01  # aspect ratios that differ by less than this share count as equal

Value = TypeVar("Value")


def or_default(value: Value | None, default: Value) -> Value:
    """Return `value`, or `default` if it is None. Unlike with `or`, 0 and False are values."""
    return default if value is None else value


def round_to_multiple(side: float, multiple: int, minimum: int = 0, maximum: int = MAX_SIDE) -> int:
    """Return the positive multiple that is nearest to `side` within the bounds."""
    nearest = int(min(side, maximum) / multiple + 0.5)
    lowest = max(math.ceil(minimum / multiple), 1)
    return multiple * min(max(nearest, lowest), maximum // multiple)


def same_shape(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Return whether two sizes have the same aspect ratio, or so nearly that no one would see the difference."""
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) < _SAME_SHAPE


def as_tensor(values: Any, name: str) -> Tensor:
    """Return a CPU copy of the request field `name`. As in diffusers, a list may wrap a single tensor."""
    if isinstance(values, list | tuple) and len(values) == 1 and isinstance(values[0], Tensor):
        values = values[0]
    try:
        return torch.as_tensor(values).detach().to("cpu", copy=True)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise InputError(f"{name} is {reprlib.repr(values)}, but it should be a tensor, or lists of numbers.") from None


class RequestParser:
    """Parses one request for a family that takes a single prompt and only generates images. It collects warnings."""

    def __init__(self, request: Request, family: str) -> None:
        self.request, self.family = request, family
        self.warnings: list[str] = []
        self.images: list[ImageSource] = list(request.images)
        self._turns = [] if request.prompt is None else [request.prompt]
        for message in request.messages or ():
            if message["role"] != "user":
                raise InputError(
                    f"{family} takes no {message['role']} turn; give a prompt, or one user message or several."
                )
            self._turns.append("".join(part["text"] for part in message["content"] if part["type"] == "text"))
            self.images += [part["image"] for part in message["content"] if part["type"] == "image"]

    def prompt(self, fits: Callable[[str], bool]) -> str | None:
        """Return the prompt, or None if the request has no text.

        The turns of a chat are joined, without as many of the oldest as it takes for the text to pass `fits`. The
        newest turn always stays, so the caller must still handle a prompt that is too long.
        """
        turns = self._turns
        if not turns:
            return None
        dropped = bisect.bisect_left(range(len(turns) - 1), True, key=lambda first: fits(" ".join(turns[first:])))
        if dropped:
            self.warnings.append(
                f"The chat is too long for {self.family}, so the text of its oldest turns is left out: "
                f"{dropped} of the user's {len(turns)}."
            )
        return " ".join(turns[dropped:])

    def warn_if_stretched(self, name: str, image: Image.Image, size: tuple[int, int]) -> None:
        """Warn if `image` has another shape than the result, whose height and width are `size`."""
        (width, height), (new_height, new_width) = original_size(image), size
        if not same_shape((height, width), size):
            self.warnings.append(
                f"{name} is {width} x {height}, and is stretched to the result's {new_width} x {new_height}. "
                "To keep its proportions, crop it to that shape or ask for a size of its own shape."
            )

    def warn_if_set(self, names: Collection[str], reason: str) -> None:
        """Warn that those of the fields `names` that the request sets have no effect."""
        if in_use := fields_in_use(self.request, names):
            self.warnings.append(no_effect(in_use, reason))

    def size(
        self, multiple: int, default: tuple[int, int] | None = None, side: int = DEFAULT_SIDE, round_up: bool = False
    ) -> tuple[int, int]:
        """Return the image's height and width, rounded once to `multiple`. Warn if that differs from the request.

        `side` is that of the model's usual square. It gives an aspect ratio its area, and stands in for `default`.
        With `round_up`, a given height and width become the next multiples instead of the nearest.
        """
        request = self.request
        if request.height is not None and request.width is not None:
            height = round_to_multiple(request.height, multiple, minimum=request.height if round_up else 0)
            width = round_to_multiple(request.width, multiple, minimum=request.width if round_up else 0)
            requested = f"{request.width} x {request.height}"
            is_exact = (height, width) == (request.height, request.width)
        elif request.aspect_ratio is not None:
            across, down = parse_aspect_ratio(request.aspect_ratio)
            height = round_to_multiple(side * math.sqrt(down / across), multiple)
            width = round_to_multiple(side * math.sqrt(across / down), multiple)
            requested = request.aspect_ratio
            is_exact = same_shape((height, width), (down, across))
        else:
            return default or (side, side)
        if not is_exact:
            self.warnings.append(
                f"{self.family} generates images whose sides are multiples of {multiple}; "
                f"{requested} becomes {width} x {height} (width x height)."
            )
        return height, width

    def size_of_image(
        self, image: Image.Image, warn: bool, largest: tuple[int, int] = (MAX_SIDE, MAX_SIDE)
    ) -> tuple[int, int]:
        """Return the height and width that follow an input image, in multiples of 16 and within `largest`."""
        scale = min(1, math.sqrt(_LARGEST_DEFAULT_AREA / math.prod(image.size)))
        scale = min(scale, largest[0] / image.height, largest[1] / image.width)
        height, width = (max(int(side * scale) // 16, 1) * 16 for side in (image.height, image.width))
        if warn and (width, height) != (given := original_size(image)):
            change = "resized" if same_shape((width, height), given) else "stretched"
            self.warnings.append(
                f"The image is {given[0]} x {given[1]}, and the result {width} x {height}, so it is {change}. "
                "The sides are multiples of 16, and the area is at most 2048 x 2048 unless a size is given."
            )
        return height, width

    def embeds(self, name: str, token_shape: tuple[int, ...], max_tokens: int) -> Tensor | None:
        """Return a checked copy of a field such as `prompt_embeds` as `[tokens, *token_shape]`, if it is set."""
        if getattr(self.request, name) is None:
            return None
        values = as_tensor(getattr(self.request, name), name)
        embeds = values[0] if values.shape[2:] == token_shape and len(values) == 1 else values
        if embeds.shape[1:] != token_shape or not 0 < len(embeds) <= max_tokens:
            raise InputError(
                f"{name} has the shape {list(values.shape)}, but {self.family} takes "
                f"[tokens, {', '.join(map(str, token_shape))}], with 1 to {max_tokens} tokens."
            )
        if not embeds.isfinite().all():
            raise InputError(f"{name} holds NaN or infinity; encode the prompt in bfloat16 or float32.")
        return embeds
