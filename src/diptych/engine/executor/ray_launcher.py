"""Starts workers on a Ray cluster: a placement group for each stage of each replica, and an actor for each rank."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from diptych.engine.executor.channel import Receive
from diptych.engine.executor.ray_actor import RelayedMessages, WorkerActor
from diptych.engine.executor.ray_cluster import worker_environment
from diptych.engine.executor.rendezvous import Rendezvous, TcpRendezvous
from diptych.engine.executor.worker_handle import WorkerHandle
from diptych.errors import UnavailableError

log = logging.getLogger("diptych")

_PLACEMENT_SECONDS = 300  # time for an autoscaler to add a node
_CPUS_PER_ACTOR = 0.01
_REAP_SECONDS = 5  # for a killed actor's last messages to arrive


class RayWorkerHandle:
    """A `WorkerHandle` on the worker of a `WorkerActor`. Like a `Channel`, it waits in threads of its own."""

    def __init__(self, actor: Any, receive: Receive) -> None:
        self.actor = actor
        self._receive = receive
        self._cause_of_death = ""
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=target, name="diptych-ray", daemon=True) for target in (self._read, self._write)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def cause_of_death(self) -> str:
        return self._cause_of_death

    def kill(self) -> None:
        self._outbox.put(None)
        if ray.is_initialized():
            ray.kill(self.actor)

    def reap(self) -> None:
        for thread in self._threads:
            thread.join(_REAP_SECONDS)

    def _read(self) -> None:
        try:
            while not self._cause_of_death:
                relayed = msgspec.msgpack.decode(ray.get(self.actor.poll.remote()), type=RelayedMessages)
                for message in relayed.messages:
                    self._receive(bytes(message))
                self._cause_of_death = relayed.cause_of_death
        except ray.exceptions.RayError as error:
            self._cause_of_death = f"Ray lost its actor or its node ({type(error).__name__})."
        finally:
            self._receive(None)

    def _write(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            for message in iter(self._outbox.get, None):
                ray.get(self.actor.send.remote(message))


class RayLauncher:
    """A `Launcher` for `ranks` workers on Ray, of the `engine_ranks` that the whole engine has."""

    def __init__(self, ranks: int, engine_ranks: int, on_gpus: bool) -> None:
        self._ranks = ranks
        self._engine_ranks = engine_ranks
        self._gpus_per_rank = int(on_gpus)
        self._actors: list[Any] = []
        self._single_host = True
        self._rendezvous: Rendezvous | None = None
        bundle = {"CPU": _CPUS_PER_ACTOR}
        if on_gpus:
            bundle["GPU"] = 1
        self._placement_group = ray.util.placement_group([bundle] * ranks, "PACK")

    def open(self, aborted: Callable[[], bool]) -> Rendezvous:
        self._actors = [self._create_actor(rank) for rank in range(self._ranks)]
        node_ids = [actor.node_id.remote() for actor in self._actors]
        deadline = time.monotonic() + _PLACEMENT_SECONDS
        gpus = ray.cluster_resources().get("GPU", 0)
        if gpus < self._gpus_per_rank * self._engine_ranks:
            log.warning("The engine needs %d GPUs, and the Ray cluster has %d; waiting.", self._engine_ranks, gpus)
        while ray.wait(node_ids, num_returns=self._ranks, timeout=0.2)[1]:
            if aborted() or time.monotonic() > deadline:
                raise UnavailableError(f"Ray found no room for {self._ranks} ranks; free or add GPUs, or use fewer.")
        self._single_host = len(set(ray.get(node_ids))) == 1
        self._rendezvous = TcpRendezvous(ray.util.get_node_ip_address())
        return self._rendezvous

    def device_index(self, rank: int) -> int:
        return ray.get(self._actors[rank].device_index.remote())

    def start(self, rank: int, receive: Receive) -> WorkerHandle:
        actor = self._actors[rank]
        ray.get(actor.start.remote(rank, self._engine_ranks, self._single_host, worker_environment()))
        return RayWorkerHandle(actor, receive)

    def close(self) -> None:
        if self._rendezvous is not None:
            self._rendezvous.close()
        if ray.is_initialized():
            ray.util.remove_placement_group(self._placement_group)

    def _create_actor(self, rank: int) -> Any:
        actor_class: Any = ray.remote(WorkerActor)
        return actor_class.options(
            num_cpus=_CPUS_PER_ACTOR,
            num_gpus=self._gpus_per_rank,
            max_concurrency=2,  # one `poll` and one `send`
            # Workers see all of their host's GPUs, which NCCL and symmetric memory need.
            runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement_group, rank),
        ).remote()
