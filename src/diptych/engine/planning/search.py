"""Ranks layouts: the most exact first, and among those the quickest.

A memory plan takes long to make, so only the layouts that could still win get one. Each layout starts with a rating
that assumes the best of its memory. The best rating is then replaced by one from a real plan, until the best is real.
"""

import functools
import heapq
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from diptych.config.options import Phase
from diptych.engine.planning.dry_run import DryRun
from diptych.engine.planning.estimates import Estimate, Estimator, Offloading
from diptych.engine.planning.fitting import UNCOUNTED_BYTES, ranks_on_host
from diptych.engine.planning.loads import Load, denoiser_load, load_of
from diptych.engine.planning.memory import Candidate
from diptych.engine.planning.memory_plan import GIB, MemoryPlan, main_method, unsplit_bytes, weight_bytes
from diptych.engine.planning.workload import USUAL_REQUEST, Workload, workload_of
from diptych.errors import InputError, OutOfMemoryError
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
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
    """Rates one stage's layouts on its hardware, for a usual `request`, or for the one `phase` of it that it runs.

    The rating of a layout with more than `most_loss` shows only that.
    """

    def __init__(
        self, dry_run: DryRun, request: Request = USUAL_REQUEST, phase: Phase | None = None, most_loss: float = math.inf
    ) -> None:
        self.dry_run, self.request, self.phase, self.most_loss = dry_run, request, phase, most_loss
        self._whole = dry_run.build_config(Degrees())
        fallbacks = fallback_configs(dry_run.machine.capability) if dry_run.options.quantization is None else []
        self._quants: list[QuantConfig] = [self._whole.quant, *fallbacks]
        self._model_in = functools.cache(self._build_in)
        self._loads = functools.cache(self._count_loads)
        self._free_bytes = functools.cache(lambda degrees: dry_run.free_bytes(degrees, _margin(degrees)))
        self._best_case = functools.cache(self._rate_best_case)
        self.rate = functools.cache(self._rate)

    @property
    def model(self) -> Model:
        """The model on one device, in the precision that was asked for."""
        return self._model_in(0)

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

        hopes = [self._best_case(degrees, 0) for degrees in layouts]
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

    def most_images_per_second(self, degrees: Degrees, loss: float) -> float:
        """Return a bound on a layout's throughput with at most so much `loss`, without making a memory plan."""
        ratings = (self._best_case(degrees, first) for first in range(int(loss) + 1))
        return max((rating.estimate.images_per_second for rating in ratings if rating.loss <= loss), default=0)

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
        fallback = self._fallback_of(first.build_config)
        estimator = self.estimator(degrees, fallback, [Offloading.of(plan) for plan in plans])
        most_tokens = min(plan.most_tokens for plan in plans) if first.build_config.batches_images else 0
        estimate = estimator.estimate(self.dry_run.options.max_num_seqs, most_tokens)
        loss = fallback + (0.5 if layout_warnings(first.model.networks) else 0)
        return Rating(degrees, loss, estimate, first.precision, any(plan.offloaded_units for plan in plans))

    def _rate(self, degrees: Degrees) -> Rating | None:
        """Plan a layout's memory, and rate it. Return None if the model cannot take it."""
        can_skip = functools.partial(self._can_skip, degrees)
        try:
            return self.rate_plans(degrees, self.dry_run.plans(degrees, margin=_margin(degrees), can_skip=can_skip))
        except OutOfMemoryError:
            return self._best_case(degrees, 0)._replace(loss=math.inf)
        except InputError:
            return None

    def _rate_best_case(self, degrees: Degrees, first_fallback: int) -> Rating:
        """Rate a layout as if a GPU held little but the denoiser's blocks. No memory plan does better."""
        options, machine = self.dry_run.options, self.dry_run.machine
        may_stream = len(self._quants) == 1 or options.enable_cpu_offload or options.enable_layerwise_offload
        for fallback in range(first_fallback, len(self._quants)):
            denoiser, _ = self._loads(fallback)
            missing = self._missing_bytes(degrees, denoiser.bytes, UNCOUNTED_BYTES)
            fits = not any(missing) or ((may_stream or fallback > 0) and max(missing) < machine.host_bytes)
            if fits:
                break
        estimator = self.estimator(degrees, fallback, [Offloading(in_a_step=size) for size in missing])
        return Rating(degrees, self._loss_of(fallback) if fits else math.inf, estimator.estimate(options.max_num_seqs))

    def _can_skip(self, degrees: Degrees, candidate: Candidate) -> bool:
        """Return whether a way to run a layout is too lossy, repeats the next, or fails by its weights alone."""
        config, dry_run = candidate.build_config, self.dry_run
        fallback = self._fallback_of(config)
        if self._loss_of(fallback) > self.most_loss:
            return True
        model, (denoiser, ar_model) = self._model_in(fallback), self._loads(fallback)
        split, unsplit = weight_bytes(model) - unsplit_bytes(model), unsplit_bytes(model)
        if not config.offloads:
            return any(self._missing_bytes(degrees, split, unsplit))
        if not candidate.streams:
            return any(self._missing_bytes(degrees, denoiser.bytes, UNCOUNTED_BYTES))
        if config.offloaded_experts == "down" and not (denoiser.experts_per_token or ar_model.experts_per_token):
            return True
        on_host = statistics.fmean(self._missing_bytes(degrees, split, unsplit + UNCOUNTED_BYTES))
        ranks = ranks_on_host(degrees, dry_run.options, dry_run.machine, dry_run.phase)
        return ranks * on_host > dry_run.machine.host_bytes

    def _missing_bytes(self, degrees: Degrees, split: int, repeated: int) -> list[float]:
        """Return what each pipeline rank's GPU lacks for its share of the `split` bytes and all `repeated` ones."""
        shares = degrees.pipeline_layer_partition or [1] * degrees.pipeline_parallel_size
        shard = split / degrees.tensor_parallel_size / sum(shares)
        return [
            max(shard * share + repeated - free, 0) if self.dry_run.machine.on_gpu else 0
            for share, free in zip(shares, self._free_bytes(degrees), strict=True)
        ]

    def estimator(self, degrees: Degrees, fallback: int, offloading: list[Offloading]) -> Estimator:
        """Return the estimator of a layout in the precision that was asked for, or in one of its fallbacks."""
        return Estimator(self.workload, *self._loads(fallback), degrees, self.dry_run.topology, offloading)

    def _count_loads(self, fallback: int) -> tuple[Load, Load]:
        """Return the loads of the denoiser and of the AR model in one of the precisions."""
        model = self._model_in(fallback)
        return denoiser_load(model), load_of([] if self.phase == "denoise" else [model.ar_model])

    def _loss_of(self, fallback: int) -> int:
        """Return the loss in a fallback. One that leaves the files' format as it is adds none."""
        if not fallback:
            return 0
        old, new = (main_method(self._model_in(number)) for number in (fallback - 1, fallback))
        return self._loss_of(fallback - 1) if old and new and old.label == new.label else fallback

    def _build_in(self, fallback: int) -> Model:
        return build_on_meta(self.dry_run.build, replace(self._whole, quant=self._quants[fallback]))

    def _fallback_of(self, config: BuildConfig) -> int:
        return [quant.name for quant in self._quants].index(config.quant.name)


def _weight_shards(degrees: Degrees) -> int:
    return degrees.tensor_parallel_size * degrees.pipeline_parallel_size


def _margin(degrees: Degrees) -> float:
    return 0 if _weight_shards(degrees) == degrees.ranks else _MARGIN


def _thousandths(values: list[int]) -> list[int]:
    return [max(1000 * value // sum(values), 1) for value in values]
