"""Where ranks find each other: in a file without a name, or in a store. No port is fixed."""

import contextlib
import itertools
import json
import os
import socket
import tempfile
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from diptych.config.torchrun import Launch
from diptych.engine.executor.health import Status, as_error
from diptych.errors import DiptychError

_ENGINES = itertools.count()  # all processes of a launch open their engines in one order


class Address(NamedTuple):
    place: str  # a path or a host
    port: int = 0
    prefix: str = ""  # under a launcher

    def open(self) -> dist.Store:
        if not self.port:
            return dist.FileStore(self.place)
        return dist.PrefixStore(self.prefix, dist.TCPStore(self.place, self.port))

    def publisher(self, rank: int) -> Callable[[Status], None]:
        """Under a launcher a rank tells the other processes of itself, since its own parent may be busy."""
        store = self.open() if self.prefix else None

        def publish(status: Status) -> None:
            if store is not None:
                with contextlib.suppress(RuntimeError):  # the parent notices if the store has gone
                    store.set(f"status/{rank}", status.model_dump_json())

        return publish


class Rendezvous:
    """For ranks that are all children of this process. They inherit the file, which ends with the last of them."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.descriptors = [self._file.fileno()]
        self.address = Address(f"/dev/fd/{self._file.fileno()}")

    def statuses(self) -> Mapping[int, Status]:
        """Those that ranks have published."""
        return {}

    def agree(self, verdict: DiptychError | None) -> DiptychError | None:
        """The first reason to stop that any process has found."""
        return verdict

    def close(self) -> None:
        self._file.close()


class HostedRendezvous(Rendezvous):
    """For ranks on other hosts, which reach this process at `host`, on a port that the system picks."""

    def __init__(self, host: str) -> None:
        with socket.create_server((host, 0)) as listener:
            self.descriptors, self.address = [], Address(host, listener.getsockname()[1])
            self._store = dist.TCPStore(
                host, self.address.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )

    def close(self) -> None:
        del self._store


class LaunchedRendezvous(Rendezvous):
    """For processes of torchrun, each with one child. They watch each other's children through its store."""

    def __init__(self, launch: Launch) -> None:
        prefix = f"diptych/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_ENGINES)}"
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(hours=1)))  # another host may be downloading
        self._store, self._keys = dist.PrefixStore(prefix, store), [f"status/{rank}" for rank in range(launch.ranks)]
        self.descriptors = []
        self.address = Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), prefix)
        self._store.set(self._keys[launch.rank], Status().model_dump_json())
        self._store.wait(self._keys)
        self._store.set_timeout(timedelta(seconds=10))

    def statuses(self) -> Mapping[int, Status]:
        return dict(enumerate(map(Status.model_validate_json, self._store.multi_get(self._keys))))

    def agree(self, verdict: DiptychError | None) -> DiptychError | None:
        first = self._store.compare_set(
            "verdict", "", json.dumps([type(verdict).__name__, str(verdict)]) if verdict else ""
        )
        return as_error(*json.loads(first)) if first else None

    def close(self) -> None:
        del self._store
