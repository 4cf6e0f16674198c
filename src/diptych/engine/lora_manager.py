"""From a request's `lora` to a program that runs with it."""

import functools
import os

import torch

from diptych.layers.build_config import BuildConfig
from diptych.layers.moe import MoE
from diptych.loader.lora_file import LoRAFile, version_of
from diptych.models.common.diffusion import given
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.capabilities import no_effect
from diptych.runtime.job import Job
from diptych.runtime.lora import LoRA
from diptych.runtime.model import Model, Program
from diptych.runtime.work import Steps

_KEPT = 4


def check_lora(model: Model, request: Request) -> None:
    if request.lora:
        LoRAFile(request.lora, model.weight_loaders())


class LoRAManager:
    """Reads adapters beside the loop, and keeps the last few on the host, since preparing one can take a second."""

    def __init__(self, model: Model, build_config: BuildConfig) -> None:
        self._model, self._build_config = model, build_config
        self._kept = functools.lru_cache(_KEPT)(lambda source, scale, version: self._read(source, scale))

    def around(self, program: Program, request: Request) -> Program:
        """The adapter's matrices are on the device only while the request runs."""
        adapter, scale, warnings = None, given(request.lora_scale, 1.0), list[str]()
        if source := request.lora:
            version = version_of(source)
            adapter, warnings = self._kept(source, scale, version) if version else self._read(source, scale)
        elif request.lora_scale is not None:
            warnings = [no_effect(["lora_scale"], "there is no lora")]

        def adapted(job: Job) -> Steps[Result]:
            job.lora = adapter and adapter.copy()
            result = yield from program(job)
            result.warnings.extend(warnings)
            result.settings.update({"lora": str(source), "lora_scale": scale} if adapter else {})
            return result

        return adapted

    def clear(self) -> None:
        self._kept.cache_clear()

    def _read(self, source: str | os.PathLike[str], scale: float) -> tuple[LoRA, list[str]]:
        model, build_config = self._model, self._build_config
        trees = [model.weight_loaders(), *model.view_weight_loaders()]
        file = LoRAFile(source, trees[0])
        with torch.inference_mode(False):
            changes = [
                own
                for name, change in file.changes(scale)
                for tree in trees
                if name in tree and (adapt := tree[name].shard_lora) and tree[name].load
                for own in adapt(change)
            ]
            adapter, warnings = LoRA(changes, model.networks, build_config.dtype), file.warnings
        if build_config.kernels.tuned and any(isinstance(module, MoE) for module in adapter.changes):
            warnings.append("The adapter changes experts, which then run one by one: several times slower.")
        if build_config.cuda_graphs and model.transformer and adapter.touches(model.transformer):
            warnings.append("With this adapter, writing runs without CUDA graphs: several times slower.")
        return adapter, warnings
