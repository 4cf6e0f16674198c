"""Loads the adapters that a request names, and wraps the request's program so that it runs with them."""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from diptych.errors import CheckpointError, InputError
from diptych.family import no_effect
from diptych.kernels.linear import LoRAWeights
from diptych.layers.build_config import BuildConfig
from diptych.loader.lora_file import LoRAFile
from diptych.loader.lora_sources import LoRASource, is_on_hub, open_lora
from diptych.loader.lora_updates import read_floats
from diptych.loader.stored import StoredWeight
from diptych.loader.weights import some
from diptych.request import Request, loras_of
from diptych.result import Result
from diptych.runtime.job import Job
from diptych.runtime.lora import LoadedLoRA
from diptych.runtime.model import Model, Program
from diptych.runtime.work import Steps

_CACHED_LORAS = 4
_FUSED_PROJECTIONS = 3  # the most that share a matrix, to whose rows each one's low-rank update is padded


def check_lora(model: Model, request: Request) -> None:
    """Raise if the request names a LoRA file that is unreadable or does not fit the model."""
    for source, _ in loras_of(request):
        LoRAFile(open_lora(source), model.weight_loaders(), model.family.tensor_names)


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
        self._updated: set[str] = set()  # the weights that are no longer those in `_stored`
        # By content, which all ranks see alike, so that they batch the same requests.
        self._loaded: weakref.WeakValueDictionary[Hashable, LoadedLoRA] = weakref.WeakValueDictionary()
        self._recent: deque[LoadedLoRA] = deque(maxlen=_CACHED_LORAS)  # keeps them in `_loaded` between requests
        self._lock = threading.Lock()

    def wrap(self, program: Program, request: Request) -> Program:
        """Return the program with the request's adapters applied. They move to the device for its first work."""
        named = loras_of(request)
        if not named:
            return program if request.lora_scale is None else functools.partial(_warn_of_scale, program)
        adapters = [(open_lora(source), scale) for source, scale in named]
        content = tuple((source.identity(), scale) for source, scale in adapters)
        with self._lock:
            lora = self._loaded[content] = self._loaded.get(content) or self._read(adapters, content)
            if lora in self._recent:
                self._recent.remove(lora)
            self._recent.append(lora)
        warnings = [warning for source, _ in adapters for warning in source.warnings] + lora.warnings

        def with_lora(job: Job) -> Steps[Result]:
            if outdated := lora.rescaled & self._updated:
                raise InputError(
                    f"A DoRA rescales the checkpoint's weights, but update_weights has replaced {min(outdated)}. "
                    "Start an engine from the new weights, or merge the adapter into the update."
                )
            job.lora = lora
            with lora.in_use():
                result = yield from program(job)
            result.warnings.extend(warnings)
            sources, scales = map(list, zip(*named, strict=True)) if len(named) > 1 else named[0]
            result.settings.update({"lora": sources, "lora_scale": scales})
            return result

        return with_lora

    def note_update(self, names: Iterable[str]) -> None:
        """Note that these weights have been replaced."""
        self._updated.update(names)

    def clear(self) -> None:
        self._recent.clear()

    def _read(self, adapters: Sequence[tuple[LoRASource, float]], content: Hashable) -> LoadedLoRA:
        """Read adapters and shard them for every layout of this rank. Return their sum."""
        model, build_config = self._model, self._build_config
        trees = [model.weight_loaders(), *model.view_weight_loaders()]
        files = [(LoRAFile(source, trees[0], model.family.tensor_names), scale) for source, scale in adapters]
        lora = LoadedLoRA(build_config.dtype, content)
        with torch.inference_mode(False):
            for file, scale in files:
                for name, update in file.updates(scale, functools.partial(self._base_weight, lora)):
                    lora.nbytes += len(trees) * _most_values(update) * build_config.dtype.itemsize
                    for loader in (tree[name] for tree in trees if name in tree):
                        for shard in loader.shard_lora(update) if loader.shard_lora else ():
                            lora.add(*shard)
        if skipped := [key for file, _ in files for key in file.skipped]:
            lora.warnings.append(f"No network reads these tensors of the LoRA, which are skipped: {some(skipped)}.")
        if build_config.kernels.tuned and lora.has_experts:
            lora.warnings.append("This LoRA targets experts, which then run one by one: several times slower.")
        if build_config.cuda_graphs and model.ar_model and lora.applies_to(model.ar_model):
            lora.warnings.append("With this LoRA, decoding runs without CUDA graphs: several times slower.")
        return lora

    def _base_weight(self, lora: LoadedLoRA, name: str) -> Tensor:
        """Read a weight again, since this rank may hold only a shard of it, or hold it quantized."""
        if name not in self._stored:
            raise InputError(f"A DoRA rescales the checkpoint's weights, but no file was loaded for {name}.")
        lora.rescaled.add(name)
        try:
            return read_floats(self._stored[name])
        except CheckpointError as error:
            raise CheckpointError(
                f"A DoRA rescales the weights in {self._stored[name].path.name}, which has been changed or deleted "
                "since the model was loaded. Restart the engine to use this adapter."
            ) from error


def _most_values(update: LoRAWeights) -> int:
    return update.up.numel() if update.down is None else update.down.numel() + _FUSED_PROJECTIONS * update.up.numel()


def _warn_of_scale(program: Program, job: Job) -> Steps[Result]:
    result = yield from program(job)
    result.warnings.append(no_effect(["lora_scale"], "there is no lora"))
    return result
