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

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diptych.errors import DiptychError, NotFiniteError
from diptych.kernels.attention import BlockTables
from diptych.kernels.sampling import NOT_FINITE, SamplingParams
from diptych.kv.pool import NULL_PAGE, Integers, PagePool
from diptych.kv.prefix_cache import PrefixCache
from diptych.layers.batch import PagedBatch
from diptych.layers.lora import NO_LORA, LoRA
from diptych.parallel import waiting
from diptych.parallel.group import Group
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
    passes: int = 0  # launched so far
    tokens: list[int] = field(default_factory=list)  # read so far
    acceptance: Acceptance = field(default_factory=Acceptance)


class _InFlight(NamedTuple):
    """A step that has been launched, and whose tokens have not been read yet."""

    rows: Mapping[Decode, slice]  # each work's part of `tokens`
    tokens: Tensor  # on the CPU
    copied: torch.cuda.Event | None  # `tokens` is valid once this has happened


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
        # Steps copy their tokens to these two rows in turn. A pinned tensor for each step would do too, but freeing
        # one after a device-side assert aborts the process.
        host_rows = torch.zeros(2, slots * most_rows, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._host_rows = itertools.cycle(host_rows)

        self._slots: dict[Decode, _Slot] = {}
        self._last_batch_slots: list[int] = []  # what was last copied to `_batch_slots`
        self._in_flight: _InFlight | None = None
        self._stream = torch.cuda.Stream() if cuda_graphs else None
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}  # by batch size and window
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
        self._slots[work] = _Slot(index, job, job.lora if job.lora and job.lora.applies_to(self._ar_model) else None)

    def _launch(self, batch: Sequence[Decode]) -> None:
        """Start a step without waiting for it. Requests with the same LoRAs share a forward pass."""
        groups: dict[LoadedLoRA | None, list[Decode]] = {}
        for work in batch:
            groups.setdefault(self._slots[work].lora, []).append(work)
        tokens, rows, first_row = next(self._host_rows), dict[Decode, slice](), 0
        for lora, group in groups.items():
            output = self._launch_pass([self._slots[work] for work in group], lora)
            tokens[first_row:][: output.numel()].copy_(output.flatten(), non_blocking=True)
            for work in group:
                rows[work] = slice(first_row, first_row + output.shape[1])
                first_row = rows[work].stop
        copied = torch.cuda.current_stream().record_event() if self._output_ids.is_cuda else None
        self._in_flight = _InFlight(rows, tokens[:first_row], copied)

    def _launch_pass(self, slots: Sequence[_Slot], lora: LoadedLoRA | None) -> Tensor:
        """Start one forward pass, and return its output. With any LoRA, it runs without a CUDA graph."""
        window = self._policy.choose([slot.acceptance.rate for slot in slots], max(slot.passes for slot in slots))
        for slot in slots:
            slot.passes += 1
        indices = [slot.index for slot in slots]
        if indices != self._last_batch_slots:
            self._batch_slots[: len(slots)].copy_(torch.tensor(indices), non_blocking=True)
            self._last_batch_slots = indices
        if self._stream and not lora:
            self._graph_for(len(slots), window, self._stream).replay()
        else:
            self._run_step(len(slots), window, lora.on_device(self._device) if lora else NO_LORA)
        output = self._output(len(slots), window)
        if self._replicas.size > 1:  # TP groups may round differently, so each could sample other tokens
            self._advance(self._replicas.from_first(output), *self._cells(len(slots), window))
        return output

    def _collect(self, step: _InFlight) -> dict[Decode, list[int] | DiptychError]:
        """Wait for a step's tokens, report each to its work, and return the outcomes of the works that finished."""
        if step.copied is not None:
            with waiting.FOR_DEVICE:
                step.copied.synchronize()
        output = step.tokens.tolist()
        finished: dict[Decode, list[int] | DiptychError] = {}
        for work, rows in step.rows.items():
            if work not in self._slots:  # it finished or was cancelled after this step was launched
                continue
            if (outcome := self._take_tokens(work, output[rows])) is not None:
                finished[work] = outcome
                self.remove(work)
        return finished

    def _take_tokens(self, work: Decode, output: list[int]) -> list[int] | DiptychError | None:
        """Report a work's part of one pass's output to it. Return its outcome if it has finished."""
        slot = self._slots[work]
        tokens = [token for token in output if token != _REJECTED]
        if window := len(output) - 1:
            slot.acceptance.observe(len(tokens) - 1, window)
        slot.job.count_decode_pass()
        for token in tokens:
            if token == NOT_FINITE:
                return NotFiniteError(
                    "The model's logits are not finite. Check that the checkpoint is intact, or try higher precision."
                )
            slot.tokens.append(token)
            slot.job.count_decoded_token()
            if work.on_token(token) or token in work.stop or len(slot.tokens) == len(work.seeds):
                work.lease.commit([work.history[-1], *slot.tokens[:-1]])
                return slot.tokens
        return None

    def _output(self, batch_size: int, window: int) -> Tensor:
        return self._output_ids[: batch_size * (window + 1)].view(batch_size, window + 1)

    def _cells(self, batch_size: int, window: int) -> tuple[Tensor, Tensor]:
        """Return each row's slot, and its input's index in the sequence, both as `[batch_size, window + 1]`."""
        slots = self._batch_slots[:batch_size, None]
        return slots.expand(-1, window + 1), self._num_computed[slots] + self._offsets[: window + 1]

    def _run_step(self, batch_size: int, window: int, lora: LoRA) -> None:
        """Run one step for the first `batch_size` of `_batch_slots`. This is all that a CUDA graph holds."""
        ar_model, cells = self._ar_model, self._cells(batch_size, window)
        slots, indices = (each.flatten().contiguous() for each in cells)
        inputs = self._token_ids[cells]
        block_tables = BlockTables(self._block_tables, slots, indices + 1)
        slot_mapping = self._block_tables[slots, indices]  # each layer writes the row's KV to this page
        batch = PagedBatch(self._positions[slots, indices], block_tables, slot_mapping, self._pool.storage)
        logits = ar_model.logits(ar_model(ar_model.embed(inputs.flatten()), batch, lora), lora)

        seen = self._seen[slots]
        if window:  # the repetition penalty of a row also covers the guesses up to its own
            guesses = inputs[:, 1:].clamp_max(ar_model.vocab_size - 1)  # a prompt's token may have no logit
            so_far = torch.minimum(self._offsets[:window, None], self._offsets[:window])
            seen.view(batch_size, window + 1, -1)[:, 1:].scatter_(2, guesses[:, so_far], True)
        params, seeds = self._sampling_params[slots], self._seeds[slots, indices]
        sampled = ar_model.kernels.sample(logits, params, seeds, seen, self._banned[slots])
        forced, output = self._forced[cells], self._output(batch_size, window)
        torch.where(forced == _NOT_FORCED, sampled.view_as(forced), forced, out=output)
        if self._replicas.size == 1:  # otherwise `_launch_pass` takes the first TP group's samples, outside the graph
            self._advance(output, *cells)

    def _advance(self, samples: Tensor, slots: Tensor, indices: Tensor) -> None:
        """Append the accepted samples to their sequences, output them, and keep the others as guesses."""
        batch_size, window = len(samples), samples.shape[1] - 1
        tokens = samples.clamp_min(0)  # the next step runs before the CPU sees NOT_FINITE, and needs a valid id
        following = indices + 1
        if not window:
            self._output(batch_size, window).copy_(samples)
            self._token_ids[slots, following] = tokens
            self._seen[slots, tokens] = tokens >= 0  # True, as a tensor that is already on the device
            self._num_computed[slots] = following
            return
        is_right = samples == self._token_ids[slots, following]
        guesses_accepted = (self._accepts[slots, indices] + is_right > 0)[:, :window].cumprod(1).sum(1, keepdim=True)
        accepted = self._offsets[: window + 1] <= guesses_accepted
        self._output(batch_size, window).copy_(samples.masked_fill(~accepted, _REJECTED))
        self._seen[slots, torch.where(accepted, tokens, tokens[:, :1])] = tokens >= 0
        self._num_computed[slots[:, :1]] = following[:, :1] + guesses_accepted
        self._token_ids[slots, following] = tokens
        self._token_ids[slots, following + window + 1] = tokens[:, -1:]  # the first guess for positions that are new

    def _warm_up(self, stream: torch.cuda.Stream) -> None:
        """Compile the kernels, and capture the largest batch size, whose memory pool then serves all others."""
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for batch_size, window in sorted({(1, 0), (1, self._policy.largest), (len(self._batch_slots), 0)}):
                self._num_computed.zero_()
                self._run_step(batch_size, window, NO_LORA)  # it touches only NULL_PAGE
            self._graph_for(len(self._batch_slots), 0, stream)
        stream.synchronize()

    def _graph_for(self, batch_size: int, window: int, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        """Return the graph of one shape of pass, and capture it if it is new. So nothing is padded."""
        if (batch_size, window) not in self._graphs:
            memory_pool = next((graph.pool() for graph in self._graphs.values()), None)
            graph, _ = capture(lambda: self._run_step(batch_size, window, NO_LORA), stream, memory_pool)
            self._graphs[batch_size, window] = graph
        return self._graphs[batch_size, window]


def _accepts(work: Decode) -> Integers:
    """Return when the guess for each of a work's tokens is accepted. That of the last never is, which ends the pass."""
    count = len(work.seeds)
    accepts = np.full(count, _IF_RIGHT)
    if work.forced_tokens_per_pass is not None:
        passes = np.arange(count + 1) // work.forced_tokens_per_pass  # the one in which each token is to come
        accepts = np.where(passes[:-1] == passes[1:], _ALWAYS, _NEVER)
    accepts[-1] = _NEVER
    return accepts
