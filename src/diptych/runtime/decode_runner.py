"""Runs `Decode` work, with continuous batching over all requests that are generating tokens.

Each request has a slot: one row in each of the runner's persistent tensors. Everything that a step reads or updates
is on the device, so one CUDA graph holds the whole step, sampling included. The CPU launches each step before it
reads the tokens of the one before, so the GPU never waits. The price is one discarded step after a stop token.

A step may yield several tokens, by coupled speculative Jacobi decoding (arXiv 2510.24211), which needs no draft model:

1. The pass takes each sequence's last token and a window of guesses for the tokens after it, and samples every row.
2. The first sample is the next token. If it equals the first guess, the second row had the right input, so its sample
   is a token too, and so on. These are the tokens of plain decoding, which is the case of an empty window.
3. The remaining samples are the next step's guesses. Each position has its own fixed seed, so its sample often stays
   the same although tokens before it have changed.

The KV of a rejected guess needs no rollback: the next step overwrites it before any row reads it.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diptych.errors import DiptychError, NotFiniteError
from diptych.kernels.attention import BlockTables
from diptych.kernels.sampling import NOT_FINITE, SamplingParams, score_tokens
from diptych.kv.pool import NULL_PAGE, Integers, PagePool
from diptych.kv.prefix_cache import PrefixCache
from diptych.layers.batch import PagedBatch
from diptych.layers.lora import NO_LORA, LoRA
from diptych.parallel import waiting
from diptych.parallel.group import Group
from diptych.request import MAX_TOP_LOGPROBS
from diptych.result import TokenLogprob
from diptych.runtime.cuda_graph import capture
from diptych.runtime.job import Job
from diptych.runtime.lora import LoadedLoRA
from diptych.runtime.model import ARModel
from diptych.runtime.speculation import Acceptance, WindowPolicy
from diptych.runtime.work import Decode

_NOT_FORCED = -1  # in `_forced`
_REJECTED = -1  # in `_output_ids`, for a sample that follows a wrong guess
_NEVER, _IF_RIGHT, _ALWAYS = -1, 0, 1  # when a guess is accepted; adding 1 for a right guess makes that positive


@dataclass
class _Slot:
    """The CPU's record of one `Decode`."""

    index: int  # its row in the persistent tensors
    job: Job
    lora: LoadedLoRA | None
    top_logprobs: int | None  # see `Job`
    tokens: list[int] = field(default_factory=list)  # read so far
    acceptance: Acceptance = field(default_factory=Acceptance)


class _Shape(NamedTuple):
    """The shape of a pass. Each has a CUDA graph of its own, so nothing is padded."""

    batch_size: int
    window: int = 0
    top_logprobs: int | None = None  # None if no request wants log-probabilities

    @property
    def rows(self) -> int:
        return self.batch_size * (self.window + 1)


class _InFlight(NamedTuple):
    """A step that has been launched, and whose tokens have not been read yet."""

    rows: Mapping[Decode, slice]  # each work's part of the two tensors, which are on the CPU
    tokens: Tensor
    scores: Tensor
    copied: torch.cuda.Event | None  # they are valid once this has happened


class DecodeRunner:
    """Generates at least one token for each of up to `slots` requests at every call of `step`."""

    def __init__(
        self,
        ar_model: ARModel,
        pool: PagePool,
        cache: PrefixCache,
        slots: int,
        max_length: int,
        cuda_graphs: bool,
        replicas: Group,
        num_speculative_tokens: int | None,
    ) -> None:
        self._replicas = replicas
        self._ar_model, self._pool, self._cache = ar_model, pool, cache
        self._device = device = pool.storage.device
        self._policy = WindowPolicy.of(ar_model, num_speculative_tokens)
        most_rows = self._policy.largest + 1  # of one sequence
        self._margin = 2 * most_rows  # a step reads and writes up to so many columns after a sequence's end
        self._offsets = torch.arange(self._margin, device=device)
        self._true = torch.tensor(True, device=device)  # a graph cannot copy a constant from the CPU
        # These have a row for each slot, and a column for each index in its sequence.
        shape = slots, max_length + 1 + self._margin
        self._token_ids = torch.zeros(shape, dtype=torch.int64, device=device)  # the tokens, and then the guesses
        self._block_tables = torch.zeros(shape, dtype=torch.int32, device=device)
        self._positions = torch.zeros(*shape, ar_model.position_axes, dtype=torch.int32, device=device)
        # So do these, which say how the token after that index is chosen.
        self._seeds = torch.zeros_like(self._token_ids)
        self._forced = torch.zeros_like(self._token_ids)
        self._accepts = torch.zeros(shape, dtype=torch.int8, device=device)
        # These have a row for each slot.
        self._num_computed = torch.zeros(slots, dtype=torch.int64, device=device)  # tokens whose KV is in the pool
        greedy = SamplingParams().as_row(ar_model.vocab_size)
        self._sampling_params = torch.tensor([greedy] * slots, dtype=torch.float32, device=device)
        self._seen = torch.zeros(slots, ar_model.vocab_size, dtype=torch.bool, device=device)
        self._banned = torch.zeros_like(self._seen)
        # These have an entry for each request of the current pass, and for each of its rows.
        self._batch_slots = torch.arange(slots, device=device)
        self._output_ids = torch.zeros(slots * most_rows, dtype=torch.int64, device=device)
        self._most_top = min(MAX_TOP_LOGPROBS, ar_model.vocab_size)
        self._scores = torch.zeros(slots * most_rows, 1 + 2 * self._most_top, dtype=torch.float32, device=device)
        # Steps copy those two to these pairs in turn. Pinned tensors for each step would do too, but freeing one
        # after a device-side assert aborts the process.
        on_host = functools.partial(torch.zeros_like, device="cpu", pin_memory=device.type == "cuda")
        self._host_outputs = itertools.cycle([(on_host(self._output_ids), on_host(self._scores)) for _ in range(2)])

        self._slots: dict[Decode, _Slot] = {}
        self._last_batch_slots: list[int] = []  # what was last copied to `_batch_slots`
        self._in_flight: _InFlight | None = None
        self._stream = torch.cuda.Stream() if cuda_graphs else None
        self._graphs: dict[_Shape, torch.cuda.CUDAGraph] = {}
        if self._stream:
            self._warm_up(self._stream)

    def step(self, works: Mapping[Decode, Job]) -> dict[Decode, list[int] | DiptychError]:
        """Launch a step for `works`, and return the outcomes of those that the previous step finished."""
        for work, job in works.items():
            if work not in self._slots:
                self._assign_slot(work, job)
        previous, self._in_flight = self._in_flight, None
        pending = previous.rows if previous else {}  # each of these is about to get at least one token
        batch = [work for work in works if len(self._slots[work].tokens) + int(work in pending) < len(work.seeds)]
        if batch:
            self._launch(batch)
        return self._collect(previous) if previous else {}

    def remove(self, work: Decode) -> None:
        """Free the work's slot, if it has one. Any token that is still in flight for it will be ignored."""
        self._slots.pop(work, None)

    def clear_graphs(self) -> None:
        """Drop the CUDA graphs, because weights have moved. Each is captured again when it is next needed."""
        self._graphs.clear()

    def _assign_slot(self, work: Decode, job: Job) -> None:
        """Give the work a free slot, allocate pages for all tokens that it may generate, and fill the slot's rows."""
        taken = {slot.index for slot in self._slots.values()}
        index = min(set(range(len(self._num_computed))) - taken)
        start, max_tokens = len(work.lease), len(work.seeds)
        self._cache.make_room(max_tokens)
        work.lease.grow(max_tokens)

        def upload(row: Tensor, values: ArrayLike) -> None:
            source = torch.from_numpy(np.asarray(values))
            row[: len(source)].copy_(source.to(row.dtype), non_blocking=True)

        positions = start + np.arange(max_tokens)[:, None] if work.positions is None else work.positions
        # The last token of the history is the first step's input, and all of its guesses.
        upload(self._token_ids[index, start:], np.full(max_tokens + self._margin, work.history[-1]))
        # A window may reach past the last token. Those rows have no pages, and are never accepted.
        upload(self._block_tables[index], np.pad(work.lease.pages, (0, self._margin), constant_values=NULL_PAGE))
        upload(self._accepts[index, start:], np.pad(_accepts(work), (0, self._margin), constant_values=_NEVER))
        upload(self._positions[index, start:], positions)
        upload(self._seeds[index, start:], work.seeds)
        upload(self._forced[index, start:], [*work.forced, *[_NOT_FORCED] * max_tokens][:max_tokens])
        upload(self._num_computed[index:], [start])
        upload(self._sampling_params[index], work.sampling.as_row(self._ar_model.vocab_size))
        vocabulary = np.arange(self._ar_model.vocab_size)
        upload(self._seen[index], np.isin(vocabulary, work.history))
        upload(self._banned[index], ~np.isin(vocabulary, vocabulary if work.allowed is None else work.allowed))
        lora = job.lora if job.lora and job.lora.applies_to(self._ar_model) else None
        self._slots[work] = _Slot(index, job, lora, job.top_logprobs if work.is_output else None)

    def _launch(self, batch: Sequence[Decode]) -> None:
        """Start a step without waiting for it. Requests with the same LoRAs share a forward pass."""
        groups: dict[LoadedLoRA | None, list[Decode]] = {}
        for work in batch:
            groups.setdefault(self._slots[work].lora, []).append(work)
        (tokens, scores), rows, first_row = next(self._host_outputs), dict[Decode, slice](), 0
        for lora, group in groups.items():
            shape = self._launch_pass([self._slots[work] for work in group], lora)
            tokens[first_row:][: shape.rows].copy_(self._output_ids[: shape.rows], non_blocking=True)
            if shape.top_logprobs is not None:
                scores[first_row:][: shape.rows].copy_(self._scores[: shape.rows], non_blocking=True)
            for work in group:
                rows[work] = slice(first_row, first_row + shape.window + 1)
                first_row = rows[work].stop
        copied = torch.cuda.current_stream().record_event() if self._output_ids.is_cuda else None
        self._in_flight = _InFlight(rows, tokens, scores, copied)

    def _launch_pass(self, slots: Sequence[_Slot], lora: LoadedLoRA | None) -> _Shape:
        """Start one forward pass. With any LoRA, it runs without a CUDA graph."""
        window = self._policy.next_window([slot.acceptance for slot in slots])
        top = max((slot.top_logprobs for slot in slots if slot.top_logprobs is not None), default=None)
        shape = _Shape(len(slots), window, self._most_top if top else top)  # so that all counts share a graph
        indices = [slot.index for slot in slots]
        if indices != self._last_batch_slots:
            self._batch_slots[: len(slots)].copy_(torch.tensor(indices), non_blocking=True)
            self._last_batch_slots = indices
        if self._stream and not lora:
            self._graph_for(shape, self._stream).replay()
        else:
            self._run_step(shape, lora.on_device(self._device) if lora else NO_LORA)
        if self._replicas.size > 1:  # TP groups may round differently, so each could sample other tokens
            self._advance(self._replicas.from_first(self._output_ids[: shape.rows]), *self._cells(shape))
            if top is not None:
                self._scores[: shape.rows] = self._replicas.from_first(self._scores[: shape.rows])
        return shape

    def _collect(self, step: _InFlight) -> dict[Decode, list[int] | DiptychError]:
        """Wait for a step's tokens, report each to its work, and return the outcomes of the works that finished."""
        if step.copied is not None:
            with waiting.FOR_DEVICE:
                step.copied.synchronize()
        finished: dict[Decode, list[int] | DiptychError] = {}
        for work, rows in step.rows.items():
            if work not in self._slots:  # it finished or was cancelled after this step was launched
                continue
            if (outcome := self._take_tokens(work, step.tokens[rows].tolist(), step.scores[rows])) is not None:
                finished[work] = outcome
                self.remove(work)
        return finished

    def _take_tokens(self, work: Decode, output: list[int], scores: Tensor) -> list[int] | DiptychError | None:
        """Report a work's part of one pass's output to it. Return its outcome if it has finished."""
        slot = self._slots[work]
        tokens = [token for token in output if token != _REJECTED]
        if window := len(output) - 1:
            slot.acceptance.observe(len(tokens) - 1, window)
        slot.job.count_decode_pass()
        for row, token in enumerate(tokens):
            logprob, *top = [0.0] if slot.top_logprobs is None else scores[row].tolist()
            if token == NOT_FINITE or not math.isfinite(logprob):  # a forced token is never NOT_FINITE
                return NotFiniteError(
                    "The model's logits are not finite. Check that the checkpoint is intact, or try higher precision."
                )
            if slot.top_logprobs is not None:
                values, ids = top[: self._most_top], top[self._most_top :][: slot.top_logprobs]
                likeliest = dict(zip(map(int, ids), values, strict=False))
                slot.job.logprobs.append(TokenLogprob(token, logprob, len(slot.tokens) < len(work.forced), likeliest))
                slot.job.emit(slot.job.logprobs[-1])
            slot.tokens.append(token)
            slot.job.count_decoded_token()
            if work.on_token(token) or token in work.stop or len(slot.tokens) == len(work.seeds):
                work.lease.commit([work.history[-1], *slot.tokens[:-1]])
                return slot.tokens
        return None

    def _cells(self, shape: _Shape) -> tuple[Tensor, Tensor]:
        """Return each row's slot, and its input's index in the sequence, both as `[batch_size, window + 1]`."""
        slots = self._batch_slots[: shape.batch_size, None]
        first = self._num_computed[slots]
        if not shape.window:
            return slots, first
        return slots.repeat(1, shape.window + 1), first + self._offsets[: shape.window + 1]

    def _run_step(self, shape: _Shape, lora: LoRA) -> None:
        """Run one step for the first of `_batch_slots`. This is all that a CUDA graph holds."""
        ar_model, window, cells = self._ar_model, shape.window, self._cells(shape)
        slots, indices = (each.flatten() for each in cells)
        inputs = self._token_ids[cells]
        block_tables = BlockTables(self._block_tables, slots, indices + 1)
        slot_mapping = self._block_tables[slots, indices]  # each layer writes the row's KV to this page
        batch = PagedBatch(self._positions[slots, indices], block_tables, slot_mapping, self._pool.storage)
        logits = ar_model.logits(ar_model(ar_model.embed(inputs.flatten()), batch, lora), lora)

        seen = self._seen[slots]
        if window:  # the repetition penalty of a row also covers the guesses up to its own
            guesses = inputs[:, 1:].clamp_max(ar_model.vocab_size - 1)  # a prompt's token may have no logit
            so_far = torch.minimum(self._offsets[:window, None], self._offsets[:window])
            seen.view(*inputs.shape, -1)[:, 1:].scatter_(2, guesses[:, so_far], True)
        params, seeds = self._sampling_params[slots], self._seeds[slots, indices]
        sampled = ar_model.kernels.sample(logits, params, seeds, seen, self._banned[slots])
        forced, samples = self._forced[slots, indices], self._output_ids[: shape.rows]
        torch.where(forced == _NOT_FORCED, sampled, forced, out=samples)
        if shape.top_logprobs is not None:
            scores = score_tokens(logits, samples.clamp_min(0), shape.top_logprobs)
            self._scores[: shape.rows, : scores.shape[1]] = scores
        if self._replicas.size == 1:  # otherwise `_launch_pass` takes the first TP group's samples, outside the graph
            self._advance(samples, *cells)

    def _advance(self, samples: Tensor, slots: Tensor, indices: Tensor) -> None:
        """Append the accepted samples to their sequences, output them, and keep the others as guesses."""
        output, window = self._output_ids[: len(samples)].view_as(indices), indices.shape[1] - 1
        samples, following = samples.view_as(indices), indices + 1
        tokens = samples.clamp_min(0)  # the next step runs before the CPU sees NOT_FINITE, and needs a valid id
        if window:
            may_go_on = self._accepts[slots, indices] + (samples == self._token_ids[slots, following]) > 0
            num_accepted = may_go_on[:, :window].cumprod(1).sum(1, keepdim=True)
            accepted = self._offsets[: window + 1] <= num_accepted
            samples, appended = samples.masked_fill(~accepted, _REJECTED), torch.where(accepted, tokens, tokens[:, :1])
            self._num_computed[slots[:, :1]] = following[:, :1] + num_accepted
            self._token_ids[slots, following + (window + 1)] = tokens[:, -1:]  # the first guess for new positions
        else:  # the same, in fewer kernels
            self._num_computed[slots], appended = following, tokens
        self._token_ids[slots, following] = tokens
        self._seen[slots, appended] = self._true
        output.copy_(samples)

    def _warm_up(self, stream: torch.cuda.Stream) -> None:
        """Compile the kernels, and capture the largest batch size, whose memory pool then serves all others."""
        stream.wait_stream(torch.cuda.current_stream())
        full_batch = _Shape(len(self._batch_slots))
        with torch.cuda.stream(stream):
            for shape in dict.fromkeys((_Shape(1), _Shape(1, self._policy.largest), full_batch)):
                self._num_computed.zero_()
                self._run_step(shape, NO_LORA)  # it touches only NULL_PAGE
            self._graph_for(full_batch, stream)
        stream.synchronize()

    def _graph_for(self, shape: _Shape, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        """Return the graph of one shape of pass, and capture it if it is new."""
        if shape not in self._graphs:
            memory_pool = next((graph.pool() for graph in self._graphs.values()), None)
            self._graphs[shape], _ = capture(lambda: self._run_step(shape, NO_LORA), stream, memory_pool)
        return self._graphs[shape]


def _accepts(work: Decode) -> Integers:
    """Return when the guess for each of a work's tokens is accepted. That of the last never is, which ends the pass."""
    count = len(work.seeds)
    accepts = np.full(count, _IF_RIGHT)
    if work.forced_tokens_per_pass is not None:
        passes = np.arange(count + 1) // work.forced_tokens_per_pass  # the one in which each token is to come
        accepts = np.where(passes[:-1] == passes[1:], _ALWAYS, _NEVER)
    accepts[-1] = _NEVER
    return accepts
