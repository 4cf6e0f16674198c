"""A check, its finding, and how a check is run."""

import logging
import logging.handlers
import sys
from collections.abc import Callable
from typing import Literal, NamedTuple

from diptych.errors import DiptychError, is_out_of_memory

log = logging.getLogger("diptych")

Status = Literal["ok", "skipped", "warning", "failed"]

DEVICE = "device"  # the name of the check whose detail is the device in use
REPORT_IT = "Please report it with this output."


class Target(NamedTuple):
    """What a suite is to check."""

    device: str | None = None
    gpus: int | None = None
    model: str | None = None
    revision: str | None = None
    weights: tuple[str, ...] = ()
    tokenizer: str | None = None
    quantization: str | None = None  # for the kernels: the weight format, or None for those that have no weights
    rank: int = 0  # for the collectives
    store: str = ""  # the file through which the ranks find each other


class Outcome(NamedTuple):
    status: Status
    detail: str
    advice: str = ""  # in place of the check's own


class Finding(NamedTuple):
    name: str
    status: Status
    detail: str
    advice: str = ""
    notes: tuple[str, ...] = ()  # the warnings that Diptych logged meanwhile


class Check(NamedTuple):
    """One test. `run` returns the detail of a pass, or any `Outcome`. If it raises or hangs, the check has failed."""

    name: str
    run: Callable[[], str | Outcome]
    advice: str = REPORT_IT  # what to try if it fails
    essential: bool = False  # whether the suite's later checks depend on it


def run_check(check: Check) -> Finding:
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
    if status in ("warning", "failed") and not advice:
        advice = check.advice
    return Finding(check.name, status, detail, advice, tuple(record.getMessage() for record in warnings.buffer))
