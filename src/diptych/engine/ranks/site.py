"""Where a group of ranks is started."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from diptych.engine.hardware import on_device
from diptych.engine.ranks.child import Child
from diptych.engine.ranks.messages import Assignment
from diptych.engine.ranks.rendezvous import LaunchedRendezvous, Rendezvous
from diptych.launcher import find_launch


class Rank(Protocol):
    """See `Child`."""

    def send(self, message: object) -> None: ...
    def cause_of_death(self) -> str: ...
    def kill(self) -> None: ...
    def reap(self) -> None: ...


class Site:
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
            return Child(placed, descriptors, launch.local_ranks, launch.local_ranks == launch.ranks, receive)
        return Child(placed, descriptors, self._neighbours, True, receive)

    def close(self) -> None:
        """Also after `open` has failed."""
        if hasattr(self, "_rendezvous"):
            self._rendezvous.close()
