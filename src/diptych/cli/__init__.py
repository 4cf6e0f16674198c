"""The `diptych` command. Nothing here imports torch before the input has been checked."""

import contextlib
import io
import logging
import os
import sys

import typer

from diptych.cli.bench import bench
from diptych.cli.generate import generate
from diptych.cli.logs import Notices
from diptych.cli.plan import plan
from diptych.cli.quantize import quantize
from diptych.cli.serve import serve
from diptych.config.torchrun import is_follower
from diptych.errors import DiptychError

app = typer.Typer(
    help="Run image models that write first and paint second.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate)
app.command()(serve)
app.command()(plan)
app.command()(quantize)
app.command()(bench)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # a terminal that lacks a character must not cost a picture
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log, notices = logging.getLogger("diptych"), Notices()
    log.setLevel(logging.ERROR if is_follower() else logging.INFO)
    log.addHandler(notices)
    with contextlib.ExitStack() as stack:
        stack.callback(log.removeHandler, notices)
        try:
            app(prog_name="diptych", obj=notices)
        except DiptychError as error:
            log.error("%s", error)
            sys.exit(1)
