"""A rank without peers whose collectives take as long as they would over a given link.

Each call occupies the link for its latency plus its bytes over the bandwidth, and the calls of all groups take turns.
On a GPU the link is a side stream, where a kernel holds as many multiprocessors as NCCL's would. So arithmetic that
overlaps with a call is slowed as it would be. The peers are assumed to be exactly as fast as this rank, and to have
the bandwidth to themselves.
"""

import time

import torch
from torch import Tensor

from diptych.config.interconnect import Link
from diptych.parallel.communicator import (
    MAX_ONE_SHOT_BYTES,
    NVLINK_CHANNELS,
    PCIE_CHANNELS,
    Communicator,
    Exchange,
    Pending,
)
from diptych.parallel.layout import Degrees
from diptych.parallel.world import World

_SLOWEST_NVLINK = 100e9  # in bytes a second; any slower link is taken for PCIe
_ONE_SHOT_SECONDS = 10e-6  # assumed for a small all-reduce in symmetric memory, which needs NVLink


class SimulatedWorld(World):
    """A world whose one rank waits for `link`. With the link None, its calls take no time."""

    def __init__(self, degrees: Degrees, link: Link | None, rank: int = 0) -> None:
        super().__init__(degrees, rank)
        self.link = link  # it may change between passes, but a CUDA graph keeps the times that it was captured with
        self.messages: list[int] = []  # the bytes of each `send`, which is a micro-batch for the next pipeline stage
        self._stream: torch.cuda.Stream | None = None
        self._busy_until = 0.0  # on a CPU, by `time.perf_counter`

    @property
    def has_nvlink(self) -> bool:
        return self.link is not None and self.link.bytes_per_second >= _SLOWEST_NVLINK

    @property
    def multiprocessors(self) -> int:
        """How many multiprocessors a running call occupies."""
        if self.link is None:
            return 0
        return NVLINK_CHANNELS if self.has_nvlink else PCIE_CHANNELS

    def enable_fast_all_reduce(self, communicator: Communicator, device: torch.device, allowed: bool = True) -> None:
        assert isinstance(communicator, _SimulatedCommunicator)
        communicator.has_symmetric_memory = allowed

    def occupy_link(self, source: Tensor, output: Tensor, seconds: float) -> Pending:
        """Start a call of so many seconds, which on a GPU also fills `output` with repeats of `source`."""
        if not output.is_cuda:
            self._busy_until = done = max(self._busy_until, time.perf_counter()) + seconds

            def sleep() -> Tensor:
                time.sleep(max(done - time.perf_counter(), 0))
                return output

            return sleep

        from diptych.parallel.simulation_triton import occupy

        stream = self._stream = self._stream or torch.cuda.Stream(priority=-1)  # high, as NCCL's streams are
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            occupy(source, output, seconds, self.multiprocessors)
        finished = stream.record_event()

        def wait(source: Tensor = source) -> Tensor:  # which keeps the source allocated until the kernel has read it
            torch.cuda.current_stream().wait_event(finished)
            return output

        return wait

    def _communicator(self, rank: int, size: int) -> Communicator:
        return _SimulatedCommunicator(rank, size, self)


class _SimulatedCommunicator(Communicator):
    """A communicator without peers, whose calls go over its world's link."""

    def __init__(self, rank: int, size: int, world: SimulatedWorld) -> None:
        super().__init__(rank, size, world.traffic)
        self._world = world
        self.has_symmetric_memory = False

    @property
    def multiprocessors(self) -> int:
        return self._world.multiprocessors

    @property
    def has_nvlink(self) -> bool:
        return self._world.link is None or self._world.has_nvlink  # so that a pass is not cut to hide free calls

    def all_reduce(self, x: Tensor) -> Tensor:
        if not (self.has_symmetric_memory and self._world.has_nvlink and x.nbytes <= MAX_ONE_SHOT_BYTES):
            return super().all_reduce(x)
        from diptych.parallel.simulation_triton import occupy

        self._count(self._all_reduce_bytes(x))
        x = x.contiguous()
        occupy(x, x, _ONE_SHOT_SECONDS, multiprocessors=1)  # on the current stream, as the real kernel is
        return x

    def send(self, x: Tensor, target: int) -> Pending:
        self._world.messages.append(x.nbytes)
        return super().send(x, target)

    def _transport(self, exchange: Exchange) -> Pending:
        link, source, output = self._world.link, exchange.input, exchange.output
        if link is None:
            return super()._transport(exchange)
        seconds = link.seconds(max(exchange.sent_bytes, exchange.received_bytes))
        if source is None or not source.numel() or not output.is_cuda:
            return self._world.occupy_link(super()._transport(exchange)(), output, seconds)
        wait = self._world.occupy_link(source, output, seconds)
        self._fill_riders(exchange)  # during the call, whose time includes their bytes
        return wait
