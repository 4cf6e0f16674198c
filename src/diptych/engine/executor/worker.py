"""A rank's process. It never ends by itself, so that its peers see no echo of its error: its parent ends it."""

import contextlib
import ctypes
import itertools
import logging
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from diptych.engine.executor.channel import Channel
from diptych.engine.executor.health import Status
from diptych.engine.executor.lockstep import Lockstep
from diptych.engine.executor.messages import Assignment, Report
from diptych.engine.kv_transfer import HandoffMetadata
from diptych.engine.planning.hardware import choose_device
from diptych.engine.startup import start
from diptych.engine.step_loop import Load
from diptych.errors import explain
from diptych.models import open_family
from diptych.parallel import communicator
from diptych.parallel.world import ProcessWorld

log = logging.getLogger("diptych")

_BEAT_SECONDS = 0.25
_NEVER = timedelta(days=1)  # the parent judges what is a hang
_TRANSPORT = os.path.join("torch", "distributed")
_SET_PARENT_DEATH_SIGNAL = 1  # for prctl


def _in_transport(file: str, function: str) -> bool:
    return _TRANSPORT in file or (file == communicator.__file__ and function == "wait")


def _bytes_read() -> int:
    """In steps of 16 MiB. Loading can stay at one place in the code for long, and this shows that it moves."""
    with contextlib.suppress(OSError), open("/proc/self/io") as counters:
        return int(counters.readline().split()[1]) >> 24
    return 0


def _memory(device: str | None) -> dict[str, tuple[int, int]]:
    with open("/proc/self/statm") as pages:
        resident = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    counts = defaultdict(int, torch.cuda.memory_stats(device) if device != "cpu" else {})
    return {
        "peak_bytes": (counts["allocated_bytes.all.peak"], counts["reserved_bytes.all.peak"]),
        "held_bytes": (counts["allocated_bytes.all.current"], resident),
    }


class _Rank(logging.Handler):
    def __init__(self, channel: Channel, inbox: queue.SimpleQueue[Any], assignment: Assignment) -> None:
        super().__init__()
        self._channel, self._inbox, self._assignment = channel, inbox, assignment
        self._publish = assignment.address.publisher(assignment.rank)
        self._lockstep: Lockstep | None = None
        self._terminated = False
        self._status = Status(leads=assignment.rank == 0)
        self._beats, self._reporting = itertools.count(1), threading.Lock()

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))  # the parent judges what it means
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            self._serve()
            self._report(state="stopped")
        except Exception as error:
            explained = explain(error, "loading the model" if self._lockstep is None else "running the step loop")
            frames = traceback.extract_tb((explained.__cause__ or error).__traceback__)
            in_transport = _in_transport(frames[-1].filename, frames[-1].name)
            self._report(state="failed", error=(type(explained).__name__, str(explained)), in_transport=in_transport)

    def emit(self, record: logging.LogRecord) -> None:
        if self._assignment.reports:
            self._channel.send(("log", record.levelno, record.getMessage()))

    def _serve(self) -> None:
        name, options, degrees, phase, rank, address, _ = self._assignment
        if (device := choose_device(options)).type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("gloo", store=address.open(), rank=rank, world_size=degrees.ranks, timeout=_NEVER)
        world = ProcessWorld(degrees, device)
        if device.type == "cuda" and world.sharers > 1:
            log.warning("%d ranks share one GPU, which tests a layout but is slower than one rank.", world.sharers)
        loaded = start(*open_family(name, options), options, world, phase)
        self._lockstep = Lockstep(loaded, world, self._inbox, self._send_event)
        self._report(state="running", loaded={"settings": loaded.settings, "seconds": loaded.load_seconds})
        self._lockstep.run()

    def _send_event(self, number: int, event: Report) -> None:
        if self._assignment.reports or isinstance(event, HandoffMetadata):
            self._channel.send(("event", number, event))

    def _beat(self) -> None:
        main = threading.main_thread().ident
        assert main is not None
        clock, worked = time.pthread_getcpuclockid(main), 0.0
        while True:
            before, worked = worked, time.clock_gettime(clock)
            stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._current_frames()[main])]
            code, line = stack[0]
            self._report(
                progress=self._lockstep.progress if self._lockstep else (0, 0),
                stack=hash((*stack, self._lockstep is None and _bytes_read())),
                waiting=_in_transport(code.co_filename, code.co_name) or code.co_name == "synchronize",
                asleep=worked == before and code.co_name != "synchronize",
                terminated=self._terminated,
                load=self._lockstep.load if self._lockstep else Load(),
                where=f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}",
                compiling=any(code.co_name in ("compile", "compile_module_from_src") for code, _ in stack),
                **_memory(self._assignment.options.device),
            )
            time.sleep(_BEAT_SECONDS)

    def _report(self, **changes: Any) -> None:
        with self._reporting:
            self._status = self._status.model_copy(update=changes | {"beat": next(self._beats)})
            self._channel.send(("status", self._status))
            self._publish(self._status)


def main(descriptor: int) -> None:
    # The end of the channel tells of the parent's death too, but not a frozen process.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    channel = Channel(descriptor, lambda message: os._exit(1) if message is None else inbox.put(message))
    log.setLevel(logging.INFO)
    log.addHandler(rank := _Rank(channel, inbox, inbox.get()))
    rank.run()
    threading.Event().wait()
