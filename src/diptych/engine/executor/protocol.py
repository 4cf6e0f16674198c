"""The interface between an engine and whatever runs its step loop."""

import atexit
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

import torch

from diptych.engine.executor.messages import ErrorData, PackedRequest, WorkerStatus
from diptych.engine.executor.serialization import prepare_for_workers
from diptych.engine.step_loop import Prepared, Submission, require_live_context
from diptych.errors import DeviceLostError, DiptychError, explain
from diptych.request import Request
from diptych.runtime.model import Model


class Executor(Protocol[Prepared]):
    """Runs requests, in this process or in others. Every method is safe for any thread.

    `Prepared` is the form in which it takes a request: a `Program` in this process, and a `PackedRequest` for worker
    processes. Each submission ends with one result or one error. In worker processes that holds even for a cancelled
    one, which is how a router learns that the workers have let go of it.
    """

    fatal_error: DiptychError | None
    """Why the executor has ended, or None while it runs. Unfinished submissions are sent this very object."""

    @property
    def model(self) -> Model:
        """The model. It has no storage if the weights are in worker processes, and then only validates requests."""

    @property
    def statuses(self) -> Mapping[int, WorkerStatus]:
        """The latest status of each worker process."""

    def prepare(self, request: Request) -> Prepared:
        """Validate and preprocess a request, in the caller's thread and without using the device."""

    def submit(self, submission: Submission[Prepared]) -> None:
        """Queue a request, or a `CommandCall`. Raise a copy of `fatal_error` if the executor has ended."""

    def cancel(self, submission: Submission[Prepared]) -> None:
        """Cancel a request if it is unfinished. This takes no lock, because finalizers call it at any point."""

    def wait_until_started(self) -> None:
        """Wait until the weights are loaded, or raise the reason why they could not be."""

    def wait_until_ended(self) -> None:
        """Wait until the executor has stopped or failed."""

    def stop(self) -> None:
        """Begin to shut down, and return at once. Like `cancel`, this takes no lock."""

    def abort(self) -> None:
        """Like `stop`, but under torchrun also stop the other processes' ranks instead of waiting for them."""

    def close(self) -> None:
        """Stop, wait until that is done, and free the weights."""


class RemoteExecutor(ABC):
    """The base of each `Executor` whose weights are in other processes. This constructor starts `_run` in a thread."""

    def __init__(self, model: Model, thread_name: str) -> None:
        self.model = model
        self.fatal_error: DiptychError | None = None
        self._lock = threading.Lock()  # guards `fatal_error` and the requests, so that none is queued after the end
        self._started = threading.Event()  # also set if starting has failed
        self._thread = threading.Thread(target=self._run, name=thread_name, daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def prepare(self, request: Request) -> PackedRequest:
        return prepare_for_workers(self.model, request)

    def wait_until_started(self) -> None:
        self._started.wait()
        if self.fatal_error is not None:
            raise self.fatal_error

    def wait_until_ended(self) -> None:
        self._thread.join()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _run(self) -> None: ...


def explain_end(error: Exception, device: torch.device, doing: str) -> DiptychError:
    """Return why a step loop has ended. A dead CUDA context may first show anywhere, such as in a cancellation."""
    if device.type == "cuda" and not isinstance(error, DeviceLostError):
        try:
            require_live_context(device)
        except DeviceLostError as lost:
            return lost
    return explain(error, doing)


def copy_error(error: DiptychError, prefix: str = "") -> DiptychError:
    """Return a new exception of the same kind and text, so that each caller that raises it has its own traceback."""
    return ErrorData.of(error).to_error(prefix)
