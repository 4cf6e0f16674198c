"""A host that passes requests on to others."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

from diptych.engine.executor.uniproc import CLOSED, Executor
from diptych.engine.step_loop import Submission
from diptych.errors import DiptychError, explain

CANCELLED = "The request was cancelled."


class Router:
    """One thread of its own does all the bookkeeping, so the hosts that call back can never block each other."""

    def __init__(self) -> None:
        self.fatal_error: DiptychError | None = None
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._gate = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="diptych-relay", daemon=True)
        self._thread.start()

    def submit(self, submission: Submission[bytes]) -> None:
        with self._gate:
            if self.fatal_error is not None:
                raise type(self.fatal_error)(str(self.fatal_error))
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

    def _shut(self, fatal_error: DiptychError) -> None:
        """Fail what is unfinished, and close the hosts."""
        raise NotImplementedError

    def _later(self, call: Callable[..., object], *arguments: object) -> None:
        self._calls.put(functools.partial(call, *arguments))

    def _forward(self, host: Executor, packed: bytes, receive: Callable[[Any], None]) -> Submission[bytes]:
        """`receive` gets the events in this thread. A refusal is one of them."""
        submission = Submission(packed, functools.partial(self._later, receive))
        try:
            host.submit(submission)
        except DiptychError as error:
            submission.send(error)
        return submission

    def _fail(self, fatal_error: DiptychError) -> None:
        with self._gate:  # so that no submission comes after the end
            self.fatal_error = self.fatal_error or fatal_error
            self._calls.put(None)

    def _run(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
            except Exception as error:  # a fault of ours; no caller may be left waiting
                self._fail(explain(error, "passing on a request"))
        assert self.fatal_error is not None
        self._shut(self.fatal_error)
