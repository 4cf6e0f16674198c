"""What a launch needs to know of its device."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Chip(NamedTuple):
    processors: int
    hopper: bool


@functools.cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter
        return Chip(3, True)
    properties = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.major == 9)


def early(device: torch.device) -> dict[str, bool]:
    """Options that let a kernel start while the one before it still runs. It must begin with `take_turn`.

    A decoding step is hundreds of kernels of a few microseconds, so the gaps between them count.
    """
    return dict.fromkeys(("EARLY", "launch_pdl"), chip(device).hopper and not triton.knobs.runtime.interpret)


@triton.jit
def take_turn(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
