"""Commands on the executor's stream: their order, their two-phase commit, and their repetition after a restart."""

import dataclasses
import queue
from collections.abc import Callable

import pytest

from diptych.engine.api import core_of
from diptych.engine.commands import CommandCall, CommandReply, EngineCommand
from diptych.engine.executor.data_parallel import DataParallelRouter
from diptych.engine.executor.disagg import DisaggRouter
from diptych.engine.executor.uniproc import UniProcExecutor
from diptych.engine.planning.placement import place_stages
from diptych.engine.startup import start
from diptych.engine.step_loop import Submission
from diptych.errors import InputError
from diptych.parallel.world import World
from diptych.result import Result
from support import quick, until


@dataclasses.dataclass(frozen=True)
class Mark(EngineCommand):
    """Sets an entry of the settings that results report. `check` may refuse."""

    value: int
    check: Callable = lambda loaded: None

    def prepare(self, loaded, undo):
        self.check(loaded)
        loaded.settings["prepared"] = True
        undo.callback(loaded.settings.pop, "prepared")

        def commit():
            del loaded.settings["prepared"]
            loaded.settings["mark"] = self.value
            return {"mark": self.value}

        return commit


def test_a_command_runs_between_the_requests_before_it_and_those_after_it(engine, monkeypatch):
    core = core_of(engine)
    monkeypatch.setitem(core.loaded.settings, "mark", 0)
    before = engine.stream(quick())
    reply = core.command(Mark(1))
    cancelled, after = engine.stream(quick()), engine.stream(quick())
    cancelled.close()
    marks = [event.settings["mark"] for stream in (after, before) for event in stream if isinstance(event, Result)]
    assert (marks, reply.result()) == ([1, 0], {"mark": 1})


def test_replicas_and_stages_take_a_command_together_and_repeat_it_after_a_restart(checkpoints):
    placement = place_stages(checkpoints / "tiny-distil", {"device": "cpu"})

    def launch(index):
        options = placement.stages[0].options
        stages = [UniProcExecutor(start(placement.checkpoint, placement.build, options, World())) for _ in range(2)]
        return DisaggRouter(*stages, 1, {})

    def run(command):
        outcomes = queue.SimpleQueue()
        router.submit(Submission(CommandCall(command), outcomes.put))
        return outcomes.get(timeout=60)

    def ranks():
        return [stage.loaded for replica in router.replicas for stage in replica.executor.stages]

    def refuse_on_last(loaded):
        if loaded is ranks()[-1]:
            raise InputError("Refused.")

    def restart():
        router.replicas[0].executor._fail(InputError("It was killed."))

    router, refusals = DataParallelRouter(None, launch, 2), []

    def refuse_when_told(loaded):
        if refusals:
            raise refusals[0]

    router.wait_until_started()
    assert run(Mark(1, refuse_when_told)) == CommandReply({"mark": 1})
    assert str(run(Mark(2, refuse_on_last))) == "Refused."
    assert [(rank.settings["mark"], "prepared" in rank.settings) for rank in ranks()] == [(1, False)] * 4
    restart()
    until(lambda: router.replicas[0].restarts and router.replicas[0].state == "ready")
    assert [rank.settings["mark"] for rank in ranks()] == [1] * 4
    refusals.append(InputError("The file is gone."))
    restart()
    router.wait_until_ended()
    with pytest.raises(InputError, match=r"cannot go on.*The file is gone"):
        run(Mark(3))
