"""`Engine`: what callers see."""

import asyncio
import contextlib
import functools
import logging
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self, overload

from diptych.config import resolve, with_defaults
from diptych.config.torchrun import find_launch
from diptych.engine.executor.remote import Remote, start_remote
from diptych.engine.executor.uniproc import Executor, UniProcExecutor
from diptych.engine.planning.hardware import on_device
from diptych.engine.planning.placement import announce, arrange, check_devices, count_ranks
from diptych.engine.startup import Loaded, start
from diptych.engine.step_loop import Submission
from diptych.engine.stream import Stream
from diptych.errors import DiptychError, InputError, explained
from diptych.parallel.world import World
from diptych.request import Request
from diptych.result import Event, Result
from diptych.runtime.model import Model, Program

log = logging.getLogger("diptych")


class Engine:
    """One model, on one device or several. Any number of threads and tasks may send it requests at once.

    `model` is a folder, a hub id, or None for the built-in demonstration model;
    `options` are the fields of `diptych.config.options.Options`.
    """

    _deployment = resolve({})

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._open(model, options)
        self._wait_until_started()

    def _open(
        self, name: str | os.PathLike[str] | None, given: dict[str, Any], supervised: bool = False, warm_up: float = 0
    ) -> None:
        """`warm_up` is in seconds."""
        with explained("loading the model"):
            self._deployment, checkpoint, build, model, placed = arrange(name, given)
            check_devices(placed)
            announce(placed, model)
            options, device = placed[0].options, placed[0].devices[0][0]
            if supervised or count_ranks(placed) > 1 or options.distributed_executor_backend == "ray":
                trial = (self._complete(_trial(self._paints), model), warm_up) if warm_up else None
                self._run_on(start_remote(checkpoint, model, placed, supervised, trial))
            else:
                if find_launch() and options.gpus is None:
                    log.warning("Without a layout this process has an engine of its own; pass gpus to share one.")
                named = self._deployment.stages[-1].devices is not None
                self._run_on(start(checkpoint, build, on_device(options, device) if named else options, World()))

    @property
    def _paints(self) -> bool:
        return self._deployment.stages[-1].phase != "ar"

    def _complete(self, request: Request, model: Model) -> Request:
        if request.output == "image" and not self._paints:
            raise InputError("This engine runs only the AR stage, so it cannot paint; ask for output='text'.")
        capabilities = model.capabilities
        unused = {"max_new_tokens"} - capabilities.request_fields  # stage files give one even where it has no meaning
        return with_defaults(request, self._deployment, capabilities.has_ar_phase, unused)

    def _run_on(self, loaded: Loaded | Remote) -> Self:
        self._loaded: Loaded | Remote | None = loaded
        self._worker: Executor = loaded.host if isinstance(loaded, Remote) else UniProcExecutor(loaded.loop)
        weakref.finalize(self, self._worker.stop)
        return self

    def _wait_until_started(self) -> None:
        if isinstance(remote := self._loaded, Remote):
            with contextlib.ExitStack() as on_failure:
                on_failure.push(self)
                remote.host.wait_until_started()
                on_failure.pop_all()

    @overload
    def generate(self, requests: Request) -> Result: ...
    @overload
    def generate(self, requests: Iterable[Request]) -> list[Result]: ...
    def generate(self, requests: Request | Iterable[Request]) -> Result | list[Result]:
        """Run one request, or several concurrently, with results in order.

        All are checked before any starts. If one then fails, the others are cancelled.
        """
        programs = [self._prepare(request) for request in _as_list(requests)]
        ended: queue.SimpleQueue[tuple[int, Result | DiptychError]] = queue.SimpleQueue()

        def send(number: int, event: Event | DiptychError) -> None:
            if isinstance(event, Result | DiptychError):
                ended.put((number, event))

        finished: dict[int, Result] = {}
        with contextlib.ExitStack() as stack:
            for number, program in enumerate(programs):
                submission = Submission(program, functools.partial(send, number))
                stack.callback(self._worker.cancel, submission)
                self._worker.submit(submission)
            while len(finished) < len(programs):
                number, outcome = ended.get()
                if isinstance(outcome, DiptychError):
                    raise outcome
                finished[number] = outcome
        results = [finished[number] for number in sorted(finished)]
        return results[0] if isinstance(requests, Request) else results

    def stream(self, request: Request) -> Stream:
        """Start a request. Iterate for `TextDelta`, `Progress` and, last, `Result`; close to cancel."""
        return Stream(self._prepare(request), self._worker, self)

    @overload
    async def agenerate(self, requests: Request) -> Result: ...
    @overload
    async def agenerate(self, requests: Iterable[Request]) -> list[Result]: ...
    async def agenerate(self, requests: Request | Iterable[Request]) -> Result | list[Result]:
        """`generate` for asyncio. Cancelling the task cancels the requests."""
        programs = [await asyncio.to_thread(self._prepare, request) for request in _as_list(requests)]

        async def finish(program: Program | bytes) -> list[Result]:
            async with contextlib.aclosing(self._events(program)) as events:
                return [event async for event in events if isinstance(event, Result)]

        tasks = [asyncio.create_task(finish(program)) for program in programs]
        try:
            results = [result for (result,) in await asyncio.gather(*tasks)]
        finally:
            for task in tasks:
                task.cancel()
        return results[0] if isinstance(requests, Request) else results

    async def astream(self, request: Request) -> AsyncGenerator[Event, None]:
        """`stream` for asyncio. The request starts at the first iteration; `aclose` cancels it."""
        async with contextlib.aclosing(self._events(await asyncio.to_thread(self._prepare, request))) as events:
            async for event in events:
                yield event

    def close(self) -> None:
        """Fail any unfinished requests and free the device's memory. Closing twice is harmless."""
        self._worker.close()
        loaded, self._loaded = self._loaded, None
        if isinstance(loaded, Loaded):
            loaded.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind not in (None, SystemExit) and isinstance(self._loaded, Remote):
            self._loaded.host.abandon()  # under a launcher, `close` alone would wait for the other processes
        self.close()

    def _prepare(self, request: Request) -> Program | bytes:
        if not isinstance(request, Request):
            raise InputError(f"Expected a Request, such as Request(prompt='a red fox'), not {type(request).__name__}.")
        if self._loaded is None:
            raise DiptychError("The engine is closed; create a new one.")
        with explained("preparing the request"):
            return self._loaded.prepare(self._complete(request, self._loaded.model))

    async def _events(self, program: Program | bytes) -> AsyncGenerator[Event, None]:
        events: asyncio.Queue[Event | DiptychError] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def send(event: Event | DiptychError) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's event loop has been closed
                event_loop.call_soon_threadsafe(events.put_nowait, event)

        submission = Submission(program, send)
        self._worker.submit(submission)
        try:
            event = None
            while not isinstance(event, Result):
                if isinstance(event := await events.get(), DiptychError):
                    raise event
                yield event
        finally:
            self._worker.cancel(submission)


def _trial(paints: bool) -> Request:
    """Long enough for the kernels of both phases, at the usual size."""
    picture: dict[str, Any] = {"num_inference_steps": 2, "aspect_ratio": "1:1"} if paints else {"output": "text"}
    return Request(prompt="a red circle", max_new_tokens=8, seed=0, **picture)


def _as_list(requests: Request | Iterable[Request]) -> list[Any]:
    several = isinstance(requests, Iterable) and not isinstance(requests, Request | str | dict)
    return list(requests) if several else [requests]
