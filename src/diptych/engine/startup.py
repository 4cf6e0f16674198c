"""From a model's name and the options to a step loop with the weights in place."""

import contextlib
import gc
import logging
import os
import time
from typing import Any, NamedTuple

import torch

from diptych.engine.hardware import choose_backend, choose_device
from diptych.engine.loop import StepLoop
from diptych.engine.memory import plan_memory
from diptych.kv.pool import PagePool
from diptych.layers.loading import check_tensors, load, randomise
from diptych.models import open_family
from diptych.options import Options
from diptych.runtime.model import Model, page_shape
from diptych.runtime.prefill import warm_up

log = logging.getLogger("diptych")


class Loaded(NamedTuple):
    model: Model
    loop: StepLoop
    settings: dict[str, Any]  # the options that shape a result, as really used
    load_seconds: float

    def free(self) -> None:
        """Give up the device's memory, even if a kept error or stream still refers to the model."""
        on_gpu = self.loop.pool.storage.is_cuda
        self.model.networks.to_empty(device="meta")
        self.loop.free()
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()


def start(name: str | os.PathLike[str] | None, options: Options) -> Loaded:
    """Whatever can be refused is refused before any weight is downloaded or read."""
    device = choose_device(options)
    checkpoint, build = open_family(name, options)
    model, backend, pages, spare = plan_memory(build, choose_backend(options, device), options, device)
    stored = None if options.load_format == "dummy" else checkpoint.tensors()
    if stored is not None:
        check_tensors(model.destinations(), {tensor.name: tensor.shape for tensor in stored})

    with contextlib.ExitStack() as stack:
        # Tensors made in a caller's inference mode could not be written by the loop's thread.
        for context in (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            stack.enter_context(context)
        on_failure = stack.enter_context(contextlib.ExitStack())
        on_failure.callback(model.networks.to_empty, device="meta")  # or the traceback would hold the weights
        began = time.perf_counter()
        model.networks.requires_grad_(False).to_empty(device=device)
        if stored is None:
            randomise(model.destinations(), model.random_weight, device)
        else:
            load(model.destinations(), stored, device)
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        pool = PagePool(page_shape(model, backend.dtype), pages, device)
        loop = StepLoop(model, pool, options, backend.graphs, spare)
        if backend.kernels.tuned and model.transformer is not None:
            warm_up(model.transformer, device)
        on_failure.pop_all()

    dtype = str(backend.dtype).removeprefix("torch.")
    precision = f"{dtype} with FP8 weights" if backend.fp8 else dtype
    log.info("Loaded %s in %.1f s: %s, %s, %s.", checkpoint.name, seconds, device, precision, backend.kernels)
    settings = {"model": checkpoint.name, "family": model.family, "device": str(device), "dtype": dtype}
    settings |= {"quantization": "fp8" if backend.fp8 else "none"}
    settings |= options.model_dump(include={"load_format", "revision", "hf_overrides"}, exclude_defaults=True)
    return Loaded(model, loop, settings, seconds)
