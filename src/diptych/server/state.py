"""The state that the routes of one server share."""

import asyncio
import os
import reprlib
import time
from collections.abc import Sequence

from diptych.engine.core import EngineCore
from diptych.engine.executor.data_parallel import DataParallelRouter, Replica
from diptych.engine.step_loop import ASLEEP
from diptych.errors import UnavailableError
from diptych.loader.checkpoint import BUILT_IN
from diptych.server.adapters import Adapters
from diptych.server.admission.budgets import MemoryBudget, Uploads
from diptych.server.admission.fair_queue import FairQueue
from diptych.server.replies.errors import HttpError
from diptych.server.replies.image_store import ImageStore
from diptych.server.replies.redaction import Redactor, base_name, spellings
from diptych.server.settings import Settings
from diptych.server.sleep import SleepControl

_LARGE_REQUESTS_AT_ONCE = 2


class ServerState:
    """A server's settings, its engine, and what it counts to keep its load bounded."""

    def __init__(self, settings: Settings, model: str | None) -> None:
        self.settings = settings
        model = model or BUILT_IN
        is_folder = model != BUILT_IN and os.path.isdir(os.path.expanduser(model))
        own_name = base_name(model) if is_folder else model
        while own_name in settings.loras:
            own_name += "-base"
        self.names = settings.served_names or (own_name,)
        self.name = self.names[0]
        self.adapters = Adapters(settings.loras, settings.lora_dir, reserved=self.names)
        self._model_paths = spellings(model) if is_folder else set()

        self.redactor = Redactor()
        if is_folder:
            self.redactor.add(model, self.name)
        for name, source in settings.loras.items():
            self.redactor.add(source, name)
        self.redactor.add_files_in(settings.lora_dir)
        self.core: EngineCore | None = None  # None until the model's files have been found
        self.started = int(time.time())
        self.admin_paths: set[str] = set()  # empty without an admin key
        self.sleep = SleepControl()
        self.draining = False
        self.queue = FairQueue()
        self.last_active = 0.0  # when the last request ended

        upload_bytes = settings.request_memory_bytes // 4
        self.uploads = Uploads(settings.max_body_bytes, settings.max_connections // 2, upload_bytes)
        self.memory = MemoryBudget(settings.request_memory_bytes - upload_bytes, settings.is_shared)
        self.large_requests = asyncio.Semaphore(_LARGE_REQUESTS_AT_ONCE)  # held while one is parsed or decoded
        self.store = ImageStore(settings.image_store_bytes, settings.image_store_seconds)

    @property
    def replicas(self) -> Sequence[Replica]:
        """The engine's replicas. Under torchrun there is one, and restarting it is torchrun's job."""
        if self.core is None:
            return ()
        if isinstance(executor := self.core.executor, DataParallelRouter):
            return executor.replicas
        states = {status.state for status in executor.statuses.values()}
        return [Replica(0, executor, "ready" if states == {"running"} else "loading")]

    @property
    def status(self) -> str:
        """The status that /health reports. It is "degraded" while only some replicas are ready."""
        if self.draining:
            return "draining"
        states = [replica.state for replica in self.replicas] or ["loading"]
        if "ready" not in states:
            return states[0]
        if self.core is not None and self.core.sleep_level and not self.sleep.is_idle:
            return "sleeping"
        return "ready" if len(set(states)) == 1 else "degraded"

    @property
    def accepts_requests(self) -> bool:
        return self.status in ("ready", "degraded")

    @property
    def in_flight(self) -> int:
        """The number of requests whose body has arrived, running or queued."""
        return self.queue.in_flight.total()

    @property
    def capacity(self) -> int:
        """The number of requests in flight at which the queue is full."""
        return (self.core.max_concurrency if self.core else 0) + self.settings.max_queue

    def public_name(self, asked: str) -> str | None:
        """Return the served name or the LoRA's name that a client means, or None. The model's path means the model."""
        if asked in self.names or self.adapters.find(asked):
            return asked
        return self.name if os.path.normpath(asked) in self._model_paths else None

    def model_not_found(self, asked: str, status: int) -> HttpError:
        names = ", ".join(map(repr, (*self.names, *self.adapters.names())))
        return HttpError(status, "model_not_found", f"This server has the model {names}, not {reprlib.repr(asked)}.")

    def unused_engine(self) -> EngineCore | None:
        """Return the engine if it is ready and has no request."""
        return self.core if self.accepts_requests and not self.in_flight else None

    def require_ready(self, may_sleep: bool = False) -> EngineCore:
        """Return the engine, or raise `UnavailableError` if it accepts no requests now."""
        status = self.status
        if status == "sleeping" and not may_sleep:
            raise UnavailableError(ASLEEP)
        if status not in ("ready", "degraded", "sleeping") or self.core is None:
            raise UnavailableError(f"The server is {self.status}. Try again when /health answers 200.")
        return self.core
