"""The caller's side of an engine on several devices: it starts ranks, feeds them, watches them and ends them.

It holds no weights, so whatever state a rank is in, requests can be failed and the rank killed.
Under a launcher each process has one rank. Rank 0's requests are those that run, and another process's
n-th request, which must be the same, gets the events of rank 0's n-th.
"""

import atexit
import functools
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from diptych.config.options import Options, Phase
from diptych.config.torchrun import find_launch
from diptych.engine.executor import wire
from diptych.engine.executor.health import Status, Watch
from diptych.engine.executor.launcher import LocalLauncher, Rank
from diptych.engine.executor.messages import Assignment, Kind, Message, Report
from diptych.engine.executor.rendezvous import Rendezvous
from diptych.engine.executor.uniproc import CLOSED
from diptych.engine.step_loop import Submission
from diptych.errors import DiptychError, InputError, explain
from diptych.parallel import Degrees
from diptych.result import Result

log = logging.getLogger("diptych")

_CHECK_SECONDS = 0.1
_LONGEST_CHECK = 0.5  # more than this between checks, and it was this process that stood still


class MultiprocExecutor:
    def __init__(
        self, model: str, options: Options, degrees: Degrees, phase: Phase | None, site: LocalLauncher
    ) -> None:
        """It returns at once."""
        self._launch = find_launch()
        self._own = [self._launch.rank] if self._launch else list(range(degrees.ranks))
        self.statuses: Mapping[int, Status] = {}
        self._children: dict[int, Rank] = {}
        self._gate, self._started = threading.Lock(), threading.Event()
        self.fatal_error: DiptychError | None = None
        self._abandoned = self._closing = False
        self._heard, self._gone = dict.fromkeys(self._own, Status()), set[int]()
        self._count = 0
        self._numbers: dict[Submission[bytes], int] = {}
        self._open: dict[int, Submission[bytes]] = {}
        self._early: dict[int, list[Report]] = defaultdict(list)  # of requests not yet made here

        assign = functools.partial(Assignment, model, options, degrees, phase)
        self._thread = threading.Thread(
            target=self._run, args=(assign, site, options.rank_timeout), name="diptych-ranks", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)

    @property
    def settings(self) -> dict[str, Any]:
        return self.statuses[0].loaded["settings"]

    @property
    def load_seconds(self) -> float:
        return self.statuses[0].loaded["seconds"]

    def wait_until_started(self) -> None:
        self._started.wait()
        if self.fatal_error is not None:
            raise self.fatal_error

    def wait_until_ended(self) -> None:
        self._thread.join()

    def submit(self, submission: Submission[bytes]) -> None:
        with self._gate:
            number, self._count = self._count, self._count + 1
            if self.fatal_error is not None and number not in self._early:
                raise type(self.fatal_error)(str(self.fatal_error))
            self._numbers[submission], self._open[number] = number, submission
            self._tell(Message(Kind.SUBMIT, number, submission.program))
            for event in [*self._early.pop(number, ()), *filter(None, [self.fatal_error])]:
                self._deliver(number, event)

    def cancel(self, submission: Submission[bytes]) -> None:
        """The submission gets an error once the ranks have let go of it."""
        if (number := self._numbers.pop(submission, None)) is not None:
            self._tell(Message(Kind.CANCEL, number))

    def stop(self) -> None:
        """Under a launcher the ranks go on until rank 0 stops, and deliver all that came before."""
        self._closing, self._abandoned = True, self._abandoned or self._launch is None
        self._tell(Message(Kind.STOP))

    def abandon(self) -> None:
        """Stop at once, in every process."""
        self._abandoned = True

    def close(self) -> None:
        first = not self._closing
        self.stop()
        try:
            self._thread.join()
        except KeyboardInterrupt:
            self.abandon()
            raise
        atexit.unregister(self.close)
        if first and self._count == 0 and not self._abandoned and str(self.fatal_error) != CLOSED:
            raise DiptychError(str(self.fatal_error))  # it made no request, so nothing else would tell it

    def _tell(self, message: Message) -> None:
        if (leader := self._children.get(0)) is not None and not self._abandoned:
            leader.send(message)

    def _deliver(self, number: int, event: Report) -> None:
        if number >= self._count and not self._closing:
            self._early[number].append(event)
        elif (submission := self._open.get(number)) is not None:
            if isinstance(event, bytes):
                if 0 in self._own or event == wire.fingerprint(submission.program):
                    return
                event = InputError(
                    f"Rank {self._own[0]}'s request differs from rank 0's, which is the one that runs. "
                    "All processes work on each request together: make the same ones in the same order, or none."
                )
            if isinstance(event, Result | DiptychError):
                self._open.pop(number, None)
                self._numbers.pop(submission, None)
            submission.send(event)

    def _run(self, assign: Callable[..., Assignment], site: LocalLauncher, timeout: float) -> None:
        fatal_error = DiptychError(CLOSED)
        try:
            rendezvous = site.open(lambda: self._abandoned)
            for rank in self._own:
                assignment = assign(rank, rendezvous.address, rank == self._own[0])
                self._children[rank] = site.start(assignment, functools.partial(self._receive, rank))
            self._supervise(rendezvous, Watch(timeout))
        except Exception as error:
            fatal_error = explain(error, "watching the ranks")
        finally:
            for child in self._children.values():
                child.kill()
            with self._gate:
                self.fatal_error = fatal_error
                for number in list(self._open):
                    self._deliver(number, fatal_error)
            for child in self._children.values():
                child.reap()
            site.close()
            self._started.set()

    def _receive(self, rank: int, message: Any) -> None:
        match message:
            case "status", status:
                self._heard[rank] = status
            case "event", number, event:
                with self._gate:
                    self._deliver(number, event)
            case "log", level, text:
                log.log(level, "%s", text)
            case None:
                self._gone.add(rank)

    def _supervise(self, rendezvous: Rendezvous, watch: Watch) -> None:
        checked = time.monotonic()
        while not (self._abandoned and self._launch is None):
            time.sleep(_CHECK_SECONDS)
            elapsed, checked = time.monotonic() - checked, time.monotonic()
            for rank in list(self._gone):
                self._heard[rank] = Status(
                    state="failed", error=("DiptychError", self._children[rank].cause_of_death())
                )
            try:
                self.statuses = {**rendezvous.statuses(), **self._heard}
                if all(status.state == "stopped" for status in self.statuses.values()):
                    return
                left = (
                    DiptychError(f"Rank {self._own[0]}'s caller left on an error.")
                    if self._abandoned and self._launch
                    else None
                )
                verdict = rendezvous.agree(left or watch.check(self.statuses, min(elapsed, _LONGEST_CHECK)))
            except RuntimeError:  # the launcher's store has ended with another host's work
                if all(status.state == "stopped" for status in self._heard.values()):
                    return
                raise
            if verdict:
                raise verdict
            if all(status.state != "starting" for status in self.statuses.values()):
                self._started.set()
