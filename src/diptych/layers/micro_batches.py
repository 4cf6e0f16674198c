"""Micro-batches: the parts into which a pass is cut, to hide its collectives or to fill a pipeline.

`shard_rows` decides which rows go together. `split` cuts the hidden states and the blocks' inputs accordingly, and
`run_overlapped` runs the parts so that their collectives are hidden.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diptych.kernels.attention import RopeAngles
from diptych.layers.batch import Batch, CutBatch, RingBatch, SpanBatch
from diptych.layers.lanes import ALONE, Lane, run_in_lanes
from diptych.parallel import Group, Layout

States = tuple[Tensor, ...]
"""What passes from block to block: the hidden states, and any further `[tokens, ...]` that travel with them."""


class MicroBatch(NamedTuple):
    """Some of a pass's tokens, or all of them, with what the blocks take besides.

    `arguments` may nest named tuples. A part of the pass gets its own batch, its `RopeAngles`, and its rows of each
    field whose name starts with `token_`. All other values are shared.
    """

    states: States
    arguments: tuple[Any, ...]
    batch: Batch


def split(whole: MicroBatch) -> list[MicroBatch]:
    """Cut a pass by rows into the parts of its batch, without copying. A batch that was not cut gives one part."""
    if not isinstance(whole.batch, CutBatch):
        return [whole]
    parts, first_token, first_position = [], 0, 0
    for batch in whole.batch.parts:
        tokens = slice(first_token, first_token + batch.seq_shard.local_tokens)
        positions = slice(first_position, first_position + len(batch.positions))
        parts.append(_select(whole, batch, tokens, positions))
        first_token, first_position = tokens.stop, positions.stop
    return parts


def join(parts: Sequence[States]) -> States:
    """Undo `split` for the states."""
    return parts[0] if len(parts) == 1 else tuple(torch.cat(rows) for rows in zip(*parts, strict=True))


def run_overlapped(run: Callable[..., States], whole: MicroBatch, layout: Layout) -> States:
    """Return `run(states, *arguments)`, and hide as much communication as the `OverlapPolicy` finds worthwhile.

    Two micro-batches take turns: the pass's two parts by rows, or else under tensor parallelism the two halves of its
    tokens, which meet in attention. Tensor-parallel ranks also scatter the tokens, and gather them at the end.
    """
    shard, tensor, device = whole.batch.seq_shard, layout.tensor, whole.states[0].device
    if isinstance(whole.batch, CutBatch):
        first, second = (functools.partial(_run_scattered, run, part, tensor) for part in split(whole))
        return join(run_in_lanes(first, second, device))
    tokens = shard.local_tokens
    if not shard.policy.scatters(tokens):
        return run(whole.states, *whole.arguments)
    if not shard.policy.cuts_tokens(tokens):
        return _run_scattered(run, whole, tensor, ALONE)
    first, second = (functools.partial(_run_scattered, run, whole, tensor, half=half) for half in range(2))
    return tuple(state[:tokens] for state in join(run_in_lanes(first, second, device)))


def _run_scattered(
    run: Callable[..., States], part: MicroBatch, tensor: Group, lane: Lane, half: int | None = None
) -> States:
    """Run this rank's share of a micro-batch's tokens, or of one `half` of them, and gather all ranks' results.

    Copies of the last token make all shares equally long. The result of a half keeps them.
    """
    assert isinstance(part.batch, SpanBatch | RingBatch)
    tokens = part.batch.seq_shard.local_tokens
    seq_shard = replace(part.batch.seq_shard, tensor=tensor, lane=lane, is_half=half is not None)
    batch = replace(part.batch, seq_shard=seq_shard)
    if tensor.size == 1:
        own = _select(part, batch, slice(None))
        return run(own.states, *own.arguments)

    shares = tensor.size if half is None else 2 * tensor.size
    length = math.ceil(tokens / shares)
    count = length * tensor.size
    first = (half or 0) * count + tensor.own_rows(count).start
    lane.begin_exchange(part.states[0])
    rows = torch.arange(first, first + length, device=part.states[0].device).clamp(max=tokens - 1)
    own = _select(part, batch, rows)
    gathering = [tensor.start_all_gather(state, count) for state in run(own.states, *own.arguments)]
    lane.end_exchange()
    return tuple(wait()[:tokens] for wait in gathering)


def _select(whole: MicroBatch, batch: Batch, tokens: slice | Tensor, positions: slice = slice(None)) -> MicroBatch:
    """Return the part of `whole` that has these of the rank's tokens, and attends as `batch` says."""

    def select(value: Any, name: str = "") -> Any:
        if isinstance(value, Batch):
            return batch
        if isinstance(value, RopeAngles):
            return RopeAngles(value.cos[positions], value.sin[positions])
        if isinstance(value, Tensor) and name.startswith("token_"):
            return value[tokens]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(select, value, value._fields))
        return value

    return MicroBatch(tuple(state[tokens] for state in whole.states), tuple(map(select, whole.arguments)), batch)
