"""The state of one running request."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diptych.errors import NotFiniteError
from diptych.kv.pool import Lease, PagePool
from diptych.parallel.world import World
from diptych.result import TokenLogprob
from diptych.runtime.lora import LoadedLoRA
from diptych.runtime.work import WORK_KINDS, Agree, Reserve, Steps

_SECONDS = (*WORK_KINDS, "total")
_TOKENS = ("prompt", "input_image", "image", "prefill", "reused", "phase_reused", "branch_reused", "cache_reused")


class Denoising(NamedTuple):
    """What the scheduler must know of a job's denoising steps to batch them."""

    tokens: int  # that the job adds to a pass
    batch_key: Hashable  # only jobs with equal keys share a pass


class Job:
    """A program's access to the engine: it leases KV pages, emits events and collects timings.

    The job owns all of the request's leases, so that the step loop can release them however the request ends.
    """

    def __init__(
        self, pool: PagePool, emit: Callable[[object], None], kv_reuse: bool, world: World, batch_tokens: int
    ) -> None:
        self.emit, self.kv_reuse = emit, kv_reuse
        self.timings: dict[str, float] = {f"{name}_seconds": 0.0 for name in _SECONDS}
        self.timings |= {f"{name}_tokens": 0 for name in _TOKENS}
        self.prefills = 0  # how many have run so far
        self.priority = 0
        self.cache_salt: str | None = None  # only jobs with equal salts reuse each other's KV
        self.lora: LoadedLoRA | None = None
        self.top_logprobs: int | None = None  # how many to report with each token's own; None reports neither
        self.logprobs: list[TokenLogprob] = []
        self.denoising: Denoising | None = None
        self.reserved = self._needed = Reserve(-1)  # even a job that needs no page must be admitted
        self._pool, self._world, self._batch_tokens = pool, world, batch_tokens
        self._leases: list[Lease] = []
        self._decoded_tokens = 0

    @property
    def lora_key(self) -> Hashable:
        """What identifies the job's LoRA in a cache: its adapters' content and scales, or None without one."""
        return self.lora.content if self.lora else None

    def lease(self) -> Lease:
        """Return a new, empty lease, which is released when the job ends."""
        self._leases.append(Lease(self._pool))
        return self._leases[-1]

    def reserve(self, pages: int, bytes: int = 0, text_only: bool = False) -> Steps[None]:
        """Wait until the scheduler has reserved this many KV pages and bytes for the job, in total.

        A job that needs more than it has is preempted: it releases its pages and queues again. Since no job holds
        pages while it waits, jobs cannot deadlock.
        """
        self._needed = Reserve(pages, bytes, text_only)
        if pages > self.reserved.pages or bytes > self.reserved.bytes:
            self.release()
            wanted = Reserve(pages, max(bytes, self.reserved.bytes), text_only)
            yield wanted
            self.reserved = wanted

    def begin_denoising(self, image_tokens: int, images: int, batch_key: Hashable | None) -> None:
        """Join the queue for denoising, with as many of the request's `images` at a time as fit in a pass.

        The reservation shrinks to what `reserve` last asked for. A step of one image has `image_tokens`. With the
        `batch_key` None, each image has a pass to itself.
        """
        together = 1 if batch_key is None else self.images_in_pass(image_tokens, images)
        self.denoising = Denoising(together * image_tokens, object() if batch_key is None else (batch_key, self.lora))
        self.reserved = self._needed

    def images_in_pass(self, image_tokens: int, images: int) -> int:
        """Return how many of `images`, each with `image_tokens` in a step, fit in one pass. One always does."""
        return max(min(images, self._batch_tokens // image_tokens), 1)

    def fits_in_pass(self, tokens: int) -> bool:
        """Return whether so many more tokens may share the job's denoising pass."""
        return self.denoising is not None and self.denoising.tokens + tokens <= self._batch_tokens

    def count_decode_pass(self) -> None:
        self.timings["decode_passes"] = self.timings.get("decode_passes", 0) + 1

    def count_decoded_token(self) -> None:
        self._decoded_tokens += 1
        self.timings["tokens_per_pass"] = self._decoded_tokens / self.timings["decode_passes"]

    def on_all_ranks(self, condition: bool) -> bool:
        """Return whether `condition` holds on every rank.

        Whatever steers control flow by floating-point results must pass through here. Two process groups may round
        the same sum differently, and ranks that then took different paths would wait for each other forever.
        """
        return bool(self._world.all_reduce_min([int(condition)])[0])

    def require_finite(self, values: Tensor, what: str) -> Tensor:
        """Return `values`, or raise `NotFiniteError` if any is NaN or infinite. `what` is a plural noun phrase."""
        if not self.on_all_ranks(bool(values.isfinite().all())):
            raise _not_finite(what)
        return values

    def require_finite_step(self, latents: Sequence[Tensor], what: str) -> Steps[None]:
        """Do as `require_finite` for the latents after a denoising step, together with the other jobs of its pass."""
        if not (yield Agree(torch.stack(list(latents)).isfinite().all())):
            raise _not_finite(what)

    def release(self) -> None:
        """Free the pages of all the job's leases. The leases stay usable, and the reservation stands."""
        for lease in self._leases:
            lease.release()


def _not_finite(what: str) -> NotFiniteError:
    return NotFiniteError(
        f"{what} are not finite. Lower guidance_scale, use higher precision, or check that the checkpoint is intact."
    )
