"""Runs the command line's requests, shows them as they go, and saves each as soon as its turn comes."""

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
    origin: str  # empty if it is the only one
    request: Request
    targets: list[outputs.Target]

    def say(self, message: object) -> str:
        return f"{self.origin}: {message}" if self.origin else str(message)


def run_tasks(tasks: Sequence[Task], model: str | None, options: Mapping[str, Any], as_json: bool) -> bool:
    """Return whether all succeeded. One that fails does not stop the others."""
    from diptych.engine.api import Engine, core_of

    succeeded = True
    with Engine(model, **options) as engine:
        at_once = core_of(engine).max_concurrency
        # As many as can run at once are started ahead, and followed in order.
        waiting, started = deque(tasks), deque[tuple[Task, Iterable[Event] | DiptychError]]()
        try:
            while waiting or started:
                while waiting and len(started) < at_once:
                    task = waiting.popleft()
                    try:
                        started.append((task, engine.stream(task.request)))
                    except DiptychError as error:
                        started.append((task, error))
                succeeded &= _finish(*started.popleft(), as_json)
        except KeyboardInterrupt:  # keep what was finished while it waited for its turn
            engine.close()
            for task, stream in started:
                with contextlib.suppress(DiptychError):
                    if not isinstance(stream, DiptychError):
                        _finish(task, [event for event in stream if not isinstance(event, Progress)], as_json)
            raise
    return succeeded


def follow(model: str | None, options: Mapping[str, Any]) -> None:
    """Under a launcher, for every process but the first: work on its requests until it is done."""
    from diptych.engine import Engine

    Engine(model, **options).close()


def _finish(task: Task, stream: Iterable[Event] | DiptychError, as_json: bool) -> bool:
    answers = task.request.output == "text" and not as_json
    try:
        if isinstance(stream, DiptychError):
            raise stream
        result = _follow(stream, task.origin or "Denoising", answers)
    except DiptychError as error:
        print(f"error: {task.say(error)}", file=sys.stderr)
        if as_json:
            print(json.dumps({"prompt": task.request.prompt, "error": str(error)}), flush=True)
        return False

    files = [str(path) for path in outputs.save(task.request, result, task.targets, result.warnings.append)]
    for warning in result.warnings:
        log.warning("%s", task.say(warning))
    if as_json:
        shown = {
            name: getattr(result, name) for name in ("text", "token_ids", "seed", "settings", "timings", "warnings")
        }
        print(json.dumps({"prompt": task.request.prompt, "files": files, **shown}), flush=True)
    elif not answers:
        log.info("%s", task.say(f"Seed {result.seed}, {result.timings['total_seconds']:.1f} s."))
        print(*files, sep="\n", flush=True)
    return True


def _follow(events: Iterable[Event], label: str, answers: bool) -> Result:
    """An answer is the result, so it goes to standard output; reasoning goes to standard error."""
    text_file, line_open = sys.stdout if answers else sys.stderr, answers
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
