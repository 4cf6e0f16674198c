"""Runs each collective that a layout may use, on ranks that connect as an engine's do. Every rank runs these checks."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from diptych.config.options import Options
from diptych.doctor.checks import Check, Outcome, Target
from diptych.engine.executor.health import COLLECTIVE_ADVICE
from diptych.engine.executor.messages import StoreAddress
from diptych.engine.executor.rendezvous import open_store
from diptych.engine.planning.hardware import choose_device, on_device
from diptych.parallel import Degrees, Group
from diptych.parallel.world import ProcessWorld, init_default_group
from diptych.runtime.cuda_graph import capture

_SMALL, _LARGE = (1001, 2**17), (1001, 2**22)  # element counts; NCCL picks its algorithm by the size
_SYMMETRIC_ADVICE = "Pass --disable-custom-all-reduce to the other commands, and please report it with this output."
_CAPTURE_ADVICE = f"Pass --enforce-eager to the other commands. {COLLECTIVE_ADVICE}"

Exchange = Callable[[Group, Tensor], Tensor]
Definition = Callable[[int, Sequence[Tensor]], Tensor]
"""Takes a rank and all ranks' inputs, and returns what that rank must receive."""


def _all_to_all(group: Group, x: Tensor) -> Tensor:
    shares = [len(share) for share in x.tensor_split(group.size)]  # they are unequal, as Ulysses' can be
    return group.communicator.all_to_all(x, shares, [shares[group.rank]] * group.size)()


def _reduce_scatter_and_gather(group: Group, x: Tensor) -> Tensor:
    """Sum two micro-batches as tensor parallelism does, with both under way at once. One is gathered in eight bits."""
    first, second = (group.start_reduce_scatter(terms) for terms in (x % 4, x % 2))
    gathered = group.start_all_gather(first(), len(x)), group.start_all_gather(second().to(torch.int8), len(x))
    return gathered[0]() + gathered[1]()


def _pipeline(group: Group, x: Tensor) -> Tensor:
    """Pass a running sum from each rank to the next, and then from the last rank to all."""
    total, last = x % 4, group.size - 1
    if group.rank > 0:
        total += group.receive(torch.empty_like(x), group.rank - 1)()
    if group.rank < last:
        group.send(total, group.rank + 1)()
    return group.start_broadcast(total, last)()


def _halos(group: Group, x: Tensor) -> Tensor:
    return torch.cat([x[:0], *(halo for halo in group.exchange_halos(x, -x) if halo is not None)])


def _halos_of(rank: int, inputs: Sequence[Tensor]) -> Tensor:
    halos = [inputs[0][:0]]  # empty, for a rank without neighbors
    if rank > 0:
        halos.append(-inputs[rank - 1])
    if rank + 1 < len(inputs):
        halos.append(inputs[rank + 1])
    return torch.cat(halos)


# Remainders of 4 keep a sum over 64 ranks exact in bfloat16.
_ALL_REDUCE: tuple[Exchange, Definition] = (
    lambda group, x: group.communicator.all_reduce(x % 4),
    lambda rank, inputs: torch.stack([x % 4 for x in inputs]).sum(0),
)
_COLLECTIVES: dict[str, tuple[Exchange, Definition]] = {
    "all-reduce": _ALL_REDUCE,
    "all-gather": (
        lambda group, x: torch.cat(group.communicator.all_gather(x)),
        lambda rank, inputs: torch.cat(list(inputs)),
    ),
    "grouped all-gather": (
        lambda group, x: torch.cat(group.communicator.start_grouped_all_gather([x, x[:3].float()])()),
        lambda rank, inputs: torch.cat([*inputs, *(x[:3].float() for x in inputs)]),
    ),
    "reduce-scatter": (
        _reduce_scatter_and_gather,
        lambda rank, inputs: torch.stack([x % 4 + x % 2 for x in inputs]).sum(0),
    ),
    "send and receive": (_pipeline, _ALL_REDUCE[1]),
    "all-to-all": (_all_to_all, lambda rank, inputs: torch.cat([x.tensor_split(len(inputs))[rank] for x in inputs])),
    "ring shift": (lambda group, x: group.ring_shift(x)(), lambda rank, inputs: inputs[rank - 1]),
    "halo exchange": (_halos, _halos_of),
}


def checks(target: Target) -> Iterator[Check]:
    rank = _Rank(target)
    yield Check("connecting ranks", rank.connect, COLLECTIVE_ADVICE, essential=True)
    yield Check("commands", rank.agree, COLLECTIVE_ADVICE)
    for name, collective in _COLLECTIVES.items():
        yield Check(name, functools.partial(rank.compare, *collective, _LARGE), COLLECTIVE_ADVICE)
    if rank.device.type == "cpu":
        yield Check("captured collectives", lambda: Outcome("skipped", "CUDA graphs are for GPUs"))
    else:
        for name, collective in _COLLECTIVES.items():
            run = functools.partial(rank.compare, *collective, _LARGE, captured=True)
            yield Check(f"{name}, captured", run, _CAPTURE_ADVICE)
    yield Check("symmetric memory", rank.enable_symmetric_memory, _SYMMETRIC_ADVICE, essential=True)
    if rank.has_symmetric_memory:
        for name, captured in {"custom all-reduce": False, "custom all-reduce, captured": True}.items():
            yield Check(name, functools.partial(rank.compare, *_ALL_REDUCE, _SMALL, captured), _SYMMETRIC_ADVICE)


class _Rank:
    """This process's part in the checks. `connect` comes first."""

    def __init__(self, target: Target) -> None:
        self._target, self._size = target, target.gpus or 1
        self.has_symmetric_memory = False

    def connect(self) -> str:
        target, size = self._target, self._size
        self.device = choose_device(on_device(Options(device=target.device), target.rank))
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        init_default_group(open_store(StoreAddress(target.store)), target.rank, size)
        self._world = world = ProcessWorld(Degrees(ulysses_degree=size, vae_patch_parallel_size=size), self.device)
        world.layouts()
        self.group = Group(target.rank, size, world.all_ranks())
        if self.device.type == "cpu":
            return f"{size} over gloo, as on any CPU"
        if world.ranks_per_device > 1:
            return f"{size} over NCCL's loopback sockets, since they share a GPU; this tests no link between GPUs"
        return f"{size} over NCCL, which took {world.nccl_bytes / 2**30:.2f} GiB of GPU 0"

    def agree(self) -> str | Outcome:
        """Run the exchanges by which ranks share commands."""
        rank, message = self._target.rank, b"diptych"
        extremes = self._world.all_reduce_min([rank, -rank])
        received = self._world.broadcast(b"" if rank else message, len(message))
        return "exact" if (extremes, received) == ([0, 1 - self._size], message) else Outcome("failed", "wrong values")

    def enable_symmetric_memory(self) -> str | Outcome:
        if self.device.type == "cpu" or self._size == 1:
            return Outcome("skipped", "it is for several ranks on GPUs")
        if reason := self._world.enable_fast_all_reduce(self.group.communicator, self.device):
            return Outcome("skipped", f"decoding does without it, since {reason}")
        self.has_symmetric_memory = True
        return "all ranks can use it"

    def compare(
        self, exchange: Exchange, definition: Definition, counts: Sequence[int], captured: bool = False
    ) -> str | Outcome:
        """Run a collective eagerly and, if `captured`, again from a CUDA graph with other inputs."""
        for count in counts:
            inputs = self._inputs(count, 0)
            x = inputs[self.group.rank].clone()
            received = exchange(self.group, x)
            if captured:
                torch.cuda.synchronize()
                graph, received = capture(functools.partial(exchange, self.group, x), torch.cuda.Stream(), None)
                inputs = self._inputs(count, 1)
                x.copy_(inputs[self.group.rank])
                graph.replay()
            if not torch.equal(received, definition(self.group.rank, inputs)):
                return Outcome("failed", f"wrong values among {count}")
        return "exact"

    def _inputs(self, count: int, turn: int) -> list[Tensor]:
        """Return every rank's input: integers that bfloat16 holds exactly."""
        numbers = torch.arange(count, device=self.device) + 101 * turn
        return [((numbers + 3 * rank) % 251).bfloat16() for rank in range(self._size)]
