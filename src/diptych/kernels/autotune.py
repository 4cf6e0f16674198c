"""Chooses the fastest of several ways to run a kernel by timing them once, and keeps the choice on disk."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

import torch
import triton

from diptych.utils.files import write_atomically

log = logging.getLogger("diptych")

_FOLDER = "diptych-autotune-1"  # in Triton's cache; the number is the version of its files
_TIMED_RUNS = 3

_choices: dict[Hashable, str] = {}


def fastest(problem: Hashable, device: torch.device, ways: Mapping[str, Callable[[], object]]) -> str:
    """Return the name of the fastest of `ways`, which must have no side effects.

    `problem` says what they compute, and its `repr` must be the same in every process. The first way must run on any
    GPU. Any other may fail, as a tile that needs too much shared memory does.
    """
    key = problem, device, *ways
    if key not in _choices:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return next(iter(ways))
        _choices[key] = _read_or_measure(problem, device, ways)
    return _choices[key]


def _read_or_measure(problem: Hashable, device: torch.device, ways: Mapping[str, Callable[[], object]]) -> str:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = repr((card, torch.__version__, triton.__version__, problem, list(ways)))
    path = Path(triton.knobs.cache.dir, _FOLDER, hashlib.sha256(key.encode()).hexdigest())
    try:
        if (stored := path.read_text(errors="replace")) in ways:
            return stored
    except OSError:
        pass
    log.info("Timing %d ways to run a matmul on this GPU. This happens once for each shape.", len(ways))
    choice = min(ways, key=lambda name: _seconds(ways[name], device))
    try:
        write_atomically(path, choice.encode())
    except OSError as error:
        log.warning("The fastest tile cannot be saved, so the next start will time it again: %s", error)
    return choice


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return time.perf_counter()

    try:
        run()  # compiles it
    except torch.OutOfMemoryError:
        raise
    except (triton.TritonError, RuntimeError, ValueError) as error:
        log.debug("One way to run a matmul does not work on this GPU: %s", error)
        return math.inf
    began = now()
    for _ in range(_TIMED_RUNS):
        run()
    return now() - began
