"""What the routes of one server share."""

from dataclasses import dataclass

from diptych.engine.service import Service
from diptych.errors import UnavailableError
from diptych.server.settings import Settings


@dataclass
class State:
    settings: Settings
    name: str  # of the model
    service: Service | None = None  # until the model's files are found
    in_flight: int = 0
    draining: bool = False

    @property
    def status(self) -> str:
        if self.draining or self.service is None:
            return "draining" if self.draining else "loading"
        states = [replica.state for replica in self.service.replicas]
        if "ready" not in states:
            return states[0]
        return "ready" if len(set(states)) == 1 else "degraded"

    @property
    def serves(self) -> bool:
        return self.status in ("ready", "degraded")

    @property
    def capacity(self) -> int:
        return (self.service.slots if self.service else 0) + self.settings.max_queue

    def ready(self) -> Service:
        if not self.serves or self.service is None:
            raise UnavailableError(f"The server is {self.status}. Try again when /health answers 200.")
        return self.service
