"""Decides which of a model's offloadable modules are on the device for each kind of work."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from diptych.runtime.work import DECODE

STAGING_BUFFERS = 2  # one is read while the other is filled


class OffloadUnit(NamedTuple):
    """A module whose weights move between the host and the device as a whole.

    It may stay on the host during decoding, and during kinds of work that it does not list. Kernels then read what
    they need of it from pinned memory.
    """

    module: nn.Module
    work_kinds: Collection[str]  # the kinds of work that use it
    streams: bool = False  # it is called once in a forward pass, so it can be prefetched just in time
    views: Sequence[nn.Module] = ()  # the modules that share its storage in another layout
    parts: Sequence[nn.Module] = ()  # the submodules whose weights move, if not all of the module's do

    def tensors(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """Yield each parameter and buffer, with the module that has it and its name there."""
        for module in (module for part in self.parts or [self.module] for module in part.modules()):
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                yield module, name, tensor

    @property
    def bytes(self) -> int:
        parts = self.parts or [self.module]
        tensors = {id(tensor): tensor for part in parts for tensor in (*part.parameters(), *part.buffers())}
        return sum(tensor.nbytes for tensor in tensors.values())


class OffloadPolicy(NamedTuple):
    """How eagerly weights leave the device. By default, as many stay as fit."""

    only_in_use: bool = False  # evict the units that the current work does not use, even if they fit
    always_stream: bool = False  # stream every unit that can stream, even if it fits


class Residency(NamedTuple):
    """What is on the device during one kind of work."""

    resident: frozenset[int]  # indices of units
    staging: int  # the bytes of one staging buffer; 0 if nothing is streamed
    bytes: int  # of the resident units and the buffers; more than the room if even the minimum does not fit


def choose_resident(
    units: Sequence[OffloadUnit], sizes: Sequence[int], work: str, room: int, policy: OffloadPolicy
) -> Residency:
    """Choose the units that are on the device during `work`, within `room` bytes.

    Units are chosen in one fixed order, so that few move when the kind of work changes. It is the bit-reversed order
    of their indices, which spreads the streamed ones evenly over a forward pass.
    """
    bit_reversed = sorted(range(len(units)), key=lambda n: f"{n:016b}"[::-1])
    order = sorted(bit_reversed, key=lambda n: not units[n].streams)
    resident = {n for n in order if work in units[n].work_kinds and not units[n].streams}
    streaming = [n for n in order if work in units[n].work_kinds and units[n].streams]
    used, staging = sum(sizes[n] for n in resident), 0
    if work != DECODE and (policy.always_stream or used + sum(sizes[n] for n in streaming) > room):
        staging = max((sizes[n] for n in streaming), default=0)
        used += STAGING_BUFFERS * staging
    idle = [n for n in order if work not in units[n].work_kinds and not policy.only_in_use]
    for n in streaming + idle:
        if used + sizes[n] <= room and not (policy.always_stream and units[n].streams):
            resident.add(n)
            used += sizes[n]
    return Residency(frozenset(resident), staging, used)
