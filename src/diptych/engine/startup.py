"""Start-up of one rank: plan its memory, load its weights, and build its KV pool and step loop."""

import contextlib
import dataclasses
import functools
import gc
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from diptych.config.options import RESULT_OPTIONS, Options, Phase
from diptych.config.torchrun import Launch
from diptych.engine import weight_update  # noqa: F401  # so that a worker knows its command
from diptych.engine.executor.inputs import ParsedRequest
from diptych.engine.identity import changed_options
from diptych.engine.planning import memory
from diptych.engine.planning.costs import estimate_costs
from diptych.engine.planning.hardware import Machine, choose_build_config, choose_device
from diptych.engine.planning.memory_plan import MemoryPlan
from diptych.engine.sleep import Sleeper
from diptych.engine.step_loop import StepLoop
from diptych.family import LOGPROB_FIELDS, no_effect
from diptych.kv.pool import PagePool
from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.conversions import layout_warnings, log_conversions
from diptych.loader.stored import StoredWeight
from diptych.loader.weights import load_dummy_weights, load_weights, match_weights
from diptych.parallel import waiting
from diptych.parallel.connectors import CONNECTORS
from diptych.parallel.world import World
from diptych.quant import UnquantizedMethod
from diptych.request import fields_in_use
from diptych.result import Result, with_logprobs
from diptych.runtime.handoff import TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.kv_transfer import HandoffMetadata, KVTransfer
from diptych.runtime.lora_manager import LoRAManager
from diptych.runtime.model import Model, Program, allocate_weights, free_weights, page_shape
from diptych.runtime.offload.manager import OffloadManager
from diptych.runtime.prefill_runner import warm_up
from diptych.runtime.work import Steps

log = logging.getLogger("diptych")


class LoadedModel(NamedTuple):
    """One rank's model with its weights on the device, and the step loop that runs it."""

    model: Model
    loop: StepLoop
    settings: dict[str, Any]  # the options that affect a result, as really used
    load_seconds: float
    planned_bytes: int  # the peak that the memory plan predicts
    lora_manager: LoRAManager
    sleeper: Sleeper
    checkpoint: Checkpoint
    kv_transfer: KVTransfer | None = None  # set if this rank runs only one phase

    def bind(self, parsed: ParsedRequest, handoffs: Sequence[HandoffMetadata] = ()) -> Program:
        """Return a request's program with its LoRA, the engine's settings and, between stages, its transfer.

        `handoffs` come from its AR stage, if this rank belongs to a separate denoising stage.
        """
        model, settings = self.model, self.settings
        request, program = parsed.request, parsed.program
        warnings = [*parsed.warnings, *layout_warnings(model.networks)]
        if request.generator_device == "cuda" and not self.loop.pool.storage.is_cuda:
            warnings.append(no_effect(["generator_device"], "the model runs on a CPU, and draws its noise there"))
        if self.kv_transfer is not None:
            assert isinstance(program, TwoStageProgram)
            if handoffs:
                program = functools.partial(self.kv_transfer.receive, program, handoffs)
            else:
                program = functools.partial(self.kv_transfer.send, program)

        program = self.lora_manager.wrap(program, request)

        def with_engine_settings(job: Job) -> Steps[Result]:
            job.priority = request.priority
            job.cache_salt = request.cache_salt
            logprobs_asked = fields_in_use(request, [name for name in LOGPROB_FIELDS if name in model.family.fields])
            job.top_logprobs = request.top_logprobs if logprobs_asked else None
            result = yield from program(job)
            if job.logprobs:
                result = with_logprobs(result, job.logprobs)
            elif logprobs_asked:
                result.warnings.append(no_effect(logprobs_asked, "this request decodes no tokens"))
            result.settings.update(settings)
            result.warnings[:0] = warnings
            splits_cfg = result.images and settings.get("cfg_parallel_size") == 2
            if splits_cfg and not model.uses_cfg(result.settings["guidance_scale"]):
                result.warnings.append(
                    "Without guidance, cfg_parallel_size=2 leaves half the devices nothing of their own to denoise; "
                    "ulysses_degree would use them."
                )
            return result

        return with_engine_settings

    def free(self) -> None:
        """Free the device's memory, even if an error or a stream that the caller keeps still refers to the model."""
        on_gpu = self.loop.pool.storage.is_cuda
        self.loop.free()
        self.sleeper.close()
        self.lora_manager.clear()
        free_weights(self.model)
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()


def find_weights(checkpoint: Checkpoint, model: Model, options: Options) -> list[StoredWeight] | None:
    """Return the checkpoint's tensors, downloaded if need be and checked against the model; None for dummy weights."""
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
    launch: Launch | None = None,
) -> LoadedModel:
    """Load this rank's share of the model, or of one `phase` of it.

    Whatever can be refused is refused before any weight is downloaded or read.
    """
    device = choose_device(options)
    connector = None
    if phase is not None:
        connector = CONNECTORS[str(options.connector)](device, options.connector_config, options.transfer_timeout)
    requested = dataclasses.replace(choose_build_config(options, device, world), phase=phase)
    machine = Machine.find(options, launch)
    plan = memory.plan_memory(build, requested, options, machine, world, memory.available_bytes(machine))
    model, build_config = plan.model, plan.build_config
    stored = find_weights(checkpoint, model, options)
    if stored and world.rank == 0:
        log_conversions(model.weight_loaders(), stored, plan.dtype, options.quantization)

    with (
        torch.inference_mode(False),  # tensors made in a caller's inference mode could not be modified by the loop
        torch.no_grad(),
        torch.cuda.device(device if device.type == "cuda" else -1),
        contextlib.ExitStack() as on_failure,
    ):
        on_failure.callback(free_weights, model)  # or the traceback would hold the weights
        began = time.perf_counter()
        offload_manager = None
        if plan.offloaded_units:
            offload_manager = OffloadManager(
                plan.offloaded_units, plan.available, model.activation_bytes, plan.policy, device
            )
        resident = allocate_weights(model, device)
        load = functools.partial(_fill_weights, model, stored, device, show_progress=world.rank == 0)
        load()
        world.all_reduce_min([0])  # a barrier: wait for the slowest rank here, and not inside a kernel
        seconds = time.perf_counter() - began
        pool = PagePool(page_shape(model, build_config.dtype), plan.pages, device)
        costs, replicas = estimate_costs(plan, world), build_config.ar_layout.replicas
        graphs = build_config.cuda_graphs
        loop = StepLoop(
            model, pool, options, graphs, plan.spare, world, offload_manager, costs, replicas, plan.encoder_cache
        )
        if build_config.kernels.tuned and model.ar_model is not None:
            warm_up(model.ar_model, pool)
        on_failure.pop_all()

    settings = _result_settings(checkpoint, plan, options, device, world)
    precision = plan.dtype if plan.quant.name == UnquantizedMethod.name else f"{plan.dtype} with {plan.quant.label}"
    log.info("Loaded %s in %.1f s: %s, %s, %s.", checkpoint.name, seconds, device, precision, build_config.kernels)
    kv_transfer = None
    if connector is not None:
        kv_heads = model.ar_model.kv_head_numbers if model.ar_model else ()
        kv_transfer = KVTransfer(connector, world, loop.cache, kv_heads)
    lora_manager = LoRAManager(model, build_config, stored or ())
    sleeper = Sleeper(model, loop, resident, stored or (), load, peers=world.degrees.ranks > 1)
    return LoadedModel(model, loop, settings, seconds, plan.peak, lora_manager, sleeper, checkpoint, kv_transfer)


def _fill_weights(model: Model, stored: list[StoredWeight] | None, device: torch.device, show_progress: bool) -> None:
    """Read the weights into their storage, or draw dummy weights if none are `stored`."""
    if stored is None:
        load_dummy_weights(model.weight_loaders(), model.random_weight, device)
    else:
        load_weights(model.weight_loaders(), stored, device, show_progress)
    if device.type == "cuda":
        with waiting.FOR_DEVICE:
            torch.cuda.synchronize()
        torch.cuda.empty_cache()  # or later small tensors would pin the large blocks that loading used


def _result_settings(
    checkpoint: Checkpoint, plan: MemoryPlan, options: Options, device: torch.device, world: World
) -> dict[str, Any]:
    """Return the engine's entries in `Result.settings`."""
    settings: dict[str, Any] = {
        "model": checkpoint.name,
        "family": plan.model.family.name,
        "device": str(device),
        "dtype": plan.dtype,
        "quantization": plan.quant.name,
    }
    if plan.quant.name != plan.build_config.quant.name:
        # To repeat the result, leave the option out: it would also quantize the layers that the files spare.
        settings["quantization_from_files"] = True
    settings |= changed_options(options, set(RESULT_OPTIONS) - settings.keys())
    if step_cache := plan.build_config.step_cache:  # with its defaults, so that a record outlasts a change to them
        settings["cache_config"] = step_cache.model_dump(exclude_none=True)
    if world.degrees.ranks > 1:
        settings |= {name: value for name, value in dataclasses.asdict(world.degrees).items() if value != ()}
    return settings
