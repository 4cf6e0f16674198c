"""One rank's share of a layout, timed on one device while a simulated link stands in for its peers."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple, Self

from diptych.bench.figures import Figure
from diptych.bench.timing import token_ms
from diptych.config.interconnect import LINKS, Link, link_of
from diptych.config.options import Options
from diptych.engine.executor.inputs import parse_request
from diptych.engine.planning.degrees import choose_degrees
from diptych.engine.startup import start
from diptych.engine.step_loop import Submission
from diptych.errors import DiptychError
from diptych.models.registry import open_family
from diptych.parallel.communicator import Traffic
from diptych.parallel.simulation import SimulatedWorld
from diptych.request import Request
from diptych.result import Progress, Result
from diptych.runtime.cuda_graph import CudaGraphRunner, without_cuda_graphs

_STEPS = 9


class Tick(NamedTuple):
    """What happened in one tick of the step loop."""

    seconds: float
    traffic: Traffic
    messages: list[int]  # the bytes of each micro-batch that went to the next pipeline stage
    events: list[Any]

    @property
    def images(self) -> int:
        """The number of images that it took one step further."""
        return sum(isinstance(event, Progress) for event in self.events)


class SimulatedRank:
    """Rank 0 of the layout that `options` name, without its peers. No rank has a larger share of a split.

    It runs the engine's step loop in the caller's thread. The link is the option `interconnect`, or else NVLink.
    """

    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        checked = Options(**options)
        checkpoint, build = open_family(model, checked)
        degrees = choose_degrees(build, checked)
        most_layers_first = tuple(sorted(degrees.pipeline_layer_partition, reverse=True))
        degrees = replace(degrees, pipeline_layer_partition=most_layers_first)
        self.world = SimulatedWorld(degrees, link_of(checked.interconnect or "nvlink"))
        self._loaded = start(checkpoint, build, checked, self.world)
        self.model = self._loaded.model
        self.stages = degrees.pipeline_parallel_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._loaded.free()

    def use(self, link: Link | None) -> None:
        """Denoise over another link from now on. Over None, calls take no time."""
        self.world.link = link
        for module in self.model.networks.modules():
            if isinstance(module, CudaGraphRunner):
                module.clear()

    def step_ms(self, requests: Sequence[Request], steps: int = _STEPS) -> list[float]:
        """Submit requests at once, and return this rank's milliseconds for each image of the fullest passes."""
        return [1e3 * tick.seconds / tick.images for tick in self._fullest_steps(requests, steps)]

    def eager_step(self, requests: Sequence[Request]) -> Tick:
        """Return one of the fullest passes with what it sends, which the replay of a CUDA graph would not count."""
        with without_cuda_graphs(self.model.networks):
            return self._fullest_steps(requests, steps=2 if len(requests) == 1 else _STEPS)[-1]

    def with_fill_and_drain(self, step_ms: float, step: Tick) -> float:
        """Return a whole pipeline's milliseconds for each image, given its first stage's and an `eager_step`.

        Without peers, the first stage does not wait for the later ones. Each of those adds the largest micro-batch's
        share of the arithmetic, and its hop over the link. The first stage does wait for all outputs to come back,
        whereas really all but the last travel while the last stage computes its last micro-batch.
        """
        if not step.messages:
            return step_ms
        largest, total = max(step.messages), sum(step.messages)
        hop_ms = return_ms = 0.0
        if link := self.world.link:
            hop_ms = 1e3 * link.seconds(largest) / step.images
            return_ms = 1e3 * link.seconds(total, calls=len(step.messages)) / step.images
        stage_ms = step_ms - return_ms
        micro_batch_ms = stage_ms * largest / total
        return stage_ms + (self.stages - 1) * (micro_batch_ms + hop_ms) + max(hop_ms, return_ms - micro_batch_ms)

    def ticks(self, requests: Sequence[Request]) -> Generator[Tick, None, None]:
        """Submit requests at once, and yield each tick until they are done. Closing the generator cancels them."""
        loop = self._loaded.loop
        events: list[Any] = []
        programs = [self._loaded.bind(parse_request(self.model, request)) for request in requests]
        try:
            with loop.torch_context():
                for program in programs:
                    loop.submit(Submission(program, events.append))
            while loop.submissions or events:
                began, before = time.perf_counter(), replace(self.world.traffic)
                self.world.messages = []
                with loop.torch_context():
                    loop.tick()
                if errors := [event for event in events if isinstance(event, DiptychError)]:
                    raise errors[0]
                yield Tick(time.perf_counter() - began, self.world.traffic - before, self.world.messages, events.copy())
                events.clear()
        finally:
            for submission in loop.submissions:
                loop.end(submission)

    def _fullest_steps(self, requests: Sequence[Request], steps: int) -> list[Tick]:
        """Return the ticks that denoise the most images, without the first, which prepares and captures the pass."""
        ticks, remaining = [], steps * sum(request.n for request in requests)
        with closing(self.ticks([each.model_copy(update={"num_inference_steps": steps}) for each in requests])) as run:
            for tick in run:
                ticks.append(tick)
                remaining -= tick.images
                if not remaining:  # the VAE is not needed
                    break
        most = max(tick.images for tick in ticks)
        fullest = [tick for tick in ticks if tick.images == most]
        return fullest[1:] or fullest


def share(model: str, options: Mapping[str, Any], make_request: Callable[[], Request]) -> Iterator[Figure]:
    """Simulate a layout's step over the link that `options` name, or else over NVLink and over PCIe.

    A whole request is simulated too, over the first of those. A pipeline gets a request for each stage instead.
    """
    stages = options.get("pipeline_parallel_size") or 1
    with SimulatedRank(model, {"max_num_seqs": stages, **options}) as rank:
        degrees, request = rank.world.degrees, make_request()
        links = [link_of(options["interconnect"])] if options.get("interconnect") else [LINKS["nvlink"], LINKS["pcie4"]]
        if degrees.ranks == 1:
            yield Figure(f"{degrees}: step", "ms", rank.step_ms([request]))
            yield from _whole_request(rank, request, f"{degrees}: ")
            return
        yield from _steps(rank, [request], links, str(degrees))
        if rank.stages > 1:
            requests = [make_request() for _ in range(rank.stages)]
            yield from _steps(rank, requests, links, f"{degrees}, {len(requests)} requests at once")
            return
        rank.use(links[0])
        decoding = f", decoding as TP{degrees.ar_tensor_parallel_size}" if rank.model.ar_model else ""
        yield from _whole_request(rank, request, f"{degrees}{decoding}, {links[0]}: simulated ")


def _steps(rank: SimulatedRank, requests: Sequence[Request], links: Sequence[Link], name: str) -> Iterator[Figure]:
    """Yield what a step sends, its time if that were free, and its time over each link."""
    step = rank.eager_step(requests)
    if len(requests) > 1:
        name += f", for each of {step.images} images in a pass"
    yield Figure(
        f"{name}: sent in a step, in {step.traffic.calls} calls", "MB", [step.traffic.bytes / step.images / 1e6]
    )
    rank.use(None)
    yield Figure(f"{name}: a rank's step without a link", "ms", rank.step_ms(requests))
    for link in links:
        rank.use(link)
        samples = [rank.with_fill_and_drain(sample, step) for sample in rank.step_ms(requests)]
        yield Figure(f"{name}, {link}: simulated step", "ms", samples)


def _whole_request(rank: SimulatedRank, request: Request, prefix: str) -> Iterator[Figure]:
    """Yield the time of a token, and that of the request with its own number of steps, from a shorter run."""
    with closing(rank.ticks([request])) as run:
        steps = next(event.total for tick in run for event in tick.events if isinstance(event, Progress))
    for count in (1, _STEPS):  # the first run compiles the VAE's kernels
        ticks = list(rank.ticks([request.model_copy(update={"num_inference_steps": count})]))
    result = ticks[-1].events[-1]
    assert isinstance(result, Result)
    if result.token_ids:
        yield Figure(f"{prefix}token", "ms", [token_ms(result)])
    step_seconds = median(tick.seconds for tick in ticks if tick.images)
    yield Figure(f"{prefix}request", "s", [result.timings["total_seconds"] + (steps - _STEPS) * step_seconds])
