"""Runs a generation request of any route, from its body to the end of its reply."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from diptych.errors import DiptychError, UnavailableError
from diptych.result import Event, Preview, Result
from diptych.server.bodies import read_body
from diptych.server.errors import HttpError
from diptych.server.guard import RequestContext
from diptych.server.metrics import Metrics
from diptych.server.replies import Json, Reply
from diptych.server.request_parser import parse_request
from diptych.server.state import ServerState

_KEEP_ALIVE_SECONDS = 10


async def run(http: Request, route: str, reply_class: type[Reply], state: ServerState, metrics: Metrics) -> Response:
    """Parse a request, run it within its deadline, and return its reply or a stream of server-sent events."""
    context = http.state.context
    service = state.require_ready()
    parsed = await asyncio.to_thread(parse_request, await read_body(http, state.settings), route, state)
    accepted = await service.core.open_async_stream(parsed.request)  # bad input fails before the reply begins
    seconds = min(state.settings.request_timeout, parsed.options.timeout or float("inf"))

    async def events() -> AsyncGenerator[Event, None]:
        async with contextlib.aclosing(accepted):
            event = None
            while not isinstance(event, Result):
                try:
                    event = await asyncio.wait_for(anext(accepted), context.arrived + seconds - time.monotonic())
                except TimeoutError:
                    message = f"The request was not done within {seconds:g} s. Ask for fewer steps or images."
                    status = 408 if seconds == parsed.options.timeout else 504  # the client's deadline, or the server's
                    raise HttpError(status, "deadline_exceeded", message) from None
                except DiptychError as error:
                    if service.executor.fatal_error is None:
                        raise
                    raise UnavailableError(f"The server is stopping. {error}") from None
                if isinstance(event, Result):
                    metrics.count_result(event)
                yield event

    reply = reply_class(parsed, context.id, state.name)
    if parsed.options.stream:
        return EventStream(events(), reply, context)
    (result,) = [event async for event in events() if isinstance(event, Result)]
    return await asyncio.to_thread(reply.response, result)


class EventStream(Response):
    """A reply of server-sent events. However it ends, it closes the engine's events, which cancels the request."""

    def __init__(self, events: AsyncGenerator[Event, None], reply: Reply, context: RequestContext) -> None:
        self._events, self._reply, self._context = events, reply, context
        self.background, self.media_type = None, "text/event-stream"
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                await write(": still here\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        keep_alive_task = asyncio.create_task(keep_alive())
        try:
            async for event in self._events:
                if isinstance(event, Preview | Result):  # encoding its images would block the event loop
                    await write(await asyncio.to_thread(self._format_event, event))
                else:
                    await write(self._format_event(event))
        except DiptychError as error:
            failure = self._context.fail(HttpError.of(error))
            await write(self._format_chunk({"type": "error", "object": "error"} | failure.body))
        finally:
            keep_alive_task.cancel()
            await self._events.aclose()
        await write("data: [DONE]\n\n", more=False)

    def _format_event(self, event: Event) -> str:
        return "".join(map(self._format_chunk, self._reply.chunks(event)))

    def _format_chunk(self, chunk: Json) -> str:
        name = f"event: {chunk['type']}\n" if self._reply.HAS_EVENT_NAMES else ""
        return f"{name}data: {json.dumps(chunk)}\n\n"
