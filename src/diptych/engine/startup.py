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

from diptych.config.options import LOSSY, Options, Phase
from diptych.engine.kv_transfer import HandoffMetadata, KVTransfer
from diptych.engine.lora_manager import LoRAManager
from diptych.engine.planning import memory
from diptych.engine.planning.hardware import Machine, choose_build_config, choose_device
from diptych.engine.step_loop import StepLoop
from diptych.kv.pool import PagePool
from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.conversions import log_conversions
from diptych.loader.stored import StoredWeight
from diptych.loader.weights import load_dummy_weights, load_weights, match_weights
from diptych.parallel.connectors import CONNECTORS
from diptych.parallel.world import World
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.handoff import TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.model import Model, Program, allocate_weights, free_weights, page_shape
from diptych.runtime.offload.manager import OffloadManager
from diptych.runtime.prefill_runner import warm_up
from diptych.runtime.work import Steps

log = logging.getLogger("diptych")


class Loaded(NamedTuple):
    model: Model
    loop: StepLoop
    settings: dict[str, Any]  # the options that shape a result, as really used
    load_seconds: float
    planned_bytes: int
    adapters: LoRAManager
    kv_transfer: KVTransfer | None = None  # if these ranks run only one phase

    def prepare(
        self, request: Request, warnings: Sequence[str] = (), handoffs: Sequence[HandoffMetadata] = ()
    ) -> Program:
        """`warnings` are those that the request has already caused, and `handoffs` its AR stage's."""
        model, settings = self.model, self.settings
        warnings = [*warnings, *model.capabilities.check_request(request)]
        program = model.program(request)
        if self.kv_transfer is not None:
            assert isinstance(program, TwoStageProgram)
            half = functools.partial(self.kv_transfer.receive, program, handoffs)
            program = half if handoffs else functools.partial(self.kv_transfer.send, program)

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
        free_weights(self.model)
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()


def find_tensors(checkpoint: Checkpoint, model: Model, options: Options) -> list[StoredWeight] | None:
    """Fetched if need be, and checked against the model; None for random weights."""
    if options.load_format == "dummy":
        return None
    files = {weight.path for weights in checkpoint.replaced.values() for weight in weights}
    return match_weights(model.weight_loaders(), checkpoint.weights(), files)


def start(
    checkpoint: Checkpoint,
    build: Callable[[BuildConfig], Model],
    options: Options,
    world: World,
    phase: Phase | None = None,
) -> Loaded:
    """This rank's share. Whatever can be refused is refused before any weight is downloaded or read."""
    device, connector = choose_device(options), None
    if phase is not None:
        connector = CONNECTORS[str(options.connector)](device, options.connector_config, options.transfer_timeout)
    asked, machine = (
        dataclasses.replace(choose_build_config(options, device, world), phase=phase),
        Machine.find(options),
    )
    plan = memory.plan_memory(build, asked, options, machine, world, memory.available_bytes(machine))
    model, build_config = plan.model, plan.build_config
    stored = find_tensors(checkpoint, model, options)
    dtype = str(build_config.dtype).removeprefix("torch.")
    if stored and world.rank == 0:
        log_conversions(model.weight_loaders(), stored, dtype, options.quantization)

    with contextlib.ExitStack() as stack:
        # Tensors made in a caller's inference mode could not be written by the loop's thread.
        for context in (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            stack.enter_context(context)
        on_failure = stack.enter_context(contextlib.ExitStack())
        on_failure.callback(free_weights, model)  # or the traceback would hold the weights
        began = time.perf_counter()
        offload_manager = (
            OffloadManager(plan.offloaded_units, plan.available, model.activation_bytes, plan.policy, device)
            if plan.offloaded_units
            else None
        )
        allocate_weights(model, device)
        if stored is None:
            load_dummy_weights(model.weight_loaders(), model.random_weight, device)
        else:
            load_weights(model.weight_loaders(), stored, device, show_progress=world.rank == 0)
        if device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # or small tensors would settle in the blocks of loading, and keep them
        world.all_reduce_min([0])  # wait here for the slowest, and not inside a kernel
        seconds = time.perf_counter() - began
        pool = PagePool(page_shape(model, build_config.dtype), plan.pages, device)
        loop = StepLoop(
            model, pool, options, build_config.cuda_graphs, plan.spare, world.degrees.ranks == 1, offload_manager
        )
        if build_config.kernels.tuned and model.transformer is not None:
            warm_up(model.transformer, device)
        on_failure.pop_all()

    precision = dtype if plan.quant.name == "none" else f"{dtype} with {plan.quant.label}"
    log.info("Loaded %s in %.1f s: %s, %s, %s.", checkpoint.name, seconds, device, precision, build_config.kernels)
    settings: dict[str, Any] = {
        "model": checkpoint.name,
        "family": model.capabilities.family,
        "device": str(device),
        "dtype": dtype,
    }
    settings |= {"quantization": plan.quant.name}
    if plan.quant.name != build_config.quant.name:
        settings["quantization_from_files"] = True  # asking for it would also quantize what the files spare
    recorded = {"load_format", "revision", "hf_overrides", "weights", "ignored_layers", *LOSSY}
    settings |= options.model_dump(mode="json", include=recorded, exclude_defaults=True)
    if world.degrees.ranks > 1:
        settings |= dataclasses.asdict(world.degrees)
    heads = model.transformer.kv_head_numbers if model.transformer else ()
    return Loaded(
        model,
        loop,
        settings,
        seconds,
        plan.peak,
        LoRAManager(model, build_config),
        KVTransfer(connector, world, loop.cache, heads) if connector else None,
    )
