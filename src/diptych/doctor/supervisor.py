"""Runs a suite of checks in child processes, with a time limit on each check."""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence

import msgspec
import psutil

from diptych.doctor.messages import Finding, Finished, Message, Started, Task

_MAIN = "from diptych.doctor.child import main; main()"
_STARTING_ADVICE = "Python could not load Diptych or torch. Install them again, in a new virtual environment."


class Run:
    """One suite, in a process for each of `tasks`. Several are the ranks of one group, and run the same checks."""

    def __init__(self, tasks: Sequence[Task], environment: Mapping[str, str], timeout: float) -> None:
        self._suite, self._timeout = tasks[0].suite, timeout
        self._inbox: queue.SimpleQueue[tuple[int, Message | None]] = queue.SimpleQueue()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, msgspec.json.encode(task).decode()],
                env=environment,
                stdin=subprocess.PIPE,  # its closing ends the child
                stdout=subprocess.PIPE,
                stderr=self._output,
                start_new_session=True,  # this process handles Ctrl-C
            )
            for task in tasks
        ]
        for rank in range(len(tasks)):
            threading.Thread(target=self._read, args=(rank,), name="diptych-doctor", daemon=True).start()

    def findings(self) -> Iterator[Finding]:
        """Yield each check's finding once all ranks have it. A hang, a crash or one rank's failure ends the suite."""
        ranks = len(self._processes)
        running = dict.fromkeys(range(ranks), Started(f"starting: {self._suite}", _STARTING_ADVICE))
        reported: dict[str, list[Finding]] = {}
        while running:
            try:
                rank, message = self._inbox.get(timeout=self._timeout)
            except queue.Empty:
                check = next((each for each in running.values() if each.name in reported), running[min(running)])
                advice = f"{check.advice} If this machine is only slow, raise --timeout."
                yield Finding(check.name, "failed", f"no answer in {self._timeout:g} s", advice, self._last_output())
                return
            match message:
                case Started():
                    running[rank] = message
                case Finished():
                    del running[rank]
                case Finding(status="failed") if ranks > 1:  # the others may wait for this rank forever
                    yield msgspec.structs.replace(message, detail=f"on rank {rank}: {message.detail}")
                    return
                case Finding(name):
                    reported.setdefault(name, []).append(message)
                    if len(reported[name]) == ranks:
                        yield reported.pop(name)[0]
                case None if rank in running:
                    detail = f"its process ended with status {self._processes[rank].wait()}"
                    yield Finding(running[rank].name, "failed", detail, running[rank].advice, self._last_output())
                    return

    def kill(self) -> None:
        """End the processes, with any compilers and workers that they have started. Any thread may call this."""
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
                for each in descendants:
                    each.kill()
            process.kill()

    def close(self) -> None:
        self.kill()
        for process in self._processes:
            assert process.stdin
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot be killed
                process.wait(self._timeout)
        self._output.close()

    def _read(self, rank: int) -> None:
        lines = self._processes[rank].stdout
        assert lines
        with lines:
            for line in lines:
                with contextlib.suppress(msgspec.DecodeError):  # something printed before the child's `main` began
                    self._inbox.put((rank, msgspec.json.decode(line, type=Message)))
        self._inbox.put((rank, None))

    def _last_output(self) -> tuple[str, ...]:
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - 1000, 0))
        return tuple(line for line in self._output.read().decode(errors="replace").splitlines()[-4:] if line.strip())
