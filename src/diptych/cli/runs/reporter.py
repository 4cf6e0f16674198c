"""Prints the progress and the results of `diptych generate`.

Paths, answers and JSON go to standard output, in the order of the rows. All else goes to standard error.
"""

import contextlib
import json
import logging
import sys
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import rich.progress

from diptych.cli.runs.tasks import RowTask
from diptych.result import Progress, TextDelta
from diptych.utils.progress import RunProgress, progress_bar

log = logging.getLogger("diptych")

_SAME_WARNING_ROWS = 3  # later rows have it only in their JSON


class Outcome(NamedTuple):
    """How a task ended. One whose files were rescued has both facts and an error."""

    facts: dict[str, Any]  # the keys of its JSON line
    error: str | None = None


class Reporter:
    """Reports tasks in order, however they finish. A lone request shows its text and its steps as they arrive."""

    def __init__(self, tasks: Sequence[RowTask], as_json: bool) -> None:
        self._as_json = as_json
        self._unreported = deque(tasks)
        self._outcomes = {task.index: Outcome(task.done or {}, task.error) for task in tasks if not task.runs}
        running = [task.request for task in tasks if task.runs]
        if not as_json and any(request.logprobs or request.top_logprobs for request in running):
            log.warning("Log-probabilities are printed only with --json.")
        self.unfinished = len(running)
        self._failed = any(task.error for task in tasks)
        self._warnings = Counter[str]()
        self._bars = contextlib.ExitStack()
        self._is_live = len(running) == 1
        self._step_bar: rich.progress.Progress | None = None
        self._open_line: Any = None  # the file whose last line of live text is not ended yet
        self._run_bar: RunProgress | None = None
        self._done = 0
        self._under_way: dict[int, float] = {}  # the images that each running task's steps add up to
        if len(running) > 1:
            unit = "images" if all(request.output == "image" for request in running) else "outputs"
            self._run_bar = RunProgress(sum(request.n for request in running), unit)

    @property
    def succeeded(self) -> bool:
        return not self._failed and not self.unfinished

    def __enter__(self) -> Self:
        self._report_in_order()
        if self._run_bar:
            self._bars.enter_context(self._run_bar)
        return self

    def __exit__(self, *exception: object) -> None:
        """Also report the tasks that finished behind one that never did."""
        with self._bars:
            for task in self._unreported:
                if task.index in self._outcomes:
                    self._report(task, self._outcomes.pop(task.index))

    def show(self, task: RowTask, event: TextDelta | Progress | Outcome) -> None:
        if self._is_live:
            self._show_live(task, event)
        if isinstance(event, Progress):
            self._under_way[task.index] = task.request.n * event.step / event.total
        elif isinstance(event, Outcome):
            self._outcomes[task.index] = event
            self._under_way.pop(task.index, None)
            self._done += task.request.n
            self.unfinished -= 1
            self._failed |= event.error is not None
            self._report_in_order()
        if self._run_bar and not isinstance(event, TextDelta):
            self._run_bar.update(self._done, sum(self._under_way.values()))

    def _is_answer(self, task: RowTask) -> bool:
        return task.request.output == "text" and not self._as_json

    def _show_live(self, task: RowTask, event: TextDelta | Progress | Outcome) -> None:
        if isinstance(event, TextDelta):
            self._open_line = sys.stdout if self._is_answer(task) else sys.stderr
            print(event.text, end="", file=self._open_line, flush=True)
            return
        if self._open_line:
            print(file=self._open_line, flush=True)
            self._open_line = None
        if isinstance(event, Outcome):
            self._bars.close()
            return
        if self._step_bar is None:
            self._step_bar = self._bars.enter_context(progress_bar(rich.progress.MofNCompleteColumn()))
            self._step_bar.add_task(task.origin or "Denoising", total=event.total)
        self._step_bar.update(self._step_bar.task_ids[0], completed=event.step)

    def _report_in_order(self) -> None:
        while self._unreported and self._unreported[0].index in self._outcomes:
            task = self._unreported.popleft()
            self._report(task, self._outcomes.pop(task.index))

    def _report(self, task: RowTask, outcome: Outcome) -> None:
        facts, error = outcome
        if error and task.runs:  # the other errors were listed before the model loaded
            print(f"error: {task.with_origin(error)}", file=sys.stderr)
        for warning in facts.get("warnings", ()):
            self._warnings[warning] += 1
            if (count := self._warnings[warning]) <= _SAME_WARNING_ROWS:
                last = " (Further rows with this warning are not listed.)" if count == _SAME_WARNING_ROWS else ""
                log.warning("%s%s", task.with_origin(warning), last)
        if self._as_json:
            line = {"index": task.index, "prompt": task.request.prompt, "row": task.row, **facts}
            print(json.dumps(line | ({"error": error} if error else {}), default=str), flush=True)
        elif facts and task.runs and self._is_answer(task):
            if not (self._is_live and facts["text"]):
                print(facts["text"], flush=True)
        elif facts:
            if task.runs:
                if facts["text"] and not self._is_live:
                    print(facts["text"], file=sys.stderr)
                log.info("%s", task.with_origin(f"Seed {facts['seed']}, {facts['timings']['total_seconds']:.1f} s."))
            print(*facts["files"], sep="\n", flush=True)
