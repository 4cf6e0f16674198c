"""Copies of an engine's processes: the least loaded takes a request, and one that fails is replaced."""

import atexit
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from diptych.engine.executor.health import Status
from diptych.engine.executor.router import CANCELLED, Router
from diptych.engine.executor.uniproc import CLOSED, Processes
from diptych.engine.step_loop import Submission
from diptych.errors import DiptychError, UnavailableError, explain
from diptych.result import Event, Result

log = logging.getLogger("diptych")

State = Literal["loading", "warming up", "ready", "restarting"]

_LONGEST_PAUSE = 60  # seconds between attempts to start one again


class WarmUp(NamedTuple):
    packed: bytes
    seconds: float


@dataclass(eq=False)
class Replica:
    number: int
    host: Processes | None = None
    phase: State = "loading"
    restarts: int = 0
    last_error: str = ""

    @property
    def state(self) -> State:
        return "restarting" if self.host is not None and self.host.fatal_error is not None else self.phase


@dataclass
class _Route:
    host: Processes
    inner: Submission[bytes]
    may_move: bool  # until its first event, and only once: it may be what ends its hosts


class DataParallelRouter(Router):
    def __init__(self, launch: Callable[[int], Processes], count: int, warm_up: WarmUp | None = None) -> None:
        super().__init__()
        self.replicas = [Replica(number) for number in range(count)]
        self.settings: dict[str, Any] = {}
        self.load_seconds = 0.0
        self._launch, self._warm_up = launch, warm_up
        self._routes: dict[Submission[bytes], _Route] = {}
        self._started, self._ended = threading.Event(), threading.Event()
        self._keepers = [
            threading.Thread(target=self._keep, args=(replica,), name="diptych-replica", daemon=True)
            for replica in self.replicas
        ]
        for keeper in self._keepers:
            keeper.start()
        atexit.register(self.close)

    @property
    def statuses(self) -> Mapping[int, Status]:
        hosts = [replica.host for replica in self.replicas if replica.host and replica.state != "restarting"]
        return dict(enumerate(status for host in hosts for status in host.statuses.values()))

    def wait_until_started(self) -> None:
        self._started.wait()
        if self.fatal_error is not None:
            raise self.fatal_error

    def _begin(self, submission: Submission[bytes], cause: DiptychError | None = None) -> None:
        hosts = [replica.host for replica in self.replicas if replica.host and replica.state == "ready"]
        if not hosts:
            submission.send(UnavailableError(f"{cause or 'No worker is ready.'} Try again once one has restarted."))
            return
        host = min(hosts, key=[route.host for route in self._routes.values()].count)
        inner = self._forward(host, submission.program, functools.partial(self._receive, submission))
        self._routes[submission] = _Route(host, inner, may_move=cause is None)

    def _cancel(self, submission: Submission[bytes]) -> None:
        if route := self._routes.pop(submission, None):
            route.host.cancel(route.inner)
            submission.send(DiptychError(CANCELLED))

    def _receive(self, submission: Submission[bytes], event: Event | DiptychError) -> None:
        if (route := self._routes.get(submission)) is None:
            return
        if isinstance(event, Result | DiptychError):
            del self._routes[submission]
        if not isinstance(event, DiptychError) or str(event) != str(route.host.fatal_error):
            route.may_move = False
            submission.send(event)
        elif route.may_move:
            self._begin(submission, event)
        else:
            submission.send(UnavailableError(f"{event} The workers are being restarted; try again."))

    def _shut(self, fatal_error: DiptychError) -> None:
        self._ended.set()
        for submission in self._routes:
            submission.send(fatal_error)
        for replica in self.replicas:
            if replica.host is not None:
                replica.host.abandon()
        for keeper in self._keepers:
            keeper.join()
        self._started.set()
        atexit.unregister(self.close)

    def _keep(self, replica: Replica) -> None:
        """One that has never run is not started again: its error is the engine's."""
        pause, has_run = 0.0, False
        while not self._ended.wait(pause):
            try:
                replica.host = host = self._launch(replica.number)
                try:
                    if self._ended.is_set():
                        return
                    self._bring_up(replica, host)
                    pause, has_run = 0.0, True
                    host.wait_until_ended()
                finally:
                    host.abandon()
                    host.close()
                assert host.fatal_error is not None
                error = host.fatal_error
            except Exception as failure:
                error, pause = explain(failure, "starting the workers"), min(2 * pause + 1, _LONGEST_PAUSE)
            if self._ended.is_set() or not has_run or CLOSED in str(error):  # the last as the program exits
                self._fail(error)
                return
            replica.phase, replica.restarts, replica.last_error = "restarting", replica.restarts + 1, str(error)
            log.error("Restarting the workers of replica %d. %s", replica.number, error)

    def _bring_up(self, replica: Replica, host: Processes) -> None:
        host.wait_until_started()
        if self._warm_up is not None:
            replica.phase = "warming up"
            _run_warm_up(host, self._warm_up)
        self.settings, self.load_seconds, replica.phase = host.settings, host.load_seconds, "ready"
        if all(other.phase == "ready" or other.restarts for other in self.replicas):
            self._started.set()


def _run_warm_up(host: Processes, warm_up: WarmUp) -> None:
    log.info("Warming up, for at most %g s.", warm_up.seconds)
    outcomes, began = queue.SimpleQueue[Result | DiptychError](), time.monotonic()
    submission = Submission(
        warm_up.packed, lambda event: outcomes.put(event) if isinstance(event, Result | DiptychError) else None
    )
    host.submit(submission)
    try:
        outcome = outcomes.get(timeout=warm_up.seconds)
    except queue.Empty:
        host.cancel(submission)
        outcome = DiptychError("It ran out of time.")
    if host.fatal_error is not None:
        raise host.fatal_error
    if isinstance(outcome, DiptychError):
        log.warning("The warm-up did not finish, so the first requests may be slow. %s", outcome)
    else:
        log.info("Warmed up in %.1f s.", time.monotonic() - began)
