"""Writing and painting on different ranks: one request writes while another is painted."""

import atexit
import functools
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from diptych.engine.executor import wire
from diptych.engine.executor.health import Status
from diptych.engine.executor.router import CANCELLED, Router
from diptych.engine.executor.uniproc import Processes
from diptych.engine.kv_transfer import HandoffMetadata, TransferDone
from diptych.engine.step_loop import Submission
from diptych.errors import DiptychError
from diptych.result import Result


@dataclass
class _Passage:
    writing: Submission[bytes]  # cancelling it withdraws its offers
    painting: Submission[bytes] | None = None
    handoffs: list[HandoffMetadata] = field(default_factory=list)


class DisaggRouter(Router):
    """At `most` so many pictures are between the start of writing and their handoff; the others wait here."""

    def __init__(self, writer: Processes, painter: Processes, most: int, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self._hosts = self._writer, self._painter = writer, painter
        self._most, self._settings = most, settings
        self._waiting = deque[Submission[bytes]]()
        self._passages: dict[Submission[bytes], _Passage] = {}
        self._in_flight = set[Submission[bytes]]()
        for host in self._hosts:
            threading.Thread(target=self._watch, args=(host,), name="diptych-stage", daemon=True).start()
        atexit.register(self.close)

    @property
    def statuses(self) -> Mapping[int, Status]:
        return dict(enumerate(status for host in self._hosts for status in host.statuses.values()))

    @property
    def settings(self) -> dict[str, Any]:
        return self._painter.settings | dict(self._settings)

    @property
    def load_seconds(self) -> float:
        return max(host.load_seconds for host in self._hosts)

    def wait_until_started(self) -> None:
        try:
            for host in self._hosts:
                host.wait_until_started()
        except DiptychError:  # perhaps only because the other has failed
            self.wait_until_ended()
        if self.fatal_error is not None:
            raise self.fatal_error

    def _watch(self, host: Processes) -> None:
        host.wait_until_ended()
        self._fail_with(host)

    def _fail_with(self, host: Processes) -> None:
        assert host.fatal_error is not None
        self._fail(type(host.fatal_error)(f"{'AR' if host is self._writer else 'Denoising'} stage: {host.fatal_error}"))

    def _begin(self, submission: Submission[bytes]) -> None:
        if wire.paints(submission.program):
            self._waiting.append(submission)
            self._admit()
        else:
            self._write(submission)

    def _admit(self) -> None:
        while self._waiting and len(self._in_flight) < self._most:
            self._in_flight.add(submission := self._waiting.popleft())
            self._write(submission)

    def _write(self, submission: Submission[bytes]) -> None:
        receive = functools.partial(self._receive, submission, self._writer)
        self._passages[submission] = _Passage(self._forward(self._writer, submission.program, receive))

    def _cancel(self, submission: Submission[bytes]) -> None:
        """Offers stand until the denoising stage has let go, or it could read memory that is being used again."""
        if submission in self._waiting:
            self._waiting.remove(submission)
            submission.send(DiptychError(CANCELLED))
        elif (passage := self._passages.get(submission)) and passage.painting:
            self._painter.cancel(passage.painting)
        elif passage:
            self._end(submission, DiptychError(CANCELLED))

    def _receive(self, submission: Submission[bytes], host: Processes, event: Any) -> None:
        if (passage := self._passages.get(submission)) is None or (passage.painting and host is self._writer):
            return
        match event:
            case DiptychError() if host.fatal_error is not None:
                self._fail_with(host)
            case HandoffMetadata():
                passage.handoffs.append(event)
                if len(passage.handoffs) == len(host.statuses):
                    packed = wire.with_parcels(submission.program, passage.handoffs)
                    receive = functools.partial(self._receive, submission, self._painter)
                    passage.painting = self._forward(self._painter, packed, receive)
            case TransferDone():
                self._withdraw(submission)
            case Result():
                event.timings["total_seconds"] = time.perf_counter() - submission.arrived
                event.settings.update(self._settings)
                self._end(submission, event)
            case DiptychError():
                self._end(submission, event)
            case _:
                submission.send(event)

    def _withdraw(self, submission: Submission[bytes]) -> None:
        self._writer.cancel(self._passages[submission].writing)
        self._in_flight.discard(submission)
        self._admit()

    def _end(self, submission: Submission[bytes], outcome: Result | DiptychError) -> None:
        self._withdraw(submission)
        del self._passages[submission]
        submission.send(outcome)

    def _shut(self, fatal_error: DiptychError) -> None:
        for submission in [*self._passages, *self._waiting]:
            submission.send(fatal_error)
        for host in self._hosts:
            host.close()
        atexit.unregister(self.close)
