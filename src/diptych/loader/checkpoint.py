"""A model's files, in a folder or on the hub. Nothing in them is ever executed or unpickled."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from diptych.errors import CheckpointError, InputError
from diptych.loader.safetensors_file import (
    FORMAT,
    FORMAT_KEY,
    QUANTIZATION,
    SCALE_SUFFIX,
    StoredTensor,
    check_version,
    foreign_format,
    list_tensors,
)

BUILT_IN = "builtin"  # the name of the folder that ships in this package


class Checkpoint:
    """From the hub, the small files come first, and the weights only when they are asked for."""

    _parts: tuple[str, ...] = ("",)  # the folders that hold its weights

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(name), revision
        self._path = Path(__file__).parents[1] / "models" / name if name == BUILT_IN else Path(os.path.expanduser(name))
        self.is_local = self._path.is_dir()
        if self.is_local and revision is not None:
            raise InputError(f"revision is for models on the hub, but {self.name} is a folder.")
        if self._path.suffix == ".gguf":
            raise foreign_format(self.name, "GGUF")
        if not self.is_local and (self._path.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name)):
            raise CheckpointError(
                f"{self.name} is neither a folder nor a hub id. Name the folder that holds config.json or "
                "model_index.json, or an id such as tencent/HunyuanImage-3.0-Instruct."
            )

    @functools.cached_property
    def folder(self) -> Path:
        return self._path if self.is_local else self._download(["*.json", "system_prompt.py"], self._revision)

    def text(self, name: str) -> str:
        path = self.folder / name
        try:
            return path.read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            self._refuse_gguf(path.parent)
            raise CheckpointError(f"{path} is missing. Name a complete copy of the published folder.") from None
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"{path} cannot be read as UTF-8 text: {error}") from None

    def json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.text(name))
        except ValueError as error:
            raise CheckpointError(f"{self.folder / name} is not valid JSON ({error}); download it again.") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{self.folder / name} should hold a JSON object; download it again.")
        return content

    def quantization(self) -> str | None:
        """Return the value of the option `quantization` that `diptych quantize` stored the weights in, if any.

        Another tool's quantization is refused by name.
        """
        if any((self.folder / part / "hf_quant_config.json").exists() for part in ("", *self._parts)):
            raise foreign_format(self.name, "ModelOpt")
        found = None
        for name in (os.path.join(part, "config.json") for part in self._parts):
            if not (config := self.json(name).get("quantization_config")):
                continue
            method = config.get(FORMAT_KEY, "an unnamed format") if isinstance(config, dict) else config
            if method != FORMAT:
                raise foreign_format(self.folder / name, method)
            check_version(self.folder / name, config.get("version"))
            found = QUANTIZATION
        return found

    def tensors(self) -> list[StoredTensor]:
        return self._tensors_in("", "model")

    def _tensors_in(self, part: str, stem: str) -> list[StoredTensor]:
        """Every tensor of every shard that the index in the folder `part` names."""
        index, single_file = None, f"{stem}.safetensors"
        folder, index_file = self.folder / part, os.path.join(part, f"{single_file}.index.json")
        if (self.folder / index_file).exists():
            index = self.json(index_file).get("weight_map", {})
            shards = sorted(set(index.values()))
        elif not self.is_local or (folder / single_file).exists():
            shards = [single_file]
        else:
            self._refuse_gguf(folder)
            variant = min((path.name for path in folder.glob(f"{stem}.*.safetensors")), default=None)
            advice = f"rename {variant}, or save the model without a variant" if variant else "download the weights too"
            raise CheckpointError(f"{folder} has neither {single_file}.index.json nor {single_file}; {advice}.")
        if outside := [shard for shard in shards if Path(shard).name != shard]:
            raise CheckpointError(f"{index_file} names {outside[0]}, but shards must lie beside it.")
        if not self.is_local:  # a snapshot is named after its commit
            self._download([os.path.join(part, shard) for shard in shards], self.folder.name)

        found: dict[str, StoredTensor] = {}
        for tensor in (tensor for shard in shards for tensor in list_tensors(folder / shard)):
            if (first := found.setdefault(tensor.name, tensor)) is not tensor:
                raise CheckpointError(f"{tensor.name} is in both {first.path} and {tensor.path}; keep one.")
        scales = {name + SCALE_SUFFIX for name, tensor in found.items() if tensor.scale}
        if index is not None and (disputed := sorted((index.keys() - scales) ^ found.keys())):
            where = "missing from the shards" if disputed[0] in index else f"not listed in {index_file}"
            raise CheckpointError(f"The tensor {disputed[0]} is {where}. Use the unmodified files of one model.")
        return list(found.values())

    def _refuse_gguf(self, folder: Path) -> None:
        """For when a file is missing: GGUF may stand in its place. Of a hub's, only the name is known."""
        if any(folder.glob("*.gguf")) or (not self.is_local and "gguf" in self.name.lower()):
            raise foreign_format(self.name, "GGUF")

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        import huggingface_hub

        try:
            return Path(huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns))
        except Exception as error:  # the hub's client raises those of its HTTP library too
            reason = str(error).strip().partition("\n")[0]
            raise CheckpointError(
                f"{self.name} is no folder, and could not be fetched from the hub. Check the name, the network, "
                f"and `hf auth login` if it is gated. ({type(error).__name__}: {reason})"
            ) from error
