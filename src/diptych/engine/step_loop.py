"""The step loop. Each tick chooses one batch of work, runs it, and resumes the programs that asked for it."""

import logging
import math
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from diptych.config.options import Options
from diptych.engine.commands import CommandCall, CommandReply
from diptych.engine.planning.costs import Costs
from diptych.engine.scheduler import Claim, Scheduler
from diptych.errors import DeviceLostError, DiptychError, InputError, OutOfMemoryError, UnavailableError, explain
from diptych.kernels import MANY_TOKENS
from diptych.kv.pool import PagePool
from diptych.kv.prefix_cache import PrefixCache
from diptych.layers.block_stack import BlockStack
from diptych.layers.lora import NO_LORA
from diptych.parallel import waiting
from diptych.parallel.group import Group
from diptych.parallel.world import World
from diptych.result import Result
from diptych.runtime.decode_runner import DecodeRunner
from diptych.runtime.denoise_runner import DenoiseRunner
from diptych.runtime.encoder_cache import EncoderCache
from diptych.runtime.job import Job
from diptych.runtime.lora import LoadedLoRA
from diptych.runtime.model import Model, Program
from diptych.runtime.offload.manager import OffloadManager
from diptych.runtime.precision import ExactConvolutions
from diptych.runtime.prefill_runner import prefill
from diptych.runtime.work import (
    DECODE,
    DENOISE,
    WORK_KINDS,
    Agree,
    Compute,
    Decode,
    Denoise,
    Encode,
    Hold,
    Prefill,
    Reserve,
    Steps,
    Work,
)

log = logging.getLogger("diptych")

_CACHED_PREFIXES = 64
ASLEEP = "The engine is asleep. Wake it with wake_up(), or on a server with POST /v1/omni/wakeup."

Prepared = TypeVar("Prepared")  # a `Program`, or a `PackedRequest` for worker processes


@dataclass(frozen=True, eq=False)
class Submission(Generic[Prepared]):
    """A prepared request or a `CommandCall`, and where its events go.

    `send` gets the events in order and, last, the result, the reply or an error. It must not block or raise.
    """

    program: Prepared
    send: Callable[[Any], None]
    streamed: bool = True  # if not, its caller is shown only the outcome, so it may start again on another replica
    arrived: float = field(default_factory=time.perf_counter)


@dataclass
class _RequestState:
    """A request inside the loop: its job, its suspended program, and the work that the program waits for."""

    job: Job
    steps: Steps[Result]
    work: Work | None = None
    cancelled: bool = False  # set from another thread, ahead of `StepLoop.end`


class LoopStats(NamedTuple):
    """A snapshot of the queue and of the KV pool."""

    waiting: int = 0  # requests
    running: int = 0
    pages: int = 0
    used_pages: int = 0
    cached_pages: int = 0  # those of the used pages that the prefix cache holds, and gives up to any request


class StepLoop:
    """Runs many requests' programs on one rank. One thread submits, ends and ticks.

    A command runs alone: it waits for the requests before it, and holds back those after it.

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
        world: World | None = None,
        offload_manager: OffloadManager | None = None,
        costs: Costs | None = None,
        replicas: Group = Group(),
        encoder_cache_bytes: int = 0,
    ) -> None:
        self.pool = pool
        self.is_asleep = False  # it then refuses requests
        self._world, self._costs = world or World(), costs or Costs()
        self._single_rank = self._world.degrees.ranks == 1
        self.offload_manager = offload_manager
        self.cache = PrefixCache(pool, _CACHED_PREFIXES if options.enable_prefix_caching else 0)
        self.encoder_cache = EncoderCache(encoder_cache_bytes, self._world)
        self._prefill_model = model.prefill_model
        self._kv_reuse = options.kv_reuse
        # The scheduler has one slot beyond `max_num_seqs`, for a text-only request.
        slots, window = options.max_num_seqs + 1, options.num_speculative_tokens
        self._decoder = model.ar_model and DecodeRunner(
            model.ar_model, pool, self.cache, slots, model.max_length, graphs, replicas, window
        )
        self._denoiser = DenoiseRunner()
        if offload_manager and self._decoder:
            offload_manager.on_move = self._decoder.clear_graphs
        self._scheduler = Scheduler[Submission[Program]](
            pool.capacity, options.max_num_seqs, spare_bytes, self._costs.batch_tokens, self._costs.time_slice
        )
        self._running: dict[Submission[Program], _RequestState] = {}
        self._held: deque[Submission[Any]] = deque()  # a command that waits, and all that was submitted after it
        self.run_command: Callable[[CommandCall], CommandReply | DiptychError] | None = None  # set by the executor
        self._last_denoised: list[Submission[Program]] = []
        self._latest_lora = ExitStack()
        self._in_pass: list[_RequestState] = []  # those whose pass may be interrupted now
        self._hooks = _interrupt_when(model.networks, self._pass_is_unwanted) if self._single_rank else []

    @property
    def submissions(self) -> list[Submission[Program]]:
        """The unfinished requests and commands, admitted or not."""
        return [*self._running, *self._held]

    @property
    def stats(self) -> LoopStats:
        """The current statistics. Any thread may read them."""
        queued, pool = self._scheduler.waiting, self.pool
        running = max(len(self._running) - queued, 0)
        return LoopStats(queued + len(self._held), running, pool.capacity, pool.capacity - pool.free, self.cache.pages)

    @property
    def decoder_tensors(self) -> list[torch.Tensor]:
        """The state that decoding keeps on the device between requests."""
        values = vars(self._decoder).values() if self._decoder else ()
        return [value for value in values if torch.is_tensor(value) and value.device == self.pool.storage.device]

    def submit(self, submission: Submission[Any]) -> None:
        """Start a request or a command, or hold it until its turn."""
        self._held.append(submission)
        self._start_held()

    def _start_held(self) -> None:
        """Start submissions in their order, up to a command that has to wait for running requests."""
        while self._held:
            submission = self._held[0]
            if not isinstance(submission.program, CommandCall):
                self._start(self._held.popleft())
            elif self._running:
                return
            else:
                assert self.run_command is not None
                outcome = self.run_command(submission.program)  # while it is held, so that it is sent a fatal error
                self._held.popleft()
                _send_outcome(submission, outcome)

    def _start(self, submission: Submission[Program]) -> None:
        """Start a request's program, and run it up to its first piece of work."""
        if self.is_asleep:
            submission.send(UnavailableError(ASLEEP))
            return
        job = Job(self.pool, submission.send, self._kv_reuse, self._world, self._costs.batch_tokens)
        self._running[submission] = _RequestState(job, submission.program(job))
        self._resume(submission, None)
        if job.lora and self._world.differing({"lora": job.lora.content}):
            message = "The ranks read different files for the request's LoRA. Put the same file on every host."
            self.end(submission, InputError(message))

    def interrupt(self, submission: Submission[Program]) -> None:
        """Announce from any thread that `end` will cancel a request, so that its pass may stop at the next block.

        Several ranks always finish a pass, since they could not stop at the same block.
        """
        if running := self._running.get(submission):
            running.cancelled = True

    def end(self, submission: Submission[Program], outcome: Result | DiptychError | None = None) -> None:
        """Release all that a request holds, and send its outcome. Without an outcome, this cancels it."""
        if submission in self._held:
            self._held.remove(submission)
            _send_outcome(submission, outcome)
        running = self._running.pop(submission, None)
        if running is None:
            return
        if self._decoder and isinstance(running.work, Decode):
            self._decoder.remove(running.work)
        if submission in self._last_denoised:
            self._denoiser.clear()
            self._last_denoised = []
        running.steps.close()
        running.job.release()
        self._scheduler.remove(submission)
        _send_outcome(submission, outcome)

    def clear_caches(self) -> None:
        """Forget all that was computed with the present weights."""
        self.cache.clear()
        self.encoder_cache.clear()

    def sleep(self) -> None:
        """Refuse requests from now on, and let go of all device memory but the storages that `Sleeper` releases."""
        self.is_asleep = True
        self.cache.clear()
        self._latest_lora.close()
        if self._decoder:
            self._decoder.clear_graphs()
        if self.offload_manager is not None:
            self.offload_manager.free_device_memory()

    def free(self) -> None:
        """Free the KV pool and the CUDA graphs. The loop cannot run afterwards."""
        self.pool.storage = torch.empty(0)
        self._decoder = None
        self.encoder_cache.clear()
        self._latest_lora.close()
        for hook in self._hooks:
            hook.remove()
        if self.offload_manager is not None:
            self.offload_manager.close()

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
        self._start_held()
        while (admitted := self._scheduler.admit()) is not None:
            self._resume(admitted, None)
        batch = self._scheduler.choose()
        if not batch:
            return False
        work = self._running[batch[0]].work
        assert isinstance(work, Prefill | Decode | Denoise | Compute)
        began = time.perf_counter()
        outcomes, cost = self._run(batch)
        self._scheduler.charge(batch, cost)
        for submission in batch:
            self._running[submission].job.timings[f"{work.name}_seconds"] += time.perf_counter() - began
        while outcomes:
            for submission, outcome in outcomes.items():
                if isinstance(outcome, DiptychError):
                    self.end(submission, outcome)
                else:
                    self._resume(submission, outcome)
            outcomes = self._agree(batch)
        return True

    def _agree(self, batch: list[Submission[Program]]) -> dict[Submission[Program], Any]:
        """Return the answers, or the errors, for those requests of a batch whose work is now `Agree`.

        This is where a denoising step waits for the device, so the host has queued the samplers' work by then.
        """
        states = {submission: self._running[submission] for submission in batch if submission in self._running}
        asked = {owner: state.work.condition for owner, state in states.items() if isinstance(state.work, Agree)}
        if not asked:
            return {}
        began = time.perf_counter()
        try:
            with waiting.FOR_DEVICE:
                own = torch.stack(list(asked.values())).tolist()
        except RuntimeError as error:
            return {submission: self._explain(error, Denoise.activity) for submission in asked}
        answers = self._world.all_reduce_min([int(holds) for holds in own])
        for submission in asked:
            states[submission].job.timings[f"{DENOISE}_seconds"] += time.perf_counter() - began
        return {submission: bool(answer) for submission, answer in zip(asked, answers, strict=True)}

    def _run(self, batch: list[Submission[Program]]) -> tuple[dict[Submission[Program], Any], float]:
        """Run a batch's work. Return the outcomes or errors of the requests whose work is over, and the cost."""
        works: list[Any] = [self._running[submission].work for submission in batch]
        job = self._running[batch[0]].job
        self._keep_on_device(job.lora)
        try:
            if not self.encoder_cache.holds(works[0], job):
                self._load_offloaded_weights(works)
            return self._decode(batch) if isinstance(works[0], Decode) else self._compute(batch, works)
        except _PassInterruptedError:
            return {}, 0
        except Exception as error:
            failure = self._explain(error, works[0].activity)
            if not isinstance(works[0], Denoise) or (len(batch) == 1 and not self._make_room_for(works[0], error)):
                # A failed decode step also loses the step that was in flight, so its whole batch fails.
                return {submission: self._explain(error, works[0].activity) for submission in batch}, 0
        # A denoising step can be repeated. So each request tries again alone, and only one that is at fault fails.
        how = f"for each of its {len(batch)} requests alone" if len(batch) > 1 else "with more weights on the host"
        log.warning("A denoising pass is repeated %s. %s", how, failure)
        del failure  # its traceback holds the failed pass's tensors
        all_outcomes, costs = zip(*[self._run([submission]) for submission in batch], strict=True)
        return {owner: value for outcomes in all_outcomes for owner, value in outcomes.items()}, sum(costs)

    def _make_room_for(self, work: Denoise, error: Exception) -> bool:
        """Offload more weights if that may cure a step's error. Return whether the step should be repeated."""
        if self.offload_manager is None or not isinstance(error, torch.OutOfMemoryError):
            return False
        widened = self.offload_manager.widen_margin()
        if widened and work.images[0].cache is not None:  # the cache may be half updated
            log.warning(
                "A denoising pass with a step cache ran out of memory, and cannot be repeated. "
                "More weights stay on the host from now on, so send the request again."
            )
            return False
        return widened

    def _keep_on_device(self, lora: LoadedLoRA | None) -> None:
        """Hold the LoRA of the latest work until other work runs, since the next request is likely to name it again."""
        with self._latest_lora.pop_all():  # the earlier one is released last, for it may be the same
            if lora:
                self._latest_lora.enter_context(lora.in_use())

    def _pass_is_unwanted(self) -> bool:
        return bool(self._in_pass) and all(running.cancelled for running in self._in_pass)

    def _load_offloaded_weights(self, works: Sequence[Prefill | Decode | Denoise | Compute]) -> None:
        """Move the weights that a batch needs to the device, if any are offloaded."""
        work, name = works[0], works[0].name
        if self.offload_manager is None or name not in WORK_KINDS:
            return
        tokens = sum(each.tokens for each in works if isinstance(each, Denoise | Compute))
        if isinstance(work, Encode):
            name = work.uses
        elif isinstance(work, Prefill) and work.deferred:  # it only embeds its tokens, for the pass that follows
            name = DENOISE
        elif isinstance(work, Prefill):
            tokens = len(work.prefix.token_keys) - work.lease.common_prefix_length(work.prefix.token_keys)
            if tokens < MANY_TOKENS and self._decoder:  # a few tokens need only a few experts, as in decoding
                name = DECODE
        self.offload_manager.prepare(name, tokens, self._scheduler.held_bytes)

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
        jobs = {work: self._running[owner].job for work, owner in owners.items()}
        return {owners[work]: outcome for work, outcome in self._decoder.step(jobs).items()}, self._costs.of(DECODE)

    def _compute(
        self, batch: list[Submission[Program]], works: list[Any]
    ) -> tuple[dict[Submission[Program], Any], float]:
        """Run a batch's denoising step, or one request's other work. Return the outcomes, and the cost."""
        work, job = works[0], self._running[batch[0]].job
        outcomes: Sequence[Any]
        with ExitStack() as stack:
            self._in_pass = [self._running[submission] for submission in batch]
            stack.callback(self._in_pass.clear)
            lora = job.lora.on_device(self.pool.storage.device) if job.lora else NO_LORA  # the same for the whole batch
            if isinstance(work, Prefill):
                assert self._prefill_model
                deferred, tokens = prefill(work, job, self._prefill_model, self.cache, lora)
                outcomes = [deferred]
            elif isinstance(work, Denoise):
                self._last_denoised = batch
                outcomes, tokens = self._denoiser.step(works, lora), sum(each.tokens for each in works)
            elif isinstance(work, Encode):
                outcome, tokens = self.encoder_cache.run(work, job, lora)
                outcomes = [outcome]
            else:
                outcomes, tokens = [work.run(lora)], work.tokens
        # Wait, so that this work's time and errors are not attributed to the next. A denoising step waits in `_agree`.
        if self.pool.storage.is_cuda and not isinstance(work, Denoise):
            with waiting.FOR_DEVICE:
                torch.cuda.current_stream().synchronize()
        return dict(zip(batch, outcomes, strict=True)), self._costs.of(work.name, tokens)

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
            if not isinstance(work, Agree):
                self._schedule(submission, work)

    def _schedule(self, submission: Submission[Program], work: Work) -> None:
        """Tell the scheduler what a request wants to do next."""
        job = self._running[submission].job
        reserve = work if isinstance(work, Reserve) else job.reserved
        shared = (job.lora, job.lora.nbytes) if job.lora else (None, 0)
        claim = Claim(reserve.pages, reserve.bytes, reserve.text_only, job.priority, shared)
        if isinstance(work, Hold):
            self._scheduler.hold(submission)
        elif not isinstance(work, Reserve):
            prefill_tokens = work.prefill_tokens if isinstance(work, Denoise) else 0
            self._scheduler.update(submission, claim, isinstance(work, Decode | Denoise), job.denoising, prefill_tokens)
        elif work.pages <= self.pool.capacity:
            self._scheduler.request(submission, claim)
        else:
            message = (
                f"This request may need a KV cache of {work.pages} tokens, and the pool holds {self.pool.capacity}. "
                "Raise kv_cache_memory_bytes, shorten the input, or lower max_new_tokens or the image size."
            )
            self.end(submission, OutOfMemoryError(message))


def _send_outcome(submission: Submission[Any], outcome: Result | CommandReply | DiptychError | None) -> None:
    if isinstance(outcome, DiptychError):
        for error in filter(None, (outcome, outcome.__cause__)):
            traceback.clear_frames(error.__traceback__)  # or a caller that keeps the error keeps its tensors alive
    if outcome is not None:
        submission.send(outcome)


class _PassInterruptedError(Exception):
    """All requests of the running pass have been cancelled."""


def _interrupt_when(networks: nn.Module, is_unwanted: Callable[[], bool]) -> list[RemovableHandle]:
    """Raise `_PassInterruptedError` before the next block or convolution whenever `is_unwanted()`. Return the hooks."""

    def check(*_: object) -> None:
        if is_unwanted() and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            raise _PassInterruptedError

    stacks = [module for module in networks.modules() if isinstance(module, nn.ModuleList | BlockStack)]
    blocks = {block for stack in stacks for block in stack}
    convolutions = {module for module in networks.modules() if isinstance(module, nn.Conv2d | nn.Conv3d)}
    return [module.register_forward_pre_hook(check) for module in blocks | convolutions]


def require_live_context(device: torch.device) -> None:
    """Raise `DeviceLostError` if the GPU can run nothing more in this process.

    Such errors are sticky: after a device-side assert or an illegal address, every later call of CUDA repeats it.
    """
    try:
        with waiting.FOR_DEVICE:
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise DeviceLostError(
            f"The CUDA context of {device} is dead ({cause}), and only a new process can use the GPU again. "
            "If this happens again, run `diptych doctor`, and set CUDA_LAUNCH_BLOCKING=1 to find the kernel."
        ) from error
