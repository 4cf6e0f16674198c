"""From a request's `lora` to a program that runs with it."""

import torch

from diptych.layers.adapter import Adapter
from diptych.layers.backend import Backend
from diptych.layers.experts import Experts
from diptych.models.lora import LoraFile
from diptych.models.painting import given, no_effect
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.job import Job
from diptych.runtime.model import Model, Program
from diptych.runtime.work import Steps


def check_adapter(model: Model, request: Request) -> None:
    if request.lora:
        LoraFile(request.lora, model.destinations())


def with_adapter(program: Program, model: Model, backend: Backend, request: Request) -> Program:
    """The file is read here, beside the loop. Its matrices are on the device only while the request runs."""
    adapter, scale, warnings = None, given(request.lora_scale, 1.0), list[str]()
    if request.lora:
        trees = [model.destinations(), *model.view_destinations()]
        file = LoraFile(request.lora, trees[0])
        warnings += file.warnings
        with torch.inference_mode(False):
            changes = [
                own
                for name, change in file.changes(scale)
                for tree in trees
                if name in tree and (adapt := tree[name].adapt) and tree[name].write
                for own in adapt(change)
            ]
            adapter = Adapter(changes, model.networks, backend.dtype)
        if backend.kernels.tuned and any(isinstance(module, Experts) for module in adapter.changes):
            warnings.append("The adapter changes experts, which then run one by one: several times slower.")
        if backend.graphs and model.transformer and adapter.touches(model.transformer):
            warnings.append("With this adapter, writing runs without CUDA graphs: several times slower.")
    elif request.lora_scale is not None:
        warnings.append(no_effect(["lora_scale"], "there is no lora"))

    def adapted(job: Job) -> Steps[Result]:
        job.adapter = adapter
        result = yield from program(job)
        result.warnings.extend(warnings)
        result.settings.update({"lora": str(request.lora), "lora_scale": scale} if adapter else {})
        return result

    return adapted
