"""CUDA graphs for forward passes that the GPU would finish sooner than Python can launch their kernels."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from diptych.config.step_cache import ResidualConfig
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import LoRA

# The longest pass that is captured, for a dense network on one device. Longer passes keep the GPU busy anyway, and
# their graphs would hold much memory.
_MAX_TOKENS = 6000
_LAUNCH_BOUND_TOKENS = 3072  # up to here, Python takes longer to launch a pass than the GPU to run it
_MAX_GRAPHS = 16
# A graph may be evicted once it has been unused for this many calls. Otherwise, cycling through many shapes would
# capture at every call.
_IDLE_CALLS = 256


def capture(run: Callable[[], Any], stream: torch.cuda.Stream, pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Capture `run` in a graph, and return the graph and the output.

    `pool` is another graph's memory pool, or None for a new one. Graphs that share a pool must not run at the same
    time.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return graph, run()
        finally:
            graph.capture_end()


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return a copy of nested sequences and dataclasses, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: map_tensors(function, item) for name, item in vars(value).items()})  # type: ignore[misc]
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return value


@dataclass
class _CapturedGraph:
    """One graph, with the static tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Any  # a tensor, or a list of them
    last_call: int


@dataclass
class _Graphs:
    """The graphs of one runner for one LoRA or for none, by their signatures."""

    captured: dict[str, _CapturedGraph] = field(default_factory=dict)
    calls: int = 0

    def make_room(self) -> bool:
        """Evict the least recently used graph if that is needed and allowed. Return whether another graph fits."""
        if len(self.captured) == _MAX_GRAPHS:
            oldest = min(self.captured, key=lambda signature: self.captured[signature].last_call)
            if self.calls - self.captured[oldest].last_call > _IDLE_CALLS:
                del self.captured[oldest]
        return len(self.captured) < _MAX_GRAPHS


@dataclass
class _SharedPool:
    """The memory pool of graphs that never run at the same time. It lasts as long as any of them."""

    stream: torch.cuda.Stream | None = None
    latest: torch.cuda.CUDAGraph | None = None  # the next capture takes the pool from this graph


class CudaGraphRunner(nn.Module):
    """Runs one pure function of device tensors, from a graph that it captures at the first call with such arguments.

    There is a graph for each signature: the tensors' shapes and dtypes, and the values of all other arguments.
    Nothing is padded to fit a graph, and the result equals the eager one bit for bit.

    A graph holds the addresses of its weights, so each LoRA has graphs of its own, which are freed with it.
    """

    def __init__(self, build_config: BuildConfig) -> None:
        super().__init__()
        # Offloading changes where the weights are, and the residual cache changes which blocks run.
        is_dynamic = build_config.offloads or isinstance(build_config.step_cache, ResidualConfig)
        self.enabled = build_config.cuda_graphs and not is_dynamic
        self._graphs: WeakKeyDictionary[LoRA, _Graphs] = WeakKeyDictionary()
        self._memory, self._build_config = _SharedPool(), build_config

    def for_batch(self) -> "CudaGraphRunner":
        """Return a runner for a function that closes over one batch's tensors.

        Its graphs are freed with it, and share this runner's memory pool.
        """
        runner = CudaGraphRunner(self._build_config)
        runner.enabled, runner._memory = self.enabled, self._memory
        return runner

    def forward(self, function: Callable[..., Any], *arguments: Any, lora: LoRA, tokens: int) -> Any:
        """Return `function(*arguments, lora=lora)`. `tokens` is the number of tokens that this rank computes."""
        function = functools.partial(function, lora=lora)
        if not self.enabled or not lora.capturable or tokens > _MAX_TOKENS * self._build_config.layout.tensor.size:
            return function(*arguments)
        graphs = self._graphs.setdefault(lora, _Graphs())
        graphs.calls += 1
        signature = repr(map_tensors(lambda tensor: (tensor.shape, tensor.dtype), arguments))
        captured = graphs.captured.get(signature)
        if captured is None:
            if not graphs.make_room():
                return function(*arguments)
            if self._starts_eagerly(graphs, tokens):
                output = function(*arguments)
                graphs.captured[signature] = self._capture(function, arguments, graphs.calls)
                return output
            captured = graphs.captured[signature] = self._capture(function, arguments, graphs.calls)
        inputs = iter(captured.inputs)
        map_tensors(lambda tensor: next(inputs).copy_(tensor), arguments)
        captured.graph.replay()
        captured.last_call = graphs.calls
        return map_tensors(Tensor.clone, captured.output)

    def _starts_eagerly(self, graphs: _Graphs, tokens: int) -> bool:
        """Return whether a new signature runs once before it is captured.

        That run compiles or tunes the kernels, and a long one keeps the GPU busy during the capture. Otherwise it
        would only make Python launch everything twice.
        """
        tunes = self._build_config.kernels.tunes_at_first_use(torch.device("cuda", torch.cuda.current_device()))
        return tunes or not graphs.captured or tokens > _LAUNCH_BOUND_TOKENS

    def _capture(self, function: Callable[..., Any], arguments: Any, call: int) -> _CapturedGraph:
        static_arguments = map_tensors(Tensor.clone, arguments)
        inputs: list[Tensor] = []
        map_tensors(inputs.append, static_arguments)
        memory = self._memory
        memory.stream = memory.stream or torch.cuda.Stream()
        pool = memory.latest.pool() if memory.latest else None
        memory.latest, output = capture(lambda: function(*static_arguments), memory.stream, pool)
        return _CapturedGraph(memory.latest, inputs, output, call)

    def clear(self) -> None:
        """Drop all graphs and their memory. They hold the weights' addresses, so they cannot outlive the weights."""
        self._graphs.clear()
        self._memory = _SharedPool(self._memory.stream)  # cuBLAS would keep a workspace for each new stream


@contextmanager
def without_cuda_graphs(networks: nn.Module) -> Iterator[None]:
    """Run `networks` eagerly within this context, so that module hooks are called."""
    runners = [module for module in networks.modules() if isinstance(module, CudaGraphRunner) and module.enabled]
    for runner in runners:
        runner.enabled = False
    try:
        yield
    finally:
        for runner in runners:
            runner.enabled = True
