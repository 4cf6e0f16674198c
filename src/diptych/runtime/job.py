"""The state of one running request."""

from collections.abc import Callable

from diptych.kv.pool import Lease, PagePool
from diptych.runtime.lora import LoRA
from diptych.runtime.work import WORK_KINDS, Reserve, Steps

_SECONDS = (*WORK_KINDS, "total")
_TOKENS = ("prefill", "reused", "phase_reused", "branch_reused", "cache_reused")


class Job:
    """What a program is given: a way to lease pages, and a way to report."""

    def __init__(self, pool: PagePool, emit: Callable[[object], None], kv_reuse: bool) -> None:
        self.emit, self.kv_reuse = emit, kv_reuse
        self.timings: dict[str, float] = {f"{name}_seconds": 0.0 for name in _SECONDS}
        self.timings |= {f"{name}_tokens": 0 for name in _TOKENS}
        self.prefills = 0
        self.lora: LoRA | None = None
        self._pool = pool
        self._leases: list[Lease] = []
        self._reserved = Reserve(-1)  # even a job that needs no page must be admitted

    def lease(self) -> Lease:
        self._leases.append(Lease(self._pool))
        return self._leases[-1]

    def reserve(self, pages: int, bytes: int = 0, text_only: bool = False) -> Steps[None]:
        """Be sure of `pages` and `bytes` in all. To get more, a job waits empty-handed, so none can block another."""
        if pages > self._reserved.pages or bytes > self._reserved.bytes:
            self.release()
            yield (wanted := Reserve(pages, bytes, text_only))
            self._reserved = wanted

    def release(self) -> None:
        for lease in self._leases:
            lease.release()
