"""`Figure`, one row of a benchmark's report, and the helpers that time calls, read memory use and print rows."""

import contextlib
import gc
import importlib.metadata
import importlib.util
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from rich.table import Table

from diptych.config.options import Options
from diptych.engine.planning.hardware import choose_build_config, choose_device
from diptych.errors import InputError


@dataclass(frozen=True)
class Figure:
    """One measured quantity with all its samples."""

    name: str
    unit: str
    samples: Sequence[float]
    floor: float | None = None  # the roofline: what the FLOPs or the memory traffic alone would take, in `unit`

    def as_json(self) -> dict[str, Any]:
        median = statistics.median(self.samples)
        numbers = {"median": median, "min": min(self.samples), "max": max(self.samples)}
        if self.floor is not None:
            numbers |= {"floor": self.floor, "share_of_ceiling": self.floor / median}
        rounded = {name: float(f"{value:.4g}") for name, value in numbers.items()}
        return {"name": self.name, "unit": self.unit, "samples": len(self.samples), **rounded}


def table(figures: Sequence[Figure], title: str) -> Table:
    """Return the figures as a table for the terminal."""
    result = Table("", "median", "range", "of ceiling", title=title)
    for row in (figure.as_json() for figure in figures):
        spread = f"{row['min']:g} to {row['max']:g}" if row["samples"] > 1 else ""
        share = f"{row['share_of_ceiling']:.0%}" if "floor" in row else ""
        result.add_row(row["name"], f"{row['median']:g} {row['unit']}", spread, share)
    return result


def machine(options: Options) -> dict[str, str]:
    """Return the device and the package versions that a report was measured with."""
    device = choose_device(options)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
    found = {
        "device": name,
        "kernels": str(choose_build_config(options, device).kernels),
        "python": platform.python_version(),
    }
    for package in ("diptych", "torch", "triton", "fa3-fwd", "transformers", "diffusers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def import_baseline(package: str) -> Any:
    """Return diffusers or transformers, which are optional: only the baselines need them."""
    if importlib.util.find_spec(package) is None:
        raise InputError(f"The baseline needs {package}: install the `bench` extra, or leave it out with --only.")
    return importlib.import_module(package)


def synchronized_time(device: torch.device) -> float:
    """Return the time in seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def time_calls(call: Callable[[], object], repeats: int, device: torch.device) -> list[float]:
    """Return the seconds that each of `repeats` calls takes, after one call that warms up."""
    timestamps = []
    for _ in range(repeats + 1):
        call()
        timestamps.append(synchronized_time(device))
    return [later - earlier for earlier, later in pairwise(timestamps)]


def peak_memory(name: str, device: torch.device) -> Iterator[Figure]:
    """Yield the GPU's peak memory since `reset_peak_memory`. On a CPU, yield nothing."""
    if device.type == "cuda":
        used, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        yield from memory_figures(name, [used], [reserved])


def memory_figures(name: str, used: Sequence[int], reserved: Sequence[int]) -> Iterator[Figure]:
    """Yield the figures for allocated and for reserved memory, from samples in bytes."""
    for kind, samples in (("in use", used), ("reserved", reserved)):
        yield Figure(f"{name}, {kind}", "GiB", [count / 2**30 for count in samples])


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
