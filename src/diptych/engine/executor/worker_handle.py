"""Starts, signals and reaps a worker process. Ray actors use this module too, so it must not import torch."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Protocol

from diptych.engine.executor.channel import Channel, Receive

# Importing torch makes a million objects that live forever, and collecting among them only slows the start.
_MAIN = (
    "import gc, sys; gc.disable(); from diptych.engine.executor.worker import main; "
    "gc.freeze(); gc.enable(); main(int(sys.argv[2]))"
)


class WorkerHandle(Protocol):
    """An executor's handle on one worker, on this host or on another."""

    def send(self, message: bytes) -> None:
        """Queue an encoded message for the worker, without taking a lock."""

    def cause_of_death(self) -> str:
        """Return a sentence that says how the worker ended. Call it once the worker's channel has closed."""

    def kill(self) -> None:
        """End the worker at once, along with any compiler that it has started."""

    def reap(self) -> None:
        """Wait until the killed worker is gone, and release the handle's resources."""


class LocalWorkerHandle:
    """A `WorkerHandle` on a child process.

    Create it in a thread that outlives the worker, because Linux kills the worker when that thread ends.
    """

    def __init__(
        self,
        rank: int,
        descriptors: Sequence[int],
        local_ranks: int,
        single_host: bool,
        receive: Receive,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Start the process, which then waits for its `WorkerConfig`.

        It inherits `descriptors`, and `environment` is added to its `worker_environment`.
        """
        parent_end, child_end = socket.socketpair()
        with parent_end, child_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, f"rank-{rank}", str(child_end.fileno())],
                env=worker_environment(local_ranks, single_host) | dict(environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=2,  # the caller's standard output is for results
                pass_fds=[child_end.fileno(), *descriptors],
                start_new_session=True,  # the parent handles Ctrl-C
            )
            self._channel = Channel(parent_end.detach(), receive)

    def send(self, message: bytes) -> None:
        self._channel.send(message)

    def cause_of_death(self) -> str:
        code = self.process.wait()
        if code >= 0:
            return f"Its process exited with code {code}; any message of its own is above."
        hint = ", as happens when the host runs out of memory" if -code == signal.SIGKILL else ""
        return f"Its process was ended by {signal.Signals(-code).name}{hint}."

    def kill(self) -> None:
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)

    def reap(self) -> None:
        self.process.wait()
        self._channel.close()


def worker_environment(local_ranks: int, single_host: bool) -> dict[str, str]:
    """Return the environment of one of `local_ranks` workers that share this host's cores.

    If `single_host`, all its peers are on this host, so its collectives listen on loopback only.
    """
    defaults = {
        "OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // local_ranks, 1)),
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    }
    if single_host:
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return defaults | child_environment()


def child_environment() -> dict[str, str]:
    """Return this process's environment, for a child that is to import the same packages."""
    return dict(os.environ) | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
