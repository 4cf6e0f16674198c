"""`Result`, and the other events that a request's stream yields."""

import base64
import hashlib
import html
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from diptych.errors import InputError
from diptych.request import image_seed
from diptych.utils.files import write_atomically, write_new
from diptych.utils.image_files import IMAGE_FORMATS, encode_image
from diptych.utils.output_names import OutputFile, OutputNames, latents_path, later_names, overwrite_check
from diptych.utils.records import FILE_SETTINGS, files_in, with_names

if TYPE_CHECKING:
    from torch import Tensor

RECORD_VERSION = 3
TENSOR_FIELDS = ("latents", "trajectory_latents", "trajectory_timesteps", "trajectory_log_probs")  # of `Result`
IMAGE_CHECKSUM_KEY = "image_sha256"  # in a file of latents, it says which image they belong to


@dataclass(frozen=True)
class TextDelta:
    """The next piece of the reasoning or the answer. Joined, a stream's deltas are the result's `text`."""

    text: str


@dataclass(frozen=True)
class TokenLogprob:
    """The next token of the AR phase, which a stream yields if the request sets `logprobs`. It precedes its text."""

    token_id: int
    logprob: float
    forced: bool  # the engine put it there, in place of a sampled one
    top_logprobs: dict[int, float]  # by token id, from the likeliest down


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
class Provenance:
    """What a result's records need to know of its request and its engine. `engine/identity.py` makes it."""

    request: Mapping[str, Any] = field(default_factory=dict)  # the request's part of the identity
    engine: Callable[[], Mapping[str, Any]] = dict  # returns the rest of it, and may wait for checksums
    inputs: Mapping[str, Any] = field(default_factory=dict)  # the entries that a record repeats at its top level
    text_fields: Sequence[str] = ()  # the request fields that take the result's text in place of the AR phase
    token_fields: Sequence[str] = ()  # and those that take its tokens
    guidance_offset: float = 0
    denoiser_file: int | None = None  # the place in `weights` of the file that holds the denoiser
    files: Sequence[str] = ()  # the paths of all input files, which no output may replace and no record holds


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

    token_logprobs: list[float] | None = field(default=None, repr=False)
    """With `logprobs`: that of each of `token_ids`, under the model's own distribution."""

    token_forced: list[bool] | None = field(default=None, repr=False)
    """With `logprobs`: whether each of `token_ids` was forced rather than sampled."""

    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    """With `top_logprobs`: for each of `token_ids`, the likeliest ids in its place, with their log-probabilities."""

    trajectory_latents: "Tensor | None" = field(default=None, repr=False)
    """With `return_trajectory`: float32 `[n, steps + 1, channels, rows, columns]`, from the start to the end."""

    trajectory_timesteps: "Tensor | None" = field(default=None, repr=False)
    """With `return_trajectory`: `[steps]`, 1000 times the noise level at which each step starts."""

    trajectory_log_probs: "Tensor | None" = field(default=None, repr=False)
    """With `return_trajectory`: `[n, steps]`, the mean log-density of each step's latents; 0 if it adds no noise."""

    _provenance: Provenance = field(default_factory=Provenance, repr=False, compare=False)

    @property
    def weight_version(self) -> int:
        """How often `update_weights` had changed the weights that made this result. 0 is the weights as loaded."""
        return int(self.settings.get("weight_version", 0))

    def save(self, path: str | os.PathLike[str], *, metadata: bool = True) -> list[Path]:
        """Write the files that `diptych generate -o PATH` would, and return the paths of the images or of the answer.

        `path` is a .png, .jpg, .webp or .txt file, a folder, or a template over `{sample}`, `{seed}` and `settings`.
        Without `metadata`, an image holds only the mark for generated media.
        """

        def value_of(key: str, sample: int) -> object:
            values = self.settings | {"sample": sample, "seed": image_seed(self.seed, sample)}
            if key not in values:
                raise InputError(f"{{{key}}} in the output should be sample, seed, or a key of the result's settings.")
            return values[key]

        count = len(self.images) or 1
        files = OutputNames(os.fspath(path), count).next_files("image" if self.images else "text", count, value_of)
        if len(set(files)) < count:
            raise InputError(f"The {count} images would get one name; put {{sample}} in the output.")
        refuse_input = overwrite_check(self._provenance.files)
        for file in files:
            refuse_input(file.path, with_latents=self.latents is not None)
        return [write_output(self, number, file, metadata) for number, file in enumerate(files)]

    def _repr_html_(self) -> str:
        """Show the images, their seeds, the text and the warnings in a notebook. No math is typeset within <pre>."""
        parts = []
        for number, image in enumerate(self.images):
            source = f"data:image/png;base64,{base64.b64encode(encode_image(image)).decode()}"
            caption = f"Seed {image_seed(self.seed, number)}, {image.width} x {image.height}"
            parts.append(
                f'<figure style="display:inline-block;margin:0 8px 8px 0"><img src="{source}" alt="Image {number}" '
                f'style="max-width:100%"><figcaption>{caption}</figcaption></figure>'
            )
        for text in [self.text, *(f"Warning: {warning}" for warning in self.warnings)]:
            if text:
                parts.append(f'<pre style="white-space:pre-wrap">{html.escape(text)}</pre>')
        return f"<div>{''.join(parts)}</div>"


Event = TextDelta | TokenLogprob | Progress | Preview | Result


def with_logprobs(result: Result, tokens: Sequence[TokenLogprob]) -> Result:
    return replace(
        result,
        token_logprobs=[token.logprob for token in tokens],
        token_forced=[token.forced for token in tokens],
        top_logprobs=[token.top_logprobs for token in tokens] if tokens[0].top_logprobs else None,
    )


def token_logprobs_of(result: Result) -> list[TokenLogprob]:
    """Return the tokens that `with_logprobs` was given, if any."""
    if result.token_logprobs is None or result.token_forced is None:
        return []
    top = result.top_logprobs or [{}] * len(result.token_ids)
    return list(map(TokenLogprob, result.token_ids, result.token_logprobs, result.token_forced, top))


def logprob_fields(result: Result) -> dict[str, Any]:
    """Return those of a result's fields on log-probabilities that it has, for a reply in JSON."""
    fields = {name: getattr(result, name) for name in ("token_logprobs", "token_forced", "top_logprobs")}
    return {name: value for name, value in fields.items() if value is not None}


def tensors_of(result: Result) -> dict[str, "Tensor"]:
    """Return those of a result's tensors that it has, by the names of their fields."""
    return {name: tensor for name in TENSOR_FIELDS if (tensor := getattr(result, name)) is not None}


def write_output(result: Result, number: int, file: OutputFile, metadata: bool = True) -> Path:
    """Write a result's answer, or its image `number` and any latents beside that. Return the path that was used."""
    path = file.path
    if result.images:
        record = record_of(result, number) if metadata and holds_record(path) else None
        data = encode_image(result.images[number], IMAGE_FORMATS[path.suffix.lower()], record=record)
    else:
        data = f"{result.text}\n".encode()
    if file.overwrite:
        write_atomically(path, data)
    else:
        path = write_new(data, path, later_names(path))
    if result.latents is not None:
        from safetensors.numpy import save

        tensors = {}
        for name, tensor in tensors_of(result).items():
            own = tensor if name == "trajectory_timesteps" else tensor[number : number + 1]
            tensors[name] = own.contiguous().numpy()
        write_atomically(latents_path(path), save(tensors, {IMAGE_CHECKSUM_KEY: hashlib.sha256(data).hexdigest()}))
    return path


def holds_record(path: Path) -> bool:
    return IMAGE_FORMATS.get(path.suffix.lower()) == "png"


def identity_of(result: Result, number: int) -> dict[str, Any]:
    """Return all that decides a result's image `number`, or its answer."""
    provenance = result._provenance
    identity = {**provenance.request, **provenance.engine(), "seed": result.seed, "sample": number}
    identity.pop("weight_updates", None)  # the engine's may have changed since the result was made
    if result.weight_version:
        identity["weight_updates"] = result.settings["weight_updates"]
    return identity


def record_of(result: Result, number: int) -> dict[str, Any]:
    """Return the record of a result's image `number`. It names no folder, and docs/formats.md has its keys."""
    provenance, identity = result._provenance, identity_of(result, number)
    seed = image_seed(result.seed, number)
    settings: dict[str, Any] = result.settings | {"seed": seed, "n": 1}
    for name in settings.keys() & FILE_SETTINGS:
        settings[name], identity[name] = _without_folders(settings[name], identity.get(name))
    record = {"version": RECORD_VERSION, **with_names(provenance.inputs)}
    record |= dict.fromkeys(provenance.text_fields, result.text)
    record |= dict.fromkeys(provenance.token_fields, result.token_ids)
    record |= {"seed": seed, "settings": settings, "identity": identity}
    if provenance.guidance_offset:
        record["guidance_offset"] = provenance.guidance_offset
    if provenance.denoiser_file is not None:
        record["denoiser"] = settings["weights"][provenance.denoiser_file]
    return record


def _without_folders(setting: Any, described: Any) -> tuple[Any, Any]:
    """Return a setting with names in place of its paths, and its entry in the identity with the same names.

    The names come from the setting, since a server puts those there that its clients may see.
    """
    is_list = isinstance(setting, list | tuple)
    sources = setting if is_list else [setting]
    files = files_in(described) or [{"name": None, "sha256": None}] * len(sources)
    renamed = []
    for source, file in zip(sources, files, strict=True):
        name = source.partition("?")[0] if file.get("published") else Path(source).name
        renamed.append(file if name in ("", "..", "~") else file | {"name": name})
    names = with_names(renamed)
    entry = renamed if isinstance(described, list) else renamed[0]
    return (names if is_list else names[0]), entry
