"""The estimates that `diptych plan` prints: of the layout in use, of its runners-up, and of replicas."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from diptych.config.options import DEGREES, DENOISE_DEGREES
from diptych.engine.planning.degrees import candidates, for_decoding
from diptych.engine.planning.memory_plan import MemoryPlan
from diptych.engine.planning.placement import StagePlacement
from diptych.engine.planning.search import LayoutSearch, Rating, throughput
from diptych.engine.planning.topology import find_topology
from diptych.parallel import Degrees
from diptych.request import Request

_RUNNERS_UP = 3
_WORTH_TELLING = 1.05  # the least gain in speed


def compare_layouts(stage: StagePlacement, plans: list[MemoryPlan], sized: Request | None) -> dict[str, Any]:
    """Return a stage's entry in the report's `estimates`. `sized` is a request with another size than the default."""
    search, ranks = stage.search, stage.degrees.ranks
    if sized is not None:
        request = search.request.model_copy(update={"height": sized.height, "width": sized.width, "aspect_ratio": None})
        search = LayoutSearch(search.dry_run, request, search.phase)
    chosen = search.rate_plans(stage.degrees, plans)
    runners_up, most_images, fewer_cards = [], None, None
    if ranks > 1:
        free_search = _with_open_degrees(search, replicas=1)
        others = (rating for rating in free_search.ranked(_useful(free_search)) if rating.precision)
        others = (rating for rating in others if str(rating.degrees) != str(stage.degrees))
        runners_up = [_entry(rating, search) for rating in itertools.islice(others, _RUNNERS_UP)]
        if search.phase is None:
            most_images = _most_images(chosen, free_search)
            fewer_cards = _on_fastest_cards(chosen, search, stage.devices)
    topology = search.dry_run.topology
    return {
        "cards": dict(Counter(card.name for card in topology.cards)),
        "interconnect": topology.link.name,
        "interconnect_gb_per_second": topology.link.bytes_per_second / 1e9,
        "interconnect_source": topology.link_source,
        "request": search.workload._asdict(),
        "chosen": _entry(chosen, search),
        "runners_up": runners_up,
        "most_images": most_images,
        "fewer_cards": fewer_cards,
    }


def _useful(search: LayoutSearch) -> list[Degrees]:
    """Return the layouts in which every rank has work of its own."""
    return [degrees for degrees in candidates(search) if degrees.cfg_parallel_size <= search.workload.branches]


def _with_open_degrees(search: LayoutSearch, replicas: int, most_loss: float = math.inf) -> LayoutSearch:
    """Return a search in which no degree is given, for each of some replicas that divide the cards among them."""
    dry_run = search.dry_run
    given = set(DEGREES) - ({"ulysses_degree", "ring_degree", "cfg_parallel_size"} if search.phase == "ar" else set())
    changes = dict.fromkeys((*given, "pipeline_layer_partition")) | {
        "gpus": len(dry_run.topology.cards) // replicas,
        "data_parallel_size": dry_run.options.data_parallel_size * replicas,
    }
    options = dry_run.options.model_copy(update=changes)
    if options == dry_run.options:
        return search
    machine = dry_run.machine
    if dry_run.shares_one_device:
        machine = machine._replace(bytes=machine.bytes // replicas)
    topology = dry_run.topology.of_replica(replicas)
    divided = dataclasses.replace(dry_run, options=options, machine=machine, topology=topology)
    return LayoutSearch(divided, search.request, search.phase, most_loss)


def _most_images(chosen: Rating, search: LayoutSearch) -> dict[str, Any] | None:
    """Return the replicas and the layout that give the most images a second, if they beat `chosen` and are as exact."""
    ranks, best = chosen.degrees.ranks, None
    to_beat = _WORTH_TELLING * chosen.estimate.images_per_second
    for replicas in (count for count in range(1, ranks + 1) if ranks % count == 0):
        divided = _with_open_degrees(search, replicas, chosen.loss)
        hopeful = [
            degrees
            for degrees in _useful(divided)
            if replicas * divided.most_images_per_second(degrees, chosen.loss) > to_beat
        ]
        rating = next(divided.ranked(hopeful, throughput), None)
        if rating and rating.loss <= chosen.loss and replicas * rating.estimate.images_per_second > to_beat:
            to_beat = replicas * rating.estimate.images_per_second
            best = _entry(rating, divided)
    return best


def _on_fastest_cards(chosen: Rating, search: LayoutSearch, devices: Sequence[Sequence[int]]) -> dict[str, Any] | None:
    """Return the best layout without the slower of some unequal cards, if it beats `chosen` and is as exact."""
    dry_run, cards = search.dry_run, search.dry_run.topology.cards
    fastest = max(card.flops for card in cards)
    kept = [device for device, card in zip(devices[0], cards, strict=True) if card.flops == fastest]
    if len(kept) == len(cards) or len(devices) > 1 or dry_run.machine.launch:
        return None
    topology = find_topology(dry_run.machine, dry_run.options, [kept])
    on_fewer = LayoutSearch(dataclasses.replace(dry_run, topology=topology), search.request, search.phase)
    on_fewer = _with_open_degrees(on_fewer, replicas=1, most_loss=chosen.loss)
    rating = next(on_fewer.ranked(_useful(on_fewer)), None)
    if rating is None or rating.loss > chosen.loss:
        return None
    if _WORTH_TELLING * rating.estimate.request_seconds > chosen.estimate.request_seconds:
        return None
    entry = _entry(rating, on_fewer)
    entry["options"]["devices"] = kept
    return entry


def _entry(rating: Rating, search: LayoutSearch) -> dict[str, Any]:
    """Return a layout's figures, with the options that select it. The images are those of all replicas."""
    degrees, estimate, replicas = rating.degrees, rating.estimate, search.dry_run.options.data_parallel_size
    options: dict[str, Any] = {"data_parallel_size": replicas} | {
        name: getattr(degrees, name) for name in DENOISE_DEGREES
    }
    options = {name: value for name, value in options.items() if value > 1}
    if estimate.token_seconds and degrees.ar_tensor_parallel_size != degrees.tensor_parallel_size:
        options["ar_tensor_parallel_size"] = degrees.ar_tensor_parallel_size
    if degrees.pipeline_layer_partition:
        options["pipeline_layer_partition"] = list(degrees.pipeline_layer_partition)
    return {
        "layout": str(degrees),
        "ar_layout": str(for_decoding(degrees)) if estimate.token_seconds else None,
        "replicas": replicas,
        "options": options,
        "precision": rating.precision,
        "offloads": rating.offloads,
        "step_ms": _rounded(1e3, estimate.step_seconds),
        "token_ms": _rounded(1e3, estimate.token_seconds),
        "request_seconds": _rounded(1, estimate.request_seconds) if estimate.step_seconds else None,
        "images_per_second": _rounded(replicas, estimate.images_per_second) if estimate.step_seconds else None,
    }


def _rounded(factor: float, value: float | None) -> float | None:
    """Return a multiple of an estimate, to three significant digits."""
    return None if value is None else float(f"{factor * value:.3g}")
