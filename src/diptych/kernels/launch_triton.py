"""What a kernel launch needs to know about its GPU, and programmatic dependent launch (PDL)."""

import functools
import os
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


def pdl_options(device: torch.device) -> dict[str, bool]:
    """Return the launch options that let a kernel start while the one before it still runs.

    Such a kernel must begin with `pdl_wait`. A decode step is hundreds of kernels of a few microseconds each, so the
    gaps between them count.
    """
    return dict.fromkeys(("PDL", "launch_pdl"), device_info(device).hopper and not triton.knobs.runtime.interpret)


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel's results, and let the next kernel launch."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
