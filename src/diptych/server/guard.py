"""The middleware that every request passes through."""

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
from diptych.server.state import ServerState

log = logging.getLogger("diptych")

_CLIENT_DISCONNECTED = 499  # the status in logs and metrics, as in nginx
_UPLOAD_PAUSE_SECONDS = 20  # the longest silence within an upload
_DEADLINE_GRACE_SECONDS = 10  # after the deadline, for the client to read the error


@dataclass
class RequestContext:
    """What the middleware records about a request. A route finds it in `request.state.context`."""

    id: str
    arrived: float = field(default_factory=time.monotonic)
    status: int = 0  # of the outcome; a stream can fail after it has sent 200
    error: str = ""
    reply_started: bool = False
    reply_finished: bool = False

    def fail(self, error: HttpError) -> HttpError:
        """Record an error as the outcome, and return it."""
        self.status, self.error = error.status, str(error)
        return error


class Guard:
    """Assigns a request id, checks the API key, limits the queue and the body, cancels on disconnect, and logs."""

    def __init__(self, app: ASGIApp, state: ServerState, metrics: Metrics) -> None:
        self._app, self._state, self._metrics = app, state, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        client_id = headers.get("x-request-id", "")
        is_usable = re.fullmatch(r"[\w.:-]{1,128}", client_id, re.ASCII)
        context = RequestContext(client_id if is_usable else secrets.token_hex(12))
        scope["state"] = {"context": context}

        async def reply(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status, context.reply_started = message["status"], True
                MutableHeaders(scope=message).update({"X-Request-Id": context.id, "X-Content-Type-Options": "nosniff"})
            await send(message)
            context.reply_finished = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            self._check_sender(scope, headers)
            if scope["method"] == "POST" and scope["path"].startswith("/v1/"):
                await self._serve_generation(scope, headers, receive, reply)
            else:
                await self._app(scope, receive, reply)
        except ClientDisconnect:
            if not context.reply_finished:
                context.status = _CLIENT_DISCONNECTED
        except Exception as failure:
            error = context.fail(HttpError.of(explain(failure, "serving the request")))
            if error.status == 500:
                log.exception("Request %s failed.", context.id)
            if not context.reply_started:
                await error.response()(scope, receive, reply)
        if scope["method"] == "POST":
            self._record(scope, context)
        return None

    def _check_sender(self, scope: Scope, headers: Headers) -> None:
        """Refuse a request without the API key, or one that another site's page made a browser send."""
        key = self._state.settings.api_key
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if key and scope["path"].startswith("/v1/"):  # noqa: SIM102
            if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode("latin-1"), key.encode()):
                raise HttpError(401, "invalid_api_key", "Send this server's key as 'Authorization: Bearer KEY'.")
        if scope["method"] == "POST" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise HttpError(403, "cross_site", "Pages of other sites cannot use this server; open its own at /.")

    async def _serve_generation(self, scope: Scope, headers: Headers, receive: Receive, reply: Send) -> None:
        """Run a request that uses the engine, counting it against the queue's capacity."""
        state = self._state
        state.require_ready()
        self._check_length(int(headers.get("content-length", 0)))
        if state.in_flight >= state.capacity:
            message = f"The server has {state.in_flight} requests in flight, which is its limit. Try again shortly."
            raise HttpError(429, "queue_full", message)
        state.in_flight += 1
        try:
            async with asyncio.timeout(state.settings.request_timeout + _DEADLINE_GRACE_SECONDS):
                await self._run_until_disconnect(scope, await self._read_body(scope, receive), receive, reply)
        except TimeoutError:
            raise HttpError(408, "timeout", "The client stopped sending or reading.") from None
        finally:
            state.in_flight -= 1

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        body = bytearray()
        async with contextlib.aclosing(Request(scope, receive).stream()) as chunks:
            while chunk := await asyncio.wait_for(anext(chunks), _UPLOAD_PAUSE_SECONDS):
                body += chunk
                self._check_length(len(body))
        return bytes(body)

    def _check_length(self, length: int) -> None:
        limit = self._state.settings.max_body_bytes
        if length > limit:
            raise HttpError(413, "too_large", f"The request is larger than the limit of {limit:,} bytes.")

    async def _run_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, reply: Send) -> None:
        """Run the route, and cancel it if the client disconnects first."""
        unread = asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, unread.get, reply))
        disconnect = asyncio.ensure_future(receive())  # after the body, the only message is a disconnect
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            route.cancel()
            await asyncio.wait([route])
        if route.cancelled():
            raise ClientDisconnect
        route.result()

    def _record(self, scope: Scope, context: RequestContext) -> None:
        """Count a finished request in the metrics, and log it."""
        path, seconds = scope["path"], time.monotonic() - context.arrived
        self._metrics.count_request(path, context.status, seconds)
        facts = {"request_id": context.id, "path": path, "status": context.status, "seconds": round(seconds, 3)}
        line = f"{context.id} POST {path} {context.status} in {seconds:.2f} s. {context.error}".strip()
        log.info("%s", repr(line)[1:-1], extra={"facts": facts})  # escaped, so a client cannot forge a log line
