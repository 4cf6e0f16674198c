"""The thread that runs the step loop, fed by one ordered stream of submissions and cancellations."""

import atexit
import queue
import threading
from collections.abc import Mapping
from typing import Any, Literal, Protocol

from diptych.engine.executor.health import Status
from diptych.engine.step_loop import StepLoop, Submission
from diptych.errors import DiptychError, explain
from diptych.runtime.model import Program

CLOSED = "The engine was closed. Create a new one, or keep this one open until its requests are done."


class Executor(Protocol):
    """What runs an engine's requests: a thread of this process, or other processes."""

    def submit(self, submission: Submission[Any]) -> None: ...
    def cancel(self, submission: Submission[Any]) -> None:
        """It takes no lock, and neither does `stop`: finalisers call both, at any point."""

    def stop(self) -> None: ...
    def close(self) -> None: ...


class Processes(Executor, Protocol):
    """A host in other processes. It takes packed requests, and ends each, even a cancelled one, with one outcome."""

    fatal_error: DiptychError | None  # why it has ended

    @property
    def statuses(self) -> Mapping[int, Status]: ...
    @property
    def settings(self) -> dict[str, Any]: ...
    @property
    def load_seconds(self) -> float: ...
    def wait_until_started(self) -> None: ...
    def wait_until_ended(self) -> None: ...
    def abandon(self) -> None:
        """Stop at once, even under a launcher."""


class UniProcExecutor:
    def __init__(self, loop: StepLoop) -> None:
        # A SimpleQueue, because streams cancel from their finalisers, which may run at any point.
        self._inbox: queue.SimpleQueue[tuple[Literal["submit", "cancel"], Submission[Program]] | None] = (
            queue.SimpleQueue()
        )
        self._gate = threading.Lock()
        self._fatal_error: DiptychError | None = None
        self._thread = threading.Thread(target=self._run, args=(loop,), name="diptych-loop", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # torch aborts the process if it exits under a thread at work

    def submit(self, submission: Submission[Program]) -> None:
        with self._gate:
            if self._fatal_error is not None:
                raise DiptychError(str(self._fatal_error))
            self._inbox.put(("submit", submission))

    def cancel(self, submission: Submission[Program]) -> None:
        self._inbox.put(("cancel", submission))

    def stop(self) -> None:
        """Have the loop fail what is unfinished and end, after the tick that it is in."""
        self._inbox.put(None)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _run(self, loop: StepLoop) -> None:
        fatal_error = DiptychError(CLOSED)
        try:
            with loop.modes():
                while self._read_inbox(loop):
                    loop.tick()
        except Exception as error:  # a fault of the loop itself; no caller may be left waiting
            fatal_error = explain(error, "running the step loop, which has stopped")
        finally:
            with self._gate:
                self._fatal_error = fatal_error
            while not self._inbox.empty():
                if (message := self._inbox.get()) is not None and message[0] == "submit":
                    message[1].send(fatal_error)
            for submission in loop.submissions:
                loop.end(submission, fatal_error)
            atexit.unregister(self.close)

    def _read_inbox(self, loop: StepLoop) -> bool:
        """Take all that has come, and wait for more while there is nothing to do. False means stop."""
        while not (loop.submissions and self._inbox.empty()):
            match self._inbox.get():
                case None:
                    return False
                case "submit", submission:
                    loop.submit(submission)
                case "cancel", submission:
                    loop.end(submission)
        return True
