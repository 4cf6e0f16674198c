"""Reads prompt files: plain text with one prompt a line, or JSON Lines of request fields."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from diptych.errors import InputError
from diptych.utils.text_files import read_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".txt", *_JSON_SUFFIXES)


class PromptEntry(NamedTuple):
    """One prompt of the command line or of a file, as request fields."""

    origin: str  # for messages: where the user wrote it
    fields: dict[str, Any]


def read_prompts(path: Path) -> list[PromptEntry]:
    """Return the prompts in a file, or in standard input for `-`. Image paths are relative to the file."""
    text = read_text(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        raise InputError(f"{path} looks like a table. Save one prompt a line as .txt, or request fields as .jsonl.")
    if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*[\[{][\s{]*"', text):
        entries = _parse_json(text, path)
    else:
        lines = enumerate(text.split("\n"), 1)
        entries = [
            PromptEntry(f"{path}, line {number}", {"prompt": line.strip()}) for number, line in lines if line.strip()
        ]
    if not entries:
        raise InputError(f"{path} holds no prompts; write one prompt a line.")
    return entries


def _parse_json(text: str, path: Path) -> list[PromptEntry]:
    """Parse any sequence of JSON values: one a line, spread over lines, separated by commas, or in an array."""
    entries, decoder, position = [], json.JSONDecoder(object_pairs_hook=_without_repeats), 0
    while start := re.compile(r"[^\s,]").search(text, position):
        line = text.count("\n", 0, start.start()) + 1
        origin = f"{path}, line {line}"
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            problem = f"{path}, line {error.lineno}, column {error.colno}: {error.msg}"
            raise InputError(f'{problem}. Each line should look like {{"prompt": "a red fox", "seed": 7}}.') from None
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        if isinstance(value, list):
            entries += [_entry(item, f"{path}, item {number}", path.parent) for number, item in enumerate(value, 1)]
        else:
            entries.append(_entry(value, origin, path.parent))
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{repeated[0]!r} is given twice; keep one.")
    return dict(pairs)


def _entry(value: Any, origin: str, folder: Path) -> PromptEntry:
    """Return a JSON string or object as a prompt, with its image paths relative to `folder`."""
    if isinstance(value, str):
        return PromptEntry(origin, {"prompt": value})
    if not isinstance(value, dict):
        raise InputError(f"{origin}: expected a prompt in quotes or an object of request fields, not {value!r}.")

    def locate(image: Any) -> Any:
        return folder / os.path.expanduser(image) if isinstance(image, str) else image

    fields = {name: field for name, field in value.items() if field is not None}
    if "images" in fields:
        images = fields["images"]
        fields["images"] = [locate(image) for image in (images if isinstance(images, list) else [images])]
    for part in image_parts(fields.get("messages")):
        part["image"] = locate(part["image"])
    return PromptEntry(origin, fields)


def image_parts(messages: Any) -> list[dict[str, Any]]:
    """Return the content parts of a conversation that hold an image. Anything malformed is skipped."""
    contents = [m.get("content") for m in messages if isinstance(m, dict)] if isinstance(messages, list) else []
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return [part for part in parts if isinstance(part, dict) and "image" in part]
