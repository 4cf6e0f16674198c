"""Runs the requests of `diptych generate`, shows their progress, and saves their results in order."""

import contextlib
import json
import logging
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rich.progress import MofNCompleteColumn

from diptych.cli import outputs
from diptych.errors import DiptychError
from diptych.request import Request
from diptych.result import Event, Progress, Result, TextDelta
from diptych.utils.progress import progress_bar

log = logging.getLogger("diptych")


class Task(NamedTuple):
    """A request, where the user wrote it, and the files for its result."""

    origin: str  # starts its messages; empty if it is the only task
    request: Request
    output_files: list[outputs.OutputFile]

    def with_origin(self, message: object) -> str:
        return f"{self.origin}: {message}" if self.origin else str(message)


def run_tasks(tasks: Sequence[Task], model: str | None, options: Mapping[str, Any], as_json: bool) -> bool:
    """Start an engine, run the tasks, and return whether all succeeded. One that fails does not stop the others."""
    from diptych.engine.api import Engine, core_of

    succeeded = True
    with Engine(model, **options) as engine:
        max_running = core_of(engine).max_concurrency
        # Submit as many requests as can run at once, so that they are batched, but show and save them in order.
        waiting = deque(tasks)
        started: deque[tuple[Task, Iterable[Event] | DiptychError]] = deque()
        try:
            while waiting or started:
                while waiting and len(started) < max_running:
                    task = waiting.popleft()
                    try:
                        started.append((task, engine.stream(task.request)))
                    except DiptychError as error:
                        started.append((task, error))
                succeeded &= _finish(*started.popleft(), as_json)
        except KeyboardInterrupt:  # save the results that were finished but still waited for their turn
            engine.close()
            for task, stream in started:
                with contextlib.suppress(DiptychError):
                    if not isinstance(stream, DiptychError):
                        _finish(task, [event for event in stream if not isinstance(event, Progress)], as_json)
            raise
    return succeeded


def run_follower(model: str | None, options: Mapping[str, Any]) -> None:
    """Run a rank other than 0 under torchrun: work on rank 0's requests until it closes its engine."""
    from diptych.engine import Engine

    Engine(model, **options).close()


def _finish(task: Task, stream: Iterable[Event] | DiptychError, as_json: bool) -> bool:
    """Show a task's stream, and then save and report its result. Return whether it succeeded."""
    is_answer = task.request.output == "text" and not as_json
    try:
        if isinstance(stream, DiptychError):
            raise stream
        result = _show_stream(stream, task.origin or "Denoising", is_answer)
    except DiptychError as error:
        print(f"error: {task.with_origin(error)}", file=sys.stderr)
        if as_json:
            print(json.dumps({"prompt": task.request.prompt, "error": str(error)}), flush=True)
        return False

    files = [str(path) for path in outputs.save(task.request, result, task.output_files, result.warnings.append)]
    for warning in result.warnings:
        log.warning("%s", task.with_origin(warning))
    if as_json:
        shown = {
            name: getattr(result, name) for name in ("text", "token_ids", "seed", "settings", "timings", "warnings")
        }
        print(json.dumps({"prompt": task.request.prompt, "files": files, **shown}), flush=True)
    elif not is_answer:
        log.info("%s", task.with_origin(f"Seed {result.seed}, {result.timings['total_seconds']:.1f} s."))
        print(*files, sep="\n", flush=True)
    return True


def _show_stream(events: Iterable[Event], label: str, is_answer: bool) -> Result:
    """Print text and progress as they arrive, and return the result.

    An answer goes to standard output, because it is the command's result. Reasoning goes to standard error.
    """
    text_file = sys.stdout if is_answer else sys.stderr
    line_open = is_answer
    with contextlib.ExitStack() as stack:
        bar = None
        for event in events:
            if isinstance(event, TextDelta):
                print(event.text, end="", file=text_file, flush=True)
                line_open = True
                continue
            if line_open:
                print(file=text_file, flush=True)
                line_open = False
            if isinstance(event, Result):
                return event
            if not isinstance(event, Progress):
                continue
            if bar is None:
                bar = stack.enter_context(progress_bar(MofNCompleteColumn()))
                bar.add_task(label, total=event.total)
            bar.update(bar.task_ids[0], completed=event.step)
    raise DiptychError("The request was cancelled.")
