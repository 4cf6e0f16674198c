"""A check and its finding, and what a child process exchanges with its supervisor."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from msgspec import Struct

Status = Literal["ok", "skipped", "warning", "failed"]
Suite = Literal["system", "kernels", "collectives", "end_to_end", "model_files"]  # the modules that have checks

DEVICE = "device"  # the name of the check whose detail is the device in use
REPORT_IT = "Please report it with this output."


class Outcome(NamedTuple):
    status: Status
    detail: str
    advice: str = ""  # in place of the check's own


class Check(NamedTuple):
    """One test. `run` returns the detail of a pass, or any `Outcome`. If it raises or hangs, the check has failed."""

    name: str
    run: Callable[[], str | Outcome]
    advice: str = REPORT_IT  # what to try if it fails
    essential: bool = False  # whether the suite's later checks depend on it


class Task(Struct, frozen=True):
    """A suite of checks, with what the user has asked for."""

    suite: Suite = "system"
    device: str | None = None
    gpus: int | None = None
    model: str | None = None
    revision: str | None = None
    weights: tuple[str, ...] = ()
    quantization: str | None = None  # for the kernels: the weight format, or None for those that have no weights
    rank: int = 0  # for the collectives
    store: str = ""  # the file through which the ranks find each other


class Started(Struct, frozen=True, tag=True):
    name: str
    advice: str


class Finding(Struct, frozen=True, tag=True):
    name: str
    status: Status
    detail: str
    advice: str = ""
    notes: tuple[str, ...] = ()  # the warnings that Diptych logged meanwhile


class Finished(Struct, frozen=True, tag=True):
    pass


Message = Started | Finding | Finished
