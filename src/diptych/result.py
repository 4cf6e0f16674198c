"""`Result`, and the other events that a request's stream yields."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from PIL import Image

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TextDelta:
    """The next piece of the reasoning or the answer. Joined, a stream's deltas are the result's `text`."""

    text: str


@dataclass(frozen=True)
class Progress:
    """`step` of the request's `total` denoising steps are done, counted over all its images."""

    step: int
    total: int


@dataclass(frozen=True)
class Preview:
    """An estimate of a finished image, which a stream yields if the request sets `partial_images`.

    `picture` says which of the request's `n` images it shows, and `index` counts that image's previews, both from 0.
    """

    image: Image.Image
    picture: int
    index: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a request, and the last event of its stream."""

    images: list[Image.Image]
    text: str
    """The answer, or the reasoning with its tags; empty if no text was decoded."""

    token_ids: list[int] = field(repr=False)
    """The tokens of the AR phase, including those that were forced rather than sampled."""

    latents: "Tensor | None" = field(repr=False)
    """With `return_latents`: float32 `[n, channels, rows, columns]` on the CPU, after the last step."""

    seed: int
    settings: dict[str, Any]
    """Every value that was actually used, under the names of request fields and engine options."""

    timings: dict[str, float]
    """Seconds for each kind of work (`*_seconds`), and tokens computed and reused (`*_tokens`)."""

    warnings: list[str]


Event = TextDelta | Progress | Preview | Result


def revised_prompt(result: Result) -> str | None:
    """Return the model's recaption of the prompt, or None if it decoded none."""
    found = re.search("<recaption>(.*?)(</recaption>|$)", result.text, re.DOTALL)
    return found[1].strip() if found else None
