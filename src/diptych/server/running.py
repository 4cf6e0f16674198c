"""One request of any route, from its body to the end of its reply."""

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
from diptych.server.guard import Exchange
from diptych.server.metrics import Metrics
from diptych.server.replies import Json, Reply
from diptych.server.request_parser import read_order
from diptych.server.state import State

_KEEP_ALIVE_SECONDS = 10


async def run(http: Request, route: str, kind: type[Reply], state: State, metrics: Metrics) -> Response:
    exchange, service = http.state.exchange, state.ready()
    order = await asyncio.to_thread(read_order, await read_body(http, state.settings), route, state)
    accepted = await service.accept(order.request)
    seconds = min(state.settings.request_timeout, order.delivery.timeout or float("inf"))

    async def events() -> AsyncGenerator[Event, None]:
        async with contextlib.aclosing(accepted):
            event = None
            while not isinstance(event, Result):
                try:
                    event = await asyncio.wait_for(anext(accepted), exchange.arrived + seconds - time.monotonic())
                except TimeoutError:
                    message = f"The request was not done within {seconds:g} s. Ask for fewer steps or pictures."
                    raise HttpError(
                        408 if seconds == order.delivery.timeout else 504, "deadline_exceeded", message
                    ) from None
                except DiptychError as error:
                    if service.host.fatal_error is None:
                        raise
                    raise UnavailableError(f"The server is stopping. {error}") from None
                if isinstance(event, Result):
                    metrics.count_result(event)
                yield event

    reply = kind(order, exchange.id, state.name)
    if order.delivery.stream:
        return EventStream(events(), reply, exchange)
    (result,) = [event async for event in events() if isinstance(event, Result)]
    return await asyncio.to_thread(reply.whole, result)


class EventStream(Response):
    """However it ends, it closes its events, which cancels the request."""

    def __init__(self, events: AsyncGenerator[Event, None], reply: Reply, exchange: Exchange) -> None:
        self._events, self._reply, self._exchange = events, reply, exchange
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
        ticker = asyncio.create_task(keep_alive())
        try:
            async for event in self._events:
                has_pictures = isinstance(event, Preview | Result)
                await write(await asyncio.to_thread(self._say, event) if has_pictures else self._say(event))
        except DiptychError as error:
            await write(
                self._frame({"type": "error", "object": "error"} | self._exchange.fail(HttpError.of(error)).body)
            )
        finally:
            ticker.cancel()
            await self._events.aclose()
        await write("data: [DONE]\n\n", more=False)

    def _say(self, event: Event) -> str:
        return "".join(map(self._frame, self._reply.chunks(event)))

    def _frame(self, chunk: Json) -> str:
        name = f"event: {chunk['type']}\n" if self._reply.NAMES_EVENTS else ""
        return f"{name}data: {json.dumps(chunk)}\n\n"
