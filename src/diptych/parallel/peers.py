"""What the GPUs of one host can do in each other's memory, and so whether symmetric memory is safe on them."""

import ctypes
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

_ACCESS_SUPPORTED, _NATIVE_ATOMIC_SUPPORTED = 2, 3  # values of CUdevice_P2PAttribute

OBSTACLES = (
    "disable_custom_all_reduce is set",
    "NCCL_P2P_DISABLE is set",
    "its ranks are on several hosts",
    "its ranks do not see each other's GPUs",
    "its GPUs lack peer access with native atomics, as most do without NVLink",
)
"""The reasons not to use symmetric memory. Ranks agree on one by its index."""
TURNED_OFF, _P2P_DISABLED, _SEVERAL_HOSTS, _INVISIBLE, _NO_ATOMICS = OBSTACLES


class PeerAccess(NamedTuple):
    memory: bool  # whether one GPU can read and write the other's
    atomics: bool  # whether it can run atomic operations there


def peer_access(source: int, target: int) -> PeerAccess:
    """Ask the CUDA driver about two visible GPUs. If it cannot say, the answer is no. Torch has no call for atomics."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return PeerAccess(False, False)

    def query(function: str, *arguments: int) -> int | None:
        value = ctypes.c_int()
        return None if getattr(driver, function)(ctypes.byref(value), *arguments) else value.value

    driver.cuInit(0)
    first, second = query("cuDeviceGet", source), query("cuDeviceGet", target)
    if first is None or second is None:
        return PeerAccess(False, False)
    attributes = _ACCESS_SUPPORTED, _NATIVE_ATOMIC_SUPPORTED
    return PeerAccess(*(bool(query("cuDeviceGetP2PAttribute", each, first, second)) for each in attributes))


def gpu_id(index: int) -> str:
    """Return an id of a visible GPU that is the same in every process."""
    return str(torch.cuda.get_device_properties(index).uuid)


def find_obstacle(own: int, peers: Sequence[int | None], one_host: bool) -> str | None:
    """Return why GPU `own` must not share symmetric memory with `peers`, of which those that it cannot see are None.

    Without native atomics, setting it up succeeds, and then its barrier spins forever.
    """
    if os.environ.get("NCCL_P2P_DISABLE", "0") not in ("", "0"):
        return _P2P_DISABLED
    if not one_host:
        return _SEVERAL_HOSTS
    for peer in peers:
        if peer is None:
            return _INVISIBLE
        if peer != own and not all(peer_access(own, peer)):
            return _NO_ATOMICS
    return None
