"""A worker's side of the watchdog: a thread that reports what the step loop's thread is doing.

Whether that thread waits or compiles comes from explicit markers: `parallel.waiting` and Triton's compilation hook.
"""

import contextlib
import itertools
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch

from diptych.engine.executor.lockstep import Lockstep
from diptych.engine.executor.messages import WorkerStatus, printable
from diptych.engine.step_loop import LoopStats
from diptych.layers import lanes
from diptych.parallel import waiting

log = logging.getLogger("diptych")

_INTERVAL_SECONDS = 0.25


class Heartbeat:
    """Sends a `WorkerStatus` four times a second, and whenever it is updated. Create it in the loop's thread."""

    def __init__(self, rank: int, device: str | None, send: Callable[[WorkerStatus], None]) -> None:
        self.lockstep: Lockstep | None = None  # set once the weights are loaded
        self.got_sigterm = False
        self._device = device
        self._send = send
        self._status = WorkerStatus(is_leader=rank == 0)
        self._counter = itertools.count(1)
        self._lock = threading.Lock()
        self._loop_thread = threading.get_ident()
        self._loop_task = threading.get_native_id()
        self._last_compilation: int | None = None  # the iteration of the loop in which it began

    def update(self, **changes: Any) -> None:
        """Change fields of the status, and send it."""
        with self._lock:
            self._status = msgspec.structs.replace(self._status, **changes, heartbeat=next(self._counter))
            self._send(self._status)

    def watch_compilation(self) -> None:
        """Report `compiling` from when Triton begins to compile a kernel until that iteration of the loop ends."""

        def on_compilation(**details: object) -> None:
            self._last_compilation = self._progress()[0]
            self.update(compiling=True)  # now, since the compiler may hold the GIL and so silence the heartbeat

        try:
            from triton import knobs
        except ImportError:
            knobs = None
        if hasattr(getattr(knobs, "runtime", None), "jit_cache_hook"):
            knobs.runtime.jit_cache_hook = on_compilation
        else:
            log.warning("Triton does not announce compilation here. If a first request times out, raise rank_timeout.")

    def _progress(self) -> tuple[int, int]:
        return self.lockstep.progress if self.lockstep else (0, 0)

    def run(self) -> None:
        """Observe the loop's thread and report on it, forever. Call this in a thread of its own."""
        cpu_clock = time.pthread_getcpuclockid(self._loop_thread)
        cpu_seconds = 0.0
        while True:
            before, cpu_seconds = cpu_seconds, time.clock_gettime(cpu_clock)
            used_cpu = cpu_seconds != before
            progress = self._progress()
            position, location = _position_of(self._loop_thread)
            second_lanes = _positions_of_lanes()  # while one of these runs, the loop's thread waits for its turn
            loading = None
            commanding = self.lockstep is not None and self.lockstep.commands.busy
            if self.lockstep is None or commanding:
                loading = time.monotonic() if waiting.FOR_DOWNLOAD.active else _bytes_read()
            # Triton builds its driver's C module before it calls any hook, and that shows as a child process.
            compiling = self._last_compilation == progress[0] or (not used_cpu and _has_children(self._loop_task))
            self.update(
                progress=progress,
                activity=hash((position, second_lanes, loading)),
                location=location,
                compiling=compiling,
                commanding=commanding,
                connecting=waiting.FOR_CONNECTIONS.active,
                waiting=waiting.FOR_PEERS.active or waiting.FOR_DEVICE.active,
                asleep=not (used_cpu or second_lanes or waiting.FOR_DEVICE.active),
                got_sigterm=self.got_sigterm,
                stats=self.lockstep.loop.stats if self.lockstep else LoopStats(),
                **_memory_use(self._device),
            )
            time.sleep(_INTERVAL_SECONDS)


def _position_of(thread: int) -> tuple[int, str]:
    """Return a hash that changes whenever a thread moves to another line, and that line's location for messages.

    The hash only tells a slow rank from a stuck one. Nothing depends on which code the thread is in.
    """
    frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._current_frames()[thread])]
    code, line = frames[0]
    return hash(tuple(frames)), printable(f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}")


def _positions_of_lanes() -> tuple[int, ...]:
    """Return the position of each thread that runs a second micro-batch."""
    positions = []
    for thread in threading.enumerate():
        if thread.name.startswith(lanes.THREAD_NAME) and thread.ident is not None:
            with contextlib.suppress(KeyError):  # it has just ended
                positions.append(_position_of(thread.ident)[0])
    return tuple(positions)


def _has_children(task: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/self/task/{task}/children").read_text().strip())
    return False


def _bytes_read() -> int:
    """Return how much this process has read, in units of 16 MiB. Loading stays on one line for long, but this moves."""
    with contextlib.suppress(OSError), open("/proc/self/io") as counters:
        return int(counters.readline().split()[1]) >> 24
    return 0


def _memory_use(device: str | None) -> dict[str, Any]:
    """Return the fields of `WorkerStatus` that describe memory."""
    stats = torch.cuda.memory_stats(device) if device != "cpu" else {}
    return {
        "peak_bytes": (stats.get("allocated_bytes.all.peak", 0), stats.get("reserved_bytes.all.peak", 0)),
        "gpu_bytes": stats.get("allocated_bytes.all.current", 0),
        "resident_bytes": psutil.Process().memory_info().rss,
    }
