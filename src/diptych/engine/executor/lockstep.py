"""Drives one rank's step loop so that all ranks apply the same commands between the same ticks."""

import contextlib
import functools
import queue
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import msgspec

from diptych.config.options import MAX_RANKS
from diptych.engine.commands import CommandCall, CommandReply, CommandRunner
from diptych.engine.executor.messages import (
    Accepted,
    Cancel,
    Command,
    ErrorData,
    RunCommand,
    Stop,
    Submit,
    decode,
    encode,
)
from diptych.engine.executor.serialization import WorkerEvent, unpack_command, unpack_parsed
from diptych.engine.startup import LoadedModel
from diptych.engine.step_loop import Submission
from diptych.errors import DiptychError, explain
from diptych.parallel.world import ProcessWorld
from diptych.result import Result
from diptych.runtime.model import Program
from diptych.utils.host_memory import IdleRelease

_IDLE_SECONDS = 0.5  # between iterations when there is nothing to do, so that a hang shows even then


class Lockstep:
    """Keeps this rank's step loop identical to the other ranks'.

    Only rank 0 reads `inbox`, which holds encoded commands, and it broadcasts them. Each rank prepares a new request in
    a thread beside the loop, and the request starts once all ranks have prepared it. The scheduler is deterministic, so
    nothing else needs to be agreed. `emit` is called with a request's id and each of its events.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        world: ProcessWorld,
        inbox: queue.SimpleQueue[bytes],
        emit: Callable[[int, WorkerEvent], None],
    ) -> None:
        self._loaded_model = loaded
        self.loop = loaded.loop
        self.commands = self.loop.run_command = CommandRunner(loaded, self._agree_on_failure)
        self._world = world
        self._inbox = inbox
        self._emit = emit
        self._pending: deque[tuple[Command, Future[Program | CommandCall | None]]] = deque()
        self._running: dict[int, Submission[Any]] = {}
        self._interrupted: deque[int] = deque()  # requests whose `Cancel` has been seen ahead of its turn
        self._iterations = 0
        self._earlier_collectives = 0  # before the current iteration
        self._busy = False

    @property
    def progress(self) -> tuple[int, int]:
        """The number of iterations so far, and of collectives in the current one. Any thread may read it."""
        return self._iterations, self._world.traffic.calls - self._earlier_collectives

    def look_ahead(self, message: bytes) -> None:
        """See a command as it arrives, in any thread, so that a cancellation ends the running pass at its next block.

        Several ranks must wait for the command's turn, since only then do all know of it.
        """
        command: Command | None = decode(message, Command) if self._world.degrees.ranks == 1 else None
        if isinstance(command, Cancel) and (submission := self._running.get(command.request_id)):
            self._interrupted.append(command.request_id)
            self.loop.interrupt(submission)

    def run(self) -> None:
        """Alternate between applying commands and ticking, until the command to stop."""
        idle_release = IdleRelease()
        with self.loop.torch_context(), ThreadPoolExecutor(1, "diptych-prepare") as preparer:
            while self._apply(self._synchronize(preparer)):
                while self._interrupted:
                    self._cancel(self._interrupted.popleft())
                self._busy = self.loop.tick()
                idle_release.update(busy=self._busy or bool(self._pending))

    def _apply(self, count: int) -> bool:
        """Apply the first `count` pending commands. Return False if one says to stop."""
        for _ in range(count):
            command, prepared = self._pending.popleft()
            match command:
                case Stop():
                    return False
                case Cancel(request_id):
                    self._cancel(request_id)
                case Submit(request_id) | RunCommand(request_id):
                    self._submit(request_id, prepared)
        return True

    def _synchronize(self, preparer: ThreadPoolExecutor) -> int:
        """Broadcast rank 0's new commands. Return how many of the earlier ones every rank is ready to apply."""
        if self._pending and not self._busy:
            wait([self._pending[0][1]], _IDLE_SECONDS)
        data = self._read_inbox() if self._world.rank == 0 else b""
        unprepared = (index for index, (_, prepared) in enumerate(self._pending) if not prepared.done())
        ready = next(unprepared, len(self._pending))
        self._iterations += 1
        self._earlier_collectives = self._world.traffic.calls
        negated_length, ready = self._world.all_reduce_min([-len(data), ready])  # one collective for a max and a min
        if negated_length:
            commands: list[Command] = decode(self._world.broadcast(data, -negated_length), list[Command])
            self._pending.extend((command, preparer.submit(self._prepare, command)) for command in commands)
        return ready

    def _read_inbox(self) -> bytes:
        """Return the new commands as one encoded list, or b"" if there are none. Wait briefly if the loop is idle."""
        commands: list[msgspec.Raw] = []  # as they arrived, without encoding them again
        with contextlib.suppress(queue.Empty):
            while True:
                idle = not (commands or self._busy or self._pending)
                commands.append(msgspec.Raw(self._inbox.get(idle, _IDLE_SECONDS)))
        return encode(commands) if commands else b""

    def _prepare(self, command: Command) -> Program | CommandCall | None:
        if isinstance(command, RunCommand):
            call = unpack_command(command)
            self._emit(command.request_id, Accepted(call.fingerprint))
            return call
        if not isinstance(command, Submit):
            return None
        self._emit(command.request_id, Accepted(command.request.fingerprint))
        parsed = unpack_parsed(self._loaded_model.model, command.request)
        return self._loaded_model.bind(parsed, command.request.handoffs)

    def _cancel(self, request_id: int) -> None:
        if request_id in self._running:
            self.loop.end(self._running[request_id], DiptychError("The request was cancelled on rank 0."))

    def _submit(self, request_id: int, prepared: Future[Program | CommandCall | None]) -> None:
        """Start a request if every rank could prepare it. One may fail alone, such as on a file that its host lacks."""
        if error := self._agree_on_failure(prepared.exception()):
            self._emit(request_id, error)
        elif program := prepared.result():
            self._running[request_id] = Submission(program, functools.partial(self._send, request_id))
            self.loop.submit(self._running[request_id])

    def _agree_on_failure(self, cause: BaseException | None) -> DiptychError | None:
        """Return, on every rank, the error of the first rank that could not prepare a request, if there is one."""
        world = self._world
        own_error = explain(cause, "preparing the request") if isinstance(cause, Exception) else None
        first_failed, all_failed = world.all_reduce_min([world.rank, 1] if own_error else [MAX_RANKS, 0])
        if first_failed == MAX_RANKS:
            return None
        data = encode(ErrorData.of(own_error)) if own_error and world.rank == first_failed else b""
        (length,) = world.all_reduce_max([len(data)])
        error: ErrorData = decode(world.broadcast(data, length, first_failed), ErrorData)
        return error.to_error("" if all_failed else f"Rank {first_failed} could not prepare the request. ")

    def _send(self, request_id: int, event: WorkerEvent) -> None:
        if isinstance(event, Result | CommandReply | DiptychError):
            del self._running[request_id]
        self._emit(request_id, event)
