"""The scheduler, which decides which jobs are admitted and whose work runs next.

It sees only plain numbers and is deterministic, so every rank runs its own copy and makes the same decisions.
"""

import math
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

DECODE_COST = 1.0
"""The cost of one decode step, which is the unit of all costs."""

_TOKENS_PER_DECODE_COST = 170


def cost_of(tokens: int) -> float:
    """Return the cost of a forward pass, in decode steps. A CFG step at 1024x1024 (8,194 tokens) costs about 50."""
    return DECODE_COST + tokens / _TOKENS_PER_DECODE_COST


class Scheduler(Generic[Key]):
    """Admits jobs first come, first served, and shares time evenly among the admitted ones.

    A job is admitted when there are enough KV `pages`, other device `bytes` and a free one of the `slots`. Later jobs
    wait behind it, except that one text-only job at a time may skip the queue, into one extra slot.

    Each admitted job has a virtual clock, which advances by the cost of its work. The job with the earliest clock runs
    next. If it is decoding, all decoding jobs run with it as one batch (continuous batching).
    """

    def __init__(self, pages: int, slots: int, bytes: float = math.inf) -> None:
        self._total_pages = pages
        self._slots = slots
        self._total_bytes = bytes
        self._waiting: dict[Key, int] = {}  # the pages that each job asks for, in order of arrival
        self._reserved: dict[Key, int] = {}  # the pages of each admitted job
        self._bytes: dict[Key, int] = {}  # the other memory of each job, waiting or admitted
        self._clocks: dict[Key, float] = {}  # the virtual time of each job that can run
        self._decoding: set[Key] = set()
        self._text_only: set[Key] = set()

    @property
    def waiting(self) -> int:
        """The number of jobs that wait to be admitted."""
        return len(self._waiting)

    @property
    def held_bytes(self) -> int:
        """The bytes reserved by all admitted jobs."""
        return sum(self._bytes[job] for job in self._reserved)

    def request(self, job: Key, pages: int, bytes: int = 0, text_only: bool = False) -> None:
        """Queue a job for `pages` and `bytes`. One that was admitted is preempted: it loses its earlier reservation."""
        self.remove(job)
        self._waiting[job] = pages
        self._bytes[job] = bytes
        if text_only:
            self._text_only.add(job)

    def admit(self) -> Key | None:
        """Admit and return the next waiting job, or return None if it does not fit yet."""
        job = next(iter(self._waiting), None)
        if job is not None and not self._fits(job, self._slots):
            job = self._text_only_job_to_admit()
        if job is not None:
            self._reserved[job] = self._waiting.pop(job)
            self._clocks[job] = min(self._clocks.values(), default=0.0)
        return job

    def _text_only_job_to_admit(self) -> Key | None:
        """Return the first waiting text-only job, if no other is running and it fits into the one extra slot."""
        if self._text_only & self._reserved.keys():
            return None
        job = next((job for job in self._waiting if job in self._text_only), None)
        return job if job is not None and self._fits(job, self._slots + 1) else None

    def _fits(self, job: Key, slots: int) -> bool:
        if len(self._reserved) >= slots or sum(self._reserved.values()) + self._waiting[job] > self._total_pages:
            return False
        held, wanted = self.held_bytes, self._bytes[job]
        if not held or not wanted:  # bytes are only an estimate, so a job that has them to itself may always try
            return True
        return held + wanted <= self._total_bytes

    def hold(self, job: Key) -> None:
        """Never choose this job again, but let it keep its slot and its reservation."""
        del self._clocks[job]

    def set_decoding(self, job: Key, decoding: bool) -> None:
        """Record whether the job's next work is a decode step, which can be batched with others."""
        if decoding:
            self._decoding.add(job)
        else:
            self._decoding.discard(job)

    def choose(self) -> list[Key]:
        """Return the jobs whose work runs next, as one batch."""
        if not self._clocks:
            return []
        first = min(self._clocks, key=self._clocks.__getitem__)
        if first in self._decoding:
            return [job for job in self._clocks if job in self._decoding]
        return [first]

    def charge(self, batch: list[Key], cost: float) -> None:
        """Advance a batch's clocks. All end at the earliest one plus `cost`, so joining a batch costs nothing extra."""
        start = min(self._clocks[job] for job in batch)
        self._clocks |= dict.fromkeys(batch, start + cost)

    def remove(self, job: Key) -> None:
        """Forget a job, and free whatever it had reserved."""
        for table in (self._waiting, self._reserved, self._bytes, self._clocks):
            table.pop(job, None)
        self._decoding.discard(job)
        self._text_only.discard(job)
