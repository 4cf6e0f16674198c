"""A rank's process, as its parent sees it."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from diptych.engine.executor.channel import Channel
from diptych.engine.executor.messages import Assignment

_MAIN = "import sys; from diptych.engine.executor.worker import main; main(int(sys.argv[2]))"


class WorkerHandle:
    """Start it from a thread that outlives it: Linux ends the process with that thread."""

    def __init__(
        self,
        assignment: Assignment,
        descriptors: Sequence[int],
        neighbours: int,
        one_host: bool,
        receive: Callable[[Any], None],
    ) -> None:
        """`neighbours` is how many ranks share this host's cores; `one_host`, whether all its peers are here."""
        defaults = {
            "OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // neighbours, 1)),
            "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        }
        if one_host:
            defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, f"rank-{assignment.rank}", str(theirs.fileno())],
                env=defaults | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is for results
                pass_fds=[theirs.fileno(), *descriptors],
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
            self.channel = Channel(ours.detach(), receive)
        self.channel.send(assignment)

    def send(self, message: object) -> None:
        self.channel.send(message)

    def cause_of_death(self) -> str:
        if (code := self.process.wait()) >= 0:
            return f"Its process exited with code {code}; any message of its own is above."
        hint = ", as happens when the host runs out of memory" if -code == signal.SIGKILL else ""
        return f"Its process was ended by {signal.Signals(-code).name}{hint}."

    def kill(self) -> None:
        """With any compiler that it has started."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)

    def reap(self) -> None:
        self.process.wait()
        self.channel.close()
