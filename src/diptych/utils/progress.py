"""Progress bars. They go to standard error, which leaves standard output to results."""

import sys
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn

_LOG_SECONDS = 30


def progress_bar(*columns: ProgressColumn, only_on_terminal: bool = False) -> Progress:
    """Return a progress bar. On a terminal it moves; elsewhere its last state is printed once."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *columns,
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        disable=only_on_terminal and not console.is_terminal,
        redirect_stdout=False,
    )


class RunProgress:
    """One bar for a run of many requests, with its rate and the time left. A log file gets a line now and then.

    The rate is that of the whole run so far. Rich's covers half a minute, which may be less than one image takes.
    """

    def __init__(self, total: int, unit: str) -> None:
        self._total, self._unit = total, unit
        self._done = 0
        self._under_way = 0.0
        self._began = self._logged = time.monotonic()
        console = Console(stderr=True, soft_wrap=True)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            disable=not console.is_terminal,
            redirect_stdout=sys.stdout.isatty(),  # or results would be printed into the bar
            refresh_per_second=2,  # drawing holds the GIL, which the step loop needs
        )
        self._task = self._bar.add_task(self._summary(), total=total)

    def update(self, done: int, under_way: float) -> None:
        """Show that `done` outputs are finished, and that the steps of the others add up to `under_way` outputs."""
        self._done, self._under_way = done, under_way
        if not self._bar.disable:
            self._bar.update(self._task, completed=done + under_way, description=self._summary())
        elif time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            print(self._summary(), file=sys.stderr, flush=True)

    def _summary(self) -> str:
        count, progress = f"{self._done:,}/{self._total:,} {self._unit}", self._done + self._under_way
        if not progress:
            return count
        seconds = time.monotonic() - self._began
        each = seconds / progress
        rate = f"{1 / each:.2f} a second" if 0 < each <= 1 else f"{each:.1f} s each"
        if self._done == self._total:
            return f"{count}, {rate}, in {timedelta(seconds=round(seconds))}"
        return f"{count}, {rate}, {timedelta(seconds=round((self._total - progress) * each))} left"

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.disable:
            print(self._summary(), file=sys.stderr, flush=True)
        else:
            self._bar.stop()
