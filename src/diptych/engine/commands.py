"""Commands change a running engine, as sleeping and new weights do. They travel on the same stream as requests.

A command starts once all earlier requests have ended, and later ones wait for it. It takes effect on all ranks, stages
and replicas or on none, by a two-phase commit: first all prepare it, and then all commit it or all undo it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from msgspec import Struct

from diptych.errors import DiptychError, explain

if TYPE_CHECKING:
    from diptych.engine.startup import LoadedModel

Commit = Callable[[], dict[str, Any]]
"""Makes a prepared command take effect on one rank, and returns the values of its reply."""

CommitStep = Literal["prepare", "commit", "abort"]


class EngineCommand(ABC):
    """The base of all commands. Each is a frozen dataclass of plain values and tensors, and a direct subclass."""

    activity = "running a command"  # completes "while ..." in an error

    @abstractmethod
    def prepare(self, loaded: "LoadedModel", undo: ExitStack) -> Commit:
        """Do everything that can fail, and return the rest. This runs on every rank, in the step loop's thread.

        The callbacks in `undo` run if this or any other rank fails to prepare. No collective may follow something that
        can fail on one rank alone. An exception in the commit ends the executor, whose state is then unknown.
        """

    def replaces(self, earlier: "EngineCommand") -> bool:
        """Return whether a restarted replica, which repeats all commands so far, can skip `earlier` for this one."""
        return False


@dataclass(frozen=True)
class CommandCall:
    """A command as the program of a `Submission`. Only a router names a `step`; without one, all of them run."""

    command: EngineCommand | None  # None for the steps after "prepare", so that no tensor is sent twice
    step: CommitStep | None = None

    @property
    def kind(self) -> str:
        return type(self.command).__name__

    @property
    def fingerprint(self) -> bytes:
        """What the processes of torchrun compare, to check that they have made the same call."""
        return self.kind.encode()


class CommandReply(Struct, frozen=True, tag=True):
    """The outcome of a command that has succeeded."""

    values: dict[str, Any] = {}


class CommandRunner:
    """Runs commands on one rank. `agree` takes this rank's error or None, and returns the one that all ranks report."""

    def __init__(
        self, loaded: "LoadedModel", agree: Callable[[DiptychError | None], DiptychError | None] = lambda error: error
    ) -> None:
        self.busy = False  # a command is running, which may take as long as loading does
        self._loaded_model, self._agree = loaded, agree
        self._undo = ExitStack()
        self._commit: Commit = dict

    def __call__(self, call: CommandCall) -> CommandReply | DiptychError:
        self.busy = True
        try:
            with torch.inference_mode(False), torch.no_grad():
                return self._run(call)
        finally:
            self.busy = False

    def _run(self, call: CommandCall) -> CommandReply | DiptychError:
        error = None
        if call.command is not None:
            try:
                self._commit = call.command.prepare(self._loaded_model, self._undo)
            except Exception as cause:
                error = explain(cause, call.command.activity)
            error = self._agree(error)
        if call.step == "prepare" and error is None:
            return CommandReply()
        commit, self._commit = self._commit, dict
        if error is not None or call.step == "abort":
            del commit  # it may hold tensors, which undoing is to free
            self._undo.close()
            return error or CommandReply()
        self._undo.pop_all()
        reply = CommandReply(commit())
        self._agree(None)  # so that no caller is answered before the slowest rank is done
        return reply
