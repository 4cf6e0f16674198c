"""Ranks layouts: the most exact first, and among those the quickest.

A memory plan takes long to make, so only the layouts that could still win get one. Each layout starts with a rating
that assumes the best of its memory. The best rating is then replaced by one from a real plan, until the best is real.
"""

import functools
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from diptych.config.options import Phase
from diptych.engine.planning.dry_run import DryRun
from diptych.engine.planning.estimates import Estimate, Estimator, Offloading
from diptych.engine.planning.loads import Load, denoiser_load, load_of
from diptych.engine.planning.memory_plan import GIB, MemoryPlan, weight_bytes
from diptych.engine.planning.workload import USUAL_REQUEST, Workload, workload_of
from diptych.errors import InputError, OutOfMemoryError
from diptych.layers.block_stack import BlockStack
from diptych.loader.conversions import layout_warnings
from diptych.parallel import Degrees
from diptych.parallel.layout import split_layers
from diptych.quant import QuantConfig, fallback_configs
from diptych.request import Request
from diptych.runtime.model import Model, build_on_meta
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import DENOISE

_LEAST_OVERHEAD = 2 * GIB  # of a GPU, beside its weights
# A layout that could split the weights further leaves this share of the memory out. The ranks measure what is really
# free, and if that were less than expected, they would quantize where another layout would not have.
_MARGIN = 0.03


class Rating(NamedTuple):
    """How good a layout is."""

    degrees: Degrees
    loss: float  # 0 in the precision that was asked for, 1 in the first fallback and so on, and infinite if none fits
    estimate: Estimate
    precision: str | None = None  # None until a memory plan has been made, and if none fits
    offloads: bool = False


def latency(estimate: Estimate) -> tuple[float, ...]:
    """Order by the time of a request. If it decodes nothing, the time of a token still decides between equals."""
    return estimate.request_seconds, estimate.token_seconds or 0


def throughput(estimate: Estimate) -> tuple[float, ...]:
    return -estimate.images_per_second, *latency(estimate)


class LayoutSearch:
    """Rates one stage's layouts on its hardware, for a usual `request`, or for the one `phase` of it that it runs."""

    def __init__(self, dry_run: DryRun, request: Request = USUAL_REQUEST, phase: Phase | None = None) -> None:
        self.dry_run, self.request, self.phase = dry_run, request, phase
        self._whole = dry_run.build_config(Degrees())
        fallbacks = fallback_configs(dry_run.machine.capability) if dry_run.options.quantization is None else []
        self._quants: list[QuantConfig] = [self._whole.quant, *fallbacks]
        self._loads = functools.cache(self._count_loads)
        self.rate = functools.cache(self._rate)

    @functools.cached_property
    def model(self) -> Model:
        """The model on one device, in the precision that was asked for."""
        return build_on_meta(self.dry_run.build, self._whole)

    @functools.cached_property
    def workload(self) -> Workload:
        return workload_of(self.model, self.request, self.phase)

    def ranked(
        self, layouts: Iterable[Degrees], goal: Callable[[Estimate], tuple[float, ...]] = latency
    ) -> Iterator[Rating]:
        """Yield the layouts that the model can take, the best first. Of equals, the earlier one is the better.

        Of those that differ only in the kind of sequence parallelism, or in how they decode, only the best is yielded.
        """

        def order(rating: Rating) -> tuple[float, ...]:
            degrees = rating.degrees
            drops_option = self.dry_run.options.enable_expert_parallel and not degrees.enable_expert_parallel
            least_need_first = -_weight_shards(degrees) if rating.loss == math.inf else 0
            return drops_option, rating.loss, least_need_first, *goal(rating.estimate)

        hopes = [self._best_case(degrees) for degrees in layouts]
        heap = [(order(rating), number, False, rating) for number, rating in enumerate(hopes)]
        heapq.heapify(heap)
        planned = set()
        while heap:
            _, number, is_real, rating = heapq.heappop(heap)
            kind = replace(rating.degrees, ulysses_degree=1, ring_degree=1, ar_tensor_parallel_size=1)
            if is_real:
                yield rating
            elif kind not in planned and (real := self.rate(rating.degrees)):
                planned.add(kind)
                heapq.heappush(heap, (order(real), number, True, real))

    def with_partitions(self, degrees: Degrees) -> list[Degrees]:
        """Return a layout with each division of the layers that is worth trying on its cards.

        Those of unequal cards follow their speeds, their memory, and the mean of both.
        """
        cards = self.dry_run.topology.pipeline_cards(degrees)
        if degrees.pipeline_layer_partition or len({(card.bytes // GIB, card.flops) for card in cards}) == 1:
            return [degrees]
        stacks = [module for module in self.model.networks.modules() if isinstance(module, BlockStack)]
        denoising = {unit.module for unit in self.model.offload_units() if DENOISE in unit.work_kinds}
        depth = max((stack.count for stack in stacks if stack[0] in denoising), default=0)
        depth = depth or max((stack.count for stack in stacks), default=0)
        if depth < len(cards):
            return [degrees]
        on_every_rank = weight_bytes(self.model) - sum(OffloadUnit(stack, ()).bytes for stack in stacks)
        taken = on_every_rank + self.model.activation_bytes(DENOISE) + _LEAST_OVERHEAD
        by_speed = _thousandths([card.flops for card in cards])
        by_memory = _thousandths([max(card.bytes - taken, GIB) for card in cards])
        between = [speed + memory for speed, memory in zip(by_speed, by_memory, strict=True)]
        even, *uneven = (
            tuple(map(len, split_layers(depth, shares))) for shares in ([1] * len(cards), by_speed, between, by_memory)
        )
        partitions = [partition for partition in dict.fromkeys(uneven) if partition != even]
        return [degrees, *(replace(degrees, pipeline_layer_partition=partition) for partition in partitions)]

    def rate_plans(self, degrees: Degrees, plans: list[MemoryPlan]) -> Rating:
        """Rate a layout by the memory plans of its pipeline ranks."""
        first = plans[0]
        fallback = [quant.name for quant in self._quants].index(first.build_config.quant.name)
        estimator = self.estimator(degrees, fallback, [Offloading.of(plan) for plan in plans])
        most_tokens = min(plan.most_tokens for plan in plans) if first.build_config.batches_images else 0
        estimate = estimator.estimate(self.dry_run.options.max_num_seqs, most_tokens)
        loss = fallback + (0.5 if layout_warnings(first.model.networks) else 0)
        return Rating(degrees, loss, estimate, first.precision, any(plan.offloaded_units for plan in plans))

    def _rate(self, degrees: Degrees) -> Rating | None:
        """Plan a layout's memory, and rate it. Return None if the model cannot take it."""
        margin = 0 if _weight_shards(degrees) == degrees.ranks else _MARGIN
        try:
            return self.rate_plans(degrees, self.dry_run.plans(degrees, margin=margin))
        except OutOfMemoryError:
            return self._best_case(degrees)._replace(loss=math.inf)
        except InputError:
            return None

    def _best_case(self, degrees: Degrees) -> Rating:
        """Rate a layout as if a GPU held little but the denoiser's blocks. No memory plan does better."""
        options, machine = self.dry_run.options, self.dry_run.machine
        cards = self.dry_run.topology.pipeline_cards(degrees)
        shares = degrees.pipeline_layer_partition or [1] * len(cards)
        may_stream = len(self._quants) == 1 or options.enable_cpu_offload or options.enable_layerwise_offload
        for fallback in range(len(self._quants)):
            denoiser, _ = self._loads(fallback)
            shard = denoiser.bytes / degrees.tensor_parallel_size / sum(shares)
            missing = [
                max(shard * share + _LEAST_OVERHEAD - card.bytes, 0) if machine.on_gpu else 0
                for share, card in zip(shares, cards, strict=True)
            ]
            fits = not any(missing) or ((may_stream or fallback > 0) and max(missing) < machine.host_bytes)
            if fits:
                break
        estimator = self.estimator(degrees, fallback, [Offloading(in_a_step=size) for size in missing])
        return Rating(degrees, fallback if fits else math.inf, estimator.estimate(options.max_num_seqs))

    def estimator(self, degrees: Degrees, fallback: int, offloading: list[Offloading]) -> Estimator:
        """Return the estimator of a layout in the precision that was asked for, or in one of its fallbacks."""
        return Estimator(self.workload, *self._loads(fallback), degrees, self.dry_run.topology, offloading)

    def _count_loads(self, fallback: int) -> tuple[Load, Load]:
        """Return the loads of the denoiser and of the AR model in one of the precisions."""
        model = self.model
        if fallback:
            model = build_on_meta(self.dry_run.build, replace(self._whole, quant=self._quants[fallback]))
        return denoiser_load(model), load_of([] if self.phase == "denoise" else [model.ar_model])


def _weight_shards(degrees: Degrees) -> int:
    return degrees.tensor_parallel_size * degrees.pipeline_parallel_size


def _thousandths(values: list[int]) -> list[int]:
    return [max(1000 * value // sum(values), 1) for value in values]
