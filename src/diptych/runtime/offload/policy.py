"""The parts of a model that can leave the device, and which of them are there for each kind of work."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import nn

from diptych.runtime.work import DECODE

STAGING_BUFFERS = 2  # one is read while the other is filled


class OffloadUnit(NamedTuple):
    """Outside its `works`, and while decoding, kernels read what they need of an absent part from the host."""

    module: nn.Module
    works: Collection[str]
    streams: bool = False  # it is called once a pass, so it can arrive just in time
    views: Sequence[nn.Module] = ()  # the same in another layout

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.module.parameters(), *self.module.buffers()))


class OffloadPolicy(NamedTuple):
    only_in_use: bool = False
    always_stream: bool = False


class Residency(NamedTuple):
    resident: frozenset[int]
    staging: int  # the bytes of one buffer
    bytes: int  # in all; more than the room if even the least does not fit


def choose_resident(
    parts: Sequence[OffloadUnit], sizes: Sequence[int], work: str, room: int, policy: OffloadPolicy
) -> Residency:
    """Parts stay in one fixed order, so that few move between works, and what streams is spread over the pass."""
    order = sorted(range(len(parts)), key=lambda n: (not parts[n].streams, f"{n:016b}"[::-1]))
    resident = {n for n in order if work in parts[n].works and not parts[n].streams}
    streaming = [n for n in order if work in parts[n].works and parts[n].streams]
    taken, staging = sum(sizes[n] for n in resident), 0
    if work != DECODE and (policy.always_stream or taken + sum(sizes[n] for n in streaming) > room):
        staging = max((sizes[n] for n in streaming), default=0)
        taken += STAGING_BUFFERS * staging
    idle = [n for n in order if work not in parts[n].works and not policy.only_in_use]
    for n in streaming + idle:
        if taken + sizes[n] <= room and not (policy.always_stream and parts[n].streams):
            resident.add(n)
            taken += sizes[n]
    return Residency(frozenset(resident), staging, taken)
