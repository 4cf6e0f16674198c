"""Data parallelism and supervision: the least loaded replica takes a request, and one that fails is replaced."""

import functools
import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from diptych.engine.commands import CommandCall, CommandReply, EngineCommand
from diptych.engine.executor.messages import PackedRequest, WorkerStatus
from diptych.engine.executor.protocol import Executor, copy_error
from diptych.engine.executor.router import Outcome, PackedSubmission, Router, cancellation_error, priority_of
from diptych.engine.executor.serialization import prepare_for_workers
from diptych.engine.step_loop import Submission
from diptych.errors import DiptychError, EngineClosedError, UnavailableError, explain
from diptych.request import Request
from diptych.result import Event, Result
from diptych.runtime.model import Model

log = logging.getLogger("diptych")

ReplicaState = Literal["loading", "warming up", "ready", "restarting"]

_MAX_BACKOFF_SECONDS = 60  # between attempts to restart a replica


class WarmUp(NamedTuple):
    """A request that each new replica runs before it takes others, and the time that it may take."""

    request: Request
    seconds: float


@dataclass(eq=False)
class Replica:
    """One copy of the model. Its executor is replaced at each restart."""

    index: int
    executor: Executor[PackedRequest] | None = None
    recorded_state: ReplicaState = "loading"
    restarts: int = 0
    last_error: str = ""
    missed: list[EngineCommand] | None = None  # while it catches up, the commands that it has yet to repeat

    @property
    def state(self) -> ReplicaState:
        """The recorded state, or "restarting" if the executor has failed and its supervisor has yet to notice."""
        if self.executor is not None and self.executor.fatal_error is not None:
            return "restarting"
        return self.recorded_state


@dataclass
class _Route:
    executor: Executor[PackedRequest]
    inner: PackedSubmission
    may_retry: bool  # only until its caller has seen an event, and only once: this request may be what kills replicas


class DataParallelRouter(Router):
    """An `Executor` over `count` replicas. `launch(index)` starts a replica's executor, again after each failure.

    A restarted replica repeats the commands that the others have run, before it takes requests.
    """

    def __init__(
        self,
        model: Model,
        launch: Callable[[int], Executor[PackedRequest]],
        count: int,
        warm_up: WarmUp | None = None,
    ) -> None:
        # This can raise, so it comes before any thread starts.
        self._warm_up = (prepare_for_workers(model, warm_up.request), warm_up.seconds) if warm_up else None
        super().__init__(model)
        self.replicas = [Replica(index) for index in range(count)]
        self._launch = launch
        self._routes: dict[PackedSubmission, _Route] = {}
        self._history: list[EngineCommand] = []
        # No replica becomes ready while a command runs, since it would miss that one.
        self._history_settled, self._history_is_open = threading.Condition(), False
        self._commanded: list[Executor[PackedRequest]] = []
        self._ended = threading.Event()
        self._supervisors = [
            threading.Thread(target=self._supervise, args=(replica,), name="diptych-replica", daemon=True)
            for replica in self.replicas
        ]
        for supervisor in self._supervisors:
            supervisor.start()

    @property
    def statuses(self) -> Mapping[int, WorkerStatus]:
        alive = [replica.executor for replica in self.replicas if replica.executor and replica.state != "restarting"]
        return dict(enumerate(status for executor in alive for status in executor.statuses.values()))

    def _ready_executors(self) -> list[Executor[PackedRequest]]:
        return [replica.executor for replica in self.replicas if replica.executor and replica.state == "ready"]

    def _is_idle(self) -> bool:
        return not self._routes

    def _begin_command(self) -> Sequence[Executor[PackedRequest]]:
        with self._history_settled:
            self._history_is_open = True
            self._commanded = self._ready_executors()
        return self._commanded

    def _end_command(self, committed: EngineCommand | None, outcomes: Sequence[Outcome]) -> Outcome:
        """A command counts once any replica has committed it. One that has failed meanwhile repeats it later."""
        replies = [outcome for outcome in outcomes if isinstance(outcome, CommandReply)]
        with self._history_settled:
            if committed is not None and replies:
                self._history = [*(each for each in self._history if not committed.replaces(each)), committed]
                outcomes = replies
                for replica in self.replicas:
                    if replica.missed is not None:
                        replica.missed.append(committed)
            self._history_is_open = False
            self._history_settled.notify_all()
        if not outcomes:
            return UnavailableError("No worker is ready. Try again once one has restarted.")
        outcome = super()._end_command(committed, outcomes)
        if any(outcome is executor.fatal_error for executor in self._commanded):
            return UnavailableError(f"{outcome} Nothing was changed. The workers are being restarted; try again.")
        return outcome

    def _route(self, submission: PackedSubmission, retry_after: DiptychError | None = None) -> None:
        ready = self._ready_executors()
        if not ready:
            cause = retry_after or "No worker is ready."
            submission.send(UnavailableError(f"{cause} Try again once one has restarted."))
            return
        requests = Counter(route.executor for route in self._routes.values())
        priority = priority_of(submission)
        ahead = Counter(route.executor for other, route in self._routes.items() if priority_of(other) <= priority)
        executor = min(ready, key=lambda executor: (ahead[executor], requests[executor]))
        inner = self._forward(executor, submission.program, functools.partial(self._receive, submission))
        self._routes[submission] = _Route(executor, inner, may_retry=retry_after is None)

    def _cancel(self, submission: PackedSubmission) -> None:
        if route := self._routes.pop(submission, None):
            route.executor.cancel(route.inner)
            submission.send(cancellation_error())

    def _receive(self, submission: PackedSubmission, event: Event | DiptychError) -> None:
        route = self._routes.get(submission)
        if route is None:
            return
        if isinstance(event, Result | DiptychError):
            del self._routes[submission]
        if event is not route.executor.fatal_error:
            route.may_retry &= not submission.streamed
            submission.send(event)
        elif route.may_retry:
            self._route(submission, retry_after=route.executor.fatal_error)
        else:
            submission.send(UnavailableError(f"{event} The workers are being restarted; try again."))

    def _shut_down(self, fatal_error: DiptychError) -> None:
        with self._history_settled:
            self._ended.set()
            self._history_settled.notify_all()
        for submission in self._routes:
            submission.send(fatal_error)
        for replica in self.replicas:
            if replica.executor is not None:
                replica.executor.abort()
        for supervisor in self._supervisors:
            supervisor.join()
        self._started.set()

    def _supervise(self, replica: Replica) -> None:
        """Keep a replica running. One that has never been ready is not restarted: its error ends the engine."""
        backoff = 0.0
        was_ready = False
        while not self._ended.wait(backoff):
            try:
                executor = self._launch(replica.index)
                replica.executor = executor
                try:
                    if self._ended.is_set():
                        return
                    self._bring_up(replica, executor)
                    backoff = 0.0
                    was_ready = True
                    executor.wait_until_ended()
                finally:
                    executor.abort()
                    executor.close()
                assert executor.fatal_error is not None
                error = executor.fatal_error
            except Exception as failure:
                error = explain(failure, "starting the workers")
                backoff = min(2 * backoff + 1, _MAX_BACKOFF_SECONDS)
            # When the program exits, the inner executor's own exit handler closes it before this router's does.
            if self._ended.is_set() or not was_ready or isinstance(error, EngineClosedError):
                self._fail(error)
                return
            with self._history_settled:
                replica.recorded_state, replica.missed = "restarting", None
            replica.restarts += 1
            replica.last_error = str(error)
            log.error("Restarting the workers of replica %d. %s", replica.index, error)

    def _bring_up(self, replica: Replica, executor: Executor[PackedRequest]) -> None:
        """Wait until a replica has loaded, warm it up, repeat the commands so far, and mark it ready."""
        executor.wait_until_started()
        if self._warm_up is not None:
            replica.recorded_state = "warming up"
            _run_warm_up(executor, *self._warm_up)
        with self._history_settled:
            replica.missed = list(self._history)
        while True:
            with self._history_settled:
                self._history_settled.wait_for(lambda: not self._history_is_open or self._ended.is_set())
                if not replica.missed:
                    replica.recorded_state, replica.missed = "ready", None
                    break
                command = replica.missed.pop(0)
            self._repeat(command, executor)
        if all(other.recorded_state == "ready" or other.restarts for other in self.replicas):
            self._started.set()

    def _repeat(self, command: EngineCommand, executor: Executor[PackedRequest]) -> None:
        """Run a command on a new replica. If it is refused, the engine ends, or its replicas would differ."""
        outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        submission: Submission[Any] = Submission(CommandCall(command), outcomes.put)
        executor.submit(submission)
        if isinstance(outcome := outcomes.get(), DiptychError):
            if executor.fatal_error is None:
                prefix = f"The engine cannot go on, since a restarted worker failed at {command.activity}. "
                self._fail(copy_error(outcome, prefix))
            raise outcome


def _run_warm_up(executor: Executor[PackedRequest], request: PackedRequest, seconds: float) -> None:
    """Run a request for at most `seconds`. Its failure is only a warning, unless the executor has failed too."""
    log.info("Warming up, for at most %g s.", seconds)
    began = time.monotonic()
    outcomes: queue.SimpleQueue[Result | DiptychError] = queue.SimpleQueue()

    def receive(event: Event | DiptychError) -> None:
        if isinstance(event, Result | DiptychError):
            outcomes.put(event)

    submission = Submission(request, receive)
    executor.submit(submission)
    try:
        outcome = outcomes.get(timeout=seconds)
    except queue.Empty:
        executor.cancel(submission)
        outcome = DiptychError("It ran out of time.")
    if executor.fatal_error is not None:
        raise executor.fatal_error
    if isinstance(outcome, DiptychError):
        log.warning("The warm-up did not finish, so the first requests may be slow. %s", outcome)
    else:
        log.info("Warmed up in %.1f s.", time.monotonic() - began)
