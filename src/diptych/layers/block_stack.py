"""`BlockStack`, the one place that runs a network's transformer blocks."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from diptych.kv.pool import PageShape
from diptych.layers.batch import Batch
from diptych.layers.micro_batches import MicroBatch, States, join, run_overlapped, split
from diptych.layers.pipeline import run_pipeline, run_side_by_side
from diptych.layers.self_attention import SelfAttention
from diptych.layers.sequence_parallel import SequenceShard
from diptych.layers.weight_loader import (
    LoadableModule,
    WeightLoader,
    child_weight_loaders,
    find_weight_loaders,
    held_elsewhere,
    nest,
)
from diptych.parallel import Layout

Block = TypeVar("Block", bound=nn.Module)

RunRange = Callable[..., States]
"""Takes `(numbers, states, *arguments)`, and runs the states through the blocks with those consecutive numbers."""

RunBlocks = Callable[[Tensor, slice], Tensor]
"""Runs hidden states through a slice of a stack's blocks. Every pipeline rank calls it, and gets the result."""


class BlockCache(Protocol):
    """A step cache, as a stack sees it."""

    def run(self, run_blocks: RunBlocks, x: Tensor, seq_shard: SequenceShard) -> Tensor:
        """Return the output of all blocks for `x`, computed or predicted. Slices are run in order, from block 0."""


class BlockStack(LoadableModule, Generic[Block]):
    """A network's blocks, named by their numbers as in an `nn.ModuleList`.

    With pipeline parallelism a rank keeps only the blocks whose numbers are in `held`, and iterating gives only those.
    `count` is the number of blocks on all ranks. The layout divides them, unless `ranges` gives each rank's.

    A stack with too few blocks for that is `replicated`. Every rank then holds all of them, and runs some of the rows.
    """

    def __init__(
        self, blocks: Iterable[Block], layout: Layout, ranges: Sequence[range] | None = None, replicated: bool = False
    ) -> None:
        super().__init__()
        all_blocks = list(blocks)
        self.count, self.layout, self.group = len(all_blocks), layout, layout.pipeline
        self.replicated = replicated
        if replicated:
            ranges = [range(self.count)] * self.group.size
        self.ranges = ranges or layout.layer_ranges(self.count)
        self.held = self.ranges[self.group.rank]
        self._others = {str(number): block for number, block in enumerate(all_blocks) if number not in self.held}
        for number in self.held:
            self.add_module(str(number), all_blocks[number])
        attentions = [module.attention for module in self.modules() if isinstance(module, SelfAttention)]
        for index, attention in enumerate(attentions):
            attention.layer = index  # a rank's KV pool has only its own layers

    def __getitem__(self, number: int) -> Block:
        return cast(Block, self._modules[str(range(self.count)[number])])

    def __len__(self) -> int:
        return len(self.held)

    def __iter__(self) -> Iterator[Block]:
        return (self[number] for number in self.held)

    def page_shape(self, kv_heads: int, head_dim: int, dtype: torch.dtype) -> PageShape:
        """Return the shape of a page with the KV of this rank's blocks."""
        return PageShape(len(self.held), kv_heads, head_dim, dtype, first_layer=self.held.start)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        others = nest({name: find_weight_loaders(block) for name, block in self._others.items()})
        return child_weight_loaders(self) | {name: held_elsewhere(loader, self) for name, loader in others.items()}

    def forward(
        self,
        x: Tensor,
        *arguments: Any,
        batch: Batch,
        cache: BlockCache | None = None,
        run_range: RunRange | None = None,
        carried: States = (),
    ) -> Tensor:
        """Run `x`, this rank's tokens of `batch`, through all blocks, each as `block(x, *arguments)`.

        A network that does more between its blocks passes its own `run_range`, whose states are `(x, *carried)`.
        """

        def run_blocks(x: Tensor, blocks: slice) -> Tensor:
            nonlocal carried
            states = self.run((x, *carried), *arguments, batch=batch, blocks=blocks, run_range=run_range)
            carried = states[1:]
            return states[0]

        return run_blocks(x, slice(None)) if cache is None else cache.run(run_blocks, x, batch.seq_shard)

    def run(
        self,
        states: States,
        *arguments: Any,
        batch: Batch,
        blocks: slice = slice(None),
        run_range: RunRange | None = None,
    ) -> States:
        """Run states through a slice of the blocks. All pipeline ranks call it alike, and get the same result."""
        whole, numbers = MicroBatch(states, arguments, batch), range(self.count)[blocks]

        def run_part(part: MicroBatch, numbers: range) -> States:
            return run_overlapped(functools.partial(run_range or self._run_range, numbers), part, self.layout)

        if not numbers:
            return states
        if self.group.size == 1:
            return run_part(whole, numbers)
        parts = split(whole)
        inputs = [part.states for part in parts]

        def run_micro_batch(index: int, numbers: range, states: States) -> States:
            return run_part(parts[index]._replace(states=states), numbers)

        if self.replicated:
            return join(run_side_by_side(self.group, inputs, lambda index: run_part(parts[index], numbers)))
        ranges = [range(max(own.start, numbers.start), min(own.stop, numbers.stop)) for own in self.ranges]
        return join(run_pipeline(self.group, ranges, inputs, run_micro_batch))

    def _run_range(self, numbers: range, states: States, *arguments: Any) -> States:
        (x,) = states
        for number in numbers:
            x = self[number](x, *arguments)
        return (x,)
