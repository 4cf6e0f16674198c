"""Loads the adapters that a request names, and wraps the request's program so that it runs with them."""

import functools
import os
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from diptych.errors import InputError
from diptych.kernels.lora import LoRAWeights
from diptych.layers.build_config import BuildConfig
from diptych.loader.lora_file import LoRAFile
from diptych.loader.lora_sources import find_lora, is_on_hub, version_of
from diptych.loader.lora_updates import read_floats
from diptych.loader.stored import StoredWeight
from diptych.request import Request, loras_of
from diptych.result import Result
from diptych.runtime.capabilities import no_effect
from diptych.runtime.job import Job
from diptych.runtime.lora import LoRA
from diptych.runtime.model import Model, Program
from diptych.runtime.work import Steps

_CACHED_LORAS = 4
_FUSED_PROJECTIONS = 3  # the most that share a matrix, to whose rows each one's low-rank update is padded


def check_lora(model: Model, request: Request) -> None:
    """Raise if the request names a LoRA file that is unreadable or does not fit the model."""
    for source, _ in loras_of(request):
        LoRAFile(find_lora(source), model.weight_loaders())


def loras_for_workers(request: Request) -> str | tuple[str, ...]:
    """Return the request's `lora` with absolute paths, since workers stay in the directory that they started in."""
    names = [
        source if is_on_hub(source) else os.path.abspath(os.path.expanduser(source)) for source, _ in loras_of(request)
    ]
    return tuple(names) if isinstance(request.lora, tuple) else names[0]


class LoRAManager:
    """Reads adapters outside the step loop, and caches the last few on the host, since reading can take a second."""

    def __init__(self, model: Model, build_config: BuildConfig, stored: Iterable[StoredWeight] = ()) -> None:
        self._model, self._build_config = model, build_config
        self._stored = {weight.name: weight for weight in stored}
        # `versions` is only part of the key, so that a file that has changed is read again.
        self._read_cached = functools.lru_cache(_CACHED_LORAS)(lambda adapters, versions: self._read(adapters))
        # By content, which all ranks see alike. They may disagree on versions, but must batch the same requests.
        self._loaded: weakref.WeakValueDictionary[Hashable, LoRA] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def wrap(self, program: Program, request: Request) -> Program:
        """Return the program with the request's adapters applied. They move to the device for its first work."""
        named = loras_of(request)
        if not named:
            return program if request.lora_scale is None else functools.partial(_warn_of_scale, program)
        adapters = tuple((find_lora(source), scale) for source, scale in named)
        versions = tuple(version_of(path) for path, _ in adapters)
        with self._lock:
            lora, warnings = self._read_cached(adapters, versions) if all(versions) else self._read(adapters)

        def with_lora(job: Job) -> Steps[Result]:
            job.lora = lora
            with lora.in_use():
                result = yield from program(job)
            result.warnings.extend(warnings)
            sources, scales = map(list, zip(*named, strict=True)) if len(named) > 1 else named[0]
            result.settings.update({"lora": sources, "lora_scale": scales})
            return result

        return with_lora

    def clear(self) -> None:
        self._read_cached.cache_clear()

    def _read(self, adapters: Sequence[tuple[Path, float]]) -> tuple[LoRA, list[str]]:
        """Read adapters and shard them for every layout of this rank. Return their sum, and any warnings."""
        model, build_config = self._model, self._build_config
        trees = [model.weight_loaders(), *model.view_weight_loaders()]
        files = [(LoRAFile(path, trees[0]), scale) for path, scale in adapters]
        content = tuple((file.digest(), scale) for file, scale in files)
        if (lora := self._loaded.get(content)) is None:
            lora = LoRA(model.networks, build_config.dtype)
            with torch.inference_mode(False):
                for file, scale in files:
                    for name, update in file.updates(scale, self._base_weight):
                        lora.nbytes += len(trees) * _most_values(update) * build_config.dtype.itemsize
                        for loader in (tree[name] for tree in trees if name in tree):
                            for shard in loader.shard_lora(update) if loader.shard_lora and loader.load else ():
                                lora.add(*shard)
            self._loaded[content] = lora
        warnings = [warning for file, _ in files for warning in file.warnings]
        if build_config.kernels.tuned and lora.has_experts:
            warnings.append("This LoRA targets experts, which then run one by one: several times slower.")
        if build_config.cuda_graphs and model.ar_model and lora.applies_to(model.ar_model):
            warnings.append("With this LoRA, decoding runs without CUDA graphs: several times slower.")
        return lora, warnings

    def _base_weight(self, name: str) -> Tensor:
        if name not in self._stored:
            raise InputError("A DoRA rescales the checkpoint's weights, but load_format='dummy' reads none.")
        return read_floats(self._stored[name])


def _most_values(update: LoRAWeights) -> int:
    return update.up.numel() if update.down is None else update.down.numel() + _FUSED_PROJECTIONS * update.up.numel()


def _warn_of_scale(program: Program, job: Job) -> Steps[Result]:
    result = yield from program(job)
    result.warnings.append(no_effect(["lora_scale"], "there is no lora"))
    return result
