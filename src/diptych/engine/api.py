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
from diptych.errors import DiptychError, InputError
from diptych.request import Request
from diptych.result import Event, Result
from diptych.utils.diffusers_names import engine_options_of

One = Request | str | None  # without a request or a prompt, the keyword arguments are the whole request
Several = Iterable[Request | str]

# With several values for these, a user of diffusers means one for each prompt.
_PAIRED_WITH_PROMPTS = ("image", "mask_image", "control_image", "negative_prompt", "generator", "seed")


class Engine:
    """Runs one model, on one device or several. Any number of threads and tasks may send it requests at once.

    `model` is a folder, a hub id, or None for the built-in demonstration model. `options` are the fields of
    `diptych.config.options.Options`. The constructor returns once the weights are loaded.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._core = EngineCore.open(model, engine_options_of(options))
        self._core.wait_until_started()

    @overload
    def generate(self, requests: One = None, **fields: Any) -> Result: ...
    @overload
    def generate(self, requests: Several, **fields: Any) -> list[Result]: ...
    def generate(self, requests: One | Several = None, **fields: Any) -> Result | list[Result]:
        """Run one prompt or `Request`, or several concurrently, and return the results in order.

        `fields` are those of `Request`, and apply to each: `engine.generate("A fox", seed=7)`.
        All are validated before any starts. If one then fails, the others are cancelled. An error gives its index.
        """
        return self._core.generate(_as_requests(requests, fields))

    def stream(self, request: One = None, **fields: Any) -> Stream:
        """Start a request. Iterate for `TextDelta`, `Progress`, `Preview` and, last, `Result`; close to cancel."""
        return self._core.stream(_as_request(request, fields))

    @overload
    async def agenerate(self, requests: One = None, **fields: Any) -> Result: ...
    @overload
    async def agenerate(self, requests: Several, **fields: Any) -> list[Result]: ...
    async def agenerate(self, requests: One | Several = None, **fields: Any) -> Result | list[Result]:
        """Run requests as `generate` does, from asyncio. Cancelling the task cancels the requests."""
        checked = await asyncio.to_thread(_as_requests, requests, fields)

        async def run(index: int, program: Any, describe: Describe) -> Result:
            try:
                async with contextlib.aclosing(stream_async(program, describe, self._core.executor)) as events:
                    (result,) = [event async for event in events if isinstance(event, Result)]
            except DiptychError as error:
                raise with_index(error, index, checked) from error.__cause__
            return result

        prepared = await asyncio.to_thread(self._core.prepare_all, checked)
        tasks = [asyncio.create_task(run(index, *each)) for index, each in enumerate(prepared)]
        try:
            results = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return results[0] if isinstance(checked, Request) else results

    async def astream(self, request: One = None, **fields: Any) -> AsyncGenerator[Event, None]:
        """Yield a request's events as `stream` does, from asyncio. It starts at the first one; `aclose` cancels it."""
        async with contextlib.aclosing(await self._core.open_async_stream(_as_request(request, fields))) as events:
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


def _as_request(given: object, fields: dict[str, Any]) -> Request:
    """Return the request for a prompt, or a copy of a request, with `fields`."""
    if isinstance(given, Request):
        if not fields:
            return given
        own = {name: getattr(given, name) for name in given.model_fields_set}
        return type(given).model_validate(own | fields)
    if given is None:
        return Request(**fields)
    if not isinstance(given, str):
        advice = "; write its items as keyword arguments" if isinstance(given, dict) else ""
        raise InputError(f"Expected one prompt or Request, not {type(given).__name__}{advice}.")
    if "prompt" in fields:
        raise InputError("The prompt is given twice, as the first argument and by name; keep one.")
    return Request(prompt=given, **fields)


def _as_requests(given: One | Several, fields: dict[str, Any]) -> Request | list[Request]:
    """Return the request for the arguments of `generate`, or a list if they name several."""
    if given is None and isinstance(fields.get("prompt"), list | tuple):
        fields = dict(fields)
        given = fields.pop("prompt")
    if not isinstance(given, Iterable) or isinstance(given, Request | str | bytes | dict):
        return _as_request(given, fields)
    items, requests = list(given), []
    for name in _PAIRED_WITH_PROMPTS:
        value = fields.get(name)
        is_batch = getattr(value, "ndim", 0) == 4 and len(fields[name]) > 1
        if len(items) > 1 and (is_batch or isinstance(value, list | tuple)):
            kind = "batch" if is_batch else "list"
            raise InputError(
                f"{name} is a {kind}, but keyword arguments apply to every prompt. To give each its own, write "
                f"[Request(prompt=prompt, {name}=each) for prompt, each in zip(prompts, ...)]."
            )
    for index, item in enumerate(items):
        try:
            requests.append(_as_request(item, fields))
        except InputError as error:
            raise with_index(error, index, requests) from None
    return requests


def core_of(engine: Engine | EngineCore) -> EngineCore:
    """Return the core that an engine wraps, or a core itself. This is for Diptych's own packages, not public API."""
    return engine._core if isinstance(engine, Engine) else engine
