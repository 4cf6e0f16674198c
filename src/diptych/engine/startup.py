"""From a model's files and the options to a step loop with the weights in place."""

import contextlib
import dataclasses
import functools
import gc
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from diptych.engine import memory
from diptych.engine.adapting import Adapters
from diptych.engine.ferry import Ferry, Parcel
from diptych.engine.hardware import Machine, choose_backend, choose_device
from diptych.engine.loop import StepLoop
from diptych.kv.pool import PagePool
from diptych.layers.backend import Backend
from diptych.layers.loading import check_tensors, load, randomise
from diptych.layers.residence import Residence
from diptych.layers.shards import StoredTensor
from diptych.models.checkpoint import Checkpoint
from diptych.options import LOSSY, Options, Phase
from diptych.parallel.connectors import CONNECTORS
from diptych.parallel.world import World
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.handoff import Halves
from diptych.runtime.job import Job
from diptych.runtime.model import Model, Program, page_shape
from diptych.runtime.prefill import warm_up
from diptych.runtime.work import Steps

log = logging.getLogger("diptych")


class Loaded(NamedTuple):
    model: Model
    loop: StepLoop
    settings: dict[str, Any]  # the options that shape a result, as really used
    load_seconds: float
    planned_bytes: int
    adapters: Adapters
    ferry: Ferry | None = None  # if these ranks run only one phase

    def prepare(self, request: Request, warnings: Sequence[str] = (), parcels: Sequence[Parcel] = ()) -> Program:
        """`warnings` are those that the request has already caused, and `parcels` its AR stage's."""
        model, program, settings = self.model, self.model.program(request), self.settings
        if self.ferry is not None:
            assert isinstance(program, Halves)
            half = functools.partial(self.ferry.receive, program, parcels)
            program = half if parcels else functools.partial(self.ferry.send, program)

        program = self.adapters.around(program, request)

        def with_engine_settings(job: Job) -> Steps[Result]:
            result = yield from program(job)
            result.settings.update(settings)
            result.warnings[:0] = warnings
            halved = result.images and settings.get("cfg_parallel_size") == 2
            if halved and not model.guides(result.settings["guidance_scale"]):
                result.warnings.append(
                    "Without guidance, cfg_parallel_size=2 leaves half the devices nothing of their own to denoise; "
                    "ulysses_degree would use them."
                )
            return result

        return with_engine_settings

    def free(self) -> None:
        """Give up the device's memory, even if a kept error or stream still refers to the model."""
        on_gpu = self.loop.pool.storage.is_cuda
        self.loop.free()
        self.adapters.clear()
        self.model.networks.to_empty(device="meta")
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()


def find_tensors(checkpoint: Checkpoint, model: Model, options: Options) -> list[StoredTensor] | None:
    """Fetched if need be, and checked against the model; None for random weights."""
    if options.load_format == "dummy":
        return None
    stored = checkpoint.tensors()
    check_tensors(model.destinations(), {tensor.name: tensor.shape for tensor in stored})
    return stored


def _with_storage(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    # For a meta tensor, `empty_like` would import SymPy, which takes a second or more.
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) if x.is_meta else x


def start(
    checkpoint: Checkpoint,
    build: Callable[[Backend], Model],
    options: Options,
    world: World,
    phase: Phase | None = None,
) -> Loaded:
    """This rank's share. Whatever can be refused is refused before any weight is downloaded or read."""
    device, connector = choose_device(options), None
    if phase is not None:
        connector = CONNECTORS[str(options.connector)](device, options.connector_config, options.transfer_timeout)
    asked, machine = dataclasses.replace(choose_backend(options, device, world), phase=phase), Machine.find(options)
    plan = memory.plan_memory(build, asked, options, machine, world, memory.available_bytes(machine))
    model, backend = plan.model, plan.backend
    stored = find_tensors(checkpoint, model, options)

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
        residence = (
            Residence(plan.hosted, plan.available, model.activation_bytes, plan.policy, device) if plan.hosted else None
        )
        model.networks.requires_grad_(False)._apply(functools.partial(_with_storage, device=device))
        if stored is None:
            randomise(model.destinations(), model.random_weight, device)
        else:
            load(model.destinations(), stored, device, show_progress=world.rank == 0)
        if device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # or small tensors would settle in the blocks of loading, and keep them
        world.least([0])  # wait here for the slowest, and not inside a kernel
        seconds = time.perf_counter() - began
        pool = PagePool(page_shape(model, backend.dtype), plan.pages, device)
        loop = StepLoop(model, pool, options, backend.graphs, plan.spare, world.degrees.ranks == 1, residence)
        if backend.kernels.tuned and model.transformer is not None:
            warm_up(model.transformer, device)
        on_failure.pop_all()

    dtype = str(backend.dtype).removeprefix("torch.")
    precision = f"{dtype} with FP8 weights" if backend.fp8 else dtype
    log.info("Loaded %s in %.1f s: %s, %s, %s.", checkpoint.name, seconds, device, precision, backend.kernels)
    settings = {"model": checkpoint.name, "family": model.family, "device": str(device), "dtype": dtype}
    settings |= {"quantization": backend.quantization}
    settings |= options.model_dump(include={"load_format", "revision", "hf_overrides", *LOSSY}, exclude_defaults=True)
    if world.degrees.ranks > 1:
        settings |= dataclasses.asdict(world.degrees)
    heads = model.transformer.kv_head_numbers if model.transformer else ()
    return Loaded(
        model,
        loop,
        settings,
        seconds,
        plan.peak,
        Adapters(model, backend),
        Ferry(connector, world, loop.cache, heads) if connector else None,
    )
