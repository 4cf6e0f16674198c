"""A host that passes requests on to others."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

from diptych.engine.loop import Submission
from diptych.engine.worker import CLOSED, Host
from diptych.errors import DiptychError, explain

CANCELLED = "The request was cancelled."


class Relay:
    """One thread of its own does all the bookkeeping, so the hosts that call back can never block each other."""

    def __init__(self) -> None:
        self.refusal: DiptychError | None = None
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._gate = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="diptych-relay", daemon=True)
        self._thread.start()

    def submit(self, submission: Submission[bytes]) -> None:
        with self._gate:
            if self.refusal is not None:
                raise type(self.refusal)(str(self.refusal))
            self._later(self._begin, submission)

    def cancel(self, submission: Submission[bytes]) -> None:
        self._later(self._cancel, submission)

    def stop(self) -> None:
        self._later(self._fail, DiptychError(CLOSED))

    def abandon(self) -> None:
        self.stop()

    def close(self) -> None:
        self.stop()
        self.wait_until_ended()

    def wait_until_ended(self) -> None:
        self._thread.join()

    def _begin(self, submission: Submission[bytes]) -> None:
        raise NotImplementedError

    def _cancel(self, submission: Submission[bytes]) -> None:
        raise NotImplementedError

    def _shut(self, refusal: DiptychError) -> None:
        """Fail what is unfinished, and close the hosts."""
        raise NotImplementedError

    def _later(self, call: Callable[..., object], *arguments: object) -> None:
        self._calls.put(functools.partial(call, *arguments))

    def _forward(self, host: Host, packed: bytes, receive: Callable[[Any], None]) -> Submission[bytes]:
        """`receive` gets the events in this thread. A refusal is one of them."""
        submission = Submission(packed, functools.partial(self._later, receive))
        try:
            host.submit(submission)
        except DiptychError as error:
            submission.send(error)
        return submission

    def _fail(self, refusal: DiptychError) -> None:
        with self._gate:  # so that no submission comes after the end
            self.refusal = self.refusal or refusal
            self._calls.put(None)

    def _run(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
            except Exception as error:  # a fault of ours; no caller may be left waiting
                self._fail(explain(error, "passing on a request"))
        assert self.refusal is not None
        self._shut(self.refusal)
