"""The private socket between a caller's process and a rank that it started."""

import contextlib
import pickle
import queue
import threading
from multiprocessing.connection import Connection
from typing import Any


class Channel:
    """Sending never blocks and takes no lock, whatever state the other end is in."""

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)
        self._outbox: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="diptych-channel", daemon=True)
        self._writer.start()

    def send(self, *message: Any) -> None:
        self._outbox.put(message)

    def receive(self) -> tuple[Any, ...] | None:
        """None once the other end is gone."""
        try:
            return pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        """Call it once the other end is gone."""
        self._outbox.put(None)
        self._writer.join()
        self.connection.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self.connection.send_bytes(pickle.dumps(message))  # `send` would put tensors in shared memory
