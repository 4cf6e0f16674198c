"""The executor for one device: a thread of the caller's process runs the step loop."""

import atexit
import ctypes
import queue
import threading
from collections.abc import Mapping
from typing import Literal

from diptych.engine.commands import CommandRunner
from diptych.engine.executor.inputs import parse_request
from diptych.engine.executor.messages import WorkerStatus
from diptych.engine.executor.protocol import copy_error, explain_end
from diptych.engine.startup import LoadedModel
from diptych.engine.step_loop import StepLoop, Submission
from diptych.errors import DeviceLostError, DiptychError, EngineClosedError
from diptych.request import Request
from diptych.runtime.model import Model, Program

_Command = tuple[Literal["submit", "cancel"], Submission[Program]] | None  # None stops the loop


class UniProcExecutor:
    """An `Executor` whose thread applies submissions and cancellations, in order, between the loop's ticks."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.fatal_error: DiptychError | None = None
        self.statuses: Mapping[int, WorkerStatus] = {}
        self._loaded_model: LoadedModel | None = loaded
        loaded.loop.run_command = CommandRunner(loaded)
        # A SimpleQueue is reentrant. Streams cancel from their finalizers, which may run at any point.
        self._inbox: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._lock = threading.Lock()  # so that no submission is queued after the loop has ended
        self._thread = threading.Thread(target=self._run, args=(loaded.loop,), name="diptych-loop", daemon=True)
        self._thread.start()
        atexit.register(self._stop_and_wait)  # torch aborts the process if it exits while a thread is computing

    @property
    def loaded(self) -> LoadedModel:
        """The model with its weights and its step loop, until the executor is closed."""
        loaded = self._loaded_model
        if loaded is None:
            raise EngineClosedError
        return loaded

    @property
    def model(self) -> Model:
        return self.loaded.model

    def prepare(self, request: Request) -> Program:
        return self.loaded.bind(parse_request(self.model, request))

    def submit(self, submission: Submission[Program]) -> None:
        with self._lock:
            if self.fatal_error is not None:
                raise copy_error(self.fatal_error)
            self._inbox.put(("submit", submission))

    def cancel(self, submission: Submission[Program]) -> None:
        self._inbox.put(("cancel", submission))
        if loaded := self._loaded_model:
            loaded.loop.interrupt(submission)

    def wait_until_started(self) -> None:
        """Return at once: the weights were loaded before this executor was made."""

    def wait_until_ended(self) -> None:
        self._thread.join()

    def stop(self) -> None:
        """Have the loop finish its current tick, fail what is unfinished, and end."""
        self._inbox.put(None)

    def abort(self) -> None:
        self.stop()

    def close(self) -> None:
        self._stop_and_wait()
        loaded, self._loaded_model = self._loaded_model, None
        if loaded is not None and not isinstance(self.fatal_error, DeviceLostError):
            loaded.free()

    def _stop_and_wait(self) -> None:
        self.stop()
        self.wait_until_ended()

    def _run(self, loop: StepLoop) -> None:
        fatal_error: DiptychError = EngineClosedError()
        try:
            with loop.torch_context():
                while self._apply_commands(loop):
                    loop.tick()
        except Exception as error:  # a dead GPU, or a bug in the loop itself; no caller may be left waiting
            fatal_error = explain_end(error, loop.pool.storage.device, "running the step loop, which has stopped")
            if isinstance(fatal_error, DeviceLostError):
                # Freeing pinned memory or a graph calls CUDA, and a destructor that fails aborts the program.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._loaded_model, error)))
        finally:
            with self._lock:
                self.fatal_error = fatal_error
            while not self._inbox.empty():
                match self._inbox.get():
                    case "submit", submission:
                        submission.send(fatal_error)
            for submission in loop.submissions:
                if isinstance(fatal_error, DeviceLostError):
                    submission.send(fatal_error)
                else:
                    loop.end(submission, fatal_error)
            loop.run_command = None  # it refers to the weights, which must not wait for the garbage collector
            atexit.unregister(self._stop_and_wait)

    def _apply_commands(self, loop: StepLoop) -> bool:
        """Apply all queued commands, and wait for more while the loop is idle. Return False if told to stop."""
        while not loop.submissions or not self._inbox.empty():
            match self._inbox.get():
                case None:
                    return False
                case "submit", submission:
                    loop.submit(submission)
                case "cancel", submission:
                    loop.end(submission)
        return True
