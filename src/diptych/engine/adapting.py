"""From a request's `lora` to a program that runs with it."""

import functools
import os

import torch

from diptych.layers.adapter import Adapter
from diptych.layers.backend import Backend
from diptych.layers.experts import Experts
from diptych.models.lora import LoraFile, version_of
from diptych.models.painting import given, no_effect
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.job import Job
from diptych.runtime.model import Model, Program
from diptych.runtime.work import Steps

_KEPT = 4


def check_adapter(model: Model, request: Request) -> None:
    if request.lora:
        LoraFile(request.lora, model.destinations())


class Adapters:
    """Reads adapters beside the loop, and keeps the last few on the host, since preparing one can take a second."""

    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self._backend = model, backend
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
            job.adapter = adapter and adapter.copy()
            result = yield from program(job)
            result.warnings.extend(warnings)
            result.settings.update({"lora": str(source), "lora_scale": scale} if adapter else {})
            return result

        return adapted

    def clear(self) -> None:
        self._kept.cache_clear()

    def _read(self, source: str | os.PathLike[str], scale: float) -> tuple[Adapter, list[str]]:
        model, backend = self._model, self._backend
        trees = [model.destinations(), *model.view_destinations()]
        file = LoraFile(source, trees[0])
        with torch.inference_mode(False):
            changes = [
                own
                for name, change in file.changes(scale)
                for tree in trees
                if name in tree and (adapt := tree[name].adapt) and tree[name].write
                for own in adapt(change)
            ]
            adapter, warnings = Adapter(changes, model.networks, backend.dtype), file.warnings
        if backend.kernels.tuned and any(isinstance(module, Experts) for module in adapter.changes):
            warnings.append("The adapter changes experts, which then run one by one: several times slower.")
        if backend.graphs and model.transformer and adapter.touches(model.transformer):
            warnings.append("With this adapter, writing runs without CUDA graphs: several times slower.")
        return adapter, warnings
