"""Who is admitted, and whose work runs next. Plain numbers only: the same calls give the same plan."""

import math
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

DECODE_COST = 1.0


def cost_of(tokens: int) -> float:
    """A pass over `tokens`, in decode steps. A guided step at 1024x1024 (8,194 tokens) is about fifty."""
    return DECODE_COST + tokens / 170


class Scheduler(Generic[Key]):
    """Admits in order of arrival, by pages, bytes and seats. Then shares time evenly.

    Each admitted job has a clock that advances by the cost of its work, and the job whose clock is
    earliest goes next. If that job is decoding, all that are decoding go with it.

    While no brief job runs, the first that waits may go ahead of the queue, on a seat beyond `slots`.
    """

    def __init__(self, pages: int, slots: int, bytes: float = math.inf) -> None:
        self._pages, self._slots, self._bytes = pages, slots, bytes
        self._sizes: dict[Key, int] = {}
        self._waiting: dict[Key, int] = {}
        self._reserved: dict[Key, int] = {}
        self._clocks: dict[Key, float] = {}
        self._decoding: set[Key] = set()
        self._text_only: set[Key] = set()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def held_bytes(self) -> int:
        return sum(self._sizes[job] for job in self._reserved)

    def request(self, job: Key, pages: int, bytes: int = 0, text_only: bool = False) -> None:
        """Queue `job` for `pages` and `bytes`, in place of any that it was promised before."""
        self.remove(job)
        self._waiting[job], self._sizes[job] = pages, bytes
        if text_only:
            self._text_only.add(job)

    def admit(self) -> Key | None:
        """The job whose turn it is, if it fits now."""
        job = next(iter(self._waiting), None)
        if job is not None and not self._fits(job, self._slots):
            job = next((job for job in self._waiting if job in self._text_only), None)
            if job is None or self._text_only & self._reserved.keys() or not self._fits(job, self._slots + 1):
                return None
        if job is not None:
            self._reserved[job] = self._waiting.pop(job)
            self._clocks[job] = min(self._clocks.values(), default=0.0)
        return job

    def _fits(self, job: Key, slots: int) -> bool:
        if len(self._reserved) >= slots or sum(self._reserved.values()) + self._waiting[job] > self._pages:
            return False
        held, size = self.held_bytes, self._sizes[job]
        return not (held and size) or held + size <= self._bytes  # an estimate, so alone it may try

    def hold(self, job: Key) -> None:
        """It keeps its seat, and is never chosen again."""
        del self._clocks[job]

    def set_decoding(self, job: Key, decoding: bool) -> None:
        (self._decoding.add if decoding else self._decoding.discard)(job)

    def choose(self) -> list[Key]:
        if not self._clocks:
            return []
        first = min(self._clocks, key=self._clocks.__getitem__)
        return [job for job in self._clocks if job in self._decoding] if first in self._decoding else [first]

    def charge(self, batch: list[Key], cost: float) -> None:
        """A batch's members leave it with one clock, so riding along costs none of them extra."""
        start = min(self._clocks[job] for job in batch)
        self._clocks |= dict.fromkeys(batch, start + cost)

    def remove(self, job: Key) -> None:
        for table in (self._waiting, self._reserved, self._sizes, self._clocks):
            table.pop(job, None)
        self._decoding.discard(job)
        self._text_only.discard(job)
