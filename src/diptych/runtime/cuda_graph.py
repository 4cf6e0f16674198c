"""CUDA graphs, for passes that the GPU finishes sooner than Python can launch them."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from diptych.config.step_cache import ResidualConfig
from diptych.layers.build_config import BuildConfig

# Of a dense network, on one device. Longer passes keep the GPU busy anyway, and their graphs would hold much memory.
_MOST_TOKENS = 6000
_KEPT = 16
_IDLE_CALLS = 256  # before a graph may be replaced, so that many forms in turn do not capture at every call


def capture(run: Callable[[], Any], stream: torch.cuda.Stream, memory: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Record `run`, whose kernels must have run before. Graphs that share `memory` must not run at the same time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(memory, capture_error_mode="thread_local")
        try:
            return graph, run()
        finally:
            graph.capture_end()


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of nested sequences and dataclasses, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: map_tensors(change, field) for name, field in vars(value).items()})  # type: ignore[misc]
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return value


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor
    last_call: int


@dataclass
class _Memory:
    """Graphs that never run at the same time share one pool, which lasts as long as any of them."""

    stream: torch.cuda.Stream | None = None
    latest: torch.cuda.CUDAGraph | None = None


class CudaGraphRunner(nn.Module):
    """Runs one pure function of device tensors, from a graph if it has met arguments of that form before.

    Nothing is padded to fit a graph, and the result is the same, bit for bit.
    """

    def __init__(self, build_config: BuildConfig) -> None:
        super().__init__()
        varies = build_config.offloads or isinstance(
            build_config.step_cache, ResidualConfig
        )  # where weights are, or which blocks run
        self.enabled, self._calls = build_config.cuda_graphs and build_config.layout.captures and not varies, 0
        self._recordings: dict[str, _Recording] = {}
        self._memory, self._build_config = _Memory(), build_config

    def fresh(self) -> "CudaGraphRunner":
        """For a function that holds one request's tensors. Its graphs end with it, and use this one's memory."""
        own = CudaGraphRunner(self._build_config)
        own.enabled, own._memory = self.enabled, self._memory
        return own

    def forward(self, function: Callable[..., Tensor], *arguments: Any, tokens: int) -> Tensor:
        """`tokens` are those of this rank."""
        if not self.enabled or tokens > _MOST_TOKENS * self._build_config.layout.tensor.size:
            return function(*arguments)
        self._calls += 1
        form = repr(map_tensors(lambda tensor: (tensor.shape, tensor.dtype), arguments))
        if (recording := self._recordings.get(form)) is None:
            output = function(*arguments)
            if self._make_room():
                self._recordings[form] = self._record(function, arguments)
            return output
        inputs = iter(recording.inputs)
        map_tensors(lambda tensor: next(inputs).copy_(tensor), arguments)
        recording.graph.replay()
        recording.last_call = self._calls
        return recording.output.clone()

    def _make_room(self) -> bool:
        if len(self._recordings) == _KEPT:
            oldest = min(self._recordings, key=lambda form: self._recordings[form].last_call)
            if self._calls - self._recordings[oldest].last_call > _IDLE_CALLS:
                del self._recordings[oldest]
        return len(self._recordings) < _KEPT

    def _record(self, function: Callable[..., Tensor], arguments: Any) -> _Recording:
        own, inputs = map_tensors(Tensor.clone, arguments), list[Tensor]()
        map_tensors(inputs.append, own)
        memory = self._memory
        memory.stream = memory.stream or torch.cuda.Stream()
        memory.latest, output = capture(lambda: function(*own), memory.stream, memory.latest and memory.latest.pool())
        return _Recording(memory.latest, inputs, output, self._calls)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._recordings.clear()  # the weights are moving, and graphs hold their addresses
        self._memory = _Memory()
        return self


@contextmanager
def without_cuda_graphs(networks: nn.Module) -> Iterator[None]:
    """For hooks, which a graph would not run."""
    replays = [module for module in networks.modules() if isinstance(module, CudaGraphRunner) and module.enabled]
    for replay in replays:
        replay.enabled = False
    try:
        yield
    finally:
        for replay in replays:
            replay.enabled = True
