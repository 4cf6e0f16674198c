"""Finds an adapter's file, on disk or on the hub, and the PEFT settings that belong to it."""

import json
import os
import re
import time
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from diptych.errors import CheckpointError, InputError
from diptych.loader.hub import download_file, download_snapshot

_FILES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
_CONFIG = "adapter_config.json"
_COARSEST_CLOCK = 2  # seconds: the resolution of the coarsest file system's timestamps
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:(?<!\.safetensors)|/(.+\.safetensors))")


def is_on_hub(source: str) -> bool:
    """Return whether `source` is owner/repo or owner/repo/file. It is a path if its first part is a local folder."""
    return bool(_ON_HUB.fullmatch(source)) and not os.path.exists(source.partition("/")[0])


def find_lora(source: str) -> Path:
    """Return an adapter's file, given that file, its folder or its name on the hub."""
    path = _download(source) if is_on_hub(source) else Path(os.path.expanduser(source))
    if not path.is_dir():
        if not path.is_file():
            raise InputError(f"The LoRA {path} does not exist; name a .safetensors file or its folder.")
        return path
    found = [path / name for name in _FILES if (path / name).exists()] or sorted(path.glob("*.safetensors"))
    if len(found) != 1:
        raise InputError(
            f"{source} has {len(found)} .safetensors files; name the LoRA's file. Pickles are never loaded."
        )
    return found[0]


def _download(source: str) -> Path:
    """Fetch an adapter with its settings. A repository's other safetensors files are fetched only if they must be."""
    found = _ON_HUB.fullmatch(source)
    assert found
    repository, file = found.groups()
    try:
        folder = download_snapshot(
            repository, [str(Path(file).with_name(_CONFIG))] if file else [*_FILES, _CONFIG], None
        )
        if file:
            return download_file(repository, file, folder.name)
        if not any((folder / name).exists() for name in _FILES):
            download_snapshot(repository, ["*.safetensors"], folder.name)
    except CheckpointError as error:
        raise InputError(f"The LoRA {error}") from None
    return folder


def version_of(path: Path) -> Hashable:
    """Return a value that changes whenever the LoRA's files do.

    It is None if they are so new that another change could get the same time.
    """
    files = [path, *path.parent.glob(_CONFIG)]
    try:
        stats = [file.stat() for file in files]
    except OSError:
        return None
    if time.time() - max(stat.st_ctime for stat in stats) < _COARSEST_CLOCK:
        return None
    return _is_alone(path), *((stat.st_dev, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)


def _is_alone(path: Path) -> bool:
    return list(path.parent.glob("*.safetensors")) == [path]


def read_config(path: Path, metadata: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """Return the LoRA's PEFT settings, and any warnings.

    `adapter_config.json` belongs to the file with PEFT's usual name, or else to the only one in its folder.
    """
    text, beside, warnings = metadata.get("lora_adapter_metadata"), path.with_name(_CONFIG), []
    if beside.exists():
        if path.name == _FILES[0] or (text is None and _is_alone(path)):
            text = beside.read_text(encoding="utf-8-sig")
        elif text is None:
            warnings.append(
                f"{beside} is not used, because its folder holds several LoRAs. If it belongs to {path.name}, "
                "move the two to a folder of their own."
            )
    return dict(json.loads(text or "{}").items()), warnings
