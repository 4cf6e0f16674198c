"""Turns the rows of a prompt file into request fields. A row's other keys are left for the manifest."""

import difflib
import json
import logging
import os
import re
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from diptych.cli.prompts import tensor_files
from diptych.config.dialects import request_aliases
from diptych.errors import InputError
from diptych.request import (
    Request,
    Tag,
    choice_from_text,
    fields_tagged,
    request_fields,
    schema_of,
    with_message_images,
)
from diptych.utils.image_files import IMAGE_FORMATS

log = logging.getLogger("diptych")

MAX_KEYS = 1000

_NAMES = {*request_fields(), *request_aliases.ALIASES, "size"}
_KNOWN = {*_NAMES, *request_aliases.WITHOUT_EFFECT, *request_aliases.NESTED_KEYS, "modalities"}
_NEAR = 0.8  # the similarity from which a key counts as a misspelling
_MEANT = {  # misses that no spelling gives away
    **dict.fromkeys(("guidance", "cfg"), "guidance_scale"),
    **dict.fromkeys(("image_path", "input_image", "init_image"), "images"),
    "negative": "negative_prompt",
    "num_steps": "num_inference_steps",
    "denoising_strength": "strength",
}
_FLOAT_FIELDS = {name for name in request_fields() if schema_of(name, "number")}
_INT_FIELDS = {name for name in request_fields() if schema_of(name, "integer")}
_JSON_FIELDS = {name for name in request_fields() if schema_of(name, "array") or schema_of(name, "object")}
_JSON_FIELDS.update(fields_tagged(Tag.TENSOR))


class PromptEntry(NamedTuple):
    """One prompt of the command line or of a file."""

    origin: str  # for messages: where the user wrote it
    fields: dict[str, Any]  # of `Request`
    row: Mapping[str, Any]  # as it was written
    error: str | None = None  # why it cannot be used

    @classmethod
    def of_text(cls, origin: str, prompt: str) -> "PromptEntry":
        fields = {"prompt": prompt}
        return cls(origin, fields, fields)


def normalize_key(key: str) -> str:
    """Return a key in the spelling of request fields, so that a header may say "Negative Prompt"."""
    return "_".join(key.casefold().replace("-", " ").split())


def is_field(key: str) -> bool:
    return normalize_key(key) in _NAMES


class RowParser:
    """Parses the rows of one file.

    `prompt_key` holds the prompt, `image_key` the input images, and `other_keys` are never request fields. The paths
    of images are relative to `image_root`, or else to the file.
    """

    def __init__(
        self,
        path: Path,
        prompt_key: str | None = None,
        other_keys: Collection[str] = (),
        image_key: str | None = None,
        image_root: Path | None = None,
    ) -> None:
        self.path = path
        self.prompt_key = normalize_key(prompt_key or "prompt")
        self._image_key = image_key and normalize_key(image_key)
        self._image_root = Path(os.path.expanduser(image_root)) if image_root else path.parent
        self._other_keys = set(map(normalize_key, other_keys))
        self._fields: dict[str, str | None] = {}  # of each key so far; None for another key
        self._misspellings: dict[str, str] = {}
        self._warnings: dict[str, None] = {}

    def holds_prompt(self, key: str) -> bool:
        return normalize_key(key) in (self.prompt_key, "messages", "prompt_embeds")

    def check_keys(self, keys: Collection[str]) -> None:
        """Find out what each new key stands for, and raise an error if one is misspelled."""
        for key in keys:
            if key not in self._fields:
                if len(self._fields) == MAX_KEYS:
                    raise InputError(f"The file has more than the limit of {MAX_KEYS:,} different keys.")
                self._fields[key] = self._field_of(key)
        if misspelled := [self._misspellings[key] for key in keys if key in self._misspellings]:
            raise InputError(" ".join(misspelled))

    def _field_of(self, key: str) -> str | None:
        name = normalize_key(key)
        if name == self.prompt_key:
            return "prompt"
        if name == self._image_key:
            return "images"
        if name in self._other_keys or name == "prompt":
            return None
        if name in _KNOWN:
            return name
        if (meant := _nearest_field(name)) and (meant != "prompt" or self.prompt_key == "prompt"):
            hint = f"If it is a key of your own, pass --other-key {key!r}."
            self._misspellings[key] = f"{key!r} is unknown; did you mean {meant!r}? {hint}"
        return None

    def parse(self, origin: str, row: Mapping[str, Any], from_table: bool = False) -> PromptEntry:
        """Return a row as an entry, which holds the error if it is bad. Paths become relative to the file."""
        given: dict[str, Any] = {}
        try:
            self.check_keys(row)
            for key, value in row.items():
                if (name := self._fields[key]) is None:
                    continue
                if name in given:
                    raise InputError(f"{name!r} is given twice, in two spellings; keep one.")
                given[name] = _parse_cell(name, value) if from_table else value
            fields = request_aliases.translate(given, self._warnings.setdefault)
            if from_table and isinstance(fields.get("lora"), list):
                _refuse_comma_in_scale(row)
            if not fields.keys() & {"prompt", "messages", "prompt_embeds"}:
                hint = "" if "prompt" in given else " If another key holds it, name that with --prompt-column."
                raise InputError(f"It has no prompt.{hint}")
            if not fields.get("images"):
                self._check_missing_image(row)
        except InputError as error:
            return PromptEntry(origin, given, row, str(error))
        if fields.pop("partial_images", None):
            self._warnings.setdefault("partial_images has no effect: the command line shows no previews.")
        return PromptEntry(origin, self._with_paths(fields), row)

    def _check_missing_image(self, row: Mapping[str, Any]) -> None:
        """Refuse or point out a row without images that seems to be meant as an edit."""
        if self._image_key:
            raise InputError(f"It has no image in {self._image_key!r}, which --image-column names.")
        for key, value in row.items():
            is_unclaimed = self._fields[key] is None and normalize_key(key) not in self._other_keys
            if is_unclaimed and isinstance(value, str) and os.path.splitext(value)[1].lower() in IMAGE_FORMATS:
                self._warnings.setdefault(
                    f"{key!r} names image files, which are not read. To edit them, pass --image-column {key!r}."
                )

    def _with_paths(self, fields: dict[str, Any]) -> dict[str, Any]:
        def locate(file: Any, folder: Path = self._image_root) -> Any:
            return folder / os.path.expanduser(file) if isinstance(file, str) and "\0" not in file else file

        def locate_lora(lora: Any) -> Any:  # it may also be on the hub, or relative to the working folder
            found = locate(lora, self.path.parent)
            return str(found) if lora and isinstance(found, Path) and os.path.exists(found) else lora

        if (images := fields.get("images")) is not None:
            fields["images"] = [locate(image) for image in (images if isinstance(images, list) else [images])]
        for name in fields.keys() & tensor_files.FILE_FIELDS:
            fields[name] = locate(fields[name], self.path.parent if name in tensor_files.FIELDS else self._image_root)
        if (lora := fields.get("lora")) is not None:
            fields["lora"] = [*map(locate_lora, lora)] if isinstance(lora, list) else locate_lora(lora)
        if "messages" in fields:
            fields["messages"] = with_message_images(fields["messages"], locate)
        return fields

    def log_notices(self) -> None:
        """Say once for the whole file what has no effect on its requests."""
        if others := [key for key, name in self._fields.items() if name is None and key not in self._misspellings]:
            keys = ", ".join(map(repr, others))
            log.info("%s: these keys are not request fields, and only go to the lines of --json: %s.", self.path, keys)
        for warning in self._warnings:
            log.warning("%s: %s", self.path, warning)


def _nearest_field(name: str) -> str | None:
    """Return the field of which `name` is a near miss. A field and a further word, as in prompt_id, is none."""
    name = re.split(r"[(\[]", name[:100])[0].strip("_")  # without a unit
    if name in _MEANT:
        return _MEANT[name]
    for near in difflib.get_close_matches(name, _NAMES, n=1, cutoff=_NEAR):
        if not name.startswith(f"{near}_") and not name.endswith(f"_{near}"):
            return near
    return None


def _parse_cell(name: str, cell: str) -> Any:
    """Return a table's cell as a value for `Request`, which itself reads numbers and booleans from text."""
    name, cell = request_aliases.ALIASES.get(name, name), cell.strip()
    if name in _JSON_FIELDS and cell.startswith(("{", "[") if schema_of(name, "object") else "["):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            raise InputError(f'{name} is {reprlib.repr(cell)}, but a list should be JSON, as in ["a", "b"].') from None
    if name in ("sigmas", "sde_step_indices") and cell:  # as flags take them; decimal commas would fail to fall
        return cell.replace(",", " ").split()
    is_of_a_family = name not in Request.model_fields
    if cell and is_of_a_family and (schema := schema_of(name, "array")) and not schema_of(name, "string"):
        if schema.get("items", {}).get("type") == "number" and "." not in cell and re.search(r"\d,\d", cell):
            raise InputError(f"{name} is {reprlib.repr(cell)}, which may have decimal commas; write it as [0.5, 1].")
        return [item.strip() for item in cell.split(",")]
    may_reach_a_thousand = name in _INT_FIELDS or (name in _FLOAT_FIELDS and is_of_a_family and "," in cell)
    if may_reach_a_thousand and re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", cell):
        raise InputError(f"{name} is {cell!r}, which may or may not mean thousands; write it with digits alone.")
    if name in _INT_FIELDS and re.fullmatch(r"\d([.,]\d+)?[eE]\+?\d+", cell):
        raise InputError(f"{name} is {cell!r}, so a spreadsheet may have rounded it; format the column as text.")
    if name in _FLOAT_FIELDS and re.fullmatch(r"-?\d+,\d+", cell):
        cell = cell.replace(",", ".")
    return choice_from_text(name, cell) if cell else None


def _refuse_comma_in_scale(row: Mapping[str, str]) -> None:
    """Beside a list of LoRAs, a cell such as 1,2 may be one scale with a decimal comma, or two scales."""
    for key, cell in row.items():
        if normalize_key(key) == "lora_scale" and "," in cell and "[" not in cell:
            raise InputError(
                f"lora_scale is {reprlib.repr(cell)}, which may be one scale or several. Write 0.5 for all LoRAs, or "
                "[0.5, 1] for each."
            )
