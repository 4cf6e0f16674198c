"""Ranks on a Ray cluster: a placement group for each stage of each replica, and an actor that keeps each rank."""

import atexit
import contextlib
import logging
import os
import queue
import shutil
import site
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from diptych.engine.executor import codec
from diptych.engine.executor.launcher import LocalLauncher, Rank
from diptych.engine.executor.messages import Assignment
from diptych.engine.executor.rendezvous import HostedRendezvous, Rendezvous
from diptych.engine.executor.worker_handle import WorkerHandle
from diptych.engine.planning.hardware import on_device
from diptych.errors import InputError, UnavailableError

log = logging.getLogger("diptych")

_PLACING_SECONDS = 300  # time for an autoscaler to add a node
_SHARE_OF_A_CORE = 0.01
_LAST_WORDS_SECONDS = 5
_LOCAL_ENVIRONMENT: dict[str, str] = {}  # what ranks get back on a cluster that we started


def connect(address: str | None) -> None:
    if ray.is_initialized():
        return
    try:
        with mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
            ray.init(address or "auto", logging_level=logging.WARNING)
    except ConnectionError as error:
        if address:
            raise InputError(f"There is no Ray cluster at {address} ({error}); check ray_address.") from None
        log.info("No Ray cluster is running; starting one on this host.")
        _start_locally()


def _start_locally() -> None:
    """On loopback, without usage statistics, and without asking the clouds' metadata services where it runs.

    Ray asks them even with statistics off, unless its home has a cluster's config file.
    """
    home = Path(tempfile.mkdtemp(prefix="diptych-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    quiet["PYTHONUSERBASE"] = site.getuserbase()
    with mock.patch.dict(os.environ, quiet), mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=2**28,
            logging_level=logging.WARNING,
            _node_ip_address="127.0.0.1",
        )
    _LOCAL_ENVIRONMENT["HOME"] = str(Path.home())


class _Keeper:
    """The rank is its child, and ends with it. Messages pass as bytes."""

    def __init__(self) -> None:
        self._heard = queue.SimpleQueue[Any]()

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def start(self, assignment: bytes, neighbours: int, one_host: bool, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        visible, own = os.environ.get("CUDA_VISIBLE_DEVICES"), [str(number) for number in ray.get_gpu_ids()]
        number = 0 if not own else visible.split(",").index(own[0]) if visible else int(own[0])
        self._parent = ThreadPoolExecutor(1)  # a thread that outlives the child
        given = codec.loads(assignment)
        placed = given._replace(options=on_device(given.options, number))
        self._child = self._parent.submit(WorkerHandle, placed, [], neighbours, one_host, self._heard.put).result()

    def send(self, message: bytes) -> None:
        self._child.send(codec.loads(message))

    def hear(self) -> bytes:
        """All that has come. The cause of the rank's death takes the place of a last message."""
        messages = [self._heard.get()]
        while not self._heard.empty():
            messages.append(self._heard.get())
        return codec.dumps([self._child.cause_of_death() if message is None else message for message in messages])


class _KeptRank:
    def __init__(self, keeper: Any, receive: Callable[[Any], None]) -> None:
        self._keeper, self._receive, self._cause = keeper, receive, ""
        self._outbox = queue.SimpleQueue[Any]()
        self._threads = [
            threading.Thread(target=job, name="diptych-ray", daemon=True) for job in (self._read, self._write)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def cause_of_death(self) -> str:
        return self._cause

    def kill(self) -> None:
        self._outbox.put(None)
        if ray.is_initialized():
            ray.kill(self._keeper)

    def reap(self) -> None:
        for thread in self._threads:
            thread.join(_LAST_WORDS_SECONDS)

    def _read(self) -> None:
        try:
            while not self._cause:
                for message in codec.loads(ray.get(self._keeper.hear.remote())):
                    if isinstance(message, str):
                        self._cause = message
                    else:
                        self._receive(message)
        except ray.exceptions.RayError as error:
            self._cause = f"Ray lost its actor or its node ({type(error).__name__})."
        finally:
            self._receive(None)

    def _write(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            for message in iter(self._outbox.get, None):
                ray.get(self._keeper.send.remote(codec.dumps(message)))


class RayLauncher(LocalLauncher):
    def __init__(self, ranks: int, neighbours: int, on_gpus: bool) -> None:
        super().__init__(range(ranks), neighbours)
        self._needs = {"CPU": _SHARE_OF_A_CORE, "GPU": int(on_gpus)}
        self._group = ray.util.placement_group([{k: v for k, v in self._needs.items() if v}] * ranks, "PACK")

    def open(self, abandoned: Callable[[], bool]) -> Rendezvous:
        # Ranks see all of their host's GPUs, which NCCL and symmetric memory need.
        environment = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        actor: Any = ray.remote(_Keeper)
        self._keepers = [
            actor.options(
                num_cpus=self._needs["CPU"],
                num_gpus=self._needs["GPU"],
                max_concurrency=2,
                runtime_env=environment,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
            ).remote()
            for rank in self._devices
        ]
        nodes, deadline = [keeper.node.remote() for keeper in self._keepers], time.monotonic() + _PLACING_SECONDS
        if (free := ray.cluster_resources().get("GPU", 0)) < self._needs["GPU"] * self._neighbours:
            log.warning("The engine needs %d GPUs, and the Ray cluster has %d; waiting.", self._neighbours, free)
        while ray.wait(nodes, num_returns=len(nodes), timeout=0.2)[1]:
            if abandoned() or time.monotonic() > deadline:
                raise UnavailableError(f"Ray found no room for {len(nodes)} ranks; free or add GPUs, or use fewer.")
        self._one_host = len(set(ray.get(nodes))) == 1
        self._rendezvous = HostedRendezvous(ray.util.get_node_ip_address())
        return self._rendezvous

    def start(self, assignment: Assignment, receive: Callable[[Any], None]) -> Rank:
        keeper = self._keepers[assignment.rank]
        ray.get(keeper.start.remote(codec.dumps(assignment), self._neighbours, self._one_host, _LOCAL_ENVIRONMENT))
        return _KeptRank(keeper, receive)

    def close(self) -> None:
        super().close()
        if ray.is_initialized():
            ray.util.remove_placement_group(self._group)
