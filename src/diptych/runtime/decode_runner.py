"""Executes `Decode`, for all requests that are writing at once.

Everything that a step reads or advances lives on the device, so one CUDA graph holds the whole
step. The host launches each step before it reads the tokens of the one before: the GPU never
waits, and the price is one discarded step after a stop token.
"""

import functools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diptych.errors import DiptychError, NotFiniteError
from diptych.kernels.attention import BlockTables
from diptych.kv.pool import PagePool
from diptych.kv.prefix_cache import PrefixCache
from diptych.layers.batch import PagedBatch
from diptych.parallel import waiting
from diptych.runtime.cuda_graph import capture
from diptych.runtime.lora import LoRA
from diptych.runtime.model import Transformer
from diptych.runtime.sampler import NOT_FINITE, SamplingParams, sample
from diptych.runtime.work import Decode

_OPEN = -1  # a place on the tape that the sampler is to fill


@dataclass
class _Slot:
    number: int
    adapter: LoRA | None = None
    launched: int = 0
    tokens: list[int] = field(default_factory=list)


class DecodeRunner:
    def __init__(
        self, transformer: Transformer, pool: PagePool, cache: PrefixCache, slots: int, max_length: int, graphs: bool
    ) -> None:
        self._transformer, self._pool, self._cache = transformer, pool, cache
        self._device = device = pool.storage.device
        # A row for each seat; the first four are indexed by position in the sequence.
        self._token_ids = torch.zeros(slots, max_length + 1, dtype=torch.int64, device=device)
        self._pages = torch.zeros(slots, max_length, dtype=torch.int32, device=device)
        self._draws = torch.zeros(slots, max_length, dtype=torch.float64, device=device)
        self._positions = torch.zeros(slots, max_length, transformer.axes, dtype=torch.int32, device=device)
        self._cursor = torch.zeros(slots, dtype=torch.int64, device=device)
        greedy = SamplingParams().as_row(transformer.vocab_size)
        self._settings = torch.tensor([greedy] * slots, dtype=torch.float32, device=device)
        self._seen = torch.zeros(slots, transformer.vocab_size, dtype=torch.bool, device=device)
        self._banned = torch.zeros_like(self._seen)
        # A row for each member of the batch.
        self._members = torch.arange(slots, device=device)
        self._written = torch.zeros_like(self._members)

        self._slots: dict[Decode, _Slot] = {}
        self._order: list[int] = []
        self._in_flight: tuple[Sequence[Decode], list[Tensor], torch.cuda.Event | None] | None = None
        self._stream = torch.cuda.Stream() if graphs else None
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        if self._stream:
            self._compile(self._stream)

    def step(self, works: Mapping[Decode, LoRA | None]) -> dict[Decode, list[int] | DiptychError]:
        """Launch a step for `works`. Return the outcome of each work that the step before ended."""
        for work, adapter in works.items():
            if work not in self._slots:
                self._sit(work)
                self._slots[work].adapter = adapter if adapter and adapter.touches(self._transformer) else None
        earlier, self._in_flight = self._in_flight, None
        if batch := [work for work in works if self._slots[work].launched < len(work.draws)]:
            self._launch(batch)
        return self._collect(*earlier) if earlier else {}

    def leave(self, work: Decode) -> None:
        """Free the work's seat, if it has one. A token of its that is still in flight is ignored."""
        self._slots.pop(work, None)

    def forget_graphs(self) -> None:
        """For when weights have moved. Each is captured again when it is next needed."""
        self._graphs.clear()

    def _sit(self, work: Decode) -> None:
        number = min(set(range(len(self._cursor))) - {slot.number for slot in self._slots.values()})
        at, budget = len(work.lease), len(work.draws)
        self._cache.make_room(budget)
        work.lease.grow(budget)

        def write(row: Tensor, values: ArrayLike) -> None:
            source = torch.from_numpy(np.asarray(values))
            row[: len(source)].copy_(source.to(row.dtype), non_blocking=True)

        write(self._token_ids[number, at:], [work.history[-1], *work.forced, *[_OPEN] * budget][: budget + 1])
        write(self._pages[number], work.lease.pages)
        write(self._draws[number, at:], work.draws)
        write(
            self._positions[number, at:], at + np.arange(budget)[:, None] if work.positions is None else work.positions
        )
        write(self._cursor[number:], [at])
        write(self._settings[number], work.sampling.as_row(self._transformer.vocab_size))
        vocabulary = np.arange(self._transformer.vocab_size)
        write(self._seen[number], np.isin(vocabulary, work.history))
        write(self._banned[number], ~np.isin(vocabulary, vocabulary if work.allowed is None else work.allowed))
        self._slots[work] = _Slot(number)

    def _launch(self, batch: Sequence[Decode]) -> None:
        """Those without an adapter go together, and each other one alone."""
        groups: dict[LoRA | None, list[Decode]] = {}
        for work in batch:
            groups.setdefault(self._slots[work].adapter, []).append(work)
            self._slots[work].launched += 1
        tokens = []
        for adapter, group in groups.items():
            if (order := [self._slots[work].number for work in group]) != self._order:
                self._members[: len(order)].copy_(torch.tensor(order), non_blocking=True)
                self._order = order
            if self._stream and not adapter:
                self._graph(len(group), self._stream).replay()
            else:
                with adapter.applied(self._device) if adapter else nullcontext():
                    self._advance(len(group))
            tokens.append(self._written[: len(group)].to("cpu", non_blocking=True, copy=True))
        arrived = torch.cuda.current_stream().record_event() if self._written.is_cuda else None
        self._in_flight = [work for group in groups.values() for work in group], tokens, arrived

    def _collect(
        self, batch: Sequence[Decode], tokens: list[Tensor], arrived: torch.cuda.Event | None
    ) -> dict[Decode, list[int] | DiptychError]:
        if arrived is not None:
            with waiting.FOR_DEVICE:
                arrived.synchronize()
        ended: dict[Decode, list[int] | DiptychError] = {}
        for work, token in zip(batch, torch.cat(tokens).tolist(), strict=True):
            if (slot := self._slots.get(work)) is None:
                continue
            if token == NOT_FINITE:
                ended[work] = NotFiniteError(
                    "The model's logits are not finite. Check that the checkpoint is intact, or try higher precision."
                )
            else:
                slot.tokens.append(token)
                work.on_token(token)
                if token in work.stop or len(slot.tokens) == len(work.draws):
                    work.lease.commit([work.history[-1], *slot.tokens[:-1]])
                    ended[work] = slot.tokens
        for work in ended:
            self.leave(work)
        return ended

    def _advance(self, size: int) -> None:
        """One step for the first `size` members: all that a graph holds."""
        slots = self._members[:size]
        at = self._cursor[slots]
        after = at + 1
        batch = PagedBatch(
            self._positions[slots, at],
            BlockTables(self._pages, slots, after),
            self._pages[slots, at],
            self._pool.storage,
        )
        logits = self._transformer.logits(self._transformer(self._transformer.embed(self._token_ids[slots, at]), batch))
        sampled = sample(logits, self._settings[slots], self._draws[slots, at], self._seen[slots], self._banned[slots])
        given = self._token_ids[slots, after]
        self._written[:size] = token = torch.where(given == _OPEN, sampled, given)
        self._token_ids[slots, after] = token = token.clamp_min(0)
        self._seen[slots, token] = token >= 0
        self._cursor[slots] = after

    def _compile(self, stream: torch.cuda.Stream) -> None:
        """A graph for every batch size, so that nothing is padded; largest first, into one memory pool."""
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in range(len(self._members), 0, -1):
                self._cursor.zero_()
                self._advance(size)  # compiles the kernels; it touches only the spare page
                self._graph(size, stream)
        stream.synchronize()

    def _graph(self, size: int, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        if size not in self._graphs:
            memory = next((graph.pool() for graph in self._graphs.values()), None)
            self._graphs[size], _ = capture(functools.partial(self._advance, size), stream, memory)
        return self._graphs[size]
