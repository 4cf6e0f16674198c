"""A real device-side assert. It kills a CUDA context for good, so each happens in a process of the test's own."""

import json
import re

import pytest

import device_assert
from device_assert import OPTIONS, QUESTION
from diptych import UnavailableError
from diptych.engine.core import EngineCore
from diptych.engine.executor import worker_handle
from support import alive, python, until

pytestmark = pytest.mark.gpu

WORK = ["prefill", "decode"]
# CUDA has two messages for a device-side assert. The second has been seen on a GPU that other processes keep busy.
DEAD = r"The CUDA context of cuda:\d is dead \(CUDA error: (device-side assert triggered|unspecified launch failure)\)"


@pytest.fixture(scope="module", autouse=True)
def programs(tmp_path_factory):
    """A program with an engine of its own for each kind of work. They start first, and run beside the other test."""
    folder = tmp_path_factory.mktemp("triggers")
    started = {work: python(device_assert.__file__, work, folder / work, wait=False) for work in WORK}
    yield started
    for process in started.values():
        process.kill()
        process.wait()


def test_a_worker_with_a_dead_context_is_replaced(tmp_path, monkeypatch):
    trigger = tmp_path / "trigger"
    armed = f"import device_assert; device_assert.arm('prefill', {str(trigger)!r}); {worker_handle._MAIN}"
    monkeypatch.setattr(worker_handle, "_MAIN", armed)
    with EngineCore.open(None, OPTIONS | {"rank_timeout": 20}, supervised=True) as core:
        core.wait_until_started()
        (replica,) = core.executor.replicas
        first = replica.executor.workers[0].process.pid
        assert core.generate(QUESTION).text == "three."
        trigger.touch()
        with pytest.raises(UnavailableError, match=DEAD):
            core.generate(QUESTION)
        assert replica.state != "ready"  # which is what the server's health reports
        until(lambda: replica.restarts and replica.state == "ready")
        assert core.generate(QUESTION).text == "three."
        assert replica.restarts == 1
        assert not alive(first)


@pytest.mark.parametrize("work", WORK)
def test_an_engine_in_process_closes_with_the_cause(work, programs):
    output, errors = programs[work].communicate(timeout=180)
    assert programs[work].returncode == 0, output + errors  # nor may closing the engine or exiting abort
    before, during, after = json.loads(output.splitlines()[-1])
    assert before == "three."
    assert re.match(f"DeviceLostError: {DEAD}", during)
    assert after == during
