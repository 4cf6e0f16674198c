"""The middleware that every request passes through."""

import asyncio
import logging
import re
import secrets
import time
import traceback
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diptych.errors import explain
from diptych.server.admission import access
from diptych.server.metrics import Metrics
from diptych.server.replies.errors import HttpError
from diptych.server.replies.image_store import FILE_PATH
from diptych.server.state import ServerState

log = logging.getLogger("diptych")

_CLIENT_DISCONNECTED = 499  # the status in logs and metrics, as in nginx
_SEND_BYTES, _SEND_SECONDS = 2**18, 60  # a client must read that much of a reply within that time
_DEADLINE_GRACE_SECONDS = 10  # after the deadline, for the client to read the error


@dataclass(eq=False)
class RequestContext:
    """What the middleware records about a request. A route finds it in `request.state.context`."""

    id: str
    route: str  # the path without --root-path
    tenant: str = ""  # the name of the API key that it has sent
    is_admin: bool = False  # it is for an admin route, and has sent the admin key
    body: bytes = b""  # until the route takes it
    arrived: float = field(default_factory=time.monotonic)
    status: int = 0  # of the outcome; a stream can fail after it has sent 200
    error: str = ""
    reply_started: bool = False
    reply_finished: bool = False

    def take_body(self) -> bytes:
        """Return the body, and forget it, so that it is freed once it has been parsed."""
        body, self.body = self.body, b""
        return body

    def fail(self, error: HttpError) -> HttpError:
        """Record an error as the outcome, and return it."""
        self.status, self.error = error.status, str(error)
        return error


class Guard:
    """Assigns a request id, checks the sender, limits the queue and the body, cancels on disconnect, and logs."""

    def __init__(self, app: ASGIApp, state: ServerState, metrics: Metrics) -> None:
        self._app, self._state, self._metrics = app, state, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with scope["state"]["connection"].in_use():  # uvicorn sends only HTTP: lifespan and WebSockets are off
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, root = Headers(scope=scope), self._state.settings.root_path
        # A proxy may or may not have removed the root path.
        route = scope["path"].removeprefix(root) if f"{scope['path']}/".startswith(f"{root}/") else scope["path"]
        client_id = headers.get("x-request-id", "")
        is_usable = re.fullmatch(r"[\w.:-]{1,128}", client_id, re.ASCII)
        context = RequestContext(client_id if is_usable else secrets.token_hex(12), route)
        scope.update(path=root + route, root_path=root, state={"context": context})

        async def reply(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status, context.reply_started = message["status"], True
                sent = MutableHeaders(scope=message)
                sent.update({"X-Request-Id": context.id, "X-Content-Type-Options": "nosniff"})
                sent.setdefault("Cache-Control", "no-cache")  # or a browser would mix the page's files of two versions
                if self._state.draining:  # so that the client's next request reaches another pod
                    sent["Connection"] = "close"
            await _send_in_pieces(send, message)
            context.reply_finished = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            self._check_sender(scope["method"], headers, context)
            if context.is_admin:  # a full queue must not lock the operator out
                context.body = await self._state.uploads.read(Request(scope, receive), context.tenant)
                await self._app(scope, receive, reply)
            elif scope["method"] == "POST" and route.startswith("/v1/"):
                await self._serve_generation(scope, context, receive, reply)
            else:
                await self._app(scope, receive, reply)
        except ClientDisconnect:
            if not context.reply_finished:
                context.status = _CLIENT_DISCONNECTED
        except Exception as failure:
            error = context.fail(HttpError.of(explain(failure, "serving the request")))
            if error.code == "internal_error":
                log.exception("Request %s failed.", context.id)
            _clear_frames(failure)
            if not context.reply_started:
                # The server's own errors hold no path, unless they quote the client.
                redact = str if isinstance(failure, HttpError) else self._state.redactor.text
                await error.response(redact)(scope, receive, reply)
        context.take_body()
        if scope["method"] == "POST":
            self._record(context)

    def _check_sender(self, method: str, headers: Headers, context: RequestContext) -> None:
        """Refuse a request that may not use the server, and note the API key of one that may."""
        settings, route = self._state.settings, context.route
        access.check_host(headers, settings)
        access.check_origin(method, headers, settings)
        is_stored_image = method == "GET" and FILE_PATH.fullmatch(route)  # an <img> can send no key; its name is one
        if route in self._state.admin_paths:
            access.check_admin_key(headers, settings)
            context.is_admin = True
        elif settings.api_keys and route.startswith("/v1/") and not is_stored_image:
            context.tenant = access.identify_tenant(headers, settings)

    async def _serve_generation(self, scope: Scope, context: RequestContext, receive: Receive, reply: Send) -> None:
        """Read a request that uses the engine, and run it, counting it against the queue's capacity and the memory."""
        state = self._state
        self._check_queue(context.tenant)  # so that a client need not upload what would be refused
        context.body = await state.uploads.read(Request(scope, receive), context.tenant)
        self._check_queue(context.tenant)
        state.queue.in_flight[context.tenant] += 1
        try:
            state.memory.claim(context, 2 * len(context.body), context.tenant)  # parsing copies it once
            async with asyncio.timeout(state.settings.request_timeout + _DEADLINE_GRACE_SECONDS):
                await self._run_until_disconnect(scope, receive, reply)
        except TimeoutError:
            raise HttpError(408, "timeout", "The client stopped reading.") from None
        finally:
            state.memory.release(context)
            state.queue.end_turn(context, has_run=False)
            state.queue.in_flight[context.tenant] -= 1
            state.last_active = time.monotonic()

    def _check_queue(self, tenant: str) -> None:
        self._state.require_ready()
        self._state.queue.check_room(tenant, self._state.capacity)

    async def _run_until_disconnect(self, scope: Scope, receive: Receive, reply: Send) -> None:
        """Run the route, and cancel it if the client disconnects first."""
        route = asyncio.ensure_future(self._app(scope, asyncio.Queue[Message]().get, reply))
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

    def _record(self, context: RequestContext) -> None:
        """Count a finished request in the metrics, and log it."""
        path, seconds = context.route, time.monotonic() - context.arrived
        self._metrics.count_request(path, context.tenant, context.status, seconds)
        facts = {"request_id": context.id, "path": path, "status": context.status, "seconds": round(seconds, 3)}
        sender = f" for {context.tenant}" if context.tenant else ""
        line = f"{context.id} POST {path} {context.status} in {seconds:.2f} s{sender}. {context.error}".strip()
        facts["tenant"] = context.tenant
        log.info("%s", repr(line)[1:-1], extra={"facts": facts})  # escaped, so a client cannot forge a log line


async def _send_in_pieces(send: Send, message: Message) -> None:
    """Send a large body no faster than the client reads, so that its request stays counted while it holds memory."""
    body = message.get("body", b"")
    for start in range(0, max(len(body), 1), _SEND_BYTES):
        piece = message
        if len(body) > _SEND_BYTES:
            more = start + _SEND_BYTES < len(body) or message.get("more_body", False)
            piece = {**message, "body": body[start : start + _SEND_BYTES], "more_body": more}
        async with asyncio.timeout(_SEND_SECONDS):
            await send(piece)


def _clear_frames(error: BaseException | None) -> None:
    """Drop the locals of an error's frames. They hold the request's images, in cycles that are seldom collected."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
