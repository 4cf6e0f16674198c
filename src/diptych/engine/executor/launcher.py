"""Launchers decide where an executor's worker processes start."""

from collections.abc import Callable, Sequence
from typing import Protocol

from diptych.config.torchrun import find_launch
from diptych.engine.executor.channel import Receive
from diptych.engine.executor.rendezvous import FileRendezvous, Rendezvous, TorchrunRendezvous
from diptych.engine.executor.worker_handle import LocalWorkerHandle, WorkerHandle


class Launcher(Protocol):
    """Starts the workers of one `MultiprocExecutor`. All calls come from that executor's supervising thread."""

    def open(self, aborted: Callable[[], bool]) -> Rendezvous:
        """Wait until there is room for the workers, or until `aborted()`. Return where they will find each other."""

    def device_index(self, rank: int) -> int:
        """Return the index of a rank's GPU among those that its process sees."""

    def start(self, rank: int, receive: Receive) -> WorkerHandle:
        """Start a rank's worker, whose messages go to `receive`."""

    def close(self) -> None:
        """Release what `open` acquired, even if it failed."""


class LocalLauncher:
    """A `Launcher` for this host. `devices` has each rank's GPU, and the whole engine has `engine_ranks` ranks."""

    def __init__(self, devices: Sequence[int], engine_ranks: int) -> None:
        self._devices = devices
        self._engine_ranks = engine_ranks
        self._torchrun = find_launch()
        self._rendezvous: Rendezvous | None = None

    def open(self, aborted: Callable[[], bool]) -> Rendezvous:
        self._rendezvous = TorchrunRendezvous(self._torchrun) if self._torchrun else FileRendezvous()
        return self._rendezvous

    def device_index(self, rank: int) -> int:
        return self._devices[self._torchrun.local_rank if self._torchrun else rank]

    def start(self, rank: int, receive: Receive) -> WorkerHandle:
        assert self._rendezvous is not None
        local_ranks, single_host = self._engine_ranks, True
        if launch := self._torchrun:
            local_ranks, single_host = launch.local_ranks, launch.local_ranks == launch.ranks
        return LocalWorkerHandle(rank, self._rendezvous.descriptors, local_ranks, single_host, receive)

    def close(self) -> None:
        if self._rendezvous is not None:
            self._rendezvous.close()
