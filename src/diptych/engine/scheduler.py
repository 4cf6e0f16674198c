"""The scheduler, which decides which jobs are admitted and whose work runs next.

It sees only plain values and is deterministic, so every rank runs its own copy and makes the same decisions.
"""

import itertools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Claim(NamedTuple):
    """What a job asks to have reserved."""

    pages: int
    bytes: int = 0
    text_only: bool = False
    priority: int = 0  # lower goes first
    shared: tuple[Hashable, int] = (None, 0)  # something that jobs hold together, such as a LoRA, and its bytes


@dataclass
class _Entry:
    """The scheduler's record of one job."""

    claim: Claim
    place: tuple[int, int]  # in both queues: its priority, and then its order of arrival
    clock: float | None = None  # its virtual time; None unless it can run
    batchable: bool = False  # whether its next work is a decode step or a denoising step
    denoising: tuple[int, Hashable] | None = None  # in that phase: its tokens in a pass, and its batch key
    prefill_tokens: int = 0  # of deferred prefills, which only its next step computes


class Scheduler(Generic[Key]):
    """Admits jobs in order, denoises in order, and shares time between denoising and the jobs that decode.

    The order is by priority, and then first come, first served. A job is admitted when there are enough KV `pages`,
    other device `bytes` and a free one of the `slots`. Later jobs wait behind it, except that one text-only job at a
    time may skip the queue, into one extra slot.

    Each admitted job has a virtual clock, which advances by the cost of its work, and the earliest clock runs next. All
    decoding jobs run as one batch. All denoising jobs share one clock, whose turns go to the first of them and to those
    that fit into its pass, up to `batch_tokens`. A phase keeps running for `time_slice` before it yields to the other.
    """

    def __init__(
        self, pages: int, slots: int, bytes: float = math.inf, batch_tokens: int = 0, time_slice: float = 0
    ) -> None:
        self._total_pages, self._slots, self._total_bytes = pages, slots, bytes
        self._batch_tokens, self._time_slice = batch_tokens, time_slice
        self._waiting: dict[Key, _Entry] = {}  # in the order of their places
        self._admitted: dict[Key, _Entry] = {}
        self._arrivals = itertools.count()
        self._was_denoising, self._time_in_phase = False, 0.0

    @property
    def waiting(self) -> int:
        """The number of jobs that wait to be admitted."""
        return len(self._waiting)

    @property
    def held_bytes(self) -> int:
        """The bytes reserved by all admitted jobs."""
        return _bytes_of(entry.claim for entry in self._admitted.values())

    def request(self, job: Key, claim: Claim) -> None:
        """Queue a job. One that was admitted is preempted: it loses its earlier reservation and its place."""
        self.remove(job)
        entry = _Entry(claim, (claim.priority, next(self._arrivals)))
        overtakes = bool(self._waiting) and entry.place < next(reversed(self._waiting.values())).place
        self._waiting[job] = entry
        if overtakes:
            self._waiting = dict(sorted(self._waiting.items(), key=lambda item: item[1].place))

    def admit(self) -> Key | None:
        """Admit and return the next waiting job, or return None if it does not fit yet."""
        job = next(iter(self._waiting), None)
        if job is not None and not self._fits(job, self._slots):
            job = self._text_only_job_to_admit()
        if job is not None:
            entry = self._waiting.pop(job)
            entry.clock = min((other.clock for other in self._admitted.values() if other.clock is not None), default=0)
            self._admitted[job] = entry
        return job

    def update(
        self,
        job: Key,
        claim: Claim,
        batchable: bool,
        denoising: tuple[int, Hashable] | None = None,
        prefill_tokens: int = 0,
    ) -> None:
        """Record what an admitted job does next. Its `claim` may have shrunk."""
        entry = self._admitted[job]
        entry.claim, entry.batchable, entry.denoising = claim, batchable, denoising
        entry.prefill_tokens = prefill_tokens

    def hold(self, job: Key) -> None:
        """Never choose this job again, but let it keep its slot and its reservation."""
        self._admitted[job].clock = None

    def choose(self) -> list[Key]:
        """Return the jobs whose work runs next, as one batch."""
        clocks = {job: entry.clock for job, entry in self._admitted.items() if entry.clock is not None}
        if self._time_in_phase < self._time_slice:
            clocks = {job: at for job, at in clocks.items() if self._denoises(job) == self._was_denoising} or clocks
        if not clocks:
            return []
        first = min(clocks, key=clocks.__getitem__)
        if self._denoises(first):
            return self._denoising_batch([job for job in clocks if self._denoises(job)])
        if self._admitted[first].batchable:
            return [job for job in clocks if self._admitted[job].batchable and not self._denoises(job)]
        return [first]

    def charge(self, batch: list[Key], cost: float) -> None:
        """Advance a batch's clocks. All start from the earliest one, so joining a batch costs nothing extra."""
        denoises = self._denoises(batch[0])
        entries = [self._admitted[job] for job in (filter(self._denoises, self._admitted) if denoises else batch)]
        start = min(entry.clock or 0 for entry in entries)
        weight = 1 if denoises else self._cost_weight(entries)
        for entry in entries:
            entry.clock = start + weight * cost
        self._time_in_phase = cost + (self._time_in_phase if denoises == self._was_denoising else 0)
        self._was_denoising = denoises

    def remove(self, job: Key) -> None:
        """Forget a job, and free whatever it had reserved."""
        self._waiting.pop(job, None)
        self._admitted.pop(job, None)

    def _denoises(self, job: Key) -> bool:
        return self._admitted[job].denoising is not None

    def _cost_weight(self, entries: list[_Entry]) -> int:
        """Return the multiplier for the cost of a batch in the AR phase. A higher one gives it less of the GPU's time.

        It is the number of denoising jobs that are ahead of the batch in line, and at least 1. The batch's images must
        wait for those jobs anyway. Letting them go first finishes them sooner, and makes decode batches larger. A batch
        with a text-only job is not slowed, because an answer waits for no image.
        """
        if any(entry.claim.text_only for entry in entries):
            return 1
        first = min(entry.place for entry in entries)
        return max(sum(other.denoising is not None and other.place < first for other in self._admitted.values()), 1)

    def _denoising_batch(self, jobs: list[Key]) -> list[Key]:
        """Return the first job with those that fit into its pass.

        If any of these has other work first, such as its prompt or its VAE, return only that job. A step whose prefill
        does not fit into the shared pass counts as such work.
        """
        batch: list[Key] = []
        room, wanted_key = self._batch_tokens, None
        for job in sorted(jobs, key=lambda job: self._admitted[job].place):
            tokens, key = self._admitted[job].denoising or (0, None)
            if not batch or (key == wanted_key and tokens <= room):
                batch.append(job)
                room, wanted_key = room - tokens, key
        alone = [job for job in batch if not self._admitted[job].batchable]
        if sum(self._admitted[job].prefill_tokens for job in batch) > room:
            alone += [job for job in batch if self._admitted[job].prefill_tokens]
        return alone[:1] or batch

    def _text_only_job_to_admit(self) -> Key | None:
        """Return the first waiting text-only job, if no other is running and it fits into the one extra slot."""
        if any(entry.claim.text_only for entry in self._admitted.values()):
            return None
        job = next((job for job, entry in self._waiting.items() if entry.claim.text_only), None)
        return job if job is not None and self._fits(job, self._slots + 1) else None

    def _fits(self, job: Key, slots: int) -> bool:
        claims = [*(entry.claim for entry in self._admitted.values()), self._waiting[job].claim]
        if len(claims) > slots or sum(claim.pages for claim in claims) > self._total_pages:
            return False
        # Bytes are only an estimate, so a job may always try if it adds none, or has them to itself.
        held, total = self.held_bytes, _bytes_of(claims)
        return held in (0, total) or total <= self._total_bytes


def _bytes_of(claims: Iterable[Claim]) -> int:
    claims = list(claims)
    return sum(claim.bytes for claim in claims) + sum(dict(claim.shared for claim in claims).values())
