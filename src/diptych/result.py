"""What a caller gets back."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from PIL import Image

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TextDelta:
    """More of the reasoning or the answer. Joined, a stream's deltas are the result's `text`."""

    text: str


@dataclass(frozen=True)
class Progress:
    """`step` of the request's `total` denoising steps are done, counted over all its pictures."""

    step: int
    total: int


@dataclass(frozen=True)
class Preview:
    """With `partial_images`: where picture number `picture` is heading. `index` counts its previews from 0."""

    image: Image.Image
    picture: int
    index: int


@dataclass(frozen=True, kw_only=True)
class Result:
    images: list[Image.Image]
    text: str
    """The answer, or the reasoning with its tags; empty if nothing was written."""

    token_ids: list[int] = field(repr=False)
    """What the AR phase produced, forced tokens included."""

    latents: "Tensor | None" = field(repr=False)
    """With `return_latents`: float32 `[n, channels, rows, columns]` on the CPU, after the last step."""

    seed: int
    settings: dict[str, Any]
    """Every value really used, under the names of request fields and engine options."""

    timings: dict[str, float]
    """Seconds for each kind of work (`*_seconds`), and tokens computed and reused (`*_tokens`)."""

    warnings: list[str]


Event = TextDelta | Progress | Preview | Result


def revised_prompt(result: Result) -> str | None:
    """The model's own wording of the prompt, if it wrote one."""
    found = re.search("<recaption>(.*?)(</recaption>|$)", result.text, re.DOTALL)
    return found[1].strip() if found else None
