"""The main program of a process that runs one suite of checks, and writes a line of JSON for each message.

It never exits by itself, since a rank that did would break the others' last collective.
"""

import importlib
import logging
import logging.handlers
import os
import sys
import threading
from collections.abc import Callable, Iterable

import msgspec

from diptych.doctor.messages import Check, Finding, Finished, Message, Outcome, Started, Task
from diptych.errors import DiptychError, is_out_of_memory

log = logging.getLogger("diptych")


def run_checks(checks: Iterable[Check], send: Callable[[Message], None]) -> None:
    """Run checks in order, and announce each first, so that a hang or a crash can be blamed on it."""
    for check in checks:
        send(Started(check.name, check.advice))
        finding = _run(check)
        send(finding)
        if finding.status == "failed" and check.essential:
            break
    send(Finished())


def _run(check: Check) -> Finding:
    warnings = logging.handlers.BufferingHandler(sys.maxsize)
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)
    try:
        outcome = check.run()
    except DiptychError as error:
        outcome = Outcome("failed", str(error))
    except Exception as error:
        advice = "Free some memory, and run this again." if is_out_of_memory(error) else ""
        outcome = Outcome("failed", f"{type(error).__name__}: {' '.join(str(error).split())[:600]}", advice)
    finally:
        log.removeHandler(warnings)
    status, detail, advice = Outcome("ok", outcome) if isinstance(outcome, str) else outcome
    advice = advice or (check.advice if status in ("warning", "failed") else "")
    notes = tuple(_printable(record.getMessage()) for record in warnings.buffer)
    return Finding(_printable(check.name), status, _printable(detail), advice, notes)


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def main() -> None:
    task = msgspec.json.decode(sys.argv[1], type=Task)
    messages = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # libraries print too

    def send(message: Message) -> None:
        messages.write(msgspec.json.encode(message) + b"\n")

    def exit_with_supervisor() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.name == "posix":  # on Windows, a pending read of standard input blocks the loading of libraries
        threading.Thread(target=exit_with_supervisor, daemon=True).start()
    run_checks(importlib.import_module(f"diptych.doctor.{task.suite}").checks(task), send)
    exit_with_supervisor()
