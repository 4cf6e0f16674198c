"""What every request passes through: an id, the key, the queue, the body's limit, its client's leaving, the log."""

import asyncio
import contextlib
import logging
import re
import secrets
import time
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diptych.errors import explain
from diptych.server.errors import HttpError
from diptych.server.metrics import Metrics
from diptych.server.state import State

log = logging.getLogger("diptych")

_CLIENT_LEFT = 499  # in logs and metrics
_SILENT_SECONDS = 20  # that an upload may pause
_LAST_WORDS_SECONDS = 10  # after the deadline, for a client to read of it


@dataclass
class Exchange:
    """A route finds it in `request.state.exchange`."""

    id: str
    arrived: float = field(default_factory=time.monotonic)
    status: int = 0  # of the outcome, which in a stream comes after the HTTP status
    error: str = ""
    begun: bool = False  # the reply
    ended: bool = False

    def fail(self, error: HttpError) -> HttpError:
        self.status, self.error = error.status, str(error)
        return error


class Guard:
    def __init__(self, app: ASGIApp, state: State, metrics: Metrics) -> None:
        self._app, self._state, self._metrics = app, state, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        theirs = headers.get("x-request-id", "")
        exchange = Exchange(theirs if re.fullmatch(r"[\w.:-]{1,128}", theirs, re.ASCII) else secrets.token_hex(12))
        scope["state"] = {"exchange": exchange}

        async def reply(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status, exchange.begun = message["status"], True
                MutableHeaders(scope=message).update({"X-Request-Id": exchange.id, "X-Content-Type-Options": "nosniff"})
            await send(message)
            exchange.ended = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            self._check_sender(scope, headers)
            if scope["method"] == "POST" and scope["path"].startswith("/v1/"):
                await self._work(scope, headers, receive, reply)
            else:
                await self._app(scope, receive, reply)
        except ClientDisconnect:
            exchange.status = exchange.status if exchange.ended else _CLIENT_LEFT
        except Exception as failure:
            error = exchange.fail(HttpError.of(explain(failure, "serving the request")))
            if error.status == 500:
                log.exception("Request %s failed.", exchange.id)
            if not exchange.begun:
                await error.response()(scope, receive, reply)
        if scope["method"] == "POST":
            self._record(scope, exchange)
        return None

    def _check_sender(self, scope: Scope, headers: Headers) -> None:
        key = self._state.settings.api_key
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if key and scope["path"].startswith("/v1/"):  # noqa: SIM102
            if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode("latin-1"), key.encode()):
                raise HttpError(401, "invalid_api_key", "Send this server's key as 'Authorization: Bearer KEY'.")
        if scope["method"] == "POST" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise HttpError(403, "cross_site", "Pages of other sites cannot use this server; open its own at /.")

    async def _work(self, scope: Scope, headers: Headers, receive: Receive, reply: Send) -> None:
        state = self._state
        state.ready()
        self._check_length(int(headers.get("content-length", 0)))
        if state.in_flight >= state.capacity:
            message = f"The server has {state.in_flight} requests, which is all that it takes. Try again shortly."
            raise HttpError(429, "queue_full", message)
        state.in_flight += 1
        try:
            async with asyncio.timeout(state.settings.request_timeout + _LAST_WORDS_SECONDS):
                await self._until_client_leaves(scope, await self._read_body(scope, receive), receive, reply)
        except TimeoutError:
            raise HttpError(408, "timeout", "The client stopped sending or reading.") from None
        finally:
            state.in_flight -= 1

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        body = bytearray()
        async with contextlib.aclosing(Request(scope, receive).stream()) as chunks:
            while chunk := await asyncio.wait_for(anext(chunks), _SILENT_SECONDS):
                body += chunk
                self._check_length(len(body))
        return bytes(body)

    def _check_length(self, length: int) -> None:
        if length > (most := self._state.settings.max_body_bytes):
            raise HttpError(413, "too_large", f"The request is larger than the limit of {most:,} bytes.")

    async def _until_client_leaves(self, scope: Scope, body: bytes, receive: Receive, reply: Send) -> None:
        unread = asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, unread.get, reply))
        leaving = asyncio.ensure_future(receive())  # after the body, nothing else can come
        try:
            await asyncio.wait([route, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            route.cancel()
            await asyncio.wait([route])
        if route.cancelled():
            raise ClientDisconnect
        route.result()

    def _record(self, scope: Scope, exchange: Exchange) -> None:
        path, seconds = scope["path"], time.monotonic() - exchange.arrived
        self._metrics.count_request(path, exchange.status, seconds)
        facts = {"request_id": exchange.id, "path": path, "status": exchange.status, "seconds": round(seconds, 3)}
        line = f"{exchange.id} POST {path} {exchange.status} in {seconds:.2f} s. {exchange.error}".strip()
        log.info("%s", repr(line)[1:-1], extra={"facts": facts})  # a client's line break stays in its line
