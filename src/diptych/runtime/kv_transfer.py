"""Moves a request's handoff, with its KV cache, from the AR stage's ranks to the denoising stage's.

The AR stage exports tensors through a connector and reports handles to them, and the denoising stage fetches those.
A failed transfer costs only time: whatever does not arrive is computed again.
"""

import functools
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from diptych.kv.prefix_cache import PrefixCache
from diptych.parallel.connectors import Connector, Descriptor
from diptych.parallel.world import World
from diptych.result import Result, TokenLogprob
from diptych.runtime.handoff import Handoff, TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.work import Hold, Steps, Transfer

_KV = "kv"  # the KV cache's name among the exported tensors
_POLL_SECONDS = 0.05  # that one tick waits for the transfer
_POLL_COST = 8192  # charged to the scheduler as tokens, so that other requests get a step between two polls
_FAILED, _PENDING, _ARRIVED = range(3)  # ordered so that the minimum over the ranks is their common state


class TensorHandle(Struct, frozen=True):
    """All that another process needs to fetch an exported tensor."""

    descriptor: Descriptor
    shape: list[int]
    dtype: str


class HandoffMetadata(Struct, frozen=True, tag=True):
    """What one rank of the AR stage tells the denoising stage."""

    values: dict[str, Any]  # the handoff's plain data
    timings: dict[str, int | float]
    token_keys: list[int]  # of the tokens in the exported KV cache
    kv_heads: list[int]  # the checkpoint's numbers of the heads in it
    kv_layers: list[int]  # and those of its layers
    tensors: dict[str, TensorHandle]
    export_error: str  # empty unless exporting failed
    logprobs: list[TokenLogprob] = []


class TransferDone(Struct, frozen=True, tag=True):
    """Says that the denoising stage no longer needs a request's exported tensors."""


@dataclass(frozen=True)
class KVTransfer:
    """One rank's end of the transfer. `send` and `receive` each turn a two-stage program into that stage's program."""

    connector: Connector
    world: World
    cache: PrefixCache
    kv_heads: Sequence[int]  # the checkpoint's numbers of the heads in this rank's pool

    def send(self, program: TwoStageProgram, job: Job) -> Steps[Result]:
        """Run the AR phase and export its handoff. The tensors stay exported until the request is cancelled."""
        handoff = yield from program.run_ar_phase(job)
        if isinstance(handoff, Result):
            return handoff
        job.timings["handoff_seconds"] = 0.0
        values = dict(handoff.payload)
        token_keys = handoff.lease.token_keys.tolist() if handoff.lease and job.kv_reuse else []
        with ExitStack() as exports:
            tensors, error = yield Transfer(lambda _: self._export(handoff, bool(token_keys), exports), 0)
            job.release()
            heads, layers = list(self.kv_heads), list(self.cache.pool.layers)
            job.emit(
                HandoffMetadata(values, dict(job.timings), token_keys, heads, layers, tensors, error, job.logprobs)
            )
            while True:
                yield Hold()

    def receive(self, program: TwoStageProgram, handoffs: Sequence[HandoffMetadata], job: Job) -> Steps[Result]:
        """Run the denoising phase from the metadata of all ranks of the AR stage."""
        job.timings.update(handoffs[0].timings)
        job.logprobs = handoffs[0].logprobs
        handoff = _RemoteHandoff(self, handoffs)
        result = yield from program.run_denoise_phase(job, handoff)
        result.warnings.extend(handoff.warnings)
        return result

    def _export(self, handoff: Handoff, with_kv: bool, exports: ExitStack) -> tuple[dict[str, TensorHandle], str]:
        """Return handles to this rank's share of the handoff, or else no handles and the reason."""

        def export(tensor: Tensor) -> TensorHandle:
            descriptor = exports.enter_context(self.connector.export(tensor.contiguous().view(-1).view(torch.uint8)))
            return TensorHandle(descriptor, list(tensor.shape), str(tensor.dtype).removeprefix("torch."))

        try:
            tensors = dict(handoff.tensors) if self.world.rank == 0 else {}  # they are the same on all ranks
            if with_kv and handoff.lease:
                tensors[_KV] = handoff.lease.export_kv()
            return {name: export(tensor) for name, tensor in tensors.items()}, ""
        except Exception as error:
            return {}, _first_line(error)


class _RemoteHandoff(Handoff):
    """A handoff whose tensors are still in the AR stage's processes."""

    def __init__(self, transfer: KVTransfer, handoffs: Sequence[HandoffMetadata]) -> None:
        super().__init__(handoffs[0].values)
        self.warnings: list[str] = []
        self._transfer = transfer
        self._handoffs = handoffs

    def wait_for_transfer(self, job: Job, max_tokens: int) -> Steps[None]:
        """Fetch the tensors in a thread, and poll it from the loop, so that a slow network delays no other request."""
        transfer = self._transfer
        fetched: Future[tuple[dict[str, Tensor], list[list[Tensor]]]] = Future()
        token_keys = np.array(self._handoffs[0].token_keys[:max_tokens] if job.kv_reuse else [], np.int64)
        deadline = time.monotonic() + transfer.connector.timeout

        def fetch() -> None:
            try:
                fetched.set_result(self._fetch(len(token_keys)))
            except Exception as error:
                fetched.set_exception(error)

        def poll() -> int:
            wait([fetched], min(_POLL_SECONDS, max(deadline - time.monotonic(), 0)))
            if fetched.done():  # even after the deadline, which other requests' work may have used up
                state = _FAILED if fetched.exception() else _ARRIVED
            else:
                state = _PENDING if time.monotonic() < deadline else _FAILED
            (state,) = transfer.world.all_reduce_min([state])
            if state == _ARRIVED:
                self.tensors, heads = fetched.result()
                transfer.cache.make_room(len(token_keys))
                self.lease = job.lease()
                self.lease.import_kv(token_keys, (torch.stack(layers) for layers in heads))
            return state

        threading.Thread(target=fetch, name="diptych-fetch", daemon=True).start()
        state = _PENDING
        while state == _PENDING:
            state = yield Transfer(lambda _: poll(), _POLL_COST)
        job.emit(TransferDone())
        if state == _FAILED:
            cause = "another rank did not receive its share"
            if fetched.done() and (error := fetched.exception()):
                cause = _first_line(error)
            elif time.monotonic() >= deadline:
                cause = f"it took longer than transfer_timeout, {transfer.connector.timeout:g} s"
            self.warnings.append(f"The handoff from the AR stage was lost, so its KV cache was recomputed: {cause}.")

    def _fetch(self, tokens: int) -> tuple[dict[str, Tensor], list[list[Tensor]]]:
        """Return the handoff's tensors, and this rank's KV: each head of each layer from the first AR rank with it."""
        connector, handoffs = self._transfer.connector, self._handoffs
        for handoff in handoffs:
            if handoff.export_error:
                raise OSError(handoff.export_error)

        @functools.cache
        def fetch(sender: int, name: str) -> Tensor:
            handle = handoffs[sender].tensors[name]
            dtype = getattr(torch, handle.dtype)
            data = connector.fetch(handle.descriptor, math.prod(handle.shape) * dtype.itemsize)
            return data.to(connector.device).view(dtype).view(handle.shape)

        tensors: dict[str, Tensor] = {}
        for sender, handoff in enumerate(handoffs):
            tensors |= {name: fetch(sender, name) for name in handoff.tensors if name != _KV}

        def kv_of(head: int, layer: int) -> Tensor:
            sender = next(rank for rank, own in enumerate(handoffs) if head in own.kv_heads and layer in own.kv_layers)
            own = handoffs[sender]
            return fetch(sender, _KV)[own.kv_layers.index(layer), :tokens, :, own.kv_heads.index(head)]

        layers = self._transfer.cache.pool.layers
        heads = self._transfer.kv_heads if tokens else ()
        return tensors, [[kv_of(head, layer) for layer in layers] for head in heads]


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
