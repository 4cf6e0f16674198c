"""Chooses and starts the executor that a deployment needs."""

import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

from diptych.engine.executor.data_parallel import DataParallelRouter, WarmUp
from diptych.engine.executor.disagg import DisaggRouter
from diptych.engine.executor.messages import PackedRequest
from diptych.engine.executor.multiproc import Launcher, LocalLauncher, MultiprocExecutor
from diptych.engine.executor.protocol import Executor
from diptych.engine.executor.serialization import pack_options
from diptych.engine.executor.uniproc import UniProcExecutor
from diptych.engine.planning.hardware import on_device
from diptych.engine.planning.placement import Placement, StagePlacement, choose_connector, count_ranks, with_shares
from diptych.engine.startup import find_weights, start
from diptych.errors import InputError
from diptych.loader.hub import resolved_snapshots
from diptych.parallel.world import World

log = logging.getLogger("diptych")


def start_executor(placement: Placement, supervised: bool, warm_up: WarmUp | None) -> Executor[Any]:
    """Start an executor. One in this process is returned loaded; worker processes load after this has returned.

    If `supervised`, the weights go into worker processes that are replaced when they fail. That is always so for
    replicas and on Ray, and never under torchrun, where restarting is torchrun's job.
    """
    options = placement.stages[0].options
    supervised = supervised or options.data_parallel_size > 1 or options.distributed_executor_backend == "ray"
    if not supervised and count_ranks(placement.stages) == 1:
        return _start_in_this_process(placement)
    launch_replica = _replica_factory(placement)
    if supervised and placement.launch is None:
        return DataParallelRouter(placement.model, launch_replica, options.data_parallel_size, warm_up)
    return launch_replica(0)


def _start_in_this_process(placement: Placement) -> UniProcExecutor:
    stage = placement.stages[0]
    options = stage.options
    if placement.launch and options.gpus is None:
        log.warning("No layout is given, so each process of torchrun has an engine of its own; pass gpus to share one.")
    if placement.deployment.stages[-1].devices is not None:
        options = on_device(options, stage.devices[0][0])
    return UniProcExecutor(start(placement.checkpoint, placement.build, options, World(), launch=placement.launch))


def _replica_factory(placement: Placement) -> Callable[[int], Executor[PackedRequest]]:
    """Check what can be checked before any process starts, and return a function that starts a replica's workers."""
    if not sys.platform.startswith("linux"):
        raise InputError(
            "The server and several devices need worker processes, which need Linux; on Windows, use WSL 2. "
            "`diptych generate` and `Engine` run here on one device."
        )
    options = placement.stages[0].options
    for stage in placement.stages:
        pack_options(stage.options)
    make_launcher = _launcher_factory(placement.stages)
    find_weights(placement.checkpoint, placement.model, options)
    snapshots = resolved_snapshots()  # now, so that a replica that restarts loads the same commits
    stages = with_shares(placement.stages)
    connector = {"connector": choose_connector(stages)} if len(stages) > 1 else {}

    def launch_stage(stage: StagePlacement, replica: int) -> MultiprocExecutor:
        stage = stage._replace(options=stage.options.model_copy(update=connector))
        return MultiprocExecutor(placement, stage, make_launcher(stage.devices[replica]), snapshots)

    def launch_replica(replica: int) -> Executor[PackedRequest]:
        if len(stages) == 1:
            return launch_stage(stages[0], replica)
        ar, denoise = (launch_stage(stage, replica) for stage in stages)
        settings = connector | {"ar_tensor_parallel_size": stages[0].degrees.ranks_per_layer}
        return DisaggRouter(ar, denoise, options.max_inflight or options.max_num_seqs, settings)

    return launch_replica


def _launcher_factory(stages: Sequence[StagePlacement]) -> Callable[[Sequence[int]], Launcher]:
    """Return a function that makes the launcher for ranks on the given devices. Connect to Ray if it is used."""
    options = stages[0].options
    engine_ranks = count_ranks(stages)
    if options.distributed_executor_backend == "mp":
        return lambda devices: LocalLauncher(devices, engine_ranks, stages[0].machine.launch)
    try:
        from diptych.engine.executor import ray_cluster, ray_launcher
    except ImportError as error:
        raise InputError(f"Ray cannot be loaded ({error}); install the extra 'ray', or use the backend 'mp'.") from None
    ray_cluster.connect(options.ray_address)
    on_gpus = stages[0].machine.on_gpu and not options.names_a_gpu
    return lambda devices: ray_launcher.RayLauncher(len(devices), engine_ranks, on_gpus)
