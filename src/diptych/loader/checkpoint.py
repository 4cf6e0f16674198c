"""A model's files, in a folder or on the hub. Nothing in them is ever executed or unpickled."""

import functools
import itertools
import json
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from diptych.errors import CheckpointError, InputError
from diptych.loader.formats import Declared, read_declaration, recognize_weights
from diptych.loader.formats.layer import unsupported
from diptych.loader.hub import download_snapshot, fetch_header
from diptych.loader.safetensors_file import Header, parse_header, read_header
from diptych.loader.stored import StoredTensor, StoredWeight
from diptych.loader.tokenizer_files import has_tokenizer
from diptych.loader.weight_file import SUFFIXES, Parts, WeightFile, assign_parts
from diptych.utils.tensor_names import TensorNames

BUILT_IN = "builtin"  # the name of the folder that ships in this package
INDEX = "model_index.json"  # which a checkpoint in diffusers' layout has

Preset = TypeVar("Preset")


class Checkpoint:
    """A model's folder or hub repository. From the hub, the small files come first, and weights only when needed.

    A family that takes single files sets `parts` and `part_of`, and calls `replace_parts`.
    """

    denoiser_part = "transformer"  # the part whose single file a record names as the denoiser
    _folders: tuple[str, ...] = ("",)  # those that hold its weights
    tensor_names = TensorNames()  # its family's, once that is known
    tokenizer: Path | None = None  # a folder or a GGUF file that replaces its own tokenizer
    is_offline = False  # whether `offline_preset` has found that nothing of it is needed from the hub

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None, headers_only: bool = False) -> None:
        """With `headers_only`, no shard is downloaded: the weights can be checked, but not read."""
        self.name, self._revision, self._headers_only = os.fspath(name), revision, headers_only
        self._path = Path(__file__).parents[1] / "models" / name if name == BUILT_IN else Path(os.path.expanduser(name))
        self.is_local = self._path.is_dir()
        self.parts: Sequence[str] = ("model",)
        self.part_of: Callable[[str], str] = lambda name: "model"
        self.replaced: Parts = {}  # the weights of the single files
        self.read_parts: Callable[[WeightFile], Parts] = lambda file: {}
        if self.is_local and revision is not None:
            raise InputError(f"revision is for models on the hub, but {self.name} is a folder.")
        if not self.is_local and (self._path.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name)):
            raise CheckpointError(
                f"{self.name} is neither a folder nor a hub id. Name the folder that holds config.json or "
                "model_index.json, or an id such as tencent/HunyuanImage-3.0-Instruct."
            )

    @functools.cached_property
    def folder(self) -> Path:
        if self.is_local:
            return self._path
        try:
            return download_snapshot(self.name, ["*.json"], self._revision)
        except CheckpointError as error:
            if not self._path.parent.is_dir():
                raise
            raise CheckpointError(
                f"{self.name} does not exist: {self._path.parent}/ has no such folder. Check the path. "
                f"It was also tried as a hub id: {error}"
            ) from error

    def replace_parts(self, files: Sequence[WeightFile], read: Callable[[WeightFile], Parts]) -> None:
        """Take parts from single files. `read` is the family's reader of them, which updates of weights use too."""
        self.read_parts, self.replaced = read, assign_parts(files, read)

    def usual_name(self, name: str) -> str | None:
        """Return the name under which a tensor is loaded, or None if it is skipped, as a tied copy is."""
        return name

    def offline_preset(self, presets: Mapping[str, Preset], files: Sequence[WeightFile]) -> Preset | None:
        """Return this model's preset if the user's files hold everything else, so that the hub is never asked.

        Call it once `replaced` is set.
        """
        if self.is_local or self._revision is not None or self.name not in presets or not self._is_all_replaced():
            return None
        self.tokenizer = self.tokenizer or next((file.path for file in files if has_tokenizer(file.metadata)), None)
        if self.tokenizer is None:
            try:
                _ = self.folder
            except CheckpointError as error:
                raise CheckpointError(
                    f"The files hold all of {self.name} but its tokenizer. To work offline, name a folder with that "
                    f"as tokenizer (--tokenizer). {error}"
                ) from error
            return None
        self.is_offline = True
        return presets[self.name]

    def _is_all_replaced(self) -> bool:
        return self.replaced.keys() >= set(self.parts)

    def fetch(self, name: str) -> Path:
        """Download a small file that is no JSON, if the model has it. Return the path at which it then is."""
        if not self.is_local:
            download_snapshot(self.name, [name], self.folder.name)
        return self.folder / name

    def text(self, name: str) -> str:
        """Return one of its text files."""
        path = self.folder / name
        try:
            return path.read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            if not self.is_local and name != "config.json":
                raise CheckpointError(
                    f"{self.name} has no {name} in the cache. If HF_HUB_OFFLINE is set, run once without it."
                ) from None
            advice = self._advice_on_single_files(path.parent) if name == "config.json" else None
            also = f", or {advice}" if advice else ""
            raise CheckpointError(f"{path} is missing. Name a complete copy of the published folder{also}.") from None
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"{path} cannot be read as UTF-8 text: {error}") from None

    def json(self, name: str) -> dict[str, Any]:
        """Return the object in one of its JSON files."""
        try:
            content = json.loads(self.text(name))
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.folder / name} is not valid JSON ({error}); download it again.") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{self.folder / name} should hold a JSON object; download it again.")
        return content

    def declared_quantization(self) -> Declared | None:
        """Return what the configs say about the weights' quantization. A format that we cannot load is refused."""
        if self.is_offline:
            return None
        declared = [self._declared_in(folder) for folder in self._folders if folder not in self.replaced]
        return next(filter(None, declared), None)

    def weights(self) -> list[StoredWeight]:
        """Return every weight by its usual name. Those of replaced parts come from the files, and are not fetched."""
        found = itertools.chain(*self.replaced.values(), self._own_weights())
        return [replace(weight, may_be_zero=self.tensor_names.may_be_zero(weight.name)) for weight in found]

    def _own_weights(self) -> list[StoredWeight]:
        if self._is_all_replaced():
            return []
        return self.weights_in("", "model", lambda name: self.part_of(name) not in self.replaced)

    def _declared_in(self, folder: str) -> Declared | None:
        if (path := self.folder / folder / "quantization_map.json").exists():
            raise unsupported(path.parent, "quanto")
        name = os.path.join(folder, "config.json")
        if (self.folder / name).exists() and (config := self.json(name).get("quantization_config")):
            return read_declaration(config, self.folder / name)
        for name in (os.path.join(folder, "hf_quant_config.json"), "hf_quant_config.json"):
            if (self.folder / name).exists():
                return read_declaration({"quant_method": "modelopt", **self.json(name)}, self.folder / name)
        return None

    def weights_in(self, folder: str, stem: str, wanted: Callable[[str], bool] = bool) -> list[StoredWeight]:
        """Return the `wanted` weights in one folder. Only the shards that hold them are fetched or opened."""
        index, single_file = None, f"{stem}.safetensors"
        path, index_file = self.folder / folder, os.path.join(folder, f"{single_file}.index.json")
        if (self.folder / index_file).exists():
            index = {name: shard for name, shard in self._weight_map(index_file).items() if wanted(name)}
            shards = sorted(set(index.values()))
        elif not self.is_local or (path / single_file).exists():
            shards = [single_file]
        else:
            raise self._no_weights(path, stem)
        names = [posixpath.join(folder, shard) for shard in shards]
        if not self.is_local and not self._headers_only:
            download_snapshot(self.name, names, self.folder.name)

        headers, seen = [], dict[str, StoredTensor]()
        for header in map(self._header, names):
            tensors = {name: tensor for name, tensor in header.tensors.items() if wanted(name)}
            if twice := min(tensors.keys() & seen.keys(), default=None):
                raise CheckpointError(f"{twice} is in both {seen[twice].path} and {tensors[twice].path}; keep one.")
            seen |= tensors
            headers.append(header._replace(tensors=tensors))
        weights = recognize_weights(headers, self._declared_in(folder))
        if index is not None:
            unlisted = {weight.tensors["values"].name for weight in weights} - index.keys()
            absent = index.keys() - seen.keys()
            if absent or unlisted:
                problem = "missing from the shards" if absent else f"not listed in {index_file}"
                name = min(absent or unlisted)
                raise CheckpointError(f"The tensor {name} is {problem}. Use the unmodified files of one model.")
        return weights

    def _weight_map(self, index_file: str) -> dict[str, str]:
        """Return the name of each tensor's shard."""
        shards = self.json(index_file).get("weight_map")
        if not isinstance(shards, dict):
            raise CheckpointError(f"{self.folder / index_file} has no weight_map; download it again.")
        for shard in shards.values():
            if not (isinstance(shard, str) and shard.isprintable() and len(shard) < 256 and Path(shard).name == shard):
                raise CheckpointError(f"{index_file} names {shard!r:.80}, but shards must be files that lie beside it.")
        return shards

    def _header(self, name: str) -> Header:
        path = self.folder / name
        if self.is_local or not self._headers_only or path.exists():
            return read_header(path)
        return parse_header(fetch_header(self.name, name, self.folder.name), path, 0)

    def _no_weights(self, folder: Path, stem: str) -> CheckpointError:
        """Return the error for a folder that has a config, but not the weights that belong with it."""
        advice = "download the weights too"
        if variant := min((path.name for path in folder.glob(f"{stem}.*.safetensors")), default=None):
            advice = f"rename {variant}, or save the model without a variant"
        elif self.replaced:
            lacking = ", ".join(part for part in self.parts if part not in self.replaced)
            advice += f", or also name files for these parts: {lacking}"
        else:
            advice = self._advice_on_single_files(folder) or advice
        return CheckpointError(f"{folder} has neither {stem}.safetensors.index.json nor {stem}.safetensors; {advice}.")

    def _advice_on_single_files(self, folder: Path) -> str | None:
        """Return what to do with a folder or a repository that seems to hold single files instead of a checkpoint."""
        if not self.is_local:
            example = f"{self.name}/<file>"
        elif files := [path for path in folder.glob("*") if path.suffix in SUFFIXES]:
            example = str(min(files))
        else:
            return None
        return f"for GGUF or ComfyUI files, name the published model as the model and add --weights {example}"


class DiffusersCheckpoint(Checkpoint):
    """A checkpoint in diffusers' layout, with a folder for each part. Its weights are named `part.name`.

    Libraries have saved some names in several forms. `rename` returns the usual one, or None for a tied copy.

    `separable` is the prefix of tensors that a single file may lack, as a GGUF text encoder does its vision tower.
    They then come from the part's own folder.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        parts: tuple[str, ...],
        rename: Callable[[str], str | None],
        separable: str | None = None,
    ) -> None:
        vars(self).update(vars(checkpoint))
        self.parts = self._folders = parts
        self._rename, self._separable = rename, separable

    def usual_name(self, name: str) -> str | None:
        return self._rename(name)

    def configs(self) -> dict[str, Mapping[str, object]]:
        """Return each part's config, and the scheduler's."""
        found = {part: self.json(f"{part}/config.json") for part in self.parts}
        return found | {"scheduler": self.json("scheduler/scheduler_config.json")}

    def _own_weights(self) -> list[StoredWeight]:
        found: dict[str, StoredWeight] = {}
        for part in self.parts:
            if part in self.replaced and not self._file_lacks_separable(part):
                continue
            stem = "diffusion_pytorch_model" if part in ("transformer", "vae") else "model"
            for weight in self.weights_in(part, stem, functools.partial(self._is_own, part)):
                if (name := self._rename(f"{part}.{weight.name}")) is None:
                    continue
                if name in found and found[name].shape != weight.shape:
                    raise CheckpointError(f"{weight.path} holds {name} twice, in two shapes; download it again.")
                found.setdefault(name, weight.renamed(name))
        return list(found.values())

    def _is_all_replaced(self) -> bool:
        return super()._is_all_replaced() and not any(map(self._file_lacks_separable, self.parts))

    def _file_lacks_separable(self, part: str) -> bool:
        if self._separable is None or not self._separable.startswith(f"{part}."):
            return False
        return not any(weight.name.startswith(self._separable) for weight in self.replaced[part])

    def _is_own(self, part: str, name: str) -> bool:
        """Return whether a tensor in a part's folder is needed. Of a replaced part, only the separable ones are."""
        return part not in self.replaced or (self._rename(f"{part}.{name}") or "").startswith(self._separable or "")
