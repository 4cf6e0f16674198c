"""What torchrun tells the processes that it starts."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def find_launch() -> Launch | None:
    """None unless this is one of several processes of a launcher."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return None
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    return Launch(rank, ranks, *local) if ranks > 1 else None


def is_follower() -> bool:
    """Whether a launcher started this process, as any but the first."""
    return (launch := find_launch()) is not None and launch.rank > 0
