"""The identity of a result: one description of all that decides it, with files described by their content.

It has an entry for each request field that is set and lacks `Tag.DELIVERY`, for the model, and for each of
`RESULT_OPTIONS` that is set. A PNG's record stores it, `--resume` compares it, and `--repaint` finds files by it.
docs/formats.md shows one.
"""

import functools
import hashlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic_core import to_jsonable_python

from diptych.config import Deployment
from diptych.config.options import RESULT_OPTIONS, Options, Topic, options_about
from diptych.engine.sources import Source, controlnet_source, source_of
from diptych.family import Family
from diptych.loader.checkpoint import Checkpoint
from diptych.request import Request, Tag, fields_tagged, loras_of, with_images
from diptych.result import Provenance
from diptych.utils.records import FILE_OPTIONS, map_values

Json = dict[str, Any]


class EngineIdentity:
    """The model's and the options' part of an identity. Make it before the weights are loaded.

    Large files take a while to hash, so that happens in the background, and only writing a record waits for it.
    """

    def __init__(self, checkpoint: Checkpoint, deployment: Deployment, config_files: Sequence[Path] = ()) -> None:
        options = deployment.stages[-1].options
        names = set(RESULT_OPTIONS) - {*FILE_OPTIONS, "revision"}  # the model's entry has the commit
        self._values = changed_options(options, names)
        if "device" in self._values:
            self._values["device"] = self._values["device"].partition(":")[0]
        if (first := deployment.stages[0].options) is not options:
            differing = {name for name in options_about(Topic.MODEL) if getattr(first, name) != getattr(options, name)}
            if differing - {"device"}:
                self._values["ar_stage"] = _sha256(first.model_dump_json(include=differing).encode())

        if checkpoint.is_local:
            self._values["model"] = source_of("model", checkpoint.name)
        else:
            commit = None if options.load_format == "dummy" or checkpoint.is_offline else checkpoint.folder.name
            self._values["model"] = {"name": checkpoint.name, "sha256": None, "published": True, "commit": commit}
        self.denoiser_file = None  # the place in `weights` of the file that holds the denoiser
        if options.weights:
            files = self._values["weights"] = [source_of("weights", name) for name in options.weights]
            denoiser = checkpoint.replaced.get(checkpoint.denoiser_part, [])
            paths = {os.path.abspath(weight.path) for weight in denoiser}
            self.denoiser_file = next((number for number, file in enumerate(files) if paths & {*file.files}), None)
        if options.tokenizer:
            self._values["tokenizer"] = source_of("tokenizer", options.tokenizer)
        if options.controlnet:
            self._values["controlnet"] = controlnet_source(options.controlnet, checkpoint)

        self.sources = _sources_in(self._values)
        self.config_files = [os.path.abspath(file) for file in config_files]
        self.weight_updates: list[Json] = []  # the entries of the updates that are in use now
        self.may_load_again = False  # as workers do that restart
        self._hashing: threading.Thread | None = None
        self._lock = threading.Lock()

    def start_hashing(self) -> threading.Thread:
        """Hash the files in the background, unless that has begun. The weights must have been loaded by now."""
        with self._lock:
            if self._hashing is None:
                self._hashing = threading.Thread(target=self._hash, name="diptych-checksums", daemon=True)
                self._hashing.start()
            return self._hashing

    def _hash(self) -> None:
        for source in self.sources:
            source.hash()

    def __call__(self) -> Json:
        """Return the entries, once the files are hashed."""
        self.start_hashing().join()
        entries = {name: _as_json(value, self.may_load_again) for name, value in self._values.items()}
        if self.weight_updates:
            entries["weight_updates"] = _as_json(self.weight_updates, read_again=False)
        return entries

    def __reduce__(self) -> tuple[Any, ...]:
        """A result that is pickled or copied takes the finished entries along."""
        return functools.partial, (dict, self())


class RequestIdentity:
    """A request's part of an identity. Make it before the request is prepared, and call `hash` afterward."""

    def __init__(self, request: Request) -> None:
        fields = with_images(dict(request), functools.partial(_input, "images"))
        if loras := loras_of(request):
            fields["lora"] = [source_of("lora", given) for given, _ in loras]
            fields["lora_scale"] = [scale for _, scale in loras]
        else:
            fields["lora"] = fields["lora_scale"] = None
        self._values: Json = {}
        for name, field in type(request).model_fields.items():
            value = fields[name]
            if Tag.DELIVERY in field.metadata or value is None or (isinstance(value, list | tuple) and not value):
                continue
            if {Tag.IMAGE, Tag.TENSOR} & {*field.metadata} or isinstance(value, os.PathLike):
                value = _input(name, value)
            self._values[name] = value
            if (index := getattr(fields[name], "index", None)) is not None and isinstance(fields[name], os.PathLike):
                self._values[f"{name}_index"] = index  # only that image's part of the file is used
        del self._values["n"]  # an image does not depend on how many follow it
        self._sources = _sources_in(self._values)

    def hash(self) -> None:
        """Take the checksums of the files, images and tensors. From here on, none of those is kept alive."""
        for source in self._sources:
            source.hash()
        self._values = map_values(self._values, lambda value: isinstance(value, _InMemory), _InMemory.describe)

    def __call__(self) -> Json:
        """Return the entries. A worker reads a LoRA only when it gets the request."""
        return {name: _as_json(value, read_again=name == "lora") for name, value in self._values.items()}

    def provenance(self, engine: EngineIdentity, family: Family) -> Provenance:
        """Return what the request's result needs in order to write its records."""
        identity = self()
        text_or_files = ["images", *fields_tagged(Tag.INPUT, Tag.PRECOMPUTED)]
        inputs: Json = {"images": []}
        inputs |= {name: identity[name] for name in text_or_files if name in identity}
        token_fields: tuple[str, ...] = ()
        if family.ar_output == "image_tokens":
            # The shift is the one asked for, so that by default it follows a new size.
            token_fields, inputs["flow_shift"] = fields_tagged(Tag.AR_TOKENS), identity.get("flow_shift")
        files = [file for source in [*self._sources, *engine.sources] for file in source.files]
        return Provenance(
            request=identity,
            engine=engine,
            inputs=inputs,
            text_fields=fields_tagged(Tag.AR_TEXT),
            token_fields=token_fields,
            guidance_offset=family.guidance_offset,
            denoiser_file=engine.denoiser_file,
            files=files + engine.config_files,
        )


class _InMemory:
    """An image or a tensor that was not given as a file."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def describe(self) -> Json:
        value = self._value
        if isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], torch.Tensor):
            value = value[0]  # as diffusers wraps embeddings
        if isinstance(value, Image.Image):
            data = repr((value.mode, value.size, value.getpalette())).encode() + value.tobytes()
        elif isinstance(value, torch.Tensor):
            values = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            data = repr((value.dtype, value.shape)).encode() + values.tobytes()
        elif isinstance(value, np.ndarray):
            data = repr((value.dtype, value.shape)).encode() + value.tobytes()
        else:
            data = bytes(value) if isinstance(value, bytes | bytearray) else repr(value).encode()
        return {"name": None, "sha256": _sha256(data)}


def _input(name: str, value: Any) -> Source | _InMemory:
    return source_of(name, value) if isinstance(value, str | os.PathLike) else _InMemory(value)


def changed_options(options: Options, names: set[str]) -> Json:
    """Return those of the options `names` that differ from their defaults, as values that JSON can hold."""
    values = options.model_dump(include=names, exclude_defaults=True)
    return to_jsonable_python(values, fallback=lambda odd: odd.item() if isinstance(odd, np.generic) else repr(odd))


def _is_source(value: Any) -> bool:
    return isinstance(value, Source)


def _sources_in(values: Json) -> list[Source]:
    sources: list[Source] = []
    map_values(values, _is_source, sources.append)
    return sources


def _as_json(value: Any, read_again: bool) -> Any:
    described = map_values(value, _is_source, lambda source: source.describe(read_again))
    return to_jsonable_python(described, fallback=repr)


def _sha256(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()
