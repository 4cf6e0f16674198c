"""The executor for several devices: it starts a worker process for each rank, feeds them, watches them and ends them.

It holds no weights, so whatever state a worker is in, its requests can be failed and the worker killed.

Under torchrun every process has an executor with one worker. The requests of rank 0's process are the ones that run.
Another process's n-th request must be the same, and gets the events of rank 0's n-th.
"""

import atexit
import functools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from diptych.config.torchrun import Launch
from diptych.engine.commands import CommandReply
from diptych.engine.executor import messages
from diptych.engine.executor.health import Watchdog
from diptych.engine.executor.messages import PackedRequest, WorkerStatus
from diptych.engine.executor.protocol import RemoteExecutor, copy_error
from diptych.engine.executor.rendezvous import FileRendezvous, Rendezvous, TorchrunRendezvous
from diptych.engine.executor.serialization import WorkerEvent, pack_options, pack_submission, unpack_event
from diptych.engine.executor.worker_handle import LocalWorkerHandle, Receive, WorkerHandle
from diptych.engine.planning.hardware import on_device
from diptych.engine.planning.placement import Placement, StagePlacement
from diptych.engine.step_loop import Submission
from diptych.errors import DiptychError, EngineClosedError, InputError, explain
from diptych.loader.hub import Snapshot
from diptych.result import Result
from diptych.utils.host_memory import IdleRelease

log = logging.getLogger("diptych")

_CHECK_SECONDS = 0.1
_MAX_CHECK_SECONDS = 0.5  # a longer gap between checks means that this process stood still, not the workers


class Launcher(Protocol):
    """Starts the workers of one `MultiprocExecutor`. All calls come from that executor's supervising thread."""

    def open(self, aborted: Callable[[], bool]) -> Rendezvous:
        """Wait until there is room for the workers, or until `aborted()`. Return where they will find each other."""

    def device_index(self, rank: int) -> int:
        """Return the index of a rank's GPU among those that its process sees."""

    def start(self, rank: int, rendezvous: Rendezvous, receive: Receive) -> WorkerHandle:
        """Start a rank's worker, whose messages go to `receive`."""

    def close(self) -> None:
        """Release what `open` acquired, even if it failed."""


class LocalLauncher(NamedTuple):
    """A `Launcher` for this host."""

    devices: Sequence[int]  # the GPU of each rank on it
    engine_ranks: int  # in all stages and replicas
    launch: Launch | None

    def open(self, aborted: Callable[[], bool]) -> Rendezvous:
        return TorchrunRendezvous(self.launch) if self.launch else FileRendezvous()

    def device_index(self, rank: int) -> int:
        return self.devices[self.launch.local_rank if self.launch else rank]

    def start(self, rank: int, rendezvous: Rendezvous, receive: Receive) -> WorkerHandle:
        local_ranks = self.launch.local_ranks if self.launch else self.engine_ranks
        single_host = self.launch is None or self.launch.ranks == local_ranks
        return LocalWorkerHandle(rank, rendezvous.descriptors, local_ranks, single_host, receive)

    def close(self) -> None:
        pass


class MultiprocExecutor(RemoteExecutor):
    """An `Executor` over one group of ranks. The constructor returns at once, and a thread starts the workers."""

    def __init__(
        self, placement: Placement, stage: StagePlacement, launcher: Launcher, snapshots: list[Snapshot]
    ) -> None:
        self.statuses: Mapping[int, WorkerStatus] = {}
        self.workers: dict[int, WorkerHandle] = {}
        self._name = placement.checkpoint.name
        self._stage = stage
        self._launcher = launcher
        self._snapshots = snapshots
        self._torchrun = placement.launch
        self._own_ranks = [self._torchrun.rank] if self._torchrun else list(range(stage.degrees.ranks))
        self._own_statuses = dict.fromkeys(self._own_ranks, WorkerStatus())
        self._disconnected: set[int] = set()
        self._unreadable: DiptychError | None = None  # set if a worker's message cannot be decoded
        self._aborted = False
        self._stopping = False

        self._next_id = 0
        self._ids: dict[Submission[PackedRequest], int] = {}  # of those that can still be cancelled
        self._unfinished: dict[int, Submission[PackedRequest]] = {}
        # Under torchrun: the events of requests that rank 0's process has made, and this one has not yet.
        self._early_events: dict[int, list[WorkerEvent]] = defaultdict(list)

        super().__init__(placement.model, "diptych-workers")

    def submit(self, submission: Submission[PackedRequest]) -> None:
        with self._lock:
            request_id = self._next_id
            message = pack_submission(request_id, submission.program)
            self._next_id += 1
            if self.fatal_error is not None and request_id not in self._early_events:
                raise copy_error(self.fatal_error)
            self._ids[submission] = request_id
            self._unfinished[request_id] = submission
            self._send(message)
            for event in self._early_events.pop(request_id, ()):
                self._deliver(request_id, event)
            if self.fatal_error is not None:
                self._deliver(request_id, self.fatal_error)

    def cancel(self, submission: Submission[PackedRequest]) -> None:
        """Cancel a request. Its submission is sent an error once the workers have let go of it."""
        request_id = self._ids.pop(submission, None)
        if request_id is not None:
            self._send(messages.Cancel(request_id))

    def stop(self) -> None:
        """Begin to shut down. Under torchrun the workers go on until rank 0 stops, and deliver all earlier events."""
        self._stopping = True
        if self._torchrun is None:
            self._aborted = True
        self._send(messages.Stop())

    def abort(self) -> None:
        self._aborted = True

    def close(self) -> None:
        first_call = not self._stopping
        self.stop()
        try:
            self._thread.join()
        except KeyboardInterrupt:
            self.abort()
            raise
        atexit.unregister(self.close)
        # A process of torchrun that makes no request has no other way to learn of a failure.
        failed = not self._aborted and not isinstance(self.fatal_error, EngineClosedError)
        if first_call and self._next_id == 0 and failed:
            raise DiptychError(str(self.fatal_error))

    def _send(self, command: messages.Command) -> None:
        """Send a command to rank 0, if it is this process's worker. It broadcasts to the others."""
        leader = self.workers.get(0)
        if leader is not None and not self._aborted:
            leader.send(messages.encode(command))

    def _deliver(self, request_id: int, event: WorkerEvent) -> None:
        """Pass an event to its request's submission. The caller holds the lock."""
        if request_id >= self._next_id and not self._stopping:
            self._early_events[request_id].append(event)
            return
        submission = self._unfinished.get(request_id)
        if submission is None:
            return
        if isinstance(event, messages.Accepted):
            if 0 in self._own_ranks or event.fingerprint == submission.program.fingerprint:
                return
            event = InputError(
                f"Rank {self._own_ranks[0]}'s request differs from rank 0's, which is the one that runs. "
                "All processes work on each request together: make the same ones in the same order, or none."
            )
        if isinstance(event, Result | CommandReply | DiptychError):
            self._unfinished.pop(request_id, None)
            self._ids.pop(submission, None)
        submission.send(event)

    def _receive(self, rank: int, data: bytes | None) -> None:
        """Handle a worker's message, in the thread that reads its channel."""
        if data is None:
            self._disconnected.add(rank)
            return
        try:
            report: messages.Report = messages.decode(data, messages.Report)
            match report:
                case WorkerStatus():
                    self._own_statuses[rank] = report
                case messages.LogRecord(level, text):
                    log.log(level, "%s", text)
                case messages.RequestEvent(request_id, packed):
                    event = unpack_event(packed)
                    with self._lock:
                        self._deliver(request_id, event)
        except Exception as error:  # such as from another version of Diptych on another host
            self._unreadable = explain(error, f"reading a message from rank {rank}")

    def _run(self) -> None:
        """Start and supervise the workers. However that ends, kill them and fail what is unfinished."""
        fatal_error: DiptychError = EngineClosedError()
        rendezvous = None
        try:
            rendezvous = self._launcher.open(lambda: self._aborted)
            for rank in self._own_ranks:
                self._start_worker(rank, rendezvous)
            self._supervise(rendezvous)
        except Exception as error:
            fatal_error = explain(error, "supervising the workers")
        finally:
            for worker in self.workers.values():
                worker.kill()
            with self._lock:
                self.fatal_error = fatal_error
                for request_id in list(self._unfinished):
                    self._deliver(request_id, fatal_error)
            for worker in self.workers.values():
                worker.reap()
            if rendezvous is not None:
                rendezvous.close()
            self._launcher.close()
            self._started.set()

    def _start_worker(self, rank: int, rendezvous: Rendezvous) -> None:
        config = messages.WorkerConfig(
            model=os.fsencode(self._name),
            options=pack_options(on_device(self._stage.options, self._launcher.device_index(rank))),
            degrees=self._stage.degrees,
            phase=self._stage.phase,
            rank=rank,
            store=rendezvous.address,
            reports=rank == self._own_ranks[0],
            snapshots=self._snapshots,
            launch=self._torchrun,
        )
        first_message = messages.encode(config)
        worker = self._launcher.start(rank, rendezvous, functools.partial(self._receive, rank))
        worker.send(first_message)
        self.workers[rank] = worker  # only now, so that no command can overtake the config

    def _supervise(self, rendezvous: Rendezvous) -> None:
        """Return once the workers have stopped or are to be killed, or raise the reason why they have failed."""
        watchdog = Watchdog(self._stage.options.rank_timeout, self._stage.degrees.ranks_per_layer)
        idle_release, seen_requests = IdleRelease(), 0
        last_check = time.monotonic()
        while self._torchrun or not self._aborted:
            time.sleep(_CHECK_SECONDS)
            now = time.monotonic()
            elapsed = min(now - last_check, _MAX_CHECK_SECONDS)
            last_check = now
            idle_release.update(busy=bool(self._unfinished) or self._next_id != seen_requests)
            seen_requests = self._next_id
            for rank in list(self._disconnected):
                if self._own_statuses[rank].state != "failed":
                    death = DiptychError(self.workers[rank].cause_of_death())
                    self._own_statuses[rank] = WorkerStatus(state="failed", error=messages.ErrorData.of(death))
            try:
                self.statuses = {**rendezvous.statuses(), **self._own_statuses}
                if _all_stopped(self.statuses):
                    return
                failure = rendezvous.agree_on_failure(self._own_failure() or watchdog.check(self.statuses, elapsed))
            except RuntimeError:  # torchrun's store has ended along with another host's work
                if _all_stopped(self._own_statuses):
                    return
                raise
            if failure:
                raise failure
            if all(status.state != "starting" for status in self.statuses.values()):
                self._started.set()

    def _own_failure(self) -> DiptychError | None:
        """Return the reason to stop all ranks that lies in this process rather than in a worker, if there is one."""
        if self._aborted and self._torchrun:
            return DiptychError(f"The program of rank {self._own_ranks[0]} left the engine because of an exception.")
        return self._unreadable


def _all_stopped(statuses: Mapping[int, WorkerStatus]) -> bool:
    return all(status.state == "stopped" for status in statuses.values())
