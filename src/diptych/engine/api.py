"""`Engine`, the class through which Python programs run a model."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self, overload

from diptych.engine.core import EngineCore, with_index
from diptych.engine.sleep import Sleep, WakeUp
from diptych.engine.stream import Describe, Stream, stream_async
from diptych.engine.weight_update import WeightSource
from diptych.errors import DiptychError
from diptych.request import Request
from diptych.result import Event, Result


class Engine:
    """Runs one model, on one device or several. Any number of threads and tasks may send it requests at once.

    `model` is a folder, a hub id, or None for the built-in demonstration model. `options` are the fields of
    `diptych.config.options.Options`. The constructor returns once the weights are loaded.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._core = EngineCore.open(model, options)
        self._core.wait_until_started()

    @overload
    def generate(self, requests: Request) -> Result: ...
    @overload
    def generate(self, requests: Iterable[Request]) -> list[Result]: ...
    def generate(self, requests: Request | Iterable[Request]) -> Result | list[Result]:
        """Run one request, or several concurrently, and return the results in order.

        All are validated before any starts. If one then fails, the others are cancelled. An error gives its index.
        """
        return self._core.generate(requests)

    def stream(self, request: Request) -> Stream:
        """Start a request. Iterate for `TextDelta`, `Progress`, `Preview` and, last, `Result`; close to cancel."""
        return self._core.stream(request)

    @overload
    async def agenerate(self, requests: Request) -> Result: ...
    @overload
    async def agenerate(self, requests: Iterable[Request]) -> list[Result]: ...
    async def agenerate(self, requests: Request | Iterable[Request]) -> Result | list[Result]:
        """Run requests as `generate` does, from asyncio. Cancelling the task cancels the requests."""

        async def run(index: int, program: Any, describe: Describe) -> Result:
            try:
                async with contextlib.aclosing(stream_async(program, describe, self._core.executor)) as events:
                    (result,) = [event async for event in events if isinstance(event, Result)]
            except DiptychError as error:
                raise with_index(error, index, requests) from error.__cause__
            return result

        prepared = await asyncio.to_thread(self._core.prepare_all, requests)
        tasks = [asyncio.create_task(run(index, *each)) for index, each in enumerate(prepared)]
        try:
            results = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return results[0] if isinstance(requests, Request) else results

    async def astream(self, request: Request) -> AsyncGenerator[Event, None]:
        """Yield a request's events as `stream` does, from asyncio. It starts at the first one; `aclose` cancels it."""
        async with contextlib.aclosing(await self._core.open_async_stream(request)) as events:
            async for event in events:
                yield event

    def sleep(self, level: int = 1) -> None:
        """Finish the requests so far, and free the device's memory. Requests then fail, until `wake_up`.

        Level 1 keeps the weights in host memory. Level 2 drops them, and waking reads their files again.
        """
        self._core.command(Sleep(level)).result()

    def wake_up(self) -> None:
        """Take the device's memory back. If too little is free, this raises `OutOfMemoryError` and stays asleep."""
        self._core.command(WakeUp()).result()

    def is_sleeping(self) -> bool:
        """Return whether `sleep` has freed the device's memory."""
        return self._core.sleep_level > 0

    def update_weights(self, source: WeightSource) -> int:
        """Finish the requests so far, replace some or all weights, and return the new `Result.weight_version`.

        `source` is a file, a folder, or the checkpoint's names with whole tensors on any device. They are sharded and
        quantized as in loading, and may be changed once this returns. If it raises, the weights are as before.
        """
        return self._core.update_weights(source)

    def close(self) -> None:
        """Fail any unfinished requests and free the device's memory. Closing twice is harmless."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._core.__exit__(kind, *exception)


def core_of(engine: Engine | EngineCore) -> EngineCore:
    """Return the core that an engine wraps, or a core itself. This is for Diptych's own packages, not public API."""
    return engine._core if isinstance(engine, Engine) else engine
