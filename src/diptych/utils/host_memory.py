"""Gives the host memory that large requests have used back to the operating system."""

import ctypes
import sys
import time

_IDLE_SECONDS = 1.0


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
