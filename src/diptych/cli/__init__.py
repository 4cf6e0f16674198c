"""The `diptych` command. Nothing in this package imports torch before the input has been checked."""

import atexit
import gc
import sys
from typing import Any

_INTERRUPTED = 130  # the shell's status for Ctrl-C


def main() -> None:
    """Run the command in `sys.argv`. The commands are imported only here, so that Ctrl-C is quiet from the start."""
    atexit.register(gc.freeze)  # or Python would spend most of a second collecting torch's objects as it exits
    try:
        from diptych.cli.application import run

        run()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def __getattr__(name: str) -> Any:
    if name == "app":
        from diptych.cli.application import app

        return app
    raise AttributeError(f"module 'diptych.cli' has no attribute {name!r}")
