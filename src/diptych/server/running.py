"""Runs a generation request of any route, from its body to the end of its reply."""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from diptych.engine.core import EngineCore
from diptych.errors import CheckpointError, DiptychError, InputError, UnavailableError
from diptych.request import Request as EngineRequest
from diptych.request import Tag, fields_tagged
from diptych.result import Event, Preview, Progress, Result
from diptych.server.admission.fair_queue import MAX_PRIORITY
from diptych.server.admission.guard import RequestContext
from diptych.server.metrics import Metrics
from diptych.server.parsing.bodies import read_body
from diptych.server.parsing.request_parser import ParsedRequest, parse_request
from diptych.server.replies.errors import BusyError, HttpError, json_response
from diptych.server.replies.reply import Json, Reply, provenance_json
from diptych.server.state import ServerState

_KEEP_ALIVE_SECONDS = 10
_LARGE_BODY_BYTES = 2**20
_LARGE_CLAIM_BYTES = 2**26
_WITHOUT_INPUTS = dict.fromkeys(fields_tagged(Tag.INPUT, Tag.PRECOMPUTED))  # a reply needs none of them

Value = TypeVar("Value")


async def run(http: Request, route: str, reply_class: type[Reply], state: ServerState, metrics: Metrics) -> Response:
    """Parse a request, run it within its deadline, and return its reply or a stream of server-sent events."""
    context = http.state.context
    core = state.require_ready()
    tokenizer = core.family.ar_tokenizer(core.model)
    parsed = await _in_turn(_parse(http, route, state), len(context.body) > _LARGE_BODY_BYTES, state)
    has_large_inputs = state.memory.claimed_by(context) > _LARGE_CLAIM_BYTES
    if parsed.options.dry_run:
        async with _blaming_loras(parsed, state):
            _, describe = await _in_turn(asyncio.to_thread(core.prepare, parsed.request), has_large_inputs, state)
        provenance = state.redactor.provenance(describe(), state.name, list(parsed.loras))
        return json_response({"provenance": await asyncio.to_thread(provenance_json, provenance)})
    if state.settings.is_shared:
        parsed = _with_turn(parsed, context, state, core)
    # Bad input fails here, before the reply begins.
    opening = core.open_async_stream(_with_own_cache(parsed, context), streamed=bool(parsed.options.stream))
    async with _blaming_loras(parsed, state):
        accepted = await _in_turn(opening, has_large_inputs, state)
    parsed = dataclasses.replace(parsed, request=parsed.request.model_copy(update=_WITHOUT_INPUTS))
    deadline = Deadline(context.arrived, parsed.options.timeout, state)
    await state.sleep.wake_if_idle(core)  # only now, so that bad input wakes nothing

    async def events() -> AsyncGenerator[Event, None]:
        async with contextlib.aclosing(accepted), _blaming_loras(parsed, state):
            event = None
            while not isinstance(event, Result):
                try:
                    event = await _next_event(accepted, deadline.time)
                except TimeoutError:
                    raise deadline.error() from None
                except DiptychError as error:
                    if core.executor.fatal_error is None:
                        raise
                    raise UnavailableError(f"The server is stopping. {error}") from None
                if isinstance(event, Progress) or parsed.request.output == "text":
                    deadline.note_progress()
                if isinstance(event, Result):
                    state.queue.end_turn(context, has_run=True)
                    metrics.count_result(event, context.tenant)
                    event = state.redactor.result(event, state.name, list(parsed.loras))
                yield event

    reply = reply_class(parsed, context.id, state.store, context.tenant, _base_url(http, state), tokenizer)
    if parsed.options.stream:
        return EventStream(events(), reply, context, state)
    (result,) = [event async for event in events() if isinstance(event, Result)]
    return await asyncio.to_thread(reply.response, result)


def _with_turn(parsed: ParsedRequest, context: RequestContext, state: ServerState, core: EngineCore) -> ParsedRequest:
    """Return the request with the priority that its tenant may have, refined by its turn among the tenants."""
    request, warnings = parsed.request, parsed.warnings
    usual = max(
        (defaults["priority"] for defaults in core.deployment.sampling.values() if "priority" in defaults), default=0
    )
    asked = request.priority if "priority" in request.model_fields_set else usual
    most_urgent = -MAX_PRIORITY if context.tenant in state.settings.priority_keys else usual
    allowed = min(max(asked, most_urgent), MAX_PRIORITY)
    if allowed != asked:
        reason = f"this API key may use {most_urgent} to {MAX_PRIORITY}; see the server's --priority-keys"
        warnings = [*warnings, f"priority is {asked}, and counts as {allowed}: {reason}."]
    priority = state.queue.take_turn(context, context.tenant, allowed, is_image=request.output == "image")
    return dataclasses.replace(parsed, request=request.model_copy(update={"priority": priority}), warnings=warnings)


def _with_own_cache(parsed: ParsedRequest, context: RequestContext) -> EngineRequest:
    """Return the request with a salt that stands for its tenant and its own salt. No other tenant can arrive at it."""
    owner = json.dumps([context.tenant, parsed.request.cache_salt])
    return parsed.request.model_copy(update={"cache_salt": hashlib.sha256(owner.encode()).hexdigest()})


@contextlib.asynccontextmanager
async def _blaming_loras(parsed: ParsedRequest, state: ServerState) -> AsyncIterator[None]:
    """Turn the error of a served LoRA's file into an error of the server."""
    try:
        yield
    except (InputError, CheckpointError) as error:
        raise await asyncio.to_thread(state.adapters.blame, error, parsed.loras) from error.__cause__


async def _next_event(events: AsyncGenerator[Event, None], deadline: float) -> Event:
    """Return the next event, or raise `TimeoutError` at the deadline.

    Python 3.11's `asyncio.wait_for` would lose a cancellation that coincides with an event, and so a disconnect.
    """
    async with asyncio.timeout(deadline - time.monotonic()):
        await asyncio.sleep(0)  # so that the deadline also holds while events are queued
        return await anext(events)


async def _parse(http: Request, route: str, state: ServerState) -> ParsedRequest:
    context = http.state.context
    body = await read_body(context.take_body(), http.scope, state.settings)
    claim = functools.partial(state.memory.claim, context, tenant=context.tenant)
    return await asyncio.to_thread(parse_request, body, route, state, claim)


async def _in_turn(work: Coroutine[Any, Any, Value], is_large: bool, state: ServerState) -> Value:
    """Do work that runs in threads. If it is large, few others do such work meanwhile.

    A thread cannot be cancelled, so a cancelled request keeps its turn and its memory until the work has ended.
    """
    with contextlib.closing(work):  # it may never start
        async with state.large_requests if is_large else contextlib.nullcontext():
            task = asyncio.create_task(work)
            try:
                return await asyncio.shield(task)
            finally:
                await asyncio.gather(task, return_exceptions=True)


def _base_url(http: Request, state: ServerState) -> str:
    """Return the server's URL as the client knows it. A forged header affects only its sender's reply."""
    if state.settings.public_url:
        return state.settings.public_url

    def header(name: str, pattern: str) -> str | None:
        value = http.headers.get(name, "").partition(",")[0].strip()  # the first proxy's entry
        return value if re.fullmatch(pattern, value, re.ASCII) else None

    scheme = header("x-forwarded-proto", "https?") or http.url.scheme
    host = header("x-forwarded-host", r"[\w.:\[\]-]+") or http.url.netloc
    prefix = state.settings.root_path or header("x-forwarded-prefix", r"/[\w./~-]*") or ""
    return f"{scheme}://{host}{prefix.rstrip('/')}"


class Deadline:
    """The earlier of the client's `timeout` and the server's `--request-timeout`, counted from a request's arrival."""

    def __init__(self, arrived: float, timeout: float | None, state: ServerState) -> None:
        self._seconds = min(state.settings.request_timeout, timeout or float("inf"))
        self._status = 408 if self._seconds == timeout else 504  # the client's deadline, or the server's
        self.time = arrived + self._seconds
        self._is_behind_others = state.in_flight > 1
        self._first_progress = self.time

    def note_progress(self) -> None:
        """Record that the request has had a turn: a denoising step, or a token of its answer."""
        self._first_progress = min(self._first_progress, time.monotonic())

    def error(self) -> HttpError:
        """Return the error for a request that is not done in time. If it mostly waited, the server is at fault."""
        late = f"not done within {self._seconds:g} s"
        seconds_running = self.time - self._first_progress
        if self._is_behind_others and seconds_running < self._seconds / 2:
            message = f"The request was {late}, because the server is busy: it waited for others. Try again later."
            return BusyError(self._status, "deadline_exceeded", message)
        return HttpError(self._status, "deadline_exceeded", f"The request was {late}. Ask for fewer steps or images.")


class EventStream(Response):
    """A reply of server-sent events. However it ends, it closes the engine's events, which cancels the request."""

    def __init__(
        self, events: AsyncGenerator[Event, None], reply: Reply, context: RequestContext, state: ServerState
    ) -> None:
        self._events, self._reply, self._context, self._state = events, reply, context, state
        self.background, self.media_type = None, "text/event-stream"
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.Lock()  # a large event is sent in pieces, and nothing may come between them

        async def write(text: str, more: bool = True) -> None:
            async with writing:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def keep_alive() -> None:
            with contextlib.suppress(TimeoutError):  # the next event finds out too that the client does not read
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
            await write(
                self._format_chunk({"type": "error", "object": "error"} | failure.body(self._state.redactor.text))
            )
        finally:
            keep_alive_task.cancel()
            await self._events.aclose()
        await write("data: [DONE]\n\n", more=False)

    def _format_event(self, event: Event) -> str:
        return "".join(map(self._format_chunk, self._reply.chunks(event)))

    def _format_chunk(self, chunk: Json) -> str:
        name = f"event: {chunk['type']}\n" if self._reply.HAS_EVENT_NAMES else ""
        return f"{name}data: {json.dumps(chunk)}\n\n"
