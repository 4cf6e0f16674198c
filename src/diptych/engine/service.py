"""The engine as a server needs it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from diptych.engine.api import Engine
from diptych.engine.executor.data_parallel import DataParallelRouter, Replica
from diptych.engine.executor.remote import Remote
from diptych.request import Request
from diptych.result import Event


class Service(Engine):
    """Its weights are always in other processes, which are replaced if they fail. It opens before they have loaded."""

    def __init__(self, model: str | None, options: dict[str, Any], warm_up_seconds: float) -> None:
        self._open(model, options, supervised=True, warm_up=warm_up_seconds)
        assert isinstance(self._loaded, Remote)
        self.model, self.host = self._loaded.model, self._loaded.host
        self.outputs = ["image"] * self._paints + ["text"] * self.model.capabilities.answers_in_text
        self.slots = sum(
            stage.options.max_num_seqs * stage.options.data_parallel_size for stage in self._deployment.stages
        )

    @property
    def replicas(self) -> Sequence[Replica]:
        """Under a launcher there is one, and to replace it is the launcher's job."""
        if isinstance(self.host, DataParallelRouter):
            return self.host.replicas
        running = [status.state == "running" for status in self.host.statuses.values()]
        return [Replica(0, self.host, "ready" if running and all(running) else "loading")]

    async def accept(self, request: Request) -> AsyncGenerator[Event, None]:
        """`astream`, but bad input is refused here, before a reply has begun."""
        return self._events(await asyncio.to_thread(self._prepare, request))
