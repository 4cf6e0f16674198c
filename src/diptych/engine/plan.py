"""What an engine would do with some options, found without loading any weight."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from diptych.deployment import Setting
from diptych.engine.hardware import Machine, asked_backend
from diptych.engine.memory import CONTEXT_BYTES, GIB, MemoryPlan, activation_bytes, plan_memory, weight_bytes
from diptych.engine.placement import Placed, arrange, check_devices, choose_connector, with_shares
from diptych.errors import InputError, OutOfMemoryError
from diptych.layers.backend import Backend
from diptych.options import DENOISE_DEGREES, MOST_RANKS, Options, Phase
from diptych.parallel.world import World
from diptych.runtime.model import Model


def plan(
    name: str | None, given: Mapping[str, Any], gpu_bytes: int | None = None, host_bytes: int | None = None
) -> dict[str, Any]:
    """For this machine with its GPUs idle, or for one with as many GPUs of `gpu_bytes` as the layout takes."""

    def find(options: Options) -> Machine:
        if gpu_bytes and options.device == "cpu":
            raise InputError("--gpu-memory is for GPUs, but device is 'cpu'; leave one of them out.")
        machine = Machine.find(options.model_copy(update={"device": "cpu"}) if gpu_bytes else options)
        if gpu_bytes:
            machine = Machine(torch.device("cuda"), gpu_bytes, machine.host_bytes, True, MOST_RANKS**2)
        host = host_bytes or machine.host_bytes
        return machine._replace(host_bytes=host, bytes=machine.bytes if machine.on_gpu else host)

    deployment, checkpoint, build, model, placed = arrange(name, given, find)
    problems, phases, memory = [], {}, {}
    try:
        check_devices(placed)
        placed = with_shares(placed)
    except InputError as error:
        problems.append(str(error))
    for stage in placed:
        chosen: dict[str, Any] = {"connector": choose_connector(placed)} if len(placed) > 1 else {}
        try:
            found = _fit(build, stage)
        except OutOfMemoryError as error:
            problems.append(str(error))
        else:
            chosen |= {"quantization": found.backend.quantization, "kv_cache_memory_bytes": found.pool or None}
            chosen["dtype"] = str(found.backend.dtype).removeprefix("torch.")
            memory[stage.phase or "all"] = _budget(found)
        for phase, settings in deployment.settings.items():
            if stage.phase in (None, phase) and (phase != "ar" or model.transformer is not None):
                phases[phase] = _filled(settings, chosen | _layout(stage, phase))
    report = {"model": checkpoint.name, "family": model.family, "fits": not problems, "problems": problems}
    return report | {"stages_apart": len(placed) > 1, "phases": phases, "memory_gib": memory}


def _fit(build: Callable[[Backend], Model], stage: Placed) -> MemoryPlan:
    """For rank 0, which has the largest share."""
    machine, options, world = stage.machine, stage.options, World(stage.degrees)
    layout, ar_layout = world.layouts()
    backend = dataclasses.replace(
        asked_backend(options, machine), layout=layout, ar_layout=ar_layout, phase=stage.phase
    )
    backend = dataclasses.replace(backend, graphs=machine.on_gpu and not options.enforce_eager)
    world.sharers = stage.degrees.ranks if options.names_a_gpu or not machine.on_gpu else 1
    free = machine.bytes - machine.on_gpu * world.sharers * CONTEXT_BYTES
    return plan_memory(build, backend, options, machine, world, free)


def _budget(found: MemoryPlan) -> dict[str, float]:
    sizes = {"available": found.available, "weights": weight_bytes(found.model)}
    sizes |= {"weights_on_host": sum(part.bytes for part in found.hosted), "kv_pool": found.pool}
    sizes |= {"activations": activation_bytes(found.model), "peak": found.peak}
    return {name: round(size / GIB, 2) for name, size in sizes.items()}


def _layout(stage: Placed, phase: Phase) -> dict[str, Any]:
    degrees = dataclasses.asdict(stage.degrees)
    if phase == "ar":
        degrees |= dict.fromkeys(DENOISE_DEGREES, 1) | {"tensor_parallel_size": degrees["ar_tensor_parallel_size"]}
    devices = [device for replica in stage.devices for device in replica]
    return degrees | {"devices": devices, "gpus": len(devices), "device": stage.machine.device.type}


def _filled(settings: Mapping[str, Setting], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """What nobody gave takes the value that the engine would choose."""
    found = dict(settings)
    for name in found.keys() & chosen.keys():
        if found[name].value in (None, "auto") or (
            found[name].source == "default" and found[name].value != chosen[name]
        ):
            found[name] = Setting(chosen[name], "default")
    return {name: setting._asdict() for name, setting in found.items()}
