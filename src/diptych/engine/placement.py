"""From a deployment to each stage's layout and devices. Nothing is loaded or started here."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from diptych.deployment import Deployment, Stage
from diptych.engine.degrees import choose_degrees, describe
from diptych.engine.hardware import choose_device
from diptych.errors import InputError
from diptych.launcher import find_launch
from diptych.layers.backend import Backend
from diptych.models import open_family
from diptych.models.checkpoint import Checkpoint
from diptych.options import Options, Phase
from diptych.parallel import Degrees
from diptych.runtime.model import Model, blueprint, for_phase

log = logging.getLogger("diptych")


class Placed(NamedTuple):
    phase: Phase | None  # None runs the whole model
    options: Options
    degrees: Degrees
    devices: Sequence[Sequence[int]]  # for each replica


def lay_out(
    name: str | os.PathLike[str] | None, deployment: Deployment
) -> tuple[Checkpoint, Callable[[Backend], Model], Model, list[Placed]]:
    """The model's files, what builds it, the model without storage, and its stages."""
    for warning in deployment.warnings:
        log.warning("%s", warning)
    choose_device(options := deployment.stages[-1].options)
    checkpoint, build = open_family(name, options)
    return checkpoint, build, (model := blueprint(build)), _arrange(deployment, build, model)


def _arrange(deployment: Deployment, build: Callable[[Backend], Model], model: Model) -> list[Placed]:
    stages = _stages_of(model, deployment.stages)
    layouts = [_degrees(build, stage, len(stages) > 1) for stage in stages]
    named = {device for stage in stages for devices in stage.devices or () for device in devices}
    free = (device for device in itertools.count() if device not in named)
    placed = []
    for stage, degrees in zip(stages, layouts, strict=True):
        replicas = range(stage.options.data_parallel_size)
        devices = stage.devices or [list(itertools.islice(free, degrees.ranks)) for _ in replicas]
        if len(devices[0]) < degrees.ranks:
            raise InputError(f"The layout has {degrees.ranks} ranks, but devices names {len(devices[0])}; add more.")
        own = [list(each[: degrees.ranks]) for each in devices]
        placed.append(Placed(stage.phase if len(stages) > 1 else None, stage.options, degrees, own))
    if len(placed) > 1 and model.shares_weights:
        ranks = len({device for stage in placed for device in stage.devices[0]})
        log.warning(
            "The stages are apart, so %s's weights are held twice. One copy serves both, on the same devices and "
            "quicker for each request: leave out the stages' own devices and any connector, and pass --gpus %d.",
            model.family, ranks,
        )  # fmt: skip
    return placed


def _stages_of(model: Model, stages: Sequence[Stage]) -> Sequence[Stage]:
    if [stage.phase for stage in stages] == ["ar"] and not model.answers:
        raise InputError(
            f"{model.family} only paints, so it needs its denoising stage; leave out the mode or the file."
        )
    if len(stages) > 1 and model.transformer is None:
        log.warning("The AR stage has no effect: %s writes nothing.", model.family)
        return stages[1:]
    return stages


def _degrees(build: Callable[[Backend], Model], stage: Stage, apart: bool) -> Degrees:
    options = stage.options
    if stage.phase == "ar":
        ranks = options.tensor_parallel_size or options.ar_tensor_parallel_size or options.gpus
        options = options.model_copy(update={"tensor_parallel_size": ranks})
    if not (options.parallel or options.enable_expert_parallel):
        return Degrees()
    return choose_degrees(for_phase(build, stage.phase if apart else None), options)


def count_ranks(placed: Sequence[Placed]) -> int:
    return sum(len(devices) for stage in placed for devices in stage.devices)


def check_devices(placed: Sequence[Placed]) -> None:
    options, ranks = placed[0].options, count_ranks(placed)
    if launch := find_launch():
        if ranks > placed[0].degrees.ranks or options.distributed_executor_backend == "ray":
            raise InputError("Under a launcher there is one stage and one replica; start without it, or use Ray.")
        if ranks not in (1, launch.ranks):
            raise InputError(
                f"The layout has {ranks} ranks, but the launcher started {launch.ranks} processes. "
                f"Start {ranks}, or pass gpus={launch.ranks}."
            )
    elif _takes_gpus(options) and options.distributed_executor_backend == "mp":
        needed = 1 + max(device for stage in placed for devices in stage.devices for device in devices)
        if (count := torch.cuda.device_count()) < needed:
            wish = f"The layout has {ranks} ranks" if needed == ranks else f"The layout names device {needed - 1}"
            raise InputError(
                f"{wish}, but PyTorch sees {count} GPU{'s' * (count > 1)}. Lower the degrees, or "
                "try the layout with device='cpu', or with all ranks on device='cuda:0'."
            )


def announce(placed: Sequence[Placed], model: Model) -> None:
    for phase, options, degrees, devices in placed if count_ranks(placed) > 1 else ():
        kind = "GPUs" if choose_device(options).type == "cuda" else "CPU ranks"
        if len(placed) == len(devices) == 1:
            log.info("Layout on %d %s: %s.", degrees.ranks, kind, describe(degrees, model))
        else:
            name = {"ar": "The AR stage", "denoise": "The denoising stage", None: "The model"}[phase]
            log.info("%s runs as %s, on the %s %s.", name, degrees, kind, " and ".join(map(str, devices)))


def _takes_gpus(options: Options) -> bool:
    return choose_device(options).type == "cuda" and not options.names_a_gpu


def with_shares(placed: Sequence[Placed]) -> list[Placed]:
    """Stages and replicas on one GPU load at the same time, so each plans for its share of the memory."""
    if choose_device(placed[0].options).type == "cpu":
        return list(placed)
    users = Counter(
        device
        for stage in placed
        for devices in stage.devices
        for device in ({*devices} if _takes_gpus(stage.options) else [stage.options.device])
    )
    if (most := max(users.values())) == 1:
        return list(placed)
    shares = ({"gpu_memory_utilization": stage.options.gpu_memory_utilization or 0.96 / most} for stage in placed)
    return [s._replace(options=s.options.model_copy(update=share)) for s, share in zip(placed, shares, strict=True)]


def choose_connector(placed: Sequence[Placed]) -> str:
    options = placed[0].options
    if options.connector not in (None, "auto"):
        return options.connector
    if any(choose_device(stage.options).type == "cpu" for stage in placed):
        return "shared_memory"
    if not _takes_gpus(options):
        return "cuda_ipc"
    writers, painters = ({device for devices in stage.devices for device in devices} for stage in placed)
    known = options.distributed_executor_backend == "mp" and max(writers | painters) < torch.cuda.device_count()
    near = known and all(a == b or torch.cuda.can_device_access_peer(b, a) for a in writers for b in painters)
    return "cuda_ipc" if near else "shared_memory"
