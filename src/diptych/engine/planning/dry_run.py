"""Makes the memory plans that a layout's ranks would make on idle devices, in this process and without them."""

import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from diptych.config.options import Options, Phase
from diptych.engine.planning.hardware import Machine, requested_build_config
from diptych.engine.planning.memory import CONTEXT_BYTES, CanSkip, building_once, plan_memory
from diptych.engine.planning.memory_plan import MemoryPlan
from diptych.engine.planning.topology import Topology
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.parallel import Degrees
from diptych.parallel.world import World, estimated_nccl_bytes
from diptych.runtime.model import Model, build_on_meta


class _ThreadWorld(World):
    """A `World` of threads, each of which stands for the first and largest share of one pipeline rank."""

    def __init__(self, degrees: Degrees, number: int, barrier: threading.Barrier, board: list[Sequence[int]]) -> None:
        super().__init__(degrees, number * degrees.ranks_per_layer)
        self._number, self._barrier, self._board = number, barrier, board

    def all_reduce_min(self, values: Sequence[int]) -> list[int]:
        self._board[self._number] = values
        self._barrier.wait()
        minima = [min(column) for column in zip(*self._board, strict=True)]
        self._barrier.wait()
        return minima


def building_to_measure(build: Callable[[BuildConfig], Model]) -> Callable[[BuildConfig], Model]:
    """Return a quicker `build`, whose models are cached and share modules. None of them may be loaded."""
    parts: dict[Hashable, Any] = {}
    return building_once(lambda config: build(dataclasses.replace(config, shared_parts=parts)))


@dataclasses.dataclass(frozen=True)
class DryRun:
    """One stage of a model on some hardware, for which any layout can be planned."""

    build: Callable[[BuildConfig], Model]  # from `building_to_measure`
    options: Options
    machine: Machine
    topology: Topology
    phase: Phase | None = None  # set if the other phase runs in a stage of its own

    def build_config(self, degrees: Degrees, rank: int = 0) -> BuildConfig:
        """Return what the options ask of one rank."""
        requested = requested_build_config(self.options, self.machine, World(degrees, rank))
        graphs = self.machine.on_gpu and not self.options.enforce_eager
        return dataclasses.replace(requested, phase=self.phase, cuda_graphs=graphs)

    @property
    def shares_one_device(self) -> bool:
        return not self.machine.on_gpu or (self.options.names_a_gpu and self.machine.launch is None)

    def free_bytes(self, degrees: Degrees, margin: float = 0) -> list[int]:
        """Return the free memory of each pipeline rank's device once its ranks have started, less a `margin` of all."""
        if not self.machine.on_gpu:
            return [int((1 - margin) * self.machine.bytes)] * degrees.pipeline_parallel_size
        taken = self._ranks_per_device(degrees) * CONTEXT_BYTES + self._nccl_bytes(degrees)
        return [int((1 - margin) * card.bytes) - taken for card in self.topology.pipeline_cards(degrees)]

    def plans(
        self,
        degrees: Degrees,
        tokens: int = 0,
        margin: float = 0,
        announce: bool = False,
        can_skip: CanSkip | None = None,
    ) -> list[MemoryPlan]:
        """Return each pipeline rank's plan, or raise the error that the ranks would.

        `margin` is a share of each device's memory to leave out. The other arguments are as in `plan_memory`.
        """
        cards, free = self.topology.pipeline_cards(degrees), self.free_bytes(degrees, margin)
        barrier = threading.Barrier(len(cards))
        board: list[Sequence[int]] = [()] * len(cards)

        def plan(number: int, config: BuildConfig) -> MemoryPlan:
            world, machine = _ThreadWorld(degrees, number, barrier, board), self.machine
            if machine.on_gpu:
                machine = machine._replace(bytes=cards[number].bytes)
                world.nccl_bytes = self._nccl_bytes(degrees)
            world.ranks_per_device = self._ranks_per_device(degrees)
            speaks = announce and number == 0
            try:
                return plan_memory(
                    self.build, config, self.options, machine, world, free[number], tokens, speaks, can_skip
                )
            except BaseException:
                barrier.abort()  # or the other threads would wait for this one
                raise

        if len(cards) == 1:
            return [plan(0, self.build_config(degrees))]
        configs = self._configs_by_pipeline_rank(degrees)
        with ThreadPoolExecutor(len(cards)) as pool:
            futures = [pool.submit(plan, number, config) for number, config in enumerate(configs)]
        futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
        return [future.result() for future in futures]

    def _ranks_per_device(self, degrees: Degrees) -> int:
        return degrees.ranks if self.shares_one_device else 1

    def _nccl_bytes(self, degrees: Degrees) -> int:
        return self._ranks_per_device(degrees) * estimated_nccl_bytes(World(degrees).layouts())

    def _configs_by_pipeline_rank(self, degrees: Degrees) -> list[BuildConfig]:
        """Return each pipeline rank's config. Ranks with as many layers share one, since a model is slow to build."""
        configs = [self.build_config(degrees, rank) for rank in range(0, degrees.ranks, degrees.ranks_per_layer)]
        modules = build_on_meta(self.build, self.build_config(Degrees())).networks.modules()
        depths = [stack.count for stack in modules if isinstance(stack, BlockStack) and stack.count >= len(configs)]
        held = [[len(config.layout.layer_range(depth)) for depth in depths] for config in configs]
        return [configs[held.index(layers)] for layers in held]
