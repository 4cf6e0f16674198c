"""Runs the tasks of `diptych generate`.

Each request has a thread that submits it and saves its result. There are more threads than requests that the engine
runs at once, so the engine waits neither for a file nor for a slow request. The main thread only reports.
"""

import contextlib
import errno
import logging
import queue
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from diptych.cli.prompts import tensor_files
from diptych.cli.runs import outputs, resume
from diptych.cli.runs.reporter import Outcome, Reporter
from diptych.cli.runs.tasks import RowTask, RunSettings
from diptych.client import Client, UnreachableError
from diptych.config.torchrun import find_launch
from diptych.errors import DiptychError, UnavailableError, explained
from diptych.result import Event, Progress, Result, TextDelta, holds_record, identity_of, logprob_fields
from diptych.utils.output_names import latents_path

if TYPE_CHECKING:
    from diptych.engine.core import EngineCore

log = logging.getLogger("diptych")

_RETRY_SECONDS = (5, 30, 120)  # while replicas restart
_SERVER_THREADS = 16  # a large server has other clients too
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)

Message = tuple[RowTask, TextDelta | Progress | Outcome] | None  # None says that a thread has ended


def run_tasks(tasks: Sequence[RowTask], run: RunSettings, as_json: bool) -> bool:
    """Start an engine if any task needs one, and return whether all succeeded. A failure does not stop the others."""
    if run.client:
        return _run_on(run.client, tasks, run.metadata, as_json)
    if not any(task.runs for task in tasks) and find_launch() is None:  # under torchrun, the other ranks wait for one
        with Reporter(tasks, as_json) as reporter:
            return reporter.succeeded
    from diptych.engine.core import EngineCore

    with EngineCore.start(run.placement) as core:
        core.wait_until_started()
        return _run_on(core, tasks, run.metadata, as_json)


def _run_on(core: "EngineCore | Client", tasks: Sequence[RowTask], metadata: bool, as_json: bool) -> bool:
    """Run the tasks. If that is interrupted, cancel them, and save and report what has finished."""
    with _exit_on_sigterm(), Reporter(tasks, as_json) as reporter:
        workers = _Workers(core, [task for task in tasks if task.runs], metadata)
        try:
            workers.start()
            for task, event in workers.messages():
                reporter.show(task, event)
        except BaseException:
            workers.interrupt()
            for task, event in workers.messages():
                if isinstance(event, Outcome) and "files" in event.facts:
                    reporter.show(task, event)
            raise
    if reporter.unfinished:
        log.error("%d rows were not run. Once the cause is mended, --resume continues.", reporter.unfinished)
    return reporter.succeeded


def run_follower(model: str | None, options: Mapping[str, Any]) -> None:
    """Run a rank other than 0 under torchrun: work on rank 0's requests until it closes its engine."""
    from diptych.engine.api import Engine

    Engine(model, **options).close()


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Let SIGTERM, which job schedulers send at a time limit, end the run as tidily as Ctrl-C does."""

    def stop(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield


class _Workers:
    """The threads that take tasks in order, run them and write their files."""

    def __init__(self, core: "EngineCore | Client", tasks: Sequence[RowTask], metadata: bool) -> None:
        self._core, self._metadata = core, metadata
        self._tasks = iter(tasks)
        self._messages = queue.SimpleQueue[Message]()
        self._stopped = threading.Event()
        if isinstance(core, Client):
            replicas, threads = 1, min(2 * core.card["max_concurrency"], _SERVER_THREADS)
        else:
            replicas = max(stage.options.data_parallel_size for stage in core.deployment.stages)
            threads = 2 * core.max_concurrency
        # Preparing a request decodes its images, so only one is prepared at a time for each replica.
        self._preparing = threading.Semaphore(replicas)
        self._count = min(len(tasks), threads)
        self._alive = 0

    def start(self) -> None:
        for _ in range(self._count):
            threading.Thread(target=self._work, name="diptych-task", daemon=True).start()
            self._alive += 1

    def messages(self) -> Iterator[tuple[RowTask, TextDelta | Progress | Outcome]]:
        """Yield the tasks' events and outcomes, until all threads have ended."""
        while self._alive > 0:
            if (message := self._messages.get()) is None:
                self._alive -= 1
            else:
                yield message

    def interrupt(self) -> None:
        """Start nothing new and end the running requests. Results that have arrived are still saved."""
        self._stopped.set()
        self._core.close()

    def _work(self) -> None:
        try:
            while self._run_next():
                pass
        finally:
            self._messages.put(None)

    def _run_next(self) -> bool:
        """Run a task, or return False if there is none."""
        try:
            with self._preparing:  # taken before the task is, so that requests are submitted in order
                task = None if self._stopped.is_set() else next(self._tasks, None)
                if task is None:
                    return False
                stream = self._core.stream(task.request, tensor_files.load)
            result = self._result_with_retries(task, stream)
            with explained("saving the result"):
                outcome = self._save(task, result)
        except DiptychError as error:
            outcome = Outcome({}, str(error))
            server_stays_down = isinstance(self._core, Client) and isinstance(error, UnavailableError)
            if server_stays_down or self._has_ended(error):
                self._stopped.set()
        assert task is not None
        self._messages.put((task, outcome))
        return True

    def _has_ended(self, error: DiptychError) -> bool:
        """Return whether the engine or the server that gave an error will take no more requests."""
        if isinstance(self._core, Client):
            return isinstance(error, UnreachableError)
        return self._core.executor.fatal_error is not None

    def _result_with_retries(self, task: RowTask, stream: Iterator[Event]) -> Result:
        """Wait for the result. Without the retries, all remaining rows would fail at once while replicas restart."""
        for seconds in _RETRY_SECONDS:
            try:
                return self._result(task, stream)
            except UnavailableError as error:
                if self._has_ended(error) or self._stopped.is_set():
                    raise
                log.info("%s", task.with_origin(f"{error} Trying again in {seconds} s."))
                if self._stopped.wait(seconds):
                    raise
            stream = self._core.stream(task.request, tensor_files.load)
        return self._result(task, stream)

    def _result(self, task: RowTask, stream: Iterator[Event]) -> Result:
        for event in stream:
            if isinstance(event, Result):
                return event
            if isinstance(event, TextDelta | Progress):
                self._messages.put((task, event))
        raise DiptychError("The request was cancelled.")

    def _save(self, task: RowTask, result: Result) -> Outcome:
        try:
            paths, failures = outputs.save(result, task.output_files, self._metadata)
        except OSError as error:
            self._stopped.set()
            return Outcome({}, f"Neither its file nor one in the temporary folder could be written: {error}.")
        facts: dict[str, Any] = {"files": [*map(str, paths)]}
        if result.latents is not None:
            facts["latents"] = [str(latents_path(path)) for path in paths]
        for name in ("text", "token_ids", "seed", "settings", "timings", "warnings"):
            facts[name] = getattr(result, name)
        facts |= logprob_fields(result)
        if any(error.errno in _DISK_IS_FULL for error in failures.values()):
            self._stopped.set()  # or the rest of the run would fill the temporary folder too
        problems = [
            f"{path} could not be written ({error.strerror or error}); it is in a temporary folder instead."
            for path, error in failures.items()
        ]
        for number, path in enumerate(paths):
            try:
                if not (self._metadata and holds_record(path)):
                    resume.note_output(path, identity_of(result, number), task.is_alone)
            except OSError as error:
                problems.append(f"{path} could not be noted for --resume: {error}.")
        return Outcome(facts, " ".join(problems) or None)
