"""The host's memory, locked so that a GPU can copy from it at full speed, or read it in place."""

import mmap
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from diptych.errors import OutOfMemoryError

_PORTABLE_AND_MAPPED = 3


class Pinned(NamedTuple):
    """Flat bytes, twice."""

    host: Tensor
    mapped: Tensor  # as a tensor of the device


class _Locked:
    """torch's own pinned allocator would round up to a power of two, and never give the memory back."""

    def __init__(self, host: Tensor) -> None:
        runtime, address = torch.cuda.cudart(), host.data_ptr()
        if int(runtime.cudaHostRegister(address, len(host), _PORTABLE_AND_MAPPED)):
            raise OutOfMemoryError("The host cannot lock memory for offloaded weights. Free some, or use more GPUs.")
        weakref.finalize(self, _unlock, host).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (len(host),),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _unlock(host: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def pin(size: int, device: torch.device) -> Pinned:
    if device.type == "cpu":
        return Pinned(host := torch.empty(size, dtype=torch.uint8), host)
    host = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    host[:: mmap.PAGESIZE] = 0  # the driver would fault the pages in under one lock
    with torch.cuda.device(device):
        return Pinned(host, torch.as_tensor(_Locked(host), device=device))
