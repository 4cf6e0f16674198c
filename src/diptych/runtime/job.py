"""The state of one running request."""

from collections.abc import Callable

from diptych.kv.pool import Lease, PagePool
from diptych.runtime.lora import LoRA
from diptych.runtime.work import WORK_KINDS, Reserve, Steps

_SECONDS = (*WORK_KINDS, "total")
_TOKENS = ("prefill", "reused", "phase_reused", "branch_reused", "cache_reused")


class Job:
    """A program's access to the engine: it leases KV pages, emits events and collects timings.

    The job owns all of the request's leases, so that the step loop can release them however the request ends.
    """

    def __init__(self, pool: PagePool, emit: Callable[[object], None], kv_reuse: bool) -> None:
        self.emit, self.kv_reuse = emit, kv_reuse
        self.timings: dict[str, float] = {f"{name}_seconds": 0.0 for name in _SECONDS}
        self.timings |= {f"{name}_tokens": 0 for name in _TOKENS}
        self.prefills = 0  # how many have run so far
        self.lora: LoRA | None = None
        self._pool = pool
        self._leases: list[Lease] = []
        self._reserved = Reserve(-1)  # even a job that needs no page must be admitted

    def lease(self) -> Lease:
        """Return a new, empty lease, which is released when the job ends."""
        self._leases.append(Lease(self._pool))
        return self._leases[-1]

    def reserve(self, pages: int, bytes: int = 0, text_only: bool = False) -> Steps[None]:
        """Wait until the scheduler has reserved this many KV pages and bytes for the job, in total.

        A job that needs more than it has is preempted: it releases its pages and queues again. Since no job holds
        pages while it waits, jobs cannot deadlock.
        """
        if pages > self._reserved.pages or bytes > self._reserved.bytes:
            self.release()
            wanted = Reserve(pages, max(bytes, self._reserved.bytes), text_only)
            yield wanted
            self._reserved = wanted

    def release(self) -> None:
        """Free the pages of all the job's leases. The leases stay usable, and the reservation stands."""
        for lease in self._leases:
            lease.release()
