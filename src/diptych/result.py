"""`Result`, and the other events that a request's stream yields."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from diptych.errors import InputError
from diptych.utils.files import write_atomically, write_new
from diptych.utils.image_files import IMAGE_FORMATS, encode_image
from diptych.utils.output_names import OutputFile, OutputNames, latents_path, later_names

if TYPE_CHECKING:
    from torch import Tensor

RECORD_VERSION = 2

# A reader of version 1 would pass over these keys and settings, and so generate another image without a word.
_SINCE_VERSION_2 = {
    *("mask", "control_image", "unrecorded", "strength", "control_scale", "sampler", "sigmas", "generator_device"),
    *("max_sequence_length", "controlnet", "weights", "ignored_layers", "latents", "prompt_embeds"),
    "negative_prompt_embeds",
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

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write the files that `diptych generate -o PATH` would, and return the paths of the images or of the answer.

        `path` is a .png, .jpg, .webp or .txt file, a folder, or a template over `{sample}`, `{seed}` and `settings`.
        """

        def value_of(key: str, sample: int) -> object:
            values = self.settings | {"sample": sample, "seed": self.seed + sample}
            if key not in values:
                raise InputError(f"{{{key}}} in the output should be sample, seed, or a key of the result's settings.")
            return values[key]

        count = len(self.images) or 1
        files = OutputNames(os.fspath(path), count).next_files("image" if self.images else "text", count, value_of)
        if len(set(files)) < count:
            raise InputError(f"The {count} images would get one name; put {{sample}} in the output.")
        return [write_output(self, number, file) for number, file in enumerate(files)]


Event = TextDelta | Progress | Preview | Result


def write_output(result: Result, number: int, file: OutputFile) -> Path:
    """Write a result's answer, or its image `number` and any latents beside that. Return the path that was used."""
    path = file.path
    if result.images:
        data = encode_image(result.images[number], IMAGE_FORMATS[path.suffix.lower()], record=record_of(result, number))
    else:
        data = f"{result.text}\n".encode()
    if file.overwrite:
        write_atomically(path, data)
    else:
        path = write_new(data, path, later_names(path))
    if result.latents is not None:
        from safetensors.numpy import save

        write_atomically(
            latents_path(path), save({"latents": result.latents[number : number + 1].contiguous().numpy()})
        )
    return path


def with_tensor_files(result: Result, recorded: dict[str, Any]) -> Result:
    """Return the result with further keys in its record, which name the files that its request's tensors came from."""
    inputs = result._inputs | recorded
    if "sha256" in recorded:
        inputs["sha256"] = result._inputs.get("sha256", {}) | recorded["sha256"]
    if unrecorded := [name for name in inputs.pop("unrecorded", ()) if name not in recorded]:
        inputs["unrecorded"] = unrecorded
    return replace(result, _inputs=inputs)


def record_of(result: Result, number: int) -> dict[str, Any]:
    """Return the record of a result's image `number`, which describes it as a request for that image alone.

    docs/formats.md has its keys. Its version is the lowest whose readers understand all of it.
    """
    seed = result.seed + number
    settings = result.settings | {"seed": seed, "n": 1}
    inputs = result._inputs or {"prompt": None, "images": [], "unrecorded": ["prompt"]}
    record: dict[str, Any] = inputs | {"reasoning": result.text, "seed": seed, "settings": settings}
    if "prior_token_ids" in record:
        record["prior_token_ids"] = result.token_ids
    if "latents_index" in record:
        record["latents_index"] += number
    is_new = _SINCE_VERSION_2 & {*record, *settings} or isinstance(settings.get("lora"), list | tuple)
    return {"version": RECORD_VERSION if is_new else 1, **record}


def revised_prompt(result: Result) -> str | None:
    """Return the model's recaption of the prompt, or None if it decoded none."""
    found = re.search("<recaption>(.*?)(</recaption>|$)", result.text, re.DOTALL)
    return found[1].strip() if found else None
