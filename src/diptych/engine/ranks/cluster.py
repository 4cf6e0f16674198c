"""The caller's side of an engine on several devices: it starts ranks, feeds them, watches them and ends them.

It holds no weights, so whatever state a rank is in, requests can be failed and the rank killed.
Under a launcher each process has one rank. Rank 0's requests are those that run, and another process's
n-th request gets the events of rank 0's n-th.
"""

import atexit
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from multiprocessing.connection import wait
from typing import Any

from diptych.engine.degrees import place
from diptych.engine.hardware import choose_device
from diptych.engine.loop import Submission
from diptych.engine.ranks import wire
from diptych.engine.ranks.child import Child
from diptych.engine.ranks.health import Status, Watch
from diptych.engine.ranks.lockstep import Kind, Message
from diptych.engine.ranks.process import Assignment
from diptych.engine.ranks.rendezvous import LaunchedRendezvous, Rendezvous
from diptych.engine.startup import find_tensors
from diptych.engine.worker import CLOSED
from diptych.errors import DiptychError, explain
from diptych.launcher import find_launch
from diptych.models.checkpoint import Checkpoint
from diptych.options import Options
from diptych.parallel import Degrees
from diptych.request import Request
from diptych.result import Event, Result
from diptych.runtime.model import Model

log = logging.getLogger("diptych")

_CHECK_SECONDS = 0.1
_LONGEST_CHECK = 0.5  # more than this between checks, and it was this process that stood still


class Cluster:
    def __init__(self, checkpoint: Checkpoint, model: Model, options: Options, degrees: Degrees) -> None:
        """`model` has no storage; it checks requests."""
        place(degrees, model, options)
        find_tensors(checkpoint, model, options)
        self.model, self._launch = model, find_launch()
        self._own = [self._launch.rank] if self._launch else list(range(degrees.ranks))
        self.statuses: Mapping[int, Status] = {}
        self._children: dict[int, Child] = {}
        self._gate, self._started = threading.Lock(), threading.Event()
        self._refusal: DiptychError | None = None
        self._stopping = self._closing = False
        self._count = 0
        self._numbers: dict[Submission[bytes], int] = {}
        self._open: dict[int, Submission[bytes]] = {}
        self._early: dict[int, list[Event | DiptychError]] = defaultdict(list)  # of requests not yet made here

        rendezvous = LaunchedRendezvous(self._launch) if self._launch else Rendezvous()
        assignments = [
            Assignment(
                checkpoint.name, self._placed(options, rank), degrees, rank, rendezvous.address, rank == self._own[0]
            )
            for rank in self._own
        ]
        self._thread = threading.Thread(
            target=self._run, args=(assignments, rendezvous), name="diptych-ranks", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)
        try:
            self._started.wait()
            if self._refusal is not None:
                raise self._refusal
        except BaseException:
            self.stop()
            self.close()
            raise
        self.settings: dict[str, Any] = self.statuses[0].loaded["settings"]
        self.load_seconds: float = self.statuses[0].loaded["seconds"]

    def prepare(self, request: Request) -> bytes:
        settled, warnings = wire.settle(request)
        self.model.program(settled)
        return wire.pack(settled, warnings)

    def submit(self, submission: Submission[bytes]) -> None:
        with self._gate:
            number, self._count = self._count, self._count + 1
            if self._refusal is not None and number not in self._early:
                raise type(self._refusal)(str(self._refusal))
            self._numbers[submission], self._open[number] = number, submission
            self._tell(Message(Kind.SUBMIT, number, submission.program))
            for event in [*self._early.pop(number, ()), *filter(None, [self._refusal])]:
                self._deliver(number, event)

    def cancel(self, submission: Submission[bytes]) -> None:
        if (number := self._numbers.pop(submission, None)) is not None:
            self._open.pop(number, None)
            self._tell(Message(Kind.CANCEL, number))

    def stop(self) -> None:
        self._stopping = True

    def close(self) -> None:
        """Under a launcher, wait until rank 0 closes and every rank has delivered what came before."""
        first, self._closing = not self._closing, True
        self._stopping |= self._launch is None
        self._tell(Message(Kind.STOP))
        self._thread.join()
        atexit.unregister(self.close)
        if first and self._count == 0 and not self._stopping and str(self._refusal) != CLOSED:
            raise DiptychError(str(self._refusal))  # it made no request, so nothing else would tell it

    def _placed(self, options: Options, rank: int) -> Options:
        if (device := choose_device(options)).type == "cpu" or ":" in (options.device or ""):
            return options.model_copy(update={"device": str(device)})
        return options.model_copy(update={"device": f"cuda:{self._launch.local_rank if self._launch else rank}"})

    def _tell(self, message: Message) -> None:
        if (leader := self._children.get(0)) is not None and not self._stopping:
            leader.channel.send(message)

    def _deliver(self, number: int, event: Event | DiptychError) -> None:
        if number >= self._count and not self._closing:
            self._early[number].append(event)
        elif (submission := self._open.get(number)) is not None:
            if isinstance(event, Result | DiptychError):
                self._open.pop(number, None)
                self._numbers.pop(submission, None)
            submission.send(event)

    def _run(self, assignments: list[Assignment], rendezvous: Rendezvous) -> None:
        refusal = DiptychError(CLOSED)
        try:
            for assignment in assignments:
                neighbours = self._launch.local_ranks if self._launch else len(assignments)
                self._children[assignment.rank] = Child(assignment, rendezvous.descriptors, neighbours)
            self._supervise(rendezvous, Watch(assignments[0].options.rank_timeout))
        except Exception as error:
            refusal = explain(error, "watching the ranks")
        finally:
            for child in self._children.values():
                child.kill()
            with self._gate:
                self._refusal = refusal
                for number in list(self._open):
                    self._deliver(number, refusal)
            for child in self._children.values():
                child.reap()
            rendezvous.close()
            self._started.set()

    def _supervise(self, rendezvous: Rendezvous, watch: Watch) -> None:
        own, checked = dict.fromkeys(self._own, Status()), time.monotonic()
        listening = {child.channel.connection: rank for rank, child in self._children.items()}
        while not self._stopping:
            for connection in wait(list(listening), _CHECK_SECONDS):
                child = self._children[rank := listening[connection]]  # type: ignore[index]
                match child.channel.receive():
                    case "status", status:
                        own[rank] = status
                    case "event", number, event:
                        with self._gate:
                            self._deliver(number, event)
                    case "log", level, text:
                        log.log(level, "%s", text)
                    case None:
                        del listening[child.channel.connection]
                        own[rank] = Status(state="failed", error=("DiptychError", child.cause_of_death()))
            if (elapsed := time.monotonic() - checked) < _CHECK_SECONDS:
                continue
            checked += elapsed
            try:
                self.statuses = rendezvous.trade(own)
            except RuntimeError:  # the launcher's store has ended with another host's work
                if all(status.state == "stopped" for status in own.values()):
                    return
                raise
            if all(status.state == "stopped" for status in self.statuses.values()):
                return
            if error := watch.check(self.statuses, min(elapsed, _LONGEST_CHECK)):
                raise error
            if all(status.state != "starting" for status in self.statuses.values()):
                self._started.set()
        if self._launch:
            rendezvous.trade(dict.fromkeys(own, Status(state="failed", error=("DiptychError", "Its caller left."))))
