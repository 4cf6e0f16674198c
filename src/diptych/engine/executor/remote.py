"""A model whose weights are in other processes."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from diptych.config.torchrun import find_launch
from diptych.engine.executor import wire
from diptych.engine.executor.data_parallel import DataParallelRouter, WarmUp
from diptych.engine.executor.disagg import DisaggRouter
from diptych.engine.executor.launcher import LocalLauncher
from diptych.engine.executor.multiproc import MultiprocExecutor
from diptych.engine.executor.uniproc import Processes
from diptych.engine.lora_manager import check_lora
from diptych.engine.planning.placement import Placed, choose_connector, count_ranks, with_shares
from diptych.engine.startup import find_tensors
from diptych.errors import InputError
from diptych.loader.checkpoint import Checkpoint
from diptych.request import Request
from diptych.runtime.model import Model


class Remote(NamedTuple):
    model: Model  # without storage; it checks requests
    host: Processes

    @property
    def settings(self) -> dict[str, Any]:
        return self.host.settings

    @property
    def load_seconds(self) -> float:
        return self.host.load_seconds

    def prepare(self, request: Request) -> bytes:
        return _pack(self.model, request)


def _pack(model: Model, request: Request) -> bytes:
    model.capabilities.check_request(request)
    settled, warnings = wire.settle(request)
    model.program(settled)
    check_lora(model, settled)
    return wire.pack(settled, warnings)


def start_remote(
    checkpoint: Checkpoint,
    model: Model,
    placed: Sequence[Placed],
    supervised: bool,
    warm_up: tuple[Request, float] | None,
) -> Remote:
    """It returns before the weights are loaded. Replicas are always `supervised`: if one fails, it is replaced."""
    if not sys.platform.startswith("linux"):
        raise InputError("Worker processes need Linux: run on one device, and without the server.")
    options, site = placed[0].options, _sites(placed)
    find_tensors(checkpoint, model, options)
    placed, shared = with_shares(placed), {}
    if len(placed) > 1:
        shared = {"connector": choose_connector(placed)}

    def launch(replica: int) -> Processes:
        first, *second = (
            MultiprocExecutor(checkpoint.name, own.model_copy(update=shared), degrees, phase, site(devices[replica]))
            for phase, own, degrees, devices, _ in placed
        )
        if not second:
            return first
        settings = shared | {"ar_tensor_parallel_size": placed[0].degrees.ranks}
        return DisaggRouter(first, second[0], options.max_inflight or options.max_num_seqs, settings)

    replicas = options.data_parallel_size
    if find_launch() or not (supervised or replicas > 1 or options.distributed_executor_backend == "ray"):
        return Remote(model, launch(0))
    return Remote(model, DataParallelRouter(launch, replicas, warm_up and WarmUp(_pack(model, warm_up[0]), warm_up[1])))


def _sites(placed: Sequence[Placed]) -> Callable[[Sequence[int]], LocalLauncher]:
    options, ranks = placed[0].options, count_ranks(placed)
    if options.distributed_executor_backend == "mp":
        return lambda devices: LocalLauncher(devices, ranks)
    try:
        from diptych.engine.executor import ray_launcher
    except ImportError as error:
        raise InputError(f"Ray cannot be loaded ({error}); install the extra 'ray', or use the backend 'mp'.") from None
    ray_launcher.connect(options.ray_address)
    on_gpus = placed[0].machine.on_gpu and not options.names_a_gpu
    return lambda devices: ray_launcher.RayLauncher(len(devices), ranks, on_gpus)
