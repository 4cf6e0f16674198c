"""A server's life: it listens at once, loads behind that, and drains when it is told to stop."""

import ipaddress
import logging
import socket
import threading
import time
from types import FrameType
from typing import Any

import uvicorn

from diptych.engine.executor.health import STOPPING
from diptych.engine.lora_manager import check_lora
from diptych.engine.service import Service
from diptych.errors import DiptychError, explain
from diptych.request import Request
from diptych.server.app import make_app
from diptych.server.settings import Settings
from diptych.server.state import State

log = logging.getLogger("diptych")

_LAST_REPLIES_SECONDS = 5


class _Server(uvicorn.Server):
    def __init__(self, state: State) -> None:
        options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        # Longer than clients keep an idle connection, or they would send on one that is closing.
        options |= {"timeout_keep_alive": 75, "timeout_graceful_shutdown": _LAST_REPLIES_SECONDS}
        super().__init__(uvicorn.Config(make_app(state), **options))
        self.failure: DiptychError | None = None
        self._state, self._last_moment = state, 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal does not wait."""
        state = self._state
        self._last_moment = 0 if state.draining else time.monotonic() + state.settings.drain_timeout
        if not state.draining:
            log.info("Stopping, once %d requests have finished.", state.in_flight)
        state.draining = True
        STOPPING.set()

    async def on_tick(self, counter: int) -> bool:
        state = self._state
        if self.failure or (state.draining and (not state.in_flight or time.monotonic() > self._last_moment)):
            if state.service is not None:
                state.service.host.stop()  # what is left fails with a clear error
            return True
        return await super().on_tick(counter)

    def load(self, model: str | None, options: dict[str, Any], url: str) -> None:
        state, settings = self._state, self._state.settings
        try:
            state.service = service = Service(model, options, settings.warmup * settings.warmup_timeout)
            for path in settings.adapters.values():
                check_lora(service.model, Request(prompt="-", lora=path))
            service.host.wait_until_started()
            log.info("Ready: %s at %s", state.name, url)
            service.host.wait_until_ended()
            failure = service.host.fatal_error
        except Exception as error:
            failure = explain(error, "loading the model")
        self.failure = None if state.draining else failure


def serve(listener: socket.socket, model: str | None, options: dict[str, Any], settings: Settings) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    if not ipaddress.ip_address(host).is_loopback and settings.api_key is None:
        log.warning("Anyone who can reach %s can use this server; set --api-key.", url)
    state = State(settings, settings.served_model_name or model or "builtin")
    server = _Server(state)
    log.info("Listening on %s", url)
    threading.Thread(target=server.load, args=(model, options, url), name="diptych-load", daemon=True).start()
    try:
        server.run([listener])
    finally:
        state.draining = True
        if state.service is not None:
            state.service.close()
    if server.failure is not None:
        raise server.failure
