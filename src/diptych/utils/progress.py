"""Progress bars. They go to standard error, which leaves standard output to results."""

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn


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
