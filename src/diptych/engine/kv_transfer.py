"""A rank's part in passing a handoff between stages. Whatever of it does not arrive is computed again."""

import functools
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from diptych.kv.prefix_cache import PrefixCache
from diptych.parallel.connectors import Connector, Ticket
from diptych.parallel.world import World
from diptych.result import Result
from diptych.runtime.handoff import Handoff, TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.work import Hold, Steps, Transfer

_KV = "kv"
_WAIT_SECONDS = 0.05  # in one tick
_WAIT_COST = 8192  # in tokens, so that other requests get a step between two waits
_FAILED, _UNDER_WAY, _ARRIVED = range(3)


class TensorHandle(NamedTuple):
    ticket: Ticket
    shape: Sequence[int]
    dtype: str


class HandoffMetadata(NamedTuple):
    """What one rank of the AR stage tells the denoising stage."""

    facts: dict[str, Any]
    timings: dict[str, float]
    token_keys: list[int]
    heads: Sequence[int]  # of its keys and values
    offers: dict[str, TensorHandle]
    failure: str


class TransferDone(NamedTuple):
    """The denoising stage needs a request's offers no more."""


@dataclass(frozen=True)
class KVTransfer:
    connector: Connector
    world: World
    cache: PrefixCache
    heads: Sequence[int]  # of this rank's pool

    def send(self, program: TwoStageProgram, job: Job) -> Steps[Result]:
        if isinstance(handoff := (yield from program.write(job)), Result):
            return handoff
        job.timings["handoff_seconds"], facts = 0.0, dict(handoff.facts)
        token_keys = handoff.lease.token_keys.tolist() if handoff.lease and job.kv_reuse else []
        with ExitStack() as standing:
            offers, failure = yield Transfer(functools.partial(self._offer, handoff, bool(token_keys), standing), 0)
            job.release()
            job.emit(HandoffMetadata(facts, dict(job.timings), token_keys, self.heads, offers, failure))
            while True:
                yield Hold()

    def receive(self, program: TwoStageProgram, handoffs: Sequence[HandoffMetadata], job: Job) -> Steps[Result]:
        job.timings.update(handoffs[0].timings)
        handoff = _Arriving(self, handoffs)
        result = yield from program.paint(job, handoff)
        result.warnings.extend(handoff.warnings)
        return result

    def _offer(self, handoff: Handoff, with_keys: bool, standing: ExitStack) -> tuple[dict[str, TensorHandle], str]:
        def offer(tensor: Tensor) -> TensorHandle:
            ticket = standing.enter_context(self.connector.offer(tensor.contiguous().view(-1).view(torch.uint8)))
            return TensorHandle(ticket, list(tensor.shape), str(tensor.dtype).removeprefix("torch."))

        try:
            tensors = dict(handoff.tensors if self.world.rank == 0 else {})
            if with_keys and handoff.lease:
                tensors[_KV] = handoff.lease.export()
            return {name: offer(tensor) for name, tensor in tensors.items()}, ""
        except Exception as error:
            return {}, _first_line(error)


class _Arriving(Handoff):
    def __init__(self, kv_transfer: KVTransfer, handoffs: Sequence[HandoffMetadata]) -> None:
        super().__init__(handoffs[0].facts)
        self.kv_transfer, self.handoffs, self.warnings = kv_transfer, handoffs, list[str]()

    def collect(self, job: Job, most: int) -> Steps[None]:
        """In a thread, so that a slow network holds up no other request."""
        kv_transfer, fetched = self.kv_transfer, Future[tuple[dict[str, Tensor], list[Tensor]]]()
        token_keys = np.array(self.handoffs[0].token_keys[: most * job.kv_reuse], np.int64)
        deadline = time.monotonic() + kv_transfer.connector.timeout

        def fetch() -> None:
            try:
                fetched.set_result(self._fetch(len(token_keys)))
            except Exception as error:
                fetched.set_exception(error)

        def look() -> int:
            wait([fetched], min(_WAIT_SECONDS, max(deadline - time.monotonic(), 0)))
            if fetched.done():  # however long other requests have kept this one from looking
                state = _FAILED if fetched.exception() else _ARRIVED
            else:
                state = _UNDER_WAY if time.monotonic() < deadline else _FAILED
            (state,) = kv_transfer.world.all_reduce_min([state])
            if state == _ARRIVED:
                self.tensors, heads = fetched.result()
                kv_transfer.cache.make_room(len(token_keys))
                self.lease = job.lease()
                self.lease.adopt(token_keys, heads)
            return state

        threading.Thread(target=fetch, name="diptych-fetch", daemon=True).start()
        while (state := (yield Transfer(look, _WAIT_COST))) == _UNDER_WAY:
            pass
        job.emit(TransferDone())
        if state == _FAILED:
            cause = "another rank did not get its part"
            if fetched.done() and (error := fetched.exception()):
                cause = _first_line(error)
            elif time.monotonic() >= deadline:
                cause = f"it took longer than transfer_timeout, {kv_transfer.connector.timeout:g} s"
            self.warnings.append(f"The handoff from the AR stage was lost, so the prompt was read again: {cause}.")

    def _fetch(self, tokens: int) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The tensors, and this rank's heads, each from the first rank that has it."""
        connector = self.kv_transfer.connector
        if failures := [parcel.failure for parcel in self.handoffs if parcel.failure]:
            raise OSError(failures[0])

        @functools.cache
        def get(sender: int, name: str) -> Tensor:
            ticket, shape, kind = self.handoffs[sender].offers[name]
            dtype = getattr(torch, kind)
            return (
                connector.fetch(ticket, math.prod(shape) * dtype.itemsize).to(connector.device).view(dtype).view(shape)
            )

        places = [(sender, name) for sender, parcel in enumerate(self.handoffs) for name in parcel.offers]
        tensors, heads = {name: get(sender, name) for sender, name in places if name != _KV}, []
        for head in self.kv_transfer.heads if tokens else ():
            sender = next(sender for sender, parcel in enumerate(self.handoffs) if head in parcel.heads)
            heads.append(get(sender, _KV)[:, :tokens, :, self.handoffs[sender].heads.index(head)])
        return tensors, heads


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
