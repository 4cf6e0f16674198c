"""Works with the JSON values of a result's identity, in which `{"name": ..., "sha256": ...}` stands for a file."""

import hashlib
import json
import secrets
from collections.abc import Callable, Mapping
from typing import Any

FILE_OPTIONS = ("model", "weights", "controlnet", "tokenizer")
FILE_SETTINGS = (*FILE_OPTIONS, "lora")  # the keys of `Result.settings` that hold paths


def map_values(value: Any, select: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """Return nested lists and dicts with `change` applied to each value that `select` accepts."""
    if select(value):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_values(item, select, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_values(item, select, change) for item in value]
    return value


def map_files(value: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """Return an identity, or a part of one, with `change` applied to each file's entry."""
    return map_values(value, lambda item: isinstance(item, dict) and item.keys() >= {"name", "sha256"}, change)


def files_in(value: Any) -> list[dict[str, Any]]:
    files: list[dict[str, Any]] = []
    map_files(value, files.append)
    return files


def with_names(value: Any) -> Any:
    """Return a part of an identity with each file's name in place of its entry."""
    return map_files(value, lambda file: file["name"])


def fingerprint(value: Any) -> str:
    """Return a digest of a part of an identity. Files count by their content, and an unknown content equals none."""

    def content(file: dict[str, Any]) -> Any:
        if file["sha256"] is None and file.get("published"):
            return [file["name"], file.get("commit")]
        return file["sha256"] or secrets.token_hex()

    return hashlib.sha256(json.dumps(map_files(value, content), sort_keys=True).encode()).hexdigest()[:16]
