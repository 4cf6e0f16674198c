"""Decides which suites of checks run, and in which order."""

import contextlib
import os
import queue
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence

import psutil
from msgspec.structs import replace

from diptych.doctor.messages import DEVICE, Finding, Task
from diptych.doctor.supervisor import Run
from diptych.engine.executor.worker_handle import child_environment, worker_environment

_WEIGHT_FORMATS = ("none", "fp8", "fp8_weights", "int8", "w4a8")
_BYTES_PER_PROCESS = 3 * 2**30  # of the host, for torch and Triton's compiler


def diagnose(task: Task, timeout: float) -> Generator[Finding, None, None]:
    """Run all checks that apply to what the user has asked for, and yield their findings as they come."""
    device = None
    for finding in _run([task], timeout):  # alone, so that it sees the memory as the user has it
        if (finding.name, finding.status) == (DEVICE, "ok"):
            device = finding.detail
        yield finding
    tasks = [replace(task, suite="model_files")] if task.model else []
    if device is not None:
        tasks.append(replace(task, suite="end_to_end", gpus=None))
    if device == "cpu":
        yield Finding("kernels", "skipped", "a CPU runs their plain PyTorch definitions")
    elif device is not None:
        tasks += [replace(task, suite="kernels", quantization=name) for name in (None, *_WEIGHT_FORMATS)]
    yield from _run_side_by_side(tasks, timeout)
    if task.gpus and device is not None:
        yield from _on_several_ranks(task, task.gpus, timeout)


def _on_several_ranks(task: Task, ranks: int, timeout: float) -> Iterator[Finding]:
    if not sys.platform.startswith("linux"):
        yield Finding("collectives", "failed", "several devices need Linux", "On Windows, use WSL 2.")
        return
    with tempfile.TemporaryDirectory() as folder:
        task = replace(task, suite="collectives", store=os.path.join(folder, "store"))
        failed = False
        for finding in _run([replace(task, rank=rank) for rank in range(ranks)], timeout):
            failed |= finding.status == "failed"
            yield finding
    if ranks > 1 and failed:
        yield Finding(f"built-in model on {ranks} ranks", "skipped", "it needs the collectives")
    elif ranks > 1:
        yield from _run([replace(task, suite="end_to_end")], timeout)


def _start(tasks: Sequence[Task], timeout: float) -> Run:
    is_group = tasks[0].suite == "collectives"
    return Run(tasks, worker_environment(len(tasks), single_host=True) if is_group else child_environment(), timeout)


def _run(tasks: Sequence[Task], timeout: float) -> Iterator[Finding]:
    with contextlib.closing(_start(tasks, timeout)) as run:
        yield from run.findings()


def _run_side_by_side(tasks: Sequence[Task], timeout: float) -> Iterator[Finding]:
    """Run suites at the same time, since compiling takes one core. Their findings keep the order of `tasks`."""
    room = min((os.cpu_count() or 1) // 2, psutil.virtual_memory().available // _BYTES_PER_PROCESS)
    runs: list[Run] = []
    outboxes: list[queue.SimpleQueue[Finding | None]] = []

    def collect(run: Run, outbox: queue.SimpleQueue[Finding | None]) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(outbox.put, None)
            for finding in stack.enter_context(contextlib.closing(run)).findings():
                outbox.put(finding)

    try:
        for first in range(len(tasks)):
            for task in tasks[len(runs) : first + max(room, 1)]:
                runs.append(_start([task], timeout))
                outboxes.append(queue.SimpleQueue())
                threading.Thread(target=collect, args=(runs[-1], outboxes[-1]), daemon=True).start()
            yield from iter(outboxes[first].get, None)
    finally:
        for run in runs:
            run.kill()
