"""A request's events, as the caller's thread sees them."""

import queue
import weakref
from typing import Self

from diptych.engine.executor.uniproc import Executor
from diptych.engine.step_loop import Submission
from diptych.errors import DiptychError
from diptych.result import Event, Result


class Stream:
    """Yields text deltas and progress, and last the result. Closing or dropping it cancels the request."""

    def __init__(self, program: object, worker: Executor, engine: object) -> None:
        self._engine = engine  # an engine that nobody refers to stops
        self._events: queue.SimpleQueue[Event | DiptychError | None] = queue.SimpleQueue()
        submission = Submission(program, self._events.put)
        self._cancel = weakref.finalize(self, worker.cancel, submission)
        worker.submit(submission)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        event = self._events.get() if self._cancel.alive else None
        if event is None:
            raise StopIteration
        if isinstance(event, Result | DiptychError):
            self._cancel.detach()
        if isinstance(event, DiptychError):
            raise event
        return event

    def close(self) -> None:
        """Cancel the request, from any thread. Its pages are free before the next tick."""
        self._events.put(None)
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
