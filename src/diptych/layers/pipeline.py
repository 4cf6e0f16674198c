"""The schedule of pipeline parallelism: micro-batches flow from rank to rank, and every rank gets their outputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from diptych.layers.micro_batches import States
from diptych.parallel import Group
from diptych.parallel.communicator import Pending

RunMicroBatch = Callable[[int, range, States], States]
"""Takes a micro-batch's index, the numbers of some of this rank's blocks, and the states to run through them."""


def run_pipeline(group: Group, ranges: Sequence[range], inputs: Sequence[States], run: RunMicroBatch) -> list[States]:
    """Run each micro-batch through the blocks in `ranges`, which has a range for each rank, and return the outputs.

    All ranks pass the same `inputs`. A rank whose range is empty only receives the outputs.
    """
    working = [rank for rank, numbers in enumerate(ranges) if numbers]
    if group.rank == working[-1]:
        previous = working[-2] if len(working) > 1 else None
        return _run_last_rank(group, previous, ranges[group.rank], inputs, run)

    sends: list[Pending] = []
    if group.rank in working:
        place = working.index(group.rank)
        stage = _Stage(group, working[place - 1] if place else None, ranges[group.rank], inputs, run)
        for index in range(len(inputs)):
            sends += [group.send(x.contiguous(), working[place + 1]) for x in stage.compute(index)]
    outputs = [[group.start_broadcast(_empty_like(x), working[-1]) for x in states] for states in inputs]
    _wait(sends)
    return [_wait(states) for states in outputs]


def run_side_by_side(group: Group, like: Sequence[States], compute: Callable[[int], States]) -> list[States]:
    """Return `compute(index)` for each index of `like`, which has the outputs' shapes and dtypes.

    It is for work whose weights every rank holds. The ranks take turns at the indices, and broadcast their outputs.
    """
    own = {index: compute(index) for index in range(group.rank, len(like), group.size)}
    if group.size == 1:
        return list(own.values())
    outputs = []
    for index, states in enumerate(like):
        buffers = map(Tensor.contiguous, own[index]) if index in own else map(_empty_like, states)
        outputs.append([group.start_broadcast(x, index % group.size) for x in buffers])
    return [_wait(states) for states in outputs]


def _run_last_rank(
    group: Group, previous: int | None, numbers: range, inputs: Sequence[States], run: RunMicroBatch
) -> list[States]:
    """Compute the outputs, and broadcast them.

    The other ranks are done when the last micro-batch arrives here, so the earlier outputs travel while it runs.
    """

    def broadcast(states: States) -> list[Pending]:
        return [group.start_broadcast(x.contiguous(), group.rank) for x in states]

    stage, last = _Stage(group, previous, numbers, inputs, run), len(inputs) - 1
    earlier = [stage.compute(index) for index in range(last)]
    outputs = [broadcast(states) for states in earlier]
    outputs.append(broadcast(stage.compute(last)))
    return [_wait(states) for states in outputs]


class _Stage:
    """One rank's work on the micro-batches, whose states come from the rank `previous`, or else from `inputs`."""

    def __init__(
        self, group: Group, previous: int | None, numbers: range, inputs: Sequence[States], run: RunMicroBatch
    ) -> None:
        self._group, self._previous, self._numbers, self._inputs, self._run = group, previous, numbers, inputs, run
        self._arriving = self._start_receiving(0)

    def compute(self, index: int) -> States:
        """Return the output of a micro-batch. They must be computed in order.

        The next one is received during the last block. By then the previous rank has it almost ready, so the receiving
        kernel does not occupy multiprocessors for long.
        """
        states = self._inputs[index] if self._previous is None else _wait(self._arriving)
        numbers = self._numbers
        if self._previous is not None and index + 1 < len(self._inputs):
            if len(numbers) > 1:
                states, numbers = self._run(index, numbers[:-1], states), numbers[-1:]
            self._arriving = self._start_receiving(index + 1)
        return self._run(index, numbers, states)

    def _start_receiving(self, index: int) -> list[Pending]:
        if self._previous is None:
            return []
        return [self._group.receive(_empty_like(x), self._previous) for x in self._inputs[index]]


def _empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _wait(pending: Sequence[Pending]) -> States:
    return tuple(wait() for wait in pending)
