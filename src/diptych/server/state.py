"""The state that the routes of one server share."""

from dataclasses import dataclass

from diptych.errors import UnavailableError
from diptych.server.service import Service
from diptych.server.settings import Settings


@dataclass
class ServerState:
    """A server's settings, its engine, and its count of requests in flight."""

    settings: Settings
    name: str  # of the model
    service: Service | None = None  # None until the model's files have been found
    in_flight: int = 0
    draining: bool = False

    @property
    def status(self) -> str:
        """The status that /health reports. It is "degraded" while only some replicas are ready."""
        if self.draining:
            return "draining"
        if self.service is None:
            return "loading"
        states = [replica.state for replica in self.service.replicas]
        if "ready" not in states:
            return states[0]
        return "ready" if len(set(states)) == 1 else "degraded"

    @property
    def accepts_requests(self) -> bool:
        return self.status in ("ready", "degraded")

    @property
    def capacity(self) -> int:
        """The most requests that may be in flight, running or queued."""
        return (self.service.core.max_concurrency if self.service else 0) + self.settings.max_queue

    def require_ready(self) -> Service:
        """Return the service, or raise `UnavailableError` if it accepts no requests now."""
        if not self.accepts_requests or self.service is None:
            raise UnavailableError(f"The server is {self.status}. Try again when /health answers 200.")
        return self.service
