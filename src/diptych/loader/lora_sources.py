"""Finds an adapter's file, on disk or on the hub, and the PEFT settings that belong to it."""

import json
import os
import posixpath
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

from diptych.errors import CheckpointError, InputError
from diptych.loader.hub import download_file, download_snapshot
from diptych.loader.safetensors_file import Header, read_header
from diptych.utils.checksums import checksum

PEFT_FILE, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_FILES = (PEFT_FILE, "pytorch_lora_weights.safetensors")
_METADATA = "lora_adapter_metadata"  # where diffusers keeps PEFT's settings
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:(?<!\.safetensors)|/(.+\.safetensors))")


def is_on_hub(source: str) -> bool:
    """Return whether `source` is owner/repo or owner/repo/file. It is a path if its first part is a local folder."""
    return bool(_ON_HUB.fullmatch(source)) and not os.path.lexists(source.partition("/")[0])


def find_lora(source: str) -> Path:
    """Return an adapter's file, given that file, its folder or its name on the hub."""
    path = _download(source) if is_on_hub(source) else Path(os.path.expanduser(source))
    if path.is_file():
        return path
    if not path.is_dir():
        raise InputError(
            f"The LoRA {path} does not exist: no such file or folder. Name a .safetensors file or its folder."
        )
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
        if file:
            path = download_file(repository, file, None)
            commit = path.parents[file.count("/")].name
            download_snapshot(repository, [posixpath.join(posixpath.dirname(file), PEFT_CONFIG)], commit)
            return path
        folder = download_snapshot(repository, [*_FILES, PEFT_CONFIG], None)
        if not any((folder / name).exists() for name in _FILES):
            download_snapshot(repository, ["*.safetensors"], folder.name)
    except CheckpointError as error:
        raise InputError(f"The LoRA {error}") from None
    return folder


class LoRASource(NamedTuple):
    """An adapter's file with its header and its PEFT settings, as they were at one moment."""

    path: Path
    header: Header
    config: dict[str, Any]
    warnings: list[str]

    def identity(self) -> Hashable:
        """Return a value that depends on the adapter's content alone."""
        stamp = next((tensor.stamp for tensor in self.header.tensors.values()), None)
        if (digest := checksum(self.path, stamp)) is None:
            raise InputError(f"The LoRA {self.path} was changed or deleted while it was being loaded; try again.")
        return digest, repr(self.config)


def open_lora(source: str) -> LoRASource:
    """Find an adapter, and read its header and its settings."""
    path, warnings = find_lora(source), []
    beside = path.with_name(PEFT_CONFIG)
    try:
        header = read_header(path)
        text = header.metadata.get(_METADATA)
        if _uses_config_beside(path, header):
            text = beside.read_text(encoding="utf-8-sig")
        elif text is None and beside.exists():
            if _might_be_scaled_by(beside, header):
                raise InputError(
                    f"{path} is a PEFT adapter, whose strength is in its {PEFT_CONFIG}, but its folder holds several "
                    "LoRAs and one such file. Move the adapter and its own config to a folder of their own."
                )
            warnings.append(
                f"The {PEFT_CONFIG} beside {path.name} is not used, because their folder holds several LoRAs. If it "
                "belongs to that one, move the two to a folder of their own."
            )
        return LoRASource(path, header, dict(json.loads(text or "{}").items()), warnings)
    except CheckpointError as error:
        if path.suffix.lower() == ".gguf":
            raise InputError(
                f"{path} is a GGUF file, but a LoRA must be in safetensors. If it holds a network's own weights, "
                "pass it as weights (--weights)."
            ) from None
        raise InputError(f"The LoRA is damaged or not in safetensors. {error}") from None
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"The settings of the LoRA {path} are damaged ({error}); download them again.") from None


def _might_be_scaled_by(config_file: Path, header: Header) -> bool:
    """Return whether PEFT wrote the adapter, and using the config would change the adapter's strength."""
    if not all(key.startswith("base_model.") and not key.endswith(".alpha") for key in header.tensors):
        return False
    config = json.loads(config_file.read_text(encoding="utf-8-sig"))
    alpha = config.get("lora_alpha", config.get("alpha"))
    return bool(alpha not in (None, config.get("r")) or config.get("use_rslora") or config.get("alpha_pattern"))


def lora_files(path: Path) -> list[Path]:
    """Return the files that decide an adapter: its weights, and then PEFT's config if that is used."""
    return [path, path.with_name(PEFT_CONFIG)] if _uses_config_beside(path, read_header(path)) else [path]


def _uses_config_beside(path: Path, header: Header) -> bool:
    """`adapter_config.json` belongs to the file with PEFT's usual name, or else to the only one in its folder."""
    if not path.with_name(PEFT_CONFIG).exists():
        return False
    is_alone = list(path.parent.glob("*.safetensors")) == [path]
    return path.name == PEFT_FILE or (_METADATA not in header.metadata and is_alone)
