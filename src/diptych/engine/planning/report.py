"""The report of `diptych plan`: what an engine would do with some options, found without loading any weight."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from diptych.config import ResolvedOption
from diptych.config.options import DENOISE_DEGREES, MAX_RANKS, Options, Phase
from diptych.config.torchrun import Launch
from diptych.engine.planning.cards import card_like
from diptych.engine.planning.comparison import compare_layouts
from diptych.engine.planning.degrees import describe, for_decoding
from diptych.engine.planning.hardware import Machine
from diptych.engine.planning.memory_plan import GIB, MemoryPlan, activation_bytes, step_cache_bytes, weight_bytes
from diptych.engine.planning.placement import StagePlacement, check_devices, choose_connector, place_stages, with_shares
from diptych.errors import InputError, OutOfMemoryError
from diptych.quant import Capability
from diptych.request import Request
from diptych.runtime.work import DECODE, DENOISE

_ASSUMED_CAPABILITY = (9, 0)  # of a GPU that is described only by its memory


def make_report(
    name: str | None,
    given: Mapping[str, Any],
    gpu_bytes: int | Sequence[int] | None = None,
    host_bytes: int | None = None,
    capability: Capability | None = None,
    sized: Request | None = None,
) -> dict[str, Any]:
    """Plan for this machine with its GPUs idle, or for one with as many GPUs of `gpu_bytes` as the layout takes.

    A sequence of `gpu_bytes` gives each GPU's memory.
    `sized` is a request whose image size to plan for, in place of the default size.
    """

    def find(options: Options, launch: Launch | None) -> Machine:
        if gpu_bytes and options.device == "cpu":
            raise InputError("--gpu-memory is for GPUs, but device is 'cpu'; leave one of them out.")
        machine = Machine.find(options.model_copy(update={"device": "cpu"}) if gpu_bytes else options)
        if capability and not gpu_bytes and not machine.on_gpu:
            raise InputError("--compute-capability is for a GPU, but there is none; give --gpu-memory too.")
        if gpu_bytes:
            sizes = [gpu_bytes] if isinstance(gpu_bytes, int) else gpu_bytes
            cards = tuple(card_like(size, capability) for size in sizes)
            gpus = MAX_RANKS**2 if len(sizes) == 1 else len(sizes)
            device, assumed = torch.device("cuda"), capability or _ASSUMED_CAPABILITY
            machine = Machine(device, sizes[0], machine.host_bytes, assumed, gpus, assumed_cards=cards)
        elif capability:
            machine = machine._replace(capability=capability, assumed_cards=(card_like(machine.bytes, capability),))
        machine = machine._replace(launch=launch)
        host = host_bytes or machine.host_bytes
        return machine._replace(host_bytes=host, bytes=machine.bytes if machine.on_gpu else host)

    deployment, checkpoint, _, model, placed, *_ = place_stages(name, given, find, alone=True)
    problems, choices = [], []
    notes = _check_listed_gpus(placed, is_chosen=bool(given.get("devices") or given.get("gpus")))
    phases, memory, by_pipeline_rank, estimates = {}, {}, {}, {}
    tokens = model.step_tokens(sized) if sized else 0
    try:
        check_devices(placed)
        placed = with_shares(placed)
    except InputError as error:
        problems.append(str(error))
    for stage in placed:
        chosen: dict[str, Any] = {"connector": choose_connector(placed)} if len(placed) > 1 else {}
        dry_run = dataclasses.replace(stage.search.dry_run, options=stage.options)  # with its share of the GPU
        try:
            found, *_ = plans = dry_run.plans(stage.degrees, tokens, announce=True)
        except OutOfMemoryError as error:
            problems.append(str(error))
        else:
            chosen |= {"quantization": found.quant.name, "kv_cache_memory_bytes": found.pool or None}
            chosen |= {"vae_use_tiling": found.build_config.vae_tiling, "dtype": found.dtype}
            choices.append(_describe(plans, stage))
            memory[stage.phase or "all"] = _budget(found, tokens)
            if len(plans) > 1:
                by_pipeline_rank[stage.phase or "all"] = [_budget(plan, tokens) for plan in plans]
            estimates[stage.phase or "all"] = compare_layouts(stage, plans, sized)
            if tokens and (flags := _flags_to_get(found, dry_run.plans(stage.degrees)[0])):
                notes.append(f"An engine plans for the default image size. For this size, pass {flags}.")
        for phase, settings in deployment.settings.items():
            if stage.phase in (None, phase) and (phase != "ar" or model.family.has_ar_phase):
                phases[phase] = _filled(settings, chosen | _layout(stage, phase))
    if gpu_bytes and not host_bytes:
        host = placed[0].machine.host_bytes / GIB
        notes.append(f"The host is taken to have this machine's {host:.0f} GiB of memory; see --host-memory.")
    verdict = f"{checkpoint.name} fits. {' '.join(choices)}"
    return {
        "verdict": f"{checkpoint.name} cannot run like this." if problems else verdict,
        "model": checkpoint.name,
        "family": model.family.name,
        "fits": not problems,
        "problems": problems,
        "stages_apart": len(placed) > 1,
        "phases": phases,
        "memory_gib": memory,
        "memory_gib_by_pipeline_rank": by_pipeline_rank,
        "estimates": estimates,
        "notes": notes,
    }


def _check_listed_gpus(placed: Sequence[StagePlacement], is_chosen: bool) -> list[str]:
    """Refuse a layout that needs GPUs beyond those listed one by one. Return a note if by default it uses only one."""
    listed = len(placed[0].machine.assumed_cards)
    used = {device for stage in placed for devices in stage.devices for device in devices}
    if listed < 2:
        return []
    if max(used) >= listed:
        raise InputError(
            f"The layout needs {max(used) + 1} GPUs, but --gpu-memory lists {listed}. List them all, or give one size."
        )
    if len(used) == 1 and not is_chosen:
        return [f"Only the first of the {listed} GPUs is used. To use them all, pass --gpus {listed}."]
    return []


def _describe(plans: Sequence[MemoryPlan], stage: StagePlacement) -> str:
    """Return a sentence that says how a stage runs, given the plans of its pipeline ranks."""
    subject = {"ar": "The AR stage", "denoise": "The denoising stage", None: "It"}[stage.phase]
    plan = max(plans, key=lambda plan: plan.offloaded_bytes)
    where = "one GPU" if stage.machine.on_gpu else "the CPU"
    if stage.degrees.ranks > 1:
        layout = describe(stage.degrees, plan.model) if stage.phase is None else str(stage.degrees)
        where = f"{stage.degrees.ranks} {'GPUs' if stage.machine.on_gpu else 'CPU ranks'} ({layout})"
    sentence = f"{subject} runs in {plan.precision} on {where}"
    if len(stage.devices) > 1:
        sentence += f" for each of {len(stage.devices)} replicas"
    if plan.offloaded_bytes:
        streams = any(each.streamed_bytes[work] for each in plans for work in (DECODE, DENOISE))
        how = "some of which are streamed at every step" if streams else "which move to the GPU for their phase"
        sentence += f", with {plan.offloaded_bytes / GIB:.1f} GiB of weights in host memory, {how}"
    return f"{sentence}."


def _flags_to_get(wanted: MemoryPlan, default: MemoryPlan) -> str:
    """Return the flags that turn an engine's `default` plan into the `wanted` one."""
    flags = []
    if wanted.build_config.quant.name != default.build_config.quant.name:
        flags.append(f"--quantization {wanted.build_config.quant.name}")
    if wanted.build_config.vae_tiling and not default.build_config.vae_tiling:
        flags.append("--vae-use-tiling")
    if wanted.offloaded_units and (flags or not default.offloaded_units):
        flags.append("--enable-cpu-offload")
    if wanted.pool < default.pool and not wanted.offloaded_units:
        flags.append(f"--kv-cache-memory-bytes {wanted.pool}")
    return " ".join(flags)


def _budget(found: MemoryPlan, tokens: int) -> dict[str, float]:
    """Return a plan's sizes in GiB."""
    sizes = {"available": found.available, "weights": weight_bytes(found.model)}
    sizes |= {"weights_on_host": found.offloaded_bytes, "encoder_cache": found.encoder_cache, "kv_pool": found.pool}
    sizes |= {"activations": activation_bytes(found.model, tokens), "peak": found.peak}
    sizes["step_cache"] = step_cache_bytes(found.model, found.build_config, tokens)
    return {name: round(size / GIB, 2) for name, size in sizes.items()}


def _layout(stage: StagePlacement, phase: Phase) -> dict[str, Any]:
    """Return the degrees and devices of one phase, under the names of their options."""
    degrees = dataclasses.asdict(stage.degrees)
    degrees["pipeline_layer_partition"] = list(stage.degrees.pipeline_layer_partition) or None
    if phase == "ar":
        degrees |= {name: getattr(for_decoding(stage.degrees), name) for name in DENOISE_DEGREES}
    devices = [device for replica in stage.devices for device in replica]
    return degrees | {"devices": devices, "gpus": len(devices), "device": stage.machine.device.type}


def _filled(settings: Mapping[str, ResolvedOption], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with the values that the engine would choose in place of those that nobody gave."""
    found = dict(settings)
    for name in found.keys() & chosen.keys():
        value, source = found[name]
        if value in (None, "auto") or source == "default":
            found[name] = ResolvedOption(chosen[name], "default")
    return {name: setting._asdict() for name, setting in found.items()}
