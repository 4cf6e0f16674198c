"""What ranks say of themselves, and when that means that one has failed. No clock is read here."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from diptych import errors
from diptych.errors import DiptychError

_PATIENCE = 10  # timeouts, where a long wait can be honest: starting, compiling, or all ranks at one piece of work
_GRACE = 2.0  # seconds that an error of the transport waits for its cause to be reported


class Status(BaseModel):
    state: Literal["starting", "running", "stopped", "failed"] = "starting"
    beat: int = 0
    progress: tuple[int, int] = (0, 0)  # rounds of the loop, and collectives in this one
    stack: int = 0  # a digest of where the loop's thread is
    where: str = ""
    compiling: bool = False
    error: tuple[str, str] = ("", "")  # its class and its message
    in_transport: bool = False  # such an error is usually the echo of another rank's
    loaded: dict[str, Any] = {}
    peak_bytes: tuple[int, int] = (0, 0)  # in use, and reserved


class Watch:
    """Ranks do the same work in step. So one hangs if it stays in one place while another is ahead of it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._last: Mapping[int, Status] = {}
        self._seconds: dict[tuple[str, int], float] = defaultdict(float)

    def check(self, statuses: Mapping[int, Status], elapsed: float) -> DiptychError | None:
        """`elapsed` is the time since the last call."""
        last, self._last = self._last, dict(statuses)

        def lasted(what: str, rank: int, holds: bool) -> float:
            self._seconds[what, rank] = self._seconds[what, rank] + elapsed if holds else 0
            return self._seconds[what, rank]

        failed = sorted((s.in_transport, rank) for rank, s in statuses.items() if s.state == "failed")
        if failed:
            echo, rank = failed[0]
            if echo and lasted("echo", 0, True) < _GRACE:
                return None
            kind, message = statuses[rank].error
            return getattr(errors, kind, DiptychError)(f"Rank {rank} stopped the engine. {message}")

        running = all(status.state == "running" for status in statuses.values())
        furthest, stalls = max(status.progress for status in statuses.values()), []
        for rank, status in statuses.items():
            before, patient = last.get(rank, status), status.compiling or status.state == "starting"
            limit = self._timeout * (_PATIENCE if patient else 1)
            if lasted("silent", rank, status.beat == before.beat and status.state != "stopped") > limit:
                return _hang(f"Rank {rank} has not answered for {limit:g} s", status)
            still = running and (status.progress, status.stack) == (before.progress, before.stack)
            if lasted("behind", rank, still and status.progress < furthest) > limit:
                return _hang(f"Rank {rank} has kept the others waiting for {limit:g} s", status)
            stalls.append(lasted("still", rank, still))
        if min(stalls) > (limit := _PATIENCE * self._timeout):
            return _hang(f"No rank has moved on for {limit:g} s", statuses[0])
        return None


def _hang(what: str, status: Status) -> DiptychError:
    place = f", last seen at {status.where}" if status.where else ""
    return DiptychError(f"{what}{place}, so the engine has stopped. If this machine is only slow, raise rank_timeout.")
