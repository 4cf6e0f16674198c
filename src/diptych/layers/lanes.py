"""Two micro-batches take turns on one device, so that the collectives of one run during the arithmetic of the other.

As in vLLM's dual batch overlap, each micro-batch runs the unchanged model code in a thread of its own, and only one
thread runs at a time. A thread passes the turn on when it has started a collective that its next matmul needs. The
order of all launches is therefore fixed, and the same on every rank.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

Output = TypeVar("Output")

THREAD_NAME = "diptych-micro-batch"  # of the second lane's thread, which a worker's heartbeat observes too


class Lane:
    """How a micro-batch shares the device. In this base class it is alone, and has nobody to wait for."""

    def pass_turn(self) -> None:
        """Let the other micro-batch launch its work, up to its next collective."""

    def begin_exchange(self, term: Tensor) -> None:
        """Begin the short work between two sublayers, from the reduce-scatter of `term` to the all-gather."""

    def end_exchange(self) -> None:
        """Pass the turn, and then return to the matmuls."""

    def jointly(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return this lane's rows of `function(all lanes' x)`. Every lane calls this, with equally many rows."""
        return function(x)


ALONE = Lane()


class _OtherLaneFailedError(Exception):
    """Unwinds a lane whose partner has raised the error that is to be reported."""


class _Turns:
    """What the two lanes of a pass share."""

    def __init__(self) -> None:
        self.may_run = threading.Semaphore(1), threading.Semaphore(0)
        self.finished = self.failed = False  # whether either lane has
        self.joint_input: Tensor | None = None  # of the lane that reached `jointly` first
        self.joint_output: Tensor | None = None  # for that lane


class _SharedLane(Lane):
    """One of two lanes.

    On a GPU, both launch their matmuls and attention on the caller's stream. The work between two sublayers goes on a
    stream of the lane's own, whose high priority lets it slip in between the other lane's tiles.
    """

    def __init__(self, number: int, turns: _Turns, device: torch.device) -> None:
        self._number, self._turns = number, turns
        self._streams: tuple[torch.cuda.Stream, torch.cuda.Stream] | None = None
        if device.type == "cuda":
            self._streams = torch.cuda.current_stream(device), _exchange_stream(device, number)
        self._term: Tensor | None = None

    def run(self, function: Callable[[Lane], Output]) -> Output:
        """Call `function` in this lane's turns."""
        try:
            self._await_turn()
            with self._on_main_stream():
                return function(self)
        except BaseException:
            self._turns.failed = True
            raise
        finally:
            self._turns.finished = True
            self._turns.may_run[1 - self._number].release()

    def pass_turn(self) -> None:
        if not self._turns.finished:
            self._turns.may_run[1 - self._number].release()
            self._await_turn()

    def begin_exchange(self, term: Tensor) -> None:
        if self._streams is not None:
            main, own = self._streams
            own.wait_stream(main)
            torch.cuda.set_stream(own)
            self._term = term  # or the allocator would give its memory to the other lane, while it is still being read

    def end_exchange(self) -> None:
        self.pass_turn()
        if self._streams is not None and self._term is not None:
            main, own = self._streams
            main.wait_stream(own)
            torch.cuda.set_stream(main)
            self._term = None

    def jointly(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        turns = self._turns
        if turns.joint_input is None:  # the lane that arrives second computes for both
            turns.joint_input = x
            while turns.joint_output is None:
                self.pass_turn()
            output, turns.joint_input, turns.joint_output = turns.joint_output, None, None
            return output
        turns.joint_output, output = function(torch.cat([turns.joint_input, x])).chunk(2)
        self.pass_turn()  # the first lane stays ahead
        return output

    @contextmanager
    def _on_main_stream(self) -> Iterator[None]:
        """Start on the caller's stream, and return to it even if an error leaves the lane on its own."""
        if self._streams is None:
            yield
            return
        main, _ = self._streams
        torch.cuda.set_device(main.device)  # a new thread has no CUDA context, which cuBLAS needs
        torch.cuda.set_stream(main)
        try:
            yield
        finally:
            main.wait_stream(torch.cuda.current_stream())
            torch.cuda.set_stream(main)

    def _await_turn(self) -> None:
        self._turns.may_run[self._number].acquire()
        if self._turns.failed:
            raise _OtherLaneFailedError


@functools.cache
def _exchange_stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    """Return a lane's own stream. It is kept, since the allocator caches memory for each stream."""
    return torch.cuda.Stream(device, priority=-1)


def run_in_lanes(
    first: Callable[[Lane], Output], second: Callable[[Lane], Output], device: torch.device
) -> list[Output]:
    """Run two functions in turns, and return their outputs. If either raises, both end."""
    turns = _Turns()
    lanes = [_SharedLane(number, turns, device) for number in range(2)]
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def run_second() -> Output:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):  # these belong to a thread
            return lanes[1].run(second)

    with ThreadPoolExecutor(1, THREAD_NAME) as thread:
        second_output = thread.submit(run_second)
        try:
            first_output = lanes[0].run(first)
        except _OtherLaneFailedError:
            second_output.result()  # which raises the other lane's error
            raise
        return [first_output, second_output.result()]
