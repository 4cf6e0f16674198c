"""The memory plan: tries the ways to run a model, from the most exact on, and takes the first that fits.

`fitting` tries one way, `memory_plan` holds the result, and `memory_messages` explains it.
"""

import contextlib
import dataclasses
import gc
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from diptych.config.options import Options
from diptych.engine.planning.fitting import Fitter, least_among_peers
from diptych.engine.planning.hardware import Machine
from diptych.engine.planning.memory_messages import Need, announce_plan, refusal
from diptych.engine.planning.memory_plan import GIB, MemoryPlan, main_method
from diptych.errors import InputError
from diptych.layers.build_config import BuildConfig
from diptych.parallel import Layout
from diptych.parallel.world import World
from diptych.quant import fallback_configs
from diptych.runtime.model import Model, build_on_meta
from diptych.runtime.offload.policy import OffloadPolicy

CONTEXT_BYTES = int(0.6 * GIB)  # the CUDA context of each process

_LEAST_CONTEXT_SHARE = 0.6  # enough to edit one image with the models whose inputs take the most tokens


class Candidate(NamedTuple):
    """One way to run the model."""

    build_config: BuildConfig
    may_stream: bool = True  # whether weights may cross the bus in every denoising step, or for every token
    context_share: float = 1  # of the model's longest context, which the KV pool must hold

    @property
    def streams(self) -> bool:
        return self.build_config.offloads and self.may_stream


CanSkip = Callable[[Candidate], bool]
"""Says without building it that a candidate need not be tried. It gives all ranks the same answer."""


def available_bytes(machine: Machine) -> int:
    """Return the device's free memory, including what torch's allocator has cached."""
    if not machine.on_gpu:
        return machine.bytes
    return free_gpu_bytes(machine.device)


def free_gpu_bytes(device: torch.device) -> int:
    """Return a GPU's free memory, including what torch's allocator has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def plan_memory(
    build: Callable[[BuildConfig], Model],
    asked: BuildConfig,
    options: Options,
    machine: Machine,
    world: World,
    free: int,
    tokens: int = 0,
    announce: bool = True,
    can_skip: CanSkip | None = None,
) -> MemoryPlan:
    """Return the most exact plan that fits. `_candidates` has the order.

    `tokens` are those of a denoising step, if the image is larger than the default.

    Each way takes a build of the model, which is most of the time. With `can_skip`, the ways that an earlier one
    shows to fail are skipped too. What skipped ways would need is then missing from the messages.

    The ranks that hold the same layers plan for the one with the least room and the one with the largest share. A way
    must fit every pipeline rank, so all choose the same precision and number of KV pages, and their schedulers agree.
    """
    if options.gpu_memory_utilization and machine.on_gpu:
        free = min(free, int(options.gpu_memory_utilization * machine.bytes) - CONTEXT_BYTES - world.nccl_bytes)
    available = least_among_peers(world, max(free, 0) // world.ranks_per_device)
    machine = machine.agreed(world)
    policy = OffloadPolicy(only_in_use=options.enable_cpu_offload, always_stream=options.enable_layerwise_offload)
    needs: list[Need] = []
    build = building_once(build)
    must_stream = set[str]()  # the quantizations that fit in no other way

    def is_worth_trying(candidate: Candidate) -> bool:
        if candidate.context_share < 1 and not needs:  # the last; only a build shows that a layout is impossible
            return True
        if not candidate.streams and candidate.build_config.quant.name in must_stream:
            return False
        return not (can_skip and can_skip(candidate))

    candidates = _candidates(build, asked, options, machine, world, is_worth_trying)
    for build_config, may_stream, context_share in filter(is_worth_trying, candidates):
        model = build_on_meta(build, build_config)
        fitter = Fitter(model, build_config, options, machine, world, available, tokens, context_share)
        found = fitter.offloaded(policy, may_stream) if build_config.offloads else fitter.resident()
        if isinstance(found, MemoryPlan):
            if announce:
                announce_plan(found, needs, asked, machine, options)
            return dataclasses.replace(found, encoder_cache=fitter.encoder_cache_bytes(found))
        needs.append(found)
        if can_skip and fitter.must_stream():
            must_stream.add(build_config.quant.name)
    raise refusal(needs, available, options, machine)


def building_once(build: Callable[[BuildConfig], Model]) -> Callable[[BuildConfig], Model]:
    """Return `build` with a cache, since even a model without storage takes a while."""
    configs: list[BuildConfig] = []  # they cannot be hashed
    models: list[Model] = []
    lock = threading.Lock()

    def cached(config: BuildConfig) -> Model:
        with lock:
            if config not in configs:
                with _without_garbage_collection():
                    models.append(build(config))
                configs.append(config)
            return models[configs.index(config)]

    return cached


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector. A build makes so many lasting objects that it would scan the whole heap again and again."""
    was_enabled = gc.isenabled()
    if was_enabled:  # otherwise another thread may have paused it, and will resume it
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _candidates(
    build: Callable[[BuildConfig], Model],
    asked: BuildConfig,
    options: Options,
    machine: Machine,
    world: World,
    is_worth_trying: Callable[[Candidate], bool],
) -> Iterator[Candidate]:
    """Yield the ways to run the model, from the most exact and the fastest on.

    The order is: as asked; as asked with idle networks on the host; in 8 bits; in 8 bits with streaming; in 4 bits.
    A quantization that the user named is never changed, and neither are weights that are stored in as few bits.
    """
    forces_offload = options.enable_cpu_offload or options.enable_layerwise_offload
    if not machine.on_gpu:
        yield Candidate(dataclasses.replace(asked, offloads=forces_offload))
        return
    fallbacks = fallback_configs(machine.capability) if options.quantization is None else []
    yield from _placements(asked, forces_offload, may_stream=forces_offload or not fallbacks)
    smallest = asked
    for quant in fallbacks:
        fallback = dataclasses.replace(asked, quant=quant)
        first = next(filter(is_worth_trying, _placements(fallback, forces_offload, may_stream=True)), None)
        if first is None or world.all_agree(_changes_precision(build, smallest, first.build_config)):
            smallest = fallback
        yield from _placements(smallest, forces_offload, may_stream=True)
    yield Candidate(_with_least_memory(smallest), context_share=_LEAST_CONTEXT_SHARE)


def _placements(config: BuildConfig, forces_offload: bool, may_stream: bool) -> Iterator[Candidate]:
    """Yield the places that the weights of one precision can have, from the fastest on. All give the same result."""
    if not forces_offload:
        yield Candidate(config)
    if not forces_offload and may_stream:
        yield Candidate(dataclasses.replace(config, offloads=True, offloaded_experts="down"))
    yield Candidate(dataclasses.replace(config, offloads=True), may_stream)
    yield Candidate(_with_least_memory(config), may_stream)


def _with_least_memory(config: BuildConfig) -> BuildConfig:
    return dataclasses.replace(config, offloads=True, vae_tiling=True, offloaded_experts="all")


def _changes_precision(build: Callable[[BuildConfig], Model], before: BuildConfig, fallback: BuildConfig) -> bool:
    """Return whether a fallback works on this rank, and changes the format of most weights.

    It does not if the files hold them in as few bits already, as a single file in FP8 does.
    """
    on_one_device = dataclasses.replace(before, layout=Layout(), ar_layout=Layout())  # so that all layouts share it
    try:
        old, new = (main_method(build_on_meta(build, config)) for config in (on_one_device, fallback))
    except InputError:  # the fallback's blocks do not fit this layout's shards
        return False
    return new is not None and (old is None or old.label != new.label)
