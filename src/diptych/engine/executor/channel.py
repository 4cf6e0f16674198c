"""The private socket between a process and a worker that it started."""

import contextlib
import queue
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

Receive = Callable[[bytes | None], None]
"""Is called with each encoded message, and with None once the other end is gone."""


class Channel:
    """Sends and receives encoded messages in threads of its own, so that a stuck peer cannot block its user."""

    def __init__(self, descriptor: int, receive: Receive) -> None:
        self._connection = Connection(descriptor)
        self._receive = receive
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=target, name="diptych-channel", daemon=True) for target in (self._read, self._write)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: bytes) -> None:
        """Queue a message. This takes no lock, so finalizers may call it."""
        self._outbox.put(message)

    def close(self) -> None:
        """End the threads and close the socket. The other end must be gone already."""
        self._outbox.put(None)
        for thread in self._threads:
            thread.join()
        self._connection.close()

    def _read(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._receive(self._connection.recv_bytes())
        finally:
            self._receive(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send_bytes(message)
                del message  # it may hold photos, and the next one may be long in coming
