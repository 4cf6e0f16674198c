"""The base of executors that pass requests on to other executors."""

import atexit
import functools
import queue
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from diptych.engine.commands import CommandCall, CommandReply, EngineCommand
from diptych.engine.executor.messages import PackedRequest
from diptych.engine.executor.protocol import Executor, RemoteExecutor, copy_error
from diptych.engine.step_loop import Submission
from diptych.errors import DiptychError, EngineClosedError, explain
from diptych.runtime.model import Model

PackedSubmission = Submission[PackedRequest]
Outcome = CommandReply | DiptychError


def cancellation_error() -> DiptychError:
    return DiptychError("The request was cancelled.")


def priority_of(submission: PackedSubmission) -> int:
    """Return a request's priority. A lower one goes first."""
    return submission.program.priority


class Router(RemoteExecutor):
    """Does all its bookkeeping in one thread of its own, so the executors that call back never block each other.

    The abstract methods, and the callbacks given to `_forward`, all run in that thread.

    A command waits here, and not in the inner executors, until all earlier requests have ended. Otherwise a request
    could pass one stage before the command, and the other after it.
    """

    def __init__(self, model: Model) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._held: deque[Submission[Any]] = deque()  # a command that waits or runs, and all submitted after it
        self._commanding = False
        super().__init__(model, "diptych-router")

    def submit(self, submission: PackedSubmission) -> None:
        with self._lock:
            if self.fatal_error is not None:
                raise copy_error(self.fatal_error)
            self._call_soon(self._held.append, submission)

    def cancel(self, submission: PackedSubmission) -> None:
        self._call_soon(self._withdraw, submission)

    def stop(self) -> None:
        self._call_soon(self._fail, EngineClosedError())

    def abort(self) -> None:
        self.stop()

    def close(self) -> None:
        self.stop()
        self.wait_until_ended()

    @abstractmethod
    def _route(self, submission: PackedSubmission) -> None:
        """Pass a new request on, or queue it."""

    @abstractmethod
    def _cancel(self, submission: PackedSubmission) -> None:
        """Cancel a request, which may have ended already."""

    @abstractmethod
    def _shut_down(self, fatal_error: DiptychError) -> None:
        """Fail what is unfinished, and close the inner executors."""

    @abstractmethod
    def _is_idle(self) -> bool:
        """Return whether all requests that were routed have ended."""

    @abstractmethod
    def _begin_command(self) -> Sequence[Executor[PackedRequest]]:
        """Return the inner executors that a command must reach."""

    def _end_command(self, committed: EngineCommand | None, outcomes: Sequence[Outcome]) -> Outcome:
        """Return the caller's outcome, from those of the inner executors. `committed` is what all have prepared."""
        values: dict[str, Any] = {}
        for outcome in outcomes:
            if isinstance(outcome, DiptychError):
                return outcome
            values |= outcome.values
        return CommandReply(values)

    def _withdraw(self, submission: PackedSubmission) -> None:
        """Cancel a submission wherever it is. A command that has begun runs to its end."""
        if submission not in self._held:
            self._cancel(submission)
        elif not (self._commanding and submission is self._held[0]):
            self._held.remove(submission)
            submission.send(cancellation_error())

    def _start_held(self) -> None:
        """Pass submissions on in their order, up to a command that has not ended."""
        while self._held and not self._commanding:
            program = self._held[0].program
            if not isinstance(program, CommandCall):
                self._route(self._held.popleft())
            elif self._is_idle():
                self._commanding = True
                self._run_command(program, self._begin_command())
            else:
                return

    def _run_command(self, call: CommandCall, executors: Sequence[Executor[PackedRequest]]) -> None:
        """Have all executors prepare a command, and then commit or abort it. Pass on a step of an outer router's."""

        def finish(committed: EngineCommand | None, outcomes: Sequence[Outcome]) -> None:
            self._commanding = False
            self._held.popleft().send(self._end_command(committed, outcomes))

        def decide(prepared: Sequence[Outcome]) -> None:
            if any(isinstance(outcome, DiptychError) for outcome in prepared):
                self._broadcast(executors, CommandCall(None, "abort"), lambda _: finish(None, prepared))
            else:
                self._broadcast(executors, CommandCall(None, "commit"), functools.partial(finish, call.command))

        if call.step is None:
            self._broadcast(executors, CommandCall(call.command, "prepare"), decide)
        else:
            self._broadcast(executors, call, functools.partial(finish, None))

    def _broadcast(
        self, executors: Sequence[Executor[PackedRequest]], call: CommandCall, then: Callable[[list[Outcome]], None]
    ) -> None:
        """Submit a call to each executor, and pass their outcomes to `then` once all have answered."""
        outcomes: list[Outcome] = []

        def receive(outcome: Outcome) -> None:
            outcomes.append(outcome)
            if len(outcomes) == len(executors):
                then(outcomes)

        for executor in executors:
            self._forward(executor, call, receive)
        if not executors:
            then(outcomes)

    def _call_soon(self, call: Callable[..., object], *arguments: object) -> None:
        self._calls.put(functools.partial(call, *arguments))

    def _forward(
        self, executor: Executor[PackedRequest], request: PackedRequest | CommandCall, receive: Callable[[Any], None]
    ) -> PackedSubmission:
        """Submit a request to an inner executor. If that has ended, `receive` gets its `fatal_error` as an event."""
        submission: Submission[Any] = Submission(request, functools.partial(self._call_soon, receive))
        try:
            executor.submit(submission)
        except DiptychError as error:
            submission.send(executor.fatal_error or error)
        return submission

    def _fail(self, fatal_error: DiptychError) -> None:
        """End the router, from any thread. The first error given is the one that counts."""
        with self._lock:
            self.fatal_error = self.fatal_error or fatal_error
            self._calls.put(None)

    def _run(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
                self._start_held()
            except Exception as error:  # a bug in the router; no caller may be left waiting
                self._fail(explain(error, "routing a request"))
            del call  # it may hold a request's images, and the next one may be long in coming
        assert self.fatal_error is not None
        for submission in self._held:
            submission.send(self.fatal_error)
        self._shut_down(self.fatal_error)
        atexit.unregister(self.close)
