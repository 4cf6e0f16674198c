"""What ranks say of themselves, and when that means that one has failed. No clock is read here."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from diptych import errors
from diptych.engine.step_loop import Load
from diptych.errors import DiptychError

_PATIENCE = 10  # timeouts, where a long wait can be honest: starting, compiling, or all ranks at one piece of work
_GRACE = 2.0  # seconds that an error of the transport waits for its cause to be reported

STOPPING = threading.Event()  # this process was told to stop, and drains; its ranks may have been told too


class Status(BaseModel):
    state: Literal["starting", "running", "stopped", "failed"] = "starting"
    beat: int = 0
    progress: tuple[int, int] = (0, 0)  # rounds of the loop, and collectives in this one
    stack: int = 0  # a digest of where the loop's thread is
    where: str = ""
    compiling: bool = False
    waiting: bool = False  # for its peers or its GPU
    asleep: bool = False  # its loop's thread has neither computed nor waited for a GPU since the last beat
    terminated: bool = False  # it got SIGTERM
    error: tuple[str, str] = ("", "")  # its class and its message
    in_transport: bool = False  # such an error is usually the echo of another rank's
    loaded: dict[str, Any] = {}
    peak_bytes: tuple[int, int] = (0, 0)  # in use, and reserved
    held_bytes: tuple[int, int] = (0, 0)  # now: on the GPU, and of the host's memory
    load: Load = Load()
    leads: bool = False  # it is rank 0, whose load stands for all


class Watch:
    """Ranks work in step, so when one hangs all soon stand still: the others further on, and waiting for it."""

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
            return as_error(kind, f"Rank {rank} stopped the engine. {message}")

        # One rank's honest delay holds up all the others.
        patient = any(status.compiling or status.state == "starting" for status in statuses.values())
        limit, still = self._timeout * (_PATIENCE if patient else 1), True
        for rank, status in statuses.items():
            if lasted("terminated", rank, status.terminated and not STOPPING.is_set()) > _GRACE / 2:
                return DiptychError(f"Rank {rank} stopped the engine. Its process was sent SIGTERM.")
            before = last.get(rank, status)
            if lasted("silent", rank, status.beat == before.beat and status.state != "stopped") > limit:
                return _hang(f"Rank {rank} has not answered for {limit:g} s", status)
            still &= (status.progress, status.stack) == (before.progress, before.stack)
        rank = min(statuses, key=lambda rank: (statuses[rank].waiting, statuses[rank].progress))
        behind = len({status.progress for status in statuses.values()}) > 1
        if lasted("behind", 0, still and behind) > limit:
            return _hang(f"Rank {rank} has kept the others waiting for {limit:g} s", statuses[rank])
        if lasted("asleep", 0, still and all(status.asleep for status in statuses.values())) > limit:
            return _hang(f"Rank {rank} has done nothing for {limit:g} s", statuses[rank])
        if lasted("still", 0, still) > (limit := _PATIENCE * self._timeout):
            return _hang(f"No rank has moved on for {limit:g} s, not even rank {rank}", statuses[rank])
        return None


def as_error(kind: str, message: str) -> DiptychError:
    return getattr(errors, kind, DiptychError)(message)


def _hang(what: str, status: Status) -> DiptychError:
    place = f", last seen at {status.where}" if status.where else ""
    return DiptychError(f"{what}{place}, so the ranks were ended. If this machine is only slow, raise rank_timeout.")
