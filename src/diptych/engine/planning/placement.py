"""Gives each stage of a deployment its parallel degrees and its devices. Nothing is loaded or started here."""

import functools
import itertools
import json
import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from diptych.config import Deployment, ModelTraits, Stage, preview, resolve, with_defaults
from diptych.config.options import DENOISE_DEGREES, MAX_RANKS, Options, Phase, Topic, options_about
from diptych.config.step_cache import parse_cache_config
from diptych.config.torchrun import Launch, find_launch
from diptych.engine.planning.degrees import best_degrees, count_ranks_of, describe
from diptych.engine.planning.dry_run import DryRun, building_to_measure
from diptych.engine.planning.hardware import Machine
from diptych.engine.planning.search import LayoutSearch
from diptych.engine.planning.topology import Topology, find_topology
from diptych.engine.planning.workload import USUAL_REQUEST
from diptych.errors import InputError
from diptych.family import Family
from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import Checkpoint
from diptych.models.registry import open_family
from diptych.parallel import Degrees
from diptych.parallel.world import TIMEOUT, World
from diptych.quant import select_config
from diptych.runtime.model import Model, build_on_meta

log = logging.getLogger("diptych")

_SHAREABLE = 0.96  # of a GPU's memory, for the stages and replicas on it to divide
_ROUNDS = itertools.count()  # of agreement among a launcher's processes, which all open their engines in the same order


class StagePlacement(NamedTuple):
    """One stage with its degrees and its devices."""

    phase: Phase | None  # None runs the whole model
    options: Options
    degrees: Degrees
    devices: Sequence[Sequence[int]]  # for each replica
    machine: Machine
    search: LayoutSearch  # which chose the degrees


class Placement(NamedTuple):
    """All that is decided before weights are loaded."""

    deployment: Deployment
    checkpoint: Checkpoint
    build: Callable[[BuildConfig], Model]
    model: Model  # without storage
    stages: list[StagePlacement]
    launch: Launch | None
    config_files: Sequence[Path]


class _LaunchWorld(World):
    """A `World` of a launcher's processes, which have no process group yet and so meet in its store."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(rank=launch.rank)
        self._launch = launch
        self._store, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))  # another host may be downloading

    def all_reduce_min(self, values: Sequence[int]) -> list[int]:
        store = dist.PrefixStore(f"diptych/{self._launch.restarts}/planning/{next(_ROUNDS)}", self._store)
        store.set(str(self.rank), json.dumps(list(values)))
        rows = [json.loads(store.get(str(rank))) for rank in range(self._launch.ranks)]
        return [min(column) for column in zip(*rows, strict=True)]


_launch_world = functools.cache(_LaunchWorld)  # rank 0 may host the store, which must stay open for the others


def _is_chosen_by_each_process(options: Options, launch: Launch) -> bool:
    """Return whether a launcher's processes share one engine, whose layout depends on the hardware."""
    is_one_group = options.data_parallel_size == 1 and options.distributed_executor_backend == "mp"
    has_a_choice = options.gpus is not None or (options.pipeline_parallel_size or 1) > 1
    return is_one_group and has_a_choice and count_ranks_of(options) == launch.ranks


@functools.cache  # a process that plans more often than the others must not wait for them again
def _agreed_once(machine: Machine, topology: Topology, launch: Launch) -> tuple[Machine, Topology]:
    """Return the hardware as all of a launcher's processes see it. They each choose the layout, and must agree."""
    world = _launch_world(launch)
    return machine.agreed(world), topology.agreed(world)


def place_stages(
    name: str | os.PathLike[str] | None,
    given: Mapping[str, Any],
    find: Callable[[Options, Launch | None], Machine] = Machine.find,
    alone: bool = False,
) -> Placement:
    """Open the model's configuration, resolve the deployment for that model, and place its stages.

    Under a launcher all its processes must call this, unless each plans `alone`.
    """
    launch = find_launch()
    known = preview(given)
    first_options = known.options
    machine = find(Options(device=first_options.device), launch)  # a bad device is reported before any download
    checkpoint, build = open_family(name, first_options)
    model = build_on_meta(build)
    deployment = resolve(given, traits_of(model)._replace(devices_per_rank=_devices_per_rank(first_options, machine)))
    options = deployment.stages[-1].options
    if any(getattr(options, each) != getattr(first_options, each) for each in options_about(Topic.MODEL)):
        checkpoint, build = open_family(name, options)  # the first options included some of another stage
        model = build_on_meta(build)
    for warning in deployment.warnings:
        log.warning("%s", warning)
    parse_cache_config(options.cache_backend, options.cache_config, log.warning)
    deployment = _with_supported_options(deployment, model.family)
    declared = None if options.load_format == "dummy" else checkpoint.declared_quantization()
    if declared and declared.quantization:
        deployment = _with_stored_quantization(deployment, declared.quantization, checkpoint.name)
    stages = _place(deployment, building_to_measure(build), model, lambda options: find(options, launch), alone)
    return Placement(deployment, checkpoint, build, model, stages, launch, known.config_files)


def traits_of(model: Model) -> ModelTraits:
    """Return what a config's meaning depends on."""
    return ModelTraits(model.family, guides_by_default=model.uses_cfg(), embeds_guidance=not model.uses_cfg(2))


def _devices_per_rank(options: Options, machine: Machine) -> int:
    """Return how many devices there are for each rank that the options' degrees give, apart from a pipeline."""
    at_hand = machine.launch.ranks if machine.launch else machine.gpus
    if at_hand > MAX_RANKS or options.names_a_gpu:  # the GPUs are only described, or all ranks share one
        at_hand = 1
    devices = options.gpus or len(options.devices or ()) or at_hand
    others = math.prod(getattr(options, name) or 1 for name in DENOISE_DEGREES if name != "pipeline_parallel_size")
    return max(devices // (others * options.data_parallel_size), 1)


def _with_supported_options(deployment: Deployment, family: Family) -> Deployment:
    """Take out of every stage the options that the family ignores, and warn of each once."""
    stages, warnings = [], []
    for stage in deployment.stages:
        options, ignored = family.check_options(stage.options)
        stages.append(replace(stage, options=options))
        warnings += ignored
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)
    return replace(deployment, stages=stages)


def _with_stored_quantization(deployment: Deployment, stored: str, name: str) -> Deployment:
    """Make the quantization that the checkpoint `name` is stored in the default of every stage."""
    stages = []
    for stage in deployment.stages:
        if (asked := stage.options.quantization) == "none":
            label = select_config(stored).label
            raise InputError(f"quantization is 'none', but {name} is stored in {label}; use the published weights.")
        stages.append(replace(stage, options=stage.options.model_copy(update={"quantization": asked or stored})))
    return replace(deployment, stages=stages)


def _place(
    deployment: Deployment,
    build: Callable[[BuildConfig], Model],
    model: Model,
    find: Callable[[Options], Machine],
    alone: bool,
) -> list[StagePlacement]:
    """Choose each stage's degrees. A stage that names no devices gets the first ones that no other stage names."""
    stages = deployment.stages
    if [stage.phase for stage in stages] == ["ar"] and not model.family.answers_in_text:
        raise InputError(
            f"{model.family.name} only generates images, so it needs its denoising stage; "
            "leave out the mode or the file."
        )
    disaggregated = len(stages) > 1
    named = {device for stage in stages for devices in stage.devices or () for device in devices}
    free = (device for device in itertools.count() if device not in named)
    request = with_defaults(USUAL_REQUEST, deployment, model.family)
    placed = []
    for stage in stages:
        machine, options = find(stage.options), _options_for_layout(stage)
        phase, ranks = stage.phase if disaggregated else None, count_ranks_of(options)
        devices = stage.devices or [list(itertools.islice(free, ranks)) for _ in range(options.data_parallel_size)]
        if len(devices[0]) < ranks:
            raise InputError(f"The layout has {ranks} ranks, but devices names {len(devices[0])}; add more.")
        own = [list(each[:ranks]) for each in devices]
        topology = find_topology(machine, options, own)
        if machine.launch and not alone and _is_chosen_by_each_process(options, machine.launch):
            machine, topology = _agreed_once(machine, topology, machine.launch)
        search = LayoutSearch(DryRun(build, options, machine, topology, phase), request, stage.phase)
        degrees = best_degrees(search) if options.parallel or options.enable_expert_parallel else Degrees()
        placed.append(StagePlacement(phase, stage.options, degrees, own, machine, search))
    if disaggregated and model.family.shares_weights:
        ranks = len({device for stage in placed for device in stage.devices[0]})
        log.warning(
            "The stages are disaggregated, so %s's weights are held twice. One copy would serve both, and be "
            "quicker for each request: give both stages the same devices and no connector, or pass only --gpus %d.",
            model.family.name, ranks,
        )  # fmt: skip
    return placed


def _options_for_layout(stage: Stage) -> Options:
    """Return a stage's options, without the choices that an AR stage lacks: only its weights can be split."""
    options = stage.options
    if stage.phase != "ar":
        return options
    tensor = options.tensor_parallel_size or options.ar_tensor_parallel_size
    unsplit = {"ulysses_degree": 1, "ring_degree": 1, "cfg_parallel_size": 1}
    return options.model_copy(update=unsplit | {"tensor_parallel_size": tensor})


def count_ranks(placed: Sequence[StagePlacement]) -> int:
    """Return the number of ranks in all stages and replicas."""
    return sum(len(devices) for stage in placed for devices in stage.devices)


def check_devices(placed: Sequence[StagePlacement]) -> None:
    """Refuse a placement that this machine, or the launcher, cannot provide."""
    options, ranks = placed[0].options, count_ranks(placed)
    if options.ray_address and options.distributed_executor_backend != "ray":
        raise InputError("ray_address is given, but Ray is not used; add distributed_executor_backend='ray'.")
    if options.connector == "cuda_ipc" and not all(stage.machine.on_gpu for stage in placed):
        raise InputError("The connector 'cuda_ipc' is for GPUs; on a CPU use 'shared_memory'.")
    if launch := placed[0].machine.launch:
        if ranks > placed[0].degrees.ranks or options.distributed_executor_backend == "ray":
            raise InputError("Under a launcher there is one stage and one replica; start without it, or use Ray.")
        if ranks not in (1, launch.ranks):
            raise InputError(
                f"The layout has {ranks} ranks, but the launcher started {launch.ranks} processes. "
                f"Start {ranks}, or pass gpus={launch.ranks}."
            )
    elif _takes_gpus(placed[0]) and options.distributed_executor_backend == "mp":
        needed = 1 + max(device for stage in placed for devices in stage.devices for device in devices)
        if (count := placed[0].machine.gpus) < needed:
            wish = f"The layout has {ranks} ranks" if needed == ranks else f"The layout names device {needed - 1}"
            raise InputError(
                f"{wish}, but PyTorch sees {count} GPU{'s' if count > 1 else ''}. Lower the degrees, or "
                "try the layout with device='cpu', or with all ranks on device='cuda:0'."
            )


def announce(placed: Sequence[StagePlacement], model: Model) -> None:
    """Log the layout, unless there is only one rank."""
    if count_ranks(placed) == 1:
        return
    for stage in placed:
        degrees, devices = stage.degrees, stage.devices
        kind = "GPUs" if stage.machine.on_gpu else "CPU ranks"
        if len(placed) == len(devices) == 1:
            log.info("Layout on %d %s: %s.", degrees.ranks, kind, describe(degrees, model))
        else:
            name = {"ar": "The AR stage", "denoise": "The denoising stage", None: "The model"}[stage.phase]
            log.info("%s runs as %s, on the %s %s.", name, degrees, kind, " and ".join(map(str, devices)))


def _takes_gpus(stage: StagePlacement) -> bool:
    """Return whether each rank gets a GPU of its own, rather than a CPU or one named GPU that all share."""
    return stage.machine.on_gpu and not stage.options.names_a_gpu


def _gpus_in_use(stage: StagePlacement) -> list[object]:
    """Return the local GPUs of a stage, once for each replica that uses them."""
    if not stage.machine.on_gpu or stage.options.distributed_executor_backend == "ray":
        return []
    return [gpu for own in stage.devices for gpu in ({*own} if _takes_gpus(stage) else [stage.options.device])]


def with_shares(placed: Sequence[StagePlacement]) -> list[StagePlacement]:
    """Set `gpu_memory_utilization` for stages and replicas that share a GPU.

    They load at the same time, so none can go by the free memory.
    """
    users = Counter(gpu for stage in placed for gpu in _gpus_in_use(stage))
    left, undecided = dict.fromkeys(users, _SHAREABLE), users.copy()  # for the stages that name no share
    for stage in placed:
        if given := stage.options.gpu_memory_utilization:
            for gpu in _gpus_in_use(stage):
                left[gpu] -= given
                undecided[gpu] -= 1
    shares: dict[object, float] = defaultdict(float)
    found = []
    for stage in placed:
        gpus = _gpus_in_use(stage)
        most_users = max((users[gpu] for gpu in gpus), default=1)
        if most_users > 1:
            share = stage.options.gpu_memory_utilization or min(round(left[gpu] / undecided[gpu], 6) for gpu in gpus)
            if share <= 0:  # nothing is left, which is refused below
                share = _SHAREABLE / most_users
            stage = stage._replace(options=stage.options.model_copy(update={"gpu_memory_utilization": share}))
            for gpu in gpus:
                shares[gpu] += share
        found.append(stage)
    for gpu, total in shares.items():
        if total > 1.001:
            raise InputError(
                f"{users[gpu]} stages or replicas share GPU {gpu}, and their gpu_memory_utilization adds up to "
                f"{total:g}. Lower it, or leave it out for equal shares."
            )
    return found


def choose_connector(placed: Sequence[StagePlacement]) -> str:
    """Return the connector between two stages: the one named, or else CUDA IPC if their GPUs reach each other."""
    options = placed[0].options
    if options.connector not in (None, "auto"):
        return options.connector
    if not all(stage.machine.on_gpu for stage in placed):
        return "shared_memory"
    if not _takes_gpus(placed[0]):
        return "cuda_ipc"
    ar_devices, denoise_devices = ({device for devices in stage.devices for device in devices} for stage in placed)
    if options.distributed_executor_backend != "mp" or max(ar_devices | denoise_devices) >= torch.cuda.device_count():
        return "shared_memory"
    pairs = itertools.product(ar_devices, denoise_devices)
    are_peers = all(ar == denoise or torch.cuda.can_device_access_peer(denoise, ar) for ar, denoise in pairs)
    return "cuda_ipc" if are_peers else "shared_memory"
