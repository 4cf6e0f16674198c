"""Tries to fit one build of a model into the ranks' memory, with its weights on the device or partly on the host."""

import bisect
import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from diptych.config.options import Options, Phase
from diptych.engine.planning.costs import useful_pass_tokens
from diptych.engine.planning.hardware import Machine
from diptych.engine.planning.memory_messages import Need, precision_of
from diptych.engine.planning.memory_plan import (
    GIB,
    MemoryPlan,
    activation_bytes,
    main_quantization,
    step_cache_bytes,
    unit_bytes,
    weight_bytes,
)
from diptych.errors import InputError
from diptych.layers.build_config import BuildConfig
from diptych.parallel import Degrees
from diptych.parallel.world import World
from diptych.runtime.model import Model, page_shape
from diptych.runtime.offload.policy import OffloadPolicy, OffloadUnit, choose_resident
from diptych.runtime.work import DECODE, DENOISE, WORK_KINDS

_LARGEST_DEFAULT_POOL = 12 * GIB
UNCOUNTED_BYTES = 3 * GIB // 2  # kept free on a full device, for kernel code, workspaces and fragmentation
_HELD_BY_REQUESTS = 2 * GIB  # the most that requests may hold outside the pool, for which offloaded weights make way
_MOST_BATCH_TOKENS = 2**17
_LARGEST_ENCODER_CACHE = GIB
_SMALLEST_ENCODER_CACHE = GIB // 16  # a few prompts, so that a run of seeds still encodes once
_ENCODER_CACHES_OF_HOST = 0.05  # the share of all ranks' together

# Offloaded weights are pinned, so they cannot be swapped out to make room for anything else.
_USABLE_OF_HOST = 0.9


class _HostMargin(NamedTuple):
    """The host memory that offloaded weights leave."""

    for_each_process: int  # Python, torch and CUDA take about 0.8 GiB, and the rest is for tensors being loaded
    for_the_system: int


# A precision is given up only for the least margin. What is merely useful, such as a larger pool, leaves the ample one.
_LEAST_MARGIN = _HostMargin(5 * GIB // 4, GIB // 2)
_AMPLE_MARGIN = _HostMargin(3 * GIB // 2, 3 * GIB // 2)


def least_among_peers(world: World, value: int) -> int:
    """Return the least `value` among the ranks that hold the same layers as this one."""
    return _least_by_pipeline_rank(world, value)[world.rank // world.degrees.ranks_per_layer]


def _least_by_pipeline_rank(world: World, value: int) -> list[int]:
    """Return, for each pipeline rank, the least `value` among the ranks that hold its layers."""
    own = world.rank // world.degrees.ranks_per_layer
    return world.all_reduce_min(
        [value if rank == own else 2**62 for rank in range(world.degrees.pipeline_parallel_size)]
    )


def ranks_on_host(degrees: Degrees, options: Options, machine: Machine, phase: Phase | None) -> int:
    """Return how many ranks share this host's memory.

    Another stage is assumed to need as much as this one. Where Ray puts other groups is not known.
    """
    if machine.launch:
        return machine.launch.local_ranks
    groups = options.data_parallel_size * (2 if phase else 1)
    return degrees.ranks * (groups if options.distributed_executor_backend == "mp" else 1)


@dataclass
class Fitter:
    """Tries to fit one model. `resident` and `offloaded` return a plan, or else the memory that it would need.

    Pipeline ranks differ in their weights, their KV pages and their `available` bytes. So the ranks agree on numbers
    of pages and tokens, and on by how much they are short, and not on sizes.
    """

    model: Model
    build_config: BuildConfig
    options: Options
    machine: Machine
    world: World
    available: int
    tokens: int
    context_share: float

    def __post_init__(self) -> None:
        self._precision = precision_of(main_quantization(self.model, self.build_config))
        self._page = self._largest_among_peers(page_shape(self.model, self.build_config.dtype).bytes)
        (self._largest_page,) = self.world.all_reduce_max([self._page])
        self._least_pages = self._count_least_pages()
        self._step_cache = step_cache_bytes(self.model, self.build_config, self.tokens)
        self._ranks_on_host = ranks_on_host(self.world.degrees, self.options, self.machine, self.build_config.phase)
        self._uncounted = UNCOUNTED_BYTES if self.machine.on_gpu else 0
        self._plan = functools.partial(MemoryPlan, self.model, self.build_config, self.available, self._page)

    def resident(self) -> MemoryPlan | Need:
        """Plan with all weights on the device. The pool takes what is left, as far as that is useful."""
        model, least_pool = self.model, self._least_pages * self._page
        activations = activation_bytes(model, self.tokens)
        fixed = self._largest_among_peers(weight_bytes(model) + activations + self._step_cache)
        if (least := self._with_largest_shortfall(fixed + least_pool)) > self.available:
            return Need(self._precision, least)
        if self.build_config.layout.pipeline.size > 1:
            # Only a pass of several images keeps a pipeline busy, so its activations take up to half of what is left.
            wanted = model.activation_bytes(DENOISE, useful_pass_tokens(self.build_config.layout)) - activations
            further = min(self._largest_among_peers(max(wanted, 0)), (self.available - fixed - least_pool) // 2)
            activations, fixed = activations + further, fixed + further
        room = self.available - fixed
        if model.min_pool_tokens:  # its longest context is rare, so half of the rest stays free for large images
            room = (room + least_pool) // 2
        for_all_seqs = self.options.max_num_seqs * model.default_pages_per_seq * self._page
        pool = self._agreed_pool(
            min(room, max(min(for_all_seqs, _LARGEST_DEFAULT_POOL), model.max_length * self._page))
        )
        (spare,) = self.world.all_reduce_min([self.available - fixed - pool + self._step_cache])
        return self._plan(pool=pool, peak=fixed + pool, spare=spare, most_tokens=self._most_tokens(activations))

    def offloaded(self, policy: OffloadPolicy, may_stream: bool, grows_pool: bool = True) -> MemoryPlan | Need:
        """Plan with some weights on the host.

        Unless it `may_stream`, only idle weights are there, and a network is on the device for the whole of its phase.
        The pool is small, since each of its bytes displaces one of weights. If the model allows less than its longest
        context, the pool grows toward that only as far as no weights have to stream for it, and if the host has
        room for those that it displaces.
        """
        model, uncounted, whole_phase = self.model, self._uncounted, self._whole_phase()
        units, sizes = self._units_and_sizes
        fixed = weight_bytes(self.model) - sum(sizes) + self._step_cache
        pool = self._least_pages * self._page
        if model.min_pool_tokens and grows_pool:
            for_any_work = activation_bytes(model, self.tokens) + _HELD_BY_REQUESTS
            taken = uncounted + fixed + max(whole_phase, for_any_work)
            pool = self._agreed_pool(min(self.available - taken, model.max_length * self._page))
        fixed += pool

        def choices(room: int) -> list[tuple[frozenset[int], int]]:
            """Return, for each kind of work, the units that stay on the device and the memory in use."""
            found = []
            for work in WORK_KINDS:
                activations = model.activation_bytes(work, self.tokens)
                residency = choose_resident(units, sizes, work, room - activations, policy)
                found.append((residency.resident, fixed + residency.bytes + activations))
            return found

        room = self.available - uncounted - fixed
        staying = frozenset.intersection(*(resident for resident, _ in choices(room - _HELD_BY_REQUESTS)))
        if any(unit.streams and number not in staying for number, unit in enumerate(units)):
            # Once some layers stream, offload every network that can be moved whole, even if it fits here. At run time
            # its memory may hold one more layer.
            staying = frozenset(number for number in staying if units[number].streams)
        offloaded = [unit for number, unit in enumerate(units) if number not in staying]
        least = self._with_largest_shortfall(uncounted + max(need for _, need in choices(0)))
        least_without_streaming = self._with_largest_shortfall(uncounted + fixed + whole_phase)
        peak = self._largest_among_peers(max(need for _, need in choices(room)))
        pinned = self._pinned_on_host(sum(size for number, size in enumerate(sizes) if number not in staying))
        host = self._host_bytes(pinned, _LEAST_MARGIN)
        if not may_stream and least_without_streaming > self.available:
            return Need(self._precision, max(least, least_without_streaming))
        caches = self._ranks_on_host * self._wanted_encoder_cache() if host else 0
        if (
            self._host_bytes(pinned, _AMPLE_MARGIN) + caches > self.machine.host_bytes
            and pool > self._least_pages * self._page
        ):
            return self.offloaded(policy, may_stream, grows_pool=False)
        if least > self.available or host > self.machine.host_bytes:
            return Need(self._precision, least if least > self.available else None, host)
        spare = min(self.available - least, _HELD_BY_REQUESTS)
        least_for_denoising = choose_resident(units, sizes, DENOISE, room=0, policy=policy).bytes
        most_tokens = self._most_tokens(room - spare - least_for_denoising)
        streamed = {
            work: sum(sizes[n] for n, unit in enumerate(units) if work in unit.work_kinds and n not in resident)
            for work, (resident, _) in zip(WORK_KINDS, choices(room), strict=True)
        }
        plan = self._plan(pool=pool, peak=peak, spare=spare, most_tokens=most_tokens)
        return dataclasses.replace(plan, offloaded_units=offloaded, policy=policy, streamed_bytes=streamed)

    def must_stream(self) -> bool:
        """Return whether the network of some phase is too large for the device, however the idle ones are placed."""
        _, sizes = self._units_and_sizes
        fixed = weight_bytes(self.model) - sum(sizes) + self._step_cache + self._least_pages * self._page
        return self._with_largest_shortfall(self._uncounted + fixed + self._whole_phase()) > self.available

    def encoder_cache_bytes(self, plan: MemoryPlan) -> int:
        """Return the bound of the encoder cache, which is the same on all ranks. It makes way for offloaded weights."""
        taken = self._host_bytes(self._pinned_on_host(plan.offloaded_bytes), _AMPLE_MARGIN)
        left = max((self.machine.host_bytes - taken) // self._ranks_on_host, _SMALLEST_ENCODER_CACHE)
        (bound,) = self.world.all_reduce_min([min(self._wanted_encoder_cache(), left)])
        return bound

    @functools.cached_property
    def _units_and_sizes(self) -> tuple[list[OffloadUnit], list[int]]:
        """The units that have weights, and their bytes."""
        sized = [
            (unit, size) for unit, size in zip(self.model.offload_units(), unit_bytes(self.model), strict=True) if size
        ]
        return [unit for unit, _ in sized], [size for _, size in sized]

    def _whole_phase(self) -> int:
        """Return the memory of the units and activations of decoding or of denoising, whichever is more."""
        return max(
            self.model.activation_bytes(work, self.tokens)
            + sum(size for unit, size in zip(*self._units_and_sizes, strict=True) if work in unit.work_kinds)
            for work in (DECODE, DENOISE)
        )

    def _wanted_encoder_cache(self) -> int:
        share = int(_ENCODER_CACHES_OF_HOST * self.machine.host_bytes) // self._ranks_on_host
        return min(share, _LARGEST_ENCODER_CACHE) if self.options.enable_prefix_caching else 0

    def _count_least_pages(self) -> int:
        """Return the pages of the smallest pool that will do."""
        if not self._largest_page:
            return 0
        if not (size := self.options.kv_cache_memory_bytes):
            return self.model.min_pool_tokens or int(self.context_share * self.model.max_length)
        if size < self._largest_page:
            raise InputError(f"kv_cache_memory_bytes is {size}, but one token takes {self._largest_page} bytes.")
        return size // self._largest_page

    def _agreed_pool(self, room: int) -> int:
        """Return the bytes of this rank's pool, which has as many pages as fit into every rank's `room`."""
        if not self._page or self.options.kv_cache_memory_bytes:
            return self._least_pages * self._page
        (pages,) = self.world.all_reduce_min([room // self._page])
        return max(pages, self._least_pages) * self._page

    def _largest_among_peers(self, size: int) -> int:
        """Return the largest `size` among the ranks that hold the same layers as this one."""
        return -least_among_peers(self.world, -size)

    def _with_largest_shortfall(self, need: int) -> int:
        """Return a need that exceeds this rank's available memory by as much as any rank's `need` exceeds its own."""
        (shortfall,) = self.world.all_reduce_max([need - self.available])
        return self.available + shortfall

    def _pinned_on_host(self, offloaded: int) -> int:
        """Return what a host's ranks pin together if this one offloads so many bytes. It is the same on all ranks."""
        by_pipeline_rank = [-size for size in _least_by_pipeline_rank(self.world, -offloaded)]
        launch, ranks = self.machine.launch, self._ranks_on_host
        is_one_host = launch is None or launch.local_ranks == launch.ranks
        return ranks * (sum(by_pipeline_rank) // len(by_pipeline_rank) if is_one_host else max(by_pipeline_rank))

    def _host_bytes(self, pinned: int, margin: _HostMargin) -> int:
        """Return the memory that a host needs for so many pinned bytes."""
        if not pinned:
            return 0
        need = pinned + self._ranks_on_host * margin.for_each_process + margin.for_the_system
        return max(need, math.ceil(pinned / _USABLE_OF_HOST))

    def _most_tokens(self, room: int) -> int:
        """Return the most tokens of a denoising pass whose activations fit in `room`, or in those of a usual pass."""
        room = max(room, self.model.activation_bytes(DENOISE, self.tokens))
        return bisect.bisect(range(_MOST_BATCH_TOKENS), room, key=lambda n: self.model.activation_bytes(DENOISE, n)) - 1
