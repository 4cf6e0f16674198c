"""Where a group of ranks is started."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from diptych.config.torchrun import find_launch
from diptych.engine.executor.messages import Assignment
from diptych.engine.executor.rendezvous import LaunchedRendezvous, Rendezvous
from diptych.engine.executor.worker_handle import WorkerHandle
from diptych.engine.planning.hardware import on_device


class Rank(Protocol):
    """See `WorkerHandle`."""

    def send(self, message: object) -> None: ...
    def cause_of_death(self) -> str: ...
    def kill(self) -> None: ...
    def reap(self) -> None: ...


class LocalLauncher:
    """This host. `devices` has each rank's GPU, and the engine has so many `neighbours` here in all."""

    def __init__(self, devices: Sequence[int], neighbours: int) -> None:
        self._devices, self._neighbours = devices, neighbours

    def open(self, abandoned: Callable[[], bool]) -> Rendezvous:
        launch = find_launch()
        self._rendezvous = LaunchedRendezvous(launch) if launch else Rendezvous()
        return self._rendezvous

    def start(self, assignment: Assignment, receive: Callable[[Any], None]) -> Rank:
        launch, descriptors = find_launch(), self._rendezvous.descriptors
        number = self._devices[launch.local_rank if launch else assignment.rank]
        placed = assignment._replace(options=on_device(assignment.options, number))
        if launch:
            return WorkerHandle(placed, descriptors, launch.local_ranks, launch.local_ranks == launch.ranks, receive)
        return WorkerHandle(placed, descriptors, self._neighbours, True, receive)

    def close(self) -> None:
        """Also after `open` has failed."""
        if hasattr(self, "_rendezvous"):
            self._rendezvous.close()
