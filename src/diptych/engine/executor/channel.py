"""The private socket between a caller's process and a rank that it started."""

import contextlib
import queue
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from diptych.engine.executor import codec


class Channel:
    """Threads of its own do the waiting, so that no state of the other end can block its user.

    `receive` is called with each message, and with None once the other end is gone.
    """

    def __init__(self, descriptor: int, receive: Callable[[Any], None]) -> None:
        self._connection, self._receive = Connection(descriptor), receive
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=job, name="diptych-channel", daemon=True) for job in (self._read, self._write)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: object) -> None:
        """It takes no lock."""
        self._outbox.put(message)

    def close(self) -> None:
        """Call it once the other end is gone."""
        self._outbox.put(None)
        for thread in self._threads:
            thread.join()
        self._connection.close()

    def _read(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._receive(codec.loads(self._connection.recv_bytes()))
        finally:
            self._receive(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send_bytes(codec.dumps(message))
