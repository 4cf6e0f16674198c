"""The watchdog, which decides from workers' heartbeats whether one has failed or hangs. It reads no clock itself."""

import threading
from collections import defaultdict
from collections.abc import Mapping

from diptych.config.options import MAX_RANKS
from diptych.engine.executor.messages import WorkerStatus
from diptych.errors import DiptychError

# The timeout is this much longer where a long wait can be legitimate: while a rank starts, compiles or runs a command,
# and while all ranks are in the same piece of work.
_PATIENCE = 10
_CONNECTING_PATIENCE = 50  # and this much longer while NCCL starts
_ROOT_CAUSE_SECONDS = 2.0  # after an error in a collective, how long to wait for the rank that caused it to report
_SIGTERM_SECONDS = 1.0  # after a worker gets SIGTERM, how long to wait for this process to get it too

COLLECTIVE_ADVICE = (
    "Collectives hang or fail where peer-to-peer (P2P) access between GPUs is broken: try NCCL_P2P_DISABLE=1, or "
    "--disable-custom-all-reduce. A container needs 1 GiB of /dev/shm, and several hosts may need NCCL_SOCKET_IFNAME "
    "and GLOO_SOCKET_IFNAME. NCCL_DEBUG=INFO shows what NCCL does."
)

DRAINING = threading.Event()
"""Set once this process has been told to stop and is finishing its requests. Its workers may have been told too."""


class Watchdog:
    """Finds the rank to blame when ranks fail or stop making progress.

    Ranks work in lockstep, so when one hangs, all soon stand still. The others are then further on, and waiting.
    Within a tick that holds only among `ranks_per_layer` consecutive ranks, since pipeline ranks make different calls.
    """

    def __init__(self, timeout: float, ranks_per_layer: int = MAX_RANKS) -> None:
        self._timeout, self._ranks_per_layer = timeout, ranks_per_layer
        self._previous: Mapping[int, WorkerStatus] = {}
        self._durations: dict[tuple[str, int], float] = defaultdict(float)

    def check(self, statuses: Mapping[int, WorkerStatus], elapsed: float) -> DiptychError | None:
        """Return the reason to stop all ranks, if there is one. `elapsed` is the time since the last call."""
        previous, self._previous = self._previous, dict(statuses)

        def duration(condition: str, holds: bool, rank: int = 0) -> float:
            """Return for how long a condition has held without a break."""
            key = condition, rank
            self._durations[key] = self._durations[key] + elapsed if holds else 0
            return self._durations[key]

        failed = [rank for rank, status in statuses.items() if status.state == "failed"]
        if failed:
            rank = min(failed, key=lambda rank: (statuses[rank].failed_in_collective, rank))
            if statuses[rank].failed_in_collective and duration("no root cause", True) < _ROOT_CAUSE_SECONDS:
                return None
            prefix = f"Rank {rank} stopped the engine. "
            error = statuses[rank].error
            if statuses[rank].failed_in_collective and statuses[rank].progress == (0, 0) and error:  # while starting
                return DiptychError(f"{prefix}{error.message} {COLLECTIVE_ADVICE}")
            return error.to_error(prefix) if error else DiptychError(prefix)

        limit, longest = self._timeout, _PATIENCE * self._timeout
        if any(status.connecting for status in statuses.values()):
            limit = longest = _CONNECTING_PATIENCE * self._timeout
        elif any(each.compiling or each.commanding or each.state == "starting" for each in statuses.values()):
            limit *= _PATIENCE  # one rank's legitimate delay holds up all the others

        stalled = True
        for rank, status in statuses.items():
            if duration("sigterm", status.got_sigterm and not DRAINING.is_set(), rank) > _SIGTERM_SECONDS:
                return DiptychError(f"Rank {rank} stopped the engine. Its process was sent SIGTERM.")
            before = previous.get(rank, status)
            silent = status.heartbeat == before.heartbeat and status.state != "stopped"
            if duration("silent", silent, rank) > limit:
                return _hang_error(f"Rank {rank} has not answered for {limit:g} s", rank, statuses)
            if (status.progress, status.activity) != (before.progress, before.activity):
                stalled = False

        suspect = min(statuses, key=lambda rank: (statuses[rank].waiting, statuses[rank].progress))
        if duration("behind", stalled and self._have_diverged(statuses)) > limit:
            return _hang_error(f"Rank {suspect} has kept the others waiting for {limit:g} s", suspect, statuses)
        if duration("asleep", stalled and all(status.asleep for status in statuses.values())) > limit:
            return _hang_error(f"Rank {suspect} has done nothing for {limit:g} s", suspect, statuses)
        if duration("stalled", stalled) > longest:
            summary = f"No rank has made progress for {longest:g} s. The likely cause is rank {suspect}"
            return _hang_error(summary, suspect, statuses)
        return None

    def _have_diverged(self, statuses: Mapping[int, WorkerStatus]) -> bool:
        """Return whether a rank is in another iteration than the rest, or at another call than its layers' ranks."""
        iterations = {status.progress[0] for status in statuses.values()}
        calls = defaultdict(set)
        for rank, status in statuses.items():
            calls[rank // self._ranks_per_layer].add(status.progress[1])
        return len(iterations) > 1 or any(len(counts) > 1 for counts in calls.values())


def _hang_error(summary: str, rank: int, statuses: Mapping[int, WorkerStatus]) -> DiptychError:
    status = statuses[rank]
    advice = "If this machine is only slow, raise rank_timeout."
    if len(statuses) > 1 and (status.waiting or status.connecting):  # even the suspect waits, so no data is moving
        advice = f"{COLLECTIVE_ADVICE} `diptych doctor --gpus {len(statuses)}` tests each collective. {advice}"
    if status.location:
        summary += f", last seen at {status.location}"
    return DiptychError(f"{summary}, so all ranks were stopped. {advice}")
