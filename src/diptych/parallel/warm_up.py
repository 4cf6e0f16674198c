"""NCCL's memory. It allocates buffers for each algorithm and peer at their first use, outside torch's allocator."""

from collections.abc import Iterable, Sequence
from dataclasses import fields

import torch

from diptych.parallel.group import Group
from diptych.parallel.layout import Layout

_SIZES = (2**10, 2**16, 2**20, 2**25)  # in bytes; NCCL picks its algorithm by the size

# Estimates for planning without the GPUs. The second is from NVIDIA/nccl issue 1685: 3.3 GB for 7 peers on H100s.
_BYTES_PER_COMMUNICATOR = 400 * 2**20
_BYTES_PER_PEER = 450 * 2**20


def warm_up(layouts: Sequence[Layout], device: torch.device, sizes: Iterable[int] = _SIZES) -> None:
    """Run the collectives that these layouts use, and no others, so that free memory can be measured afterwards."""
    for size in sizes:
        for layout in layouts:
            x = torch.zeros(size // 2, dtype=torch.bfloat16, device=device)
            for group in _groups_of([layout]):
                group.communicator.all_reduce(x)
                group.communicator.all_gather(x)
            if (ulysses := layout.ulysses).size > 1:
                shares = [len(x) // ulysses.size] * ulysses.size
                ulysses.communicator.all_to_all(x[: sum(shares)], shares, shares)()
            if layout.ring.size > 1:
                layout.ring.ring_shift(x)()
            for group in (layout.vae_patches, layout.branch):  # those that split convolutions
                group.exchange_halos(x[: 2**18], x[: 2**18])


def estimated_nccl_bytes(layouts: Sequence[Layout]) -> int:
    """Return roughly what NCCL takes on one rank's GPU. Ranks that really run measure their free memory instead."""
    peers = sum(group.size - 1 for layout in layouts for group in (layout.ulysses, layout.ring))
    return len(_groups_of(layouts)) * _BYTES_PER_COMMUNICATOR + peers * _BYTES_PER_PEER


def _groups_of(layouts: Iterable[Layout]) -> list[Group]:
    """Return one group for each communicator that has peers, in an order that is the same on all ranks."""
    values = (getattr(layout, field.name) for layout in layouts for field in fields(layout))
    return list({group.communicator: group for group in values if isinstance(group, Group) and group.size > 1}.values())
