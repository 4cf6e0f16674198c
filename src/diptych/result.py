"""`Result`, and the other events that a request's stream yields."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from PIL import Image

if TYPE_CHECKING:
    from torch import Tensor

RECORD_VERSION = 2

# A reader of version 1 would pass over these keys and settings, and so generate another image without a word.
_SINCE_VERSION_2 = {
    *("mask", "control_image", "unrecorded", "strength", "control_scale", "sampler", "sigmas", "generator_device"),
    *("max_sequence_length", "controlnet", "weights", "ignored_layers"),
}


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

    _inputs: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What the record of an image needs from the request. `EngineCore` fills it in."""


Event = TextDelta | Progress | Preview | Result


def record_of(result: Result, number: int) -> dict[str, Any]:
    """Return the record of a result's image `number`, which describes it as a request for that image alone.

    docs/formats.md has its keys. Its version is the lowest whose readers understand all of it.
    """
    seed = result.seed + number
    settings = result.settings | {"seed": seed, "n": 1}
    inputs = result._inputs or {"prompt": None, "images": [], "unrecorded": ["prompt"]}
    record = inputs | {"reasoning": result.text, "seed": seed, "settings": settings}
    if "prior_token_ids" in record:
        record["prior_token_ids"] = result.token_ids
    is_new = _SINCE_VERSION_2 & {*record, *settings} or isinstance(settings.get("lora"), list | tuple)
    return {"version": RECORD_VERSION if is_new else 1, **record}


def revised_prompt(result: Result) -> str | None:
    """Return the model's recaption of the prompt, or None if it decoded none."""
    found = re.search("<recaption>(.*?)(</recaption>|$)", result.text, re.DOTALL)
    return found[1].strip() if found else None
