"""One rank's step loop, fed so that all ranks apply the same messages between the same ticks."""

import functools
import queue
import struct
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from diptych.config.options import MAX_RANKS
from diptych.engine.executor.messages import Kind, Message, Report
from diptych.engine.executor.wire import fingerprint, unpack
from diptych.engine.startup import Loaded
from diptych.engine.step_loop import Load, Submission
from diptych.errors import DiptychError, InputError, explain
from diptych.parallel.world import ProcessWorld
from diptych.result import Event, Result
from diptych.runtime.model import Program

_HEADER = struct.Struct("<BQQ")
_IDLE_SECONDS = 0.5  # between rounds when there is nothing to do, so that a hang shows even then


def _split(data: bytes) -> Iterator[Message]:
    at = 0
    while at < len(data):
        kind, number, length = _HEADER.unpack_from(data, at)
        at += _HEADER.size + length
        yield Message(kind, number, data[at - length : at])


class Lockstep:
    """Only rank 0 reads `inbox`. Each rank prepares a request beside the loop, and it starts once all have."""

    def __init__(
        self,
        loaded: Loaded,
        world: ProcessWorld,
        inbox: queue.SimpleQueue[Message],
        emit: Callable[[int, Report], None],
    ) -> None:
        self._loaded, self._world, self._inbox, self._emit = loaded, world, inbox, emit
        self._pending: deque[tuple[Message, Future[Program | None]]] = deque()
        self._running: dict[int, Submission[Program]] = {}
        self._rounds = self._calls_before = 0
        self._busy = False

    @property
    def progress(self) -> tuple[int, int]:
        return self._rounds, self._world.traffic.calls - self._calls_before

    @property
    def load(self) -> Load:
        return self._loaded.loop.load

    def run(self) -> None:
        """Until the message to stop."""
        with self._loaded.loop.modes(), ThreadPoolExecutor(1, "diptych-prepare") as preparer:
            while True:
                for _ in range(self._agree(preparer)):
                    message, program = self._pending.popleft()
                    if message.kind == Kind.STOP:
                        return
                    self._apply(message, program)
                self._busy = self._loaded.loop.tick()

    def _agree(self, preparer: ThreadPoolExecutor) -> int:
        """Share out rank 0's new messages. Return how many of the earlier ones every rank is ready for."""
        if self._pending and not self._busy:
            wait([self._pending[0][1]], _IDLE_SECONDS)
        data = self._read_inbox() if self._world.rank == 0 else b""
        ready = next((n for n, (_, program) in enumerate(self._pending) if not program.done()), len(self._pending))
        self._rounds, self._calls_before = self._rounds + 1, self._world.traffic.calls
        negated_length, ready = self._world.all_reduce_min([-len(data), ready])
        if negated_length:
            messages = _split(self._world.broadcast(data, -negated_length))
            self._pending.extend((message, preparer.submit(self._prepare, message)) for message in messages)
        return ready

    def _read_inbox(self) -> bytes:
        messages: list[Message] = []
        try:
            while True:
                messages.append(self._inbox.get(not (messages or self._busy or self._pending), _IDLE_SECONDS))
        except queue.Empty:
            return b"".join(_HEADER.pack(kind, number, len(packed)) + packed for kind, number, packed in messages)

    def _prepare(self, message: Message) -> Program | None:
        if message.kind != Kind.SUBMIT:
            return None
        self._emit(message.number, fingerprint(message.packed))
        return self._loaded.prepare(*unpack(message.packed))

    def _apply(self, message: Message, prepared: Future[Program | None]) -> None:
        if message.kind == Kind.CANCEL:
            if message.number in self._running:
                self._loaded.loop.end(
                    self._running[message.number], DiptychError("The request was cancelled on rank 0.")
                )
            return
        failure = prepared.exception()  # such as of a file that only the ranks read
        (first,) = self._world.all_reduce_min([self._world.rank if failure else MAX_RANKS])
        if isinstance(failure, Exception):
            self._emit(message.number, explain(failure, "preparing the request"))
        elif first < MAX_RANKS:
            self._emit(message.number, InputError(f"Rank {first} cannot read the request's files; give it the same."))
        elif program := prepared.result():
            self._running[message.number] = Submission(program, functools.partial(self._send, message.number))
            self._loaded.loop.submit(self._running[message.number])

    def _send(self, number: int, event: Event | DiptychError) -> None:
        if isinstance(event, Result | DiptychError):
            del self._running[number]
        self._emit(number, event)
