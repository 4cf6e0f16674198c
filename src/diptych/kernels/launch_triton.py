"""What a launch needs to know of its device."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class DeviceInfo(NamedTuple):
    processors: int
    hopper: bool


@functools.cache
def device_info(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":  # Triton's interpreter
        return DeviceInfo(3, True)
    properties = torch.cuda.get_device_properties(device)
    return DeviceInfo(properties.multi_processor_count, properties.major == 9)


def pdl_options(device: torch.device) -> dict[str, bool]:
    """Options that let a kernel start while the one before it still runs. It must begin with `pdl_wait`.

    A decoding step is hundreds of kernels of a few microseconds, so the gaps between them count.
    """
    return dict.fromkeys(("PDL", "launch_pdl"), device_info(device).hopper and not triton.knobs.runtime.interpret)


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
