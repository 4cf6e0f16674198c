"""The step loop. Each tick chooses one batch of work, runs it, and resumes the programs that asked for it."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from diptych.config.options import Options
from diptych.engine.scheduler import DECODE_COST, Scheduler, cost_of
from diptych.errors import DiptychError, OutOfMemoryError, explain
from diptych.kernels import MANY_TOKENS
from diptych.kv.pool import PagePool
from diptych.kv.prefix_cache import PrefixCache
from diptych.parallel import waiting
from diptych.result import Result
from diptych.runtime.decode_runner import DecodeRunner
from diptych.runtime.device import require_live_context
from diptych.runtime.job import Job
from diptych.runtime.model import Model, Program
from diptych.runtime.offload.manager import OffloadManager
from diptych.runtime.precision import ExactConvolutions
from diptych.runtime.prefill_runner import prefill
from diptych.runtime.work import DECODE, WORK_KINDS, Compute, Decode, Hold, Prefill, Reserve, Steps, Work

_CACHED_PREFIXES = 64

Prepared = TypeVar("Prepared")  # a `Program`, or a `PackedRequest` for worker processes


@dataclass(frozen=True, eq=False)
class Submission(Generic[Prepared]):
    """A prepared request, and where its events go.

    `send` gets the events in order and, last, the result or an error. It must not block or raise.
    """

    program: Prepared
    send: Callable[[Any], None]
    arrived: float = field(default_factory=time.perf_counter)


@dataclass
class _RequestState:
    """A request inside the loop: its job, its suspended program, and the work that the program waits for."""

    job: Job
    steps: Steps[Result]
    work: Work | None = None


class LoopStats(NamedTuple):
    """A snapshot of the queue and of the KV pool."""

    waiting: int = 0  # requests
    running: int = 0
    pages: int = 0
    used_pages: int = 0
    cached_pages: int = 0  # those of the used pages that the prefix cache holds, and gives up to any request


class StepLoop:
    """Runs many requests' programs on one rank. It is not thread-safe: one thread submits, ends and ticks.

    On a single rank, any failure ends only the requests that it hit. With several ranks, a failure that the others may
    not share is raised instead, because they would wait for this rank forever.
    """

    def __init__(
        self,
        model: Model,
        pool: PagePool,
        options: Options,
        graphs: bool,
        spare_bytes: float = math.inf,
        single_rank: bool = True,
        offload_manager: OffloadManager | None = None,
    ) -> None:
        self.pool = pool
        self._single_rank = single_rank
        self._offload_manager = offload_manager
        self.cache = PrefixCache(pool, _CACHED_PREFIXES if options.enable_prefix_caching else 0)
        self._ar_model = model.ar_model
        self._kv_reuse = options.kv_reuse
        # The scheduler has one slot beyond `max_num_seqs`, for a text-only request.
        self._decoder = model.ar_model and DecodeRunner(
            model.ar_model, pool, self.cache, options.max_num_seqs + 1, model.max_length, graphs
        )
        if offload_manager and self._decoder:
            offload_manager.on_move = self._decoder.clear_graphs
        self._scheduler = Scheduler[Submission[Program]](pool.capacity, options.max_num_seqs, spare_bytes)
        self._running: dict[Submission[Program], _RequestState] = {}

    @property
    def submissions(self) -> list[Submission[Program]]:
        """The unfinished requests, admitted or not."""
        return list(self._running)

    @property
    def stats(self) -> LoopStats:
        """The current statistics. Any thread may read them."""
        queued, pool = self._scheduler.waiting, self.pool
        running = max(len(self._running) - queued, 0)
        return LoopStats(queued, running, pool.capacity, pool.capacity - pool.free, self.cache.pages)

    def submit(self, submission: Submission[Program]) -> None:
        """Start a request's program, and run it up to its first piece of work."""
        job = Job(self.pool, submission.send, self._kv_reuse)
        self._running[submission] = _RequestState(job, submission.program(job))
        self._resume(submission, None)

    def end(self, submission: Submission[Program], outcome: Result | DiptychError | None = None) -> None:
        """Release all that a request holds, and send its outcome. Without an outcome, this cancels it."""
        running = self._running.pop(submission, None)
        if running is None:
            return
        if self._decoder and isinstance(running.work, Decode):
            self._decoder.remove(running.work)
        running.steps.close()
        running.job.release()
        self._scheduler.remove(submission)
        if isinstance(outcome, DiptychError):
            for error in filter(None, (outcome, outcome.__cause__)):
                traceback.clear_frames(error.__traceback__)  # or a caller that keeps the error keeps its tensors alive
        if outcome is not None:
            submission.send(outcome)

    def free(self) -> None:
        """Free the KV pool and the CUDA graphs. The loop cannot run afterwards."""
        self.pool.storage = torch.empty(0)
        self._decoder = None
        if self._offload_manager is not None:
            self._offload_manager.close()

    @contextmanager
    def torch_context(self) -> Iterator[None]:
        """Disable autograd and select the CUDA device for the loop's thread."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.pool.storage.is_cuda:
                stack.enter_context(torch.cuda.device(self.pool.storage.device))
                if self.pool.storage.dtype == torch.float32:
                    stack.enter_context(ExactConvolutions())
            yield

    def tick(self) -> bool:
        """Run one batch of work. Return False if there is none until the next submission or cancellation."""
        while (admitted := self._scheduler.admit()) is not None:
            self._resume(admitted, None)
        batch = self._scheduler.choose()
        if not batch:
            return False
        work = self._running[batch[0]].work
        assert isinstance(work, Prefill | Decode | Compute)
        began = time.perf_counter()
        try:
            self._load_offloaded_weights(work)
            outcomes, cost = self._decode(batch) if isinstance(work, Decode) else self._compute(batch[0], work)
        except Exception as error:
            # A failed decode step also loses the step that was in flight, so its whole batch fails.
            outcomes = {submission: self._explain(error, work.activity) for submission in batch}
            cost = 0.0
        self._scheduler.charge(batch, cost)
        for submission in batch:
            self._running[submission].job.timings[f"{work.name}_seconds"] += time.perf_counter() - began
        for submission, outcome in outcomes.items():
            if isinstance(outcome, DiptychError):
                self.end(submission, outcome)
            else:
                self._resume(submission, outcome)
        return True

    def _load_offloaded_weights(self, work: Prefill | Decode | Compute) -> None:
        """Move the weights that this work needs to the device, if any are offloaded."""
        if self._offload_manager is None or work.name not in WORK_KINDS:
            return
        name = work.name
        tokens = work.tokens if isinstance(work, Compute) else 0
        if isinstance(work, Prefill):
            tokens = len(work.prefix.token_keys) - work.lease.common_prefix_length(work.prefix.token_keys)
            if tokens < MANY_TOKENS:  # a few tokens need only a few experts, as in decoding
                name = DECODE
        self._offload_manager.prepare(name, tokens, self._scheduler.held_bytes)

    def _explain(self, error: Exception, doing: str) -> DiptychError:
        """Return the error that fails a request, or raise it if the other ranks may not have failed too.

        A `DiptychError` follows from values that are the same on all ranks, so they all raise it. If the
        failure has killed the CUDA context, no later request could succeed, so `DeviceLostError` is raised.
        """
        if self.pool.storage.is_cuda and not isinstance(error, DiptychError):
            require_live_context(self.pool.storage.device)
        if self._single_rank or isinstance(error, DiptychError):
            return explain(error, doing)
        raise explain(error, doing)

    def _decode(self, batch: list[Submission[Program]]) -> tuple[dict[Submission[Program], Any], float]:
        """Run one decode step for a batch. Return the outcomes of the requests that finished decoding, and the cost."""
        assert self._decoder
        owners = {work: owner for owner in batch if isinstance(work := self._running[owner].work, Decode)}
        loras = {work: self._running[owner].job.lora for work, owner in owners.items()}
        return {owners[work]: outcome for work, outcome in self._decoder.step(loras).items()}, DECODE_COST

    def _compute(
        self, submission: Submission[Program], work: Prefill | Compute
    ) -> tuple[dict[Submission[Program], Any], float]:
        """Run one request's prefill or other computation. Return its outcome, and the cost."""
        job = self._running[submission].job
        with job.lora.applied(self.pool.storage.device) if job.lora else nullcontext():
            if isinstance(work, Prefill):
                assert self._ar_model
                outcome, tokens = None, prefill(work, job, self._ar_model, self.cache)
            else:
                outcome, tokens = work.run(), work.tokens
        if self.pool.storage.is_cuda:  # so that this work's time and errors are not attributed to the next
            with waiting.FOR_DEVICE:
                torch.cuda.current_stream().synchronize()
        return {submission: outcome}, cost_of(tokens)

    def _resume(self, submission: Submission[Program], outcome: Any) -> None:
        """Send a program the outcome of its last work, and run it up to its next."""
        running = self._running[submission]
        try:
            running.work = work = running.steps.send(outcome)
        except StopIteration as done:
            running.job.timings["total_seconds"] = time.perf_counter() - submission.arrived
            self.end(submission, done.value)
        except Exception as error:
            self.end(submission, self._explain(error, "running the request"))
        else:
            self._schedule(submission, work)

    def _schedule(self, submission: Submission[Program], work: Work) -> None:
        """Tell the scheduler what a request wants to do next."""
        if isinstance(work, Hold):
            self._scheduler.hold(submission)
        elif not isinstance(work, Reserve):
            self._scheduler.set_decoding(submission, isinstance(work, Decode))
        elif work.pages <= self.pool.capacity:
            self._scheduler.request(submission, work.pages, work.bytes, work.text_only)
        else:
            message = (
                f"This request may need a KV cache of {work.pages} tokens, and the pool holds {self.pool.capacity}. "
                "Raise kv_cache_memory_bytes, shorten the input, or lower max_new_tokens or the image size."
            )
            self.end(submission, OutOfMemoryError(message))
