"""A server's life cycle: it listens at once, loads the model in the background, and drains when told to stop."""

import ipaddress
import logging
import socket
import threading
import time
from types import FrameType
from typing import Any

import uvicorn

from diptych.engine.executor.health import DRAINING
from diptych.errors import DiptychError, explain
from diptych.request import Request
from diptych.runtime.lora_manager import check_lora
from diptych.server.app import make_app
from diptych.server.service import Service
from diptych.server.settings import Settings
from diptych.server.state import ServerState

log = logging.getLogger("diptych")

_LAST_REPLIES_SECONDS = 5


class _Server(uvicorn.Server):
    """A uvicorn server that keeps answering while it drains, and exits if the engine fails for good."""

    def __init__(self, state: ServerState) -> None:
        options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        # Longer than clients keep an idle connection, or they would send on one that is closing.
        options |= {"timeout_keep_alive": 75, "timeout_graceful_shutdown": _LAST_REPLIES_SECONDS}
        super().__init__(uvicorn.Config(make_app(state), **options))
        self.failure: DiptychError | None = None
        self._state = state
        self._drain_deadline = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to drain. A second signal ends the wait."""
        state = self._state
        self._drain_deadline = 0 if state.draining else time.monotonic() + state.settings.drain_timeout
        if not state.draining:
            log.info("Stopping, once %d requests have finished.", state.in_flight)
        state.draining = True
        DRAINING.set()

    async def on_tick(self, counter: int) -> bool:
        """Return True when the server should exit."""
        state = self._state
        drained = state.draining and (not state.in_flight or time.monotonic() > self._drain_deadline)
        if self.failure or drained:
            if state.service is not None:
                state.service.executor.stop()  # unfinished requests fail with a clear error
            return True
        return await super().on_tick(counter)

    def load(self, model: str | None, options: dict[str, Any], url: str) -> None:
        """Load the model, and then wait until the engine ends. This runs in a thread of its own."""
        state, settings = self._state, self._state.settings
        try:
            service = Service(model, options, settings.warmup_timeout if settings.warmup else 0)
            state.service = service
            for path in settings.loras.values():
                check_lora(service.model, Request(prompt="-", lora=path))
            service.executor.wait_until_started()
            log.info("Ready: %s at %s", state.name, url)
            service.executor.wait_until_ended()
            failure = service.executor.fatal_error
        except Exception as error:
            failure = explain(error, "loading the model")
        self.failure = None if state.draining else failure


def serve(listener: socket.socket, model: str | None, options: dict[str, Any], settings: Settings) -> None:
    """Serve on a listening socket until a signal arrives. Raise if the model cannot be loaded or the engine fails."""
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if not ipaddress.ip_address(host).is_loopback and settings.api_key is None:
        log.warning("Anyone who can reach %s can use this server; set --api-key.", url)
    state = ServerState(settings, settings.served_model_name or model or "builtin")
    server = _Server(state)
    log.info("Listening on %s", url)
    threading.Thread(target=server.load, args=(model, options, url), name="diptych-load", daemon=True).start()
    try:
        server.run([listener])
    finally:
        state.draining = True
        if state.service is not None:
            state.service.core.close()
    if server.failure is not None:
        raise server.failure
