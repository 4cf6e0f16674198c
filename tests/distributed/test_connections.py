"""How ranks set up their connections, with the GPUs and the network mocked."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from diptych.parallel import Degrees, communicator, network_interfaces, peers
from diptych.parallel.communicator import Communicator, TorchCommunicator
from diptych.parallel.world import TIMEOUT, ProcessWorld, World, _hash, estimated_nccl_bytes, warm_up


def enable_on_four_ranks(monkeypatch, no_atomics=(), hosts="aaaa", gpus=range(4), allowed=True, failing=()):
    """Return each rank's reason against symmetric memory, in two groups of two, and the ranks that shared it."""
    values, barrier, shared = {}, threading.Barrier(4, timeout=60), []

    def allocate(size, device):
        if device.index in failing:
            raise RuntimeError("no memory for it")
        return torch.empty(size // 2)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(peers, "gpu_id", str)
    monkeypatch.setattr(peers, "peer_access", lambda *pair: peers.PeerAccess(True, pair not in no_atomics))
    monkeypatch.setattr(communicator, "_symmetric_buffer", allocate)
    monkeypatch.setattr(communicator, "_share", lambda buffer, rank: shared.append(rank))

    def run(rank):
        def all_reduce_min(own):
            values[rank] = own
            barrier.wait()
            least = min(values.values())
            barrier.wait()
            return least

        world, group = object.__new__(ProcessWorld), object.__new__(TorchCommunicator)
        vars(world).update(rank=rank, _hosts=hosts, _device_ids=[_hash(str(gpu)) for gpu in gpus])
        vars(world).update(all_reduce_min=all_reduce_min, _device=torch.device("cuda", gpus[rank] % 4))
        vars(group).update(size=2, _process_group=rank)
        return world.enable_fast_all_reduce(group, world._device, allowed)

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(run, range(4))), sorted(shared)


@pytest.mark.parametrize("host", [{}, {"no_atomics": [(1, 2)]}, {"hosts": "aabb"}, {"gpus": [0] * 4}])
def test_symmetric_memory_is_used_where_every_pair_in_a_group_supports_it(host, monkeypatch):
    assert enable_on_four_ranks(monkeypatch, **host) == ([None] * 4, [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("host", "reason"),
    [
        ({"no_atomics": [(3, 2)]}, "native atomics"),
        ({"hosts": "aaab"}, "several hosts"),
        ({"gpus": [0, 1, 2, 7]}, "do not see"),
        ({"allowed": False}, "disable_custom_all_reduce"),
        ({}, "NCCL_P2P_DISABLE"),
        ({"failing": [1]}, " "),
    ],
)
def test_one_ranks_obstacle_keeps_all_from_symmetric_memory(host, reason, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0" if host else "1")
    reasons, shared = enable_on_four_ranks(monkeypatch, **host)
    assert all(reason in own for own in reasons)
    assert shared == []


@pytest.mark.parametrize("gpus", [(2, 3, 4, 5), (3, 3, 3, 3)])
def test_every_nccl_group_has_our_timeout_and_the_ranks_gpu_and_a_shared_gpu_uses_loopback(gpus, monkeypatch):
    device, created = torch.device("cuda", gpus[1]), []

    def new_group(ranks, **arguments):
        created.append((ranks, arguments))
        return Mock(members=ranks)

    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "eth0"})
    monkeypatch.setattr(dist, "new_group", new_group)
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    monkeypatch.setattr(ProcessWorld, "all_reduce_min", World.all_reduce_min)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Mock(Options=SimpleNamespace), raising=False)
    monkeypatch.setattr(peers, "gpu_id", str)
    monkeypatch.setattr(ProcessWorld, "_all_gather_hash", lambda self, name: list(gpus) if name == "3" else [0] * 4)
    layout, _ = World.layouts(ProcessWorld(Degrees(2, 2), device))
    assert [ranks for ranks, _ in created] == [[0, 1], [2, 3], [0, 2], [1, 3], [0, 1, 2, 3]]
    expected = {"timeout": TIMEOUT, "backend": "nccl", "device_id": device}
    expected["pg_options"] = SimpleNamespace(is_high_priority_stream=True, _timeout=TIMEOUT)
    assert all(arguments == expected for _, arguments in created)
    assert layout.ulysses.communicator._process_group.members == [1, 3]
    shared = len(set(gpus)) == 1
    assert os.environ["NCCL_SOCKET_IFNAME"] == ("lo" if shared else "eth0")
    assert os.environ.get("NCCL_HOSTID", "").endswith(str(os.getpid())) == shared


def test_the_driver_is_asked_for_access_and_atomics(monkeypatch):
    class Driver:
        def cuInit(self, flags):
            return 0

        def cuDeviceGet(self, handle, index):
            handle._obj.value = index
            return 0 if index < 2 else 101

        def cuDeviceGetP2PAttribute(self, value, attribute, source, target):
            value._obj.value = attribute == 2  # as between PCIe cards
            return 0

    monkeypatch.setattr(peers.ctypes, "CDLL", lambda name: Driver())
    assert peers.peer_access(0, 1) == (True, False)
    assert peers.peer_access(0, 2) == (False, False)


def test_only_groups_that_exchange_tokens_are_warmed_with_an_all_to_all(monkeypatch):
    calls = set()

    def record(name, original):
        def collective(self, *arguments):
            calls.add((name, self.size))
            return original(self, *arguments)

        monkeypatch.setattr(Communicator, name, collective)

    for name in ("all_reduce", "all_gather", "all_to_all"):
        record(name, getattr(Communicator, name))
    layouts = World(Degrees(4, 2, 1, 1, 8, 1)).layouts()
    monkeypatch.setattr(type(layouts[0].branch), "exchange_halos", lambda *arguments: None)
    warm_up(layouts, torch.device("cpu"), [64])
    assert calls == {(name, size) for name in ("all_reduce", "all_gather") for size in (2, 4, 8)} | {("all_to_all", 2)}
    assert estimated_nccl_bytes(World().layouts()) == 0 < estimated_nccl_bytes(layouts)


def test_gloo_takes_the_interface_that_reaches_the_other_host(monkeypatch):
    assert network_interfaces.gloo_interface(dist.HashStore(), "127.0.0.1", 0, 1) in ("lo", "lo0")
    store = dist.HashStore()
    monkeypatch.setattr(network_interfaces, "interface_with", {"192.0.2.1": "eth1", "192.0.2.2": "ens5"}.get)
    monkeypatch.setattr(network_interfaces, "address_toward", {"first": "192.0.2.2"}.get)
    assert network_interfaces.gloo_interface(store, "first", 1, 2) == "ens5"
    monkeypatch.setattr(network_interfaces, "address_toward", {"first": "127.0.0.1", "192.0.2.2": "192.0.2.1"}.get)
    assert network_interfaces.gloo_interface(store, "first", 0, 2) == "eth1"  # its own name is a loopback address
