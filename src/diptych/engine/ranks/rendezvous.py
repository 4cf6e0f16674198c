"""Where ranks find each other: in a file without a name, or in the launcher's store. No port is ours."""

import itertools
import os
import tempfile
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from diptych.engine.ranks.health import Status
from diptych.launcher import Launch

_ENGINES = itertools.count()  # all processes of a launch open their engines in one order


class Address(NamedTuple):
    place: str  # a path or a host
    port: int = 0
    prefix: str = ""

    def open(self) -> dist.Store:
        if not self.port:
            return dist.FileStore(self.place)
        return dist.PrefixStore(self.prefix, dist.TCPStore(self.place, self.port))


class Rendezvous:
    """For ranks that are all children of this process. They inherit the file, which ends with the last of them."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.descriptors = [self._file.fileno()]
        self.address = Address(f"/dev/fd/{self._file.fileno()}")

    def trade(self, statuses: Mapping[int, Status]) -> Mapping[int, Status]:
        """From those of this process's children, those of all ranks."""
        return statuses

    def close(self) -> None:
        self._file.close()


class LaunchedRendezvous(Rendezvous):
    """For processes of torchrun, each with one child. They watch each other's children through its store."""

    def __init__(self, launch: Launch) -> None:
        prefix = f"diptych/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_ENGINES)}"
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(hours=1)))  # another host may be downloading
        self._store, self._ranks = dist.PrefixStore(f"{prefix}/status", store), launch.ranks
        self.descriptors = []
        self.address = Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), prefix)
        self._store.set(str(launch.rank), Status().model_dump_json())
        self._store.wait([str(rank) for rank in range(launch.ranks)])
        self._store.set_timeout(timedelta(seconds=10))

    def trade(self, statuses: Mapping[int, Status]) -> Mapping[int, Status]:
        for rank, status in statuses.items():
            self._store.set(str(rank), status.model_dump_json())
        return dict(enumerate(map(Status.model_validate_json, self._store.multi_get([*map(str, range(self._ranks))]))))

    def close(self) -> None:
        del self._store
