"""Loads the LoRA that a request names, and wraps the request's program so that it runs with it."""

import functools
import os

import torch

from diptych.layers.build_config import BuildConfig
from diptych.layers.moe import MoE
from diptych.loader.lora_file import LoRAFile, version_of
from diptych.request import Request, loras_of
from diptych.result import Result
from diptych.runtime.capabilities import no_effect
from diptych.runtime.job import Job
from diptych.runtime.lora import LoRA
from diptych.runtime.model import Model, Program
from diptych.runtime.work import Steps

_CACHED_LORAS = 4


def check_lora(model: Model, request: Request) -> None:
    """Raise if the request names a LoRA file that is unreadable or does not fit the model."""
    if request.lora:
        LoRAFile(request.lora, model.weight_loaders())


def loras_for_workers(request: Request) -> str | tuple[str, ...]:
    """Return the request's `lora` with absolute paths, since workers stay in the directory that they started in."""
    paths = tuple(os.path.abspath(os.path.expanduser(source)) for source, _ in loras_of(request))
    return paths if isinstance(request.lora, tuple) else paths[0]


class LoRAManager:
    """Reads LoRAs outside the step loop, and caches the last few on the host, since reading one can take a second."""

    def __init__(self, model: Model, build_config: BuildConfig) -> None:
        self._model = model
        self._build_config = build_config
        # `version` is only part of the key, so that a file that has changed is read again.
        self._read_cached = functools.lru_cache(_CACHED_LORAS)(lambda source, scale, version: self._read(source, scale))

    def wrap(self, program: Program, request: Request) -> Program:
        """Return the program with the request's LoRA applied. Its matrices are on the device only while that runs."""
        source = request.lora
        scale = 1.0 if request.lora_scale is None else request.lora_scale
        lora: LoRA | None = None
        warnings: list[str] = []
        if source:
            version = version_of(source)
            lora, warnings = self._read_cached(source, scale, version) if version else self._read(source, scale)
        elif request.lora_scale is not None:
            warnings = [no_effect(["lora_scale"], "there is no lora")]

        def with_lora(job: Job) -> Steps[Result]:
            job.lora = lora.copy() if lora else None
            result = yield from program(job)
            result.warnings.extend(warnings)
            if lora:
                result.settings.update({"lora": str(source), "lora_scale": scale})
            return result

        return with_lora

    def clear(self) -> None:
        self._read_cached.cache_clear()

    def _read(self, source: str | os.PathLike[str], scale: float) -> tuple[LoRA, list[str]]:
        """Read a LoRA file and shard it for every layout of this rank. Return it with any warnings."""
        model, build_config = self._model, self._build_config
        trees = [model.weight_loaders(), *model.view_weight_loaders()]
        file = LoRAFile(source, trees[0])
        with torch.inference_mode(False):
            shards = [
                shard
                for name, delta in file.updates(scale)
                for tree in trees
                if name in tree and (shard_lora := tree[name].shard_lora) and tree[name].load
                for shard in shard_lora(delta)
            ]
            lora = LoRA(shards, model.networks, build_config.dtype)
        warnings = file.warnings
        if build_config.kernels.tuned and any(isinstance(module, MoE) for module in lora.weights):
            warnings.append("This LoRA targets experts, which then run one by one: several times slower.")
        if build_config.cuda_graphs and model.ar_model and lora.applies_to(model.ar_model):
            warnings.append("With this LoRA, decoding runs without CUDA graphs: several times slower.")
        return lora, warnings
