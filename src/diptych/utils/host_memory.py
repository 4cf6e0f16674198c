"""Measures the host's free memory, and gives what large requests have used back to the operating system."""

import contextlib
import ctypes
import sys
import time
from pathlib import Path

import psutil

_IDLE_SECONDS = 1.0


def available_host_bytes() -> int:
    """Return what this process can still allocate, within its container's limit if it has one."""
    available: list[int] = [psutil.virtual_memory().available]
    for folder, limit, used in (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")):
        group = Path("/sys/fs/cgroup", folder)
        with contextlib.suppress(OSError, ValueError, KeyError):
            statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            available.append(int((group / limit).read_text()) - int(statistics[used]))
    return min(available)


def release_freed_memory() -> None:
    """Have glibc return its free pages. By itself it keeps hundreds of megabytes after a few photos."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


class IdleRelease:
    """Releases freed memory once each time that a loop has been idle for a second. A busy one reuses that memory."""

    def __init__(self) -> None:
        self._last_busy: float | None = None

    def update(self, busy: bool) -> None:
        if busy:
            self._last_busy = time.monotonic()
        elif self._last_busy is not None and time.monotonic() - self._last_busy > _IDLE_SECONDS:
            self._last_busy = None
            release_freed_memory()
