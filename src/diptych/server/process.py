"""A server's life cycle: it listens at once, loads the model in the background, and drains when told to stop."""

import asyncio
import ipaddress
import logging
import socket
import ssl
import threading
import time
from types import FrameType
from typing import Any

import uvicorn

from diptych.engine.core import EngineCore
from diptych.engine.executor.health import DRAINING
from diptych.errors import DiptychError, explain
from diptych.server.admission.budgets import return_large_blocks_at_once
from diptych.server.admission.connections import KEEP_ALIVE_SECONDS, Acceptor, connection_limit
from diptych.server.app import make_app
from diptych.server.settings import Settings
from diptych.server.state import ServerState
from diptych.utils.host_memory import IdleRelease

log = logging.getLogger("diptych")

_LAST_REPLIES_SECONDS = 5


class _Server(uvicorn.Server):
    """A uvicorn server that keeps answering while it drains, and exits if the engine fails for good."""

    def __init__(self, state: ServerState, listener: socket.socket) -> None:
        options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        options |= {"timeout_keep_alive": KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": _LAST_REPLIES_SECONDS}
        options |= {name: value for name, value in state.settings if name.startswith("ssl_") and value}
        super().__init__(uvicorn.Config(make_app(state), **options))
        self._acceptor = Acceptor(self, listener, state.settings.max_connections)
        self._idle_release = IdleRelease()
        self.failure: DiptychError | None = None
        self._state = state
        self._drain_deadline = 0.0

    async def main_loop(self) -> None:
        state, tasks = self._state, [asyncio.create_task(self._acceptor.run())]
        if seconds := state.settings.idle_sleep:
            tasks.append(asyncio.create_task(state.sleep.sleep_when_idle(seconds, state.unused_engine)))
        try:
            await super().main_loop()
        finally:
            for task in tasks:
                task.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to drain. A second signal ends the wait."""
        state = self._state
        self._drain_deadline = 0 if state.draining else time.monotonic() + state.settings.drain_timeout
        if not state.draining:
            log.info("Stopping, once %d requests have finished.", state.in_flight)
        state.draining = True
        DRAINING.set()

    async def on_tick(self, counter: int) -> bool:
        """Return True when the server should exit. It is called ten times a second."""
        state = self._state
        self._idle_release.update(bool(state.in_flight) or time.monotonic() < state.last_active + 1)
        if counter % 10 == 0:
            self._acceptor.close_idle()
            state.store.prune()
        drained = state.draining and (not state.in_flight or time.monotonic() > self._drain_deadline)
        if self.failure or drained:
            if state.core is not None:
                state.core.executor.stop()  # unfinished requests fail with a clear error
            return True
        return await super().on_tick(counter)

    def load(self, model: str | None, options: dict[str, Any], url: str) -> None:
        """Load the model, and then wait until the engine ends. This runs in a thread of its own."""
        state, settings = self._state, self._state.settings
        try:
            warm_up_seconds = settings.warmup_timeout if settings.warmup else 0
            core = EngineCore.open(model, options, supervised=True, warm_up_seconds=warm_up_seconds)
            if core.launch is None:  # under torchrun this process runs the model, which reuses its blocks
                return_large_blocks_at_once()
            stage_options = [dict(stage.options) for stage in core.deployment.stages]
            state.redactor.add_files_in([core.deployment.sampling, stage_options])
            state.adapters.model, state.core = core.model, core
            state.adapters.check_all()
            core.executor.wait_until_started()
            log.info("Ready: %s at %s", state.name, url)
            core.executor.wait_until_ended()
            failure = core.executor.fatal_error
        except Exception as error:
            failure = explain(error, "loading the model")
        self.failure = None if state.draining else failure


def serve(listener: socket.socket, model: str | None, options: dict[str, Any], settings: Settings) -> None:
    """Serve on a listening socket until a signal arrives. Raise if the model cannot be loaded or the engine fails."""
    host, port = listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    url = f"{'https' if settings.ssl_certfile else 'http'}://{address}"
    is_loopback = ipaddress.ip_address(host).is_loopback
    if not is_loopback and not settings.api_keys and settings.ssl_cert_reqs != ssl.CERT_REQUIRED:
        log.warning("Anyone who can reach %s can use this server; set --api-key.", url)
    effective: dict[str, Any] = {"max_connections": connection_limit(settings.max_connections)}
    if not is_loopback and not settings.allowed_hosts:  # a network knows the server by names that it cannot guess
        effective["allowed_hosts"] = ("*",)
    state = ServerState(settings.model_copy(update=effective), model)
    server = _Server(state, listener)
    log.info("Listening on %s", url)
    threading.Thread(target=server.load, args=(model, options, url), name="diptych-load", daemon=True).start()
    try:
        server.run([])  # uvicorn listens on no socket: the acceptor hands it each connection
    finally:
        state.draining = True
        if state.core is not None:
            state.core.close()
    if server.failure is not None:
        raise server.failure
