"""`World`: all the ranks that run one step loop, as one of them sees them."""

import hashlib
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from diptych.parallel import peers, waiting
from diptych.parallel.communicator import NVLINK_CHANNELS, PCIE_CHANNELS, Communicator, TorchCommunicator, Traffic
from diptych.parallel.group import Group
from diptych.parallel.layout import Degrees, Layout

TIMEOUT = timedelta(days=1)  # of the store and all groups; in effect none, since a watchdog decides what is a hang
_WARM_UP_SIZES = (2**10, 2**16, 2**20, 2**25)  # in bytes; NCCL picks its algorithm by the size

# Estimates for planning without the GPUs. The second is from NVIDIA/nccl issue 1685: 3.3 GB for 7 peers on H100s.
_BYTES_PER_COMMUNICATOR = 400 * 2**20
_BYTES_PER_PEER = 450 * 2**20


def init_default_group(store: dist.Store, rank: int, ranks: int) -> None:
    """Create the default process group, which a `ProcessWorld` needs.

    It is gloo, and has no `device_id`. With one, torch would try to split the NCCL groups off it.
    """
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)


class World:
    """Creates a rank's layouts, and lets it agree on integers with the other ranks.

    This base class has no peers, like its communicators. With the default degrees it is one device.
    """

    def __init__(self, degrees: Degrees | None = None, rank: int = 0) -> None:
        self.degrees = degrees or Degrees()
        self.rank = rank
        self.traffic = Traffic()
        self.ranks_per_device = 1  # the largest number of ranks that share a device
        self.nccl_bytes = 0  # what NCCL has allocated on this rank's GPU
        self._communicators: dict[str, Communicator] = {}  # groups with the same members share one

    def layouts(self) -> tuple[Layout, Layout]:
        """Return this rank's layouts for denoising and for decoding."""
        return self.degrees.layouts(self.rank, self._connect)

    def all_ranks(self) -> Communicator:
        """Return a communicator over every rank."""
        return self._connect([list(range(self.degrees.ranks))])

    def all_reduce_min(self, values: Sequence[int]) -> list[int]:
        """Return each value's minimum over the ranks."""
        return list(values)

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        return [-value for value in self.all_reduce_min([-value for value in values])]

    def all_agree(self, holds: bool) -> bool:
        """Return whether something holds on all ranks."""
        return self.all_reduce_min([int(holds)]) == [1]

    def differing(self, values: Mapping[str, object]) -> list[str]:
        """Return the names of the values whose `repr` is not the same on all ranks. All must pass the same names."""
        hashes = [_hash(repr(value)) for value in values.values()]
        minima = self.all_reduce_min(hashes)
        agreed = self.all_reduce_min([int(own == least) for own, least in zip(hashes, minima, strict=True)])
        return [name for name, is_same in zip(values, agreed, strict=True) if not is_same]

    def enable_fast_all_reduce(
        self, communicator: Communicator, device: torch.device, allowed: bool = True
    ) -> str | None:
        """Switch a communicator to symmetric memory for decoding. Return the reason if it has to do without."""
        return None

    def _connect(self, groups: list[list[int]]) -> Communicator:
        own = next(members for members in groups if self.rank in members)
        return self._communicators.setdefault(str(groups), self._communicator(own.index(self.rank), len(own)))

    def _communicator(self, rank: int, size: int) -> Communicator:
        return Communicator(rank, size, self.traffic)


class ProcessWorld(World):
    """A world over torch.distributed. The group from `init_default_group` carries the engine's own messages.

    Tensors travel over NCCL, even between ranks that share a GPU. On CPUs they use gloo.
    """

    def __init__(self, degrees: Degrees, device: torch.device) -> None:
        super().__init__(degrees, dist.get_rank())
        host = socket.gethostname()
        self._hosts = self._all_gather_hash(host)
        self._device_ids = self._all_gather_hash(peers.gpu_id(device.index) if device.type == "cuda" else host)
        self.ranks_per_device = max(map(self._device_ids.count, self._device_ids))
        self._backend = "nccl" if device.type == "cuda" else "gloo"
        self._device = device
        if self._backend == "nccl" and self.ranks_per_device > 1:
            os.environ.update(_shared_gpu_environment(one_host=len(set(self._hosts)) == 1))

    def layouts(self) -> tuple[Layout, Layout]:
        """Return this rank's layouts, with NCCL's buffers allocated, so that the memory plan sees what is left."""
        if self._backend != "nccl" or self.degrees.ranks == 1 or self._communicators:
            return super().layouts()
        with waiting.FOR_CONNECTIONS:
            before = self._free_bytes()
            layouts = super().layouts()
            # Ranks that share a GPU take turns on it, so that each call takes milliseconds.
            warm_up(layouts, self._device, _WARM_UP_SIZES if self.ranks_per_device == 1 else _WARM_UP_SIZES[:1])
            self.nccl_bytes = max(before - self._free_bytes(), 0)
        return layouts

    def all_reduce_min(self, values: Sequence[int]) -> list[int]:
        minima = torch.tensor(values, dtype=torch.int64)
        with waiting.FOR_PEERS:
            dist.all_reduce(minima, dist.ReduceOp.MIN)
        return minima.tolist()

    def broadcast(self, message: bytes, length: int, source: int = 0) -> bytes | bytearray:
        """Return the `message` of rank `source` on every rank. All must know its `length`."""
        if self.degrees.ranks == 1:
            return message
        buffer = bytearray(message if self.rank == source else length)
        with waiting.FOR_PEERS:
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return buffer

    def enable_fast_all_reduce(
        self, communicator: Communicator, device: torch.device, allowed: bool = True
    ) -> str | None:
        assert isinstance(communicator, TorchCommunicator)
        start = self.rank - self.rank % communicator.size  # decoding's ranks are consecutive
        obstacle = self._peer_obstacle(range(start, start + communicator.size)) if allowed else peers.TURNED_OFF
        (first,) = self.all_reduce_min([peers.OBSTACLES.index(obstacle) if obstacle else len(peers.OBSTACLES)])
        if first < len(peers.OBSTACLES):
            return peers.OBSTACLES[first]
        with waiting.FOR_CONNECTIONS:
            return communicator.try_symmetric_memory(device, self.all_agree)

    def _peer_obstacle(self, members: Sequence[int]) -> str | None:
        """Return why this rank cannot use the memory of some ranks' GPUs as it could over NVLink."""
        visible = {_hash(peers.gpu_id(index)): index for index in range(torch.cuda.device_count())}
        gpus = [visible.get(self._device_ids[member]) for member in members]
        return peers.find_obstacle(self._device.index, gpus, len({self._hosts[member] for member in members}) == 1)

    def _free_bytes(self) -> int:
        with waiting.FOR_DEVICE:
            torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0]

    def _all_gather_hash(self, name: str) -> list[int]:
        """Return a hash of each rank's `name`."""
        own = _hash(name)
        return self.all_reduce_min([own if rank == self.rank else 2**56 for rank in range(self.degrees.ranks)])

    def _connect(self, groups: list[list[int]]) -> Communicator:
        key = str(groups)
        if key in self._communicators:
            return self._communicators[key]
        with waiting.FOR_PEERS:
            for members in groups:  # every rank must take part in creating every group
                process_group = dist.new_group(members, timeout=TIMEOUT, backend=self._backend, **self._nccl_settings())
                if self.rank in members:
                    own_group, own_members = process_group, members
        self._communicators[key] = TorchCommunicator(own_group, self.traffic, self._channels(own_members))
        return self._communicators[key]

    def _nccl_settings(self) -> dict[str, Any]:
        """Return the arguments of `new_group` that only NCCL takes."""
        if self._backend != "nccl":
            return {}
        # From torch 2.15, NCCL picks the GPU of a group without a `device_id` by the rank, not by the current device.
        # With one, it connects at once and not at the first collective. Without a high priority, a collective would
        # queue behind the arithmetic that it is to overlap with.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = TIMEOUT  # or torch warns that it overrides this
        return {"device_id": self._device, "pg_options": options}

    def _channels(self, members: Sequence[int]) -> int:
        """Estimate how many channels NCCL uses among some ranks. It has no call that would say. All ranks agree."""
        if self._backend != "nccl":
            return 0
        has_nvlink = self.ranks_per_device == 1 and self._peer_obstacle(members) is None
        return NVLINK_CHANNELS if self.all_agree(has_nvlink) else PCIE_CHANNELS


def _shared_gpu_environment(one_host: bool) -> dict[str, str]:
    """Return the variables with which NCCL accepts ranks that share a GPU.

    It refuses them on one host. With a host id of its own, each rank counts as a host, and they talk over sockets.
    """
    environment = {"NCCL_HOSTID": f"{socket.gethostname()}-{os.getpid()}", "NCCL_RAS_ENABLE": "0"}
    if one_host:
        environment |= {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return environment


def warm_up(layouts: Sequence[Layout], device: torch.device, sizes: Iterable[int] = _WARM_UP_SIZES) -> None:
    """Run the collectives that these layouts use, and no others, so that free memory can be measured afterwards.

    NCCL allocates buffers for each algorithm and peer at their first use, outside torch's allocator.
    """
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
            if (pipeline := layout.pipeline).rank > 0:
                pipeline.receive(x, pipeline.rank - 1)()
            if pipeline.rank + 1 < pipeline.size:
                pipeline.send(x, pipeline.rank + 1)()
            for group in (layout.vae_patches, layout.branch):  # those that split convolutions
                group.exchange_halos(x[: 2**18], x[: 2**18])


def estimated_nccl_bytes(layouts: Sequence[Layout]) -> int:
    """Return roughly what NCCL takes on one rank's GPU. Ranks that really run measure their free memory instead."""
    peers = sum(group.size - 1 for layout in layouts for group in (layout.ulysses, layout.ring))
    peers += min(layouts[0].pipeline.size - 1, 2)  # its neighbors, which both phases share
    return len(_groups_of(layouts)) * _BYTES_PER_COMMUNICATOR + peers * _BYTES_PER_PEER


def _groups_of(layouts: Iterable[Layout]) -> list[Group]:
    """Return one group for each communicator that has peers, in an order that is the same on all ranks."""
    values = (getattr(layout, field.name) for layout in layouts for field in fields(layout))
    return list({group.communicator: group for group in values if isinstance(group, Group) and group.size > 1}.values())


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
