"""What a kernel launch needs to know about its GPU, and programmatic dependent launch (PDL)."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

PORTABLE = "DIPTYCH_PORTABLE_KERNELS"


def portable_only() -> bool:
    """Return whether the user asks for the path of other GPUs on Hopper too: no TMA, PDL or FlashAttention 3."""
    return os.environ.get(PORTABLE, "") not in ("", "0")


class DeviceInfo(NamedTuple):
    processors: int
    hopper: bool


@functools.cache
def device_info(device: torch.device) -> DeviceInfo:
    """Return the device's number of streaming multiprocessors, and whether to use Hopper's features."""
    if device.type != "cuda":  # Triton's interpreter
        return DeviceInfo(3, True)
    properties = torch.cuda.get_device_properties(device)
    return DeviceInfo(properties.multi_processor_count, properties.major == 9 and not portable_only())


def launch(kernel: triton.JITFunction, grid: tuple[int, ...]) -> Callable[..., object]:
    """Return `kernel[grid]` with multiplies and adds fused into FMAs, with which all kernels were tuned and verified.

    Triton 3.10 stops fusing them by default, and 3.9 warns of that unless each launch states its choice.
    """
    return functools.partial(kernel[grid], enable_fp_fusion=True)


def pdl_options(device: torch.device) -> dict[str, bool]:
    """Return the launch options that let a kernel start while the one before it still runs.

    A decode step is hundreds of kernels of a few microseconds each, so the gaps between them count.

    Before its `pdl_wait`, such a kernel must not write. It may read what was written before the latest matmul, such as
    weights, because no matmul lets the next kernel launch before its own wait. The router's logits are such a matmul.
    Anything newer it may only prefetch.
    """
    return dict.fromkeys(("PDL", "launch_pdl"), device_info(device).hopper and not triton.knobs.runtime.interpret)


@triton.jit
def pdl_wait(PDL: tl.constexpr, LAUNCH_FIRST: tl.constexpr = False) -> None:
    """Wait for the previous kernel's results, and let the next kernel launch.

    `LAUNCH_FIRST` lets it launch before the wait, which gives it more time to prefetch. For most kernels that is
    slower, since the waiting programs take room from those that run.
    """
    if PDL:
        if LAUNCH_FIRST:
            gdc_launch_dependents()
        gdc_wait()
        if not LAUNCH_FIRST:
            gdc_launch_dependents()


@triton.jit
def prefetch(starts: tl.tensor, size: tl.constexpr) -> None:
    """Start fetching `size` bytes into L2 from each of `starts`. Both must be multiples of 16, and it needs Hopper."""
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [starts, size], tl.int32, False, 1)


@triton.jit
def prefetch_lines(pointers: tl.tensor) -> None:
    """Start fetching into L2 the cache lines that `pointers` lie in. This is cheaper for a few scattered bytes."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)
