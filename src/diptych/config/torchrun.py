"""Reads the environment variables that torchrun, or a launcher like it, gives to the processes that it starts."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    """This process's rank and the world size, over all nodes and on its own node."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def find_launch() -> Launch | None:
    """Return this process's place in a launch, or None unless a launcher started several processes."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return None
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    return Launch(rank, ranks, *local) if ranks > 1 else None


def is_follower() -> bool:
    """Return whether a launcher started this process with a rank other than 0."""
    return (launch := find_launch()) is not None and launch.rank > 0
