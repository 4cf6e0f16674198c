"""`BlockStack`, the one place that runs a network's transformer blocks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar, cast

from torch import Tensor, nn

from diptych.layers.batch import Batch
from diptych.layers.sequence_parallel import SequenceShard
from diptych.layers.weight_loader import LoadableModule, WeightLoader, child_weight_loaders
from diptych.parallel import Layout

Block = TypeVar("Block", bound=nn.Module)

States = tuple[Tensor, ...]
"""What passes from block to block: the hidden states, and any further `[tokens, ...]` that travel with them."""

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

    `count` is the number of blocks on all ranks, and `held` has the numbers of this rank's. Iterating gives only those.
    """

    def __init__(self, blocks: Iterable[Block], layout: Layout) -> None:
        super().__init__()
        for number, block in enumerate(blocks):
            self.add_module(str(number), block)
        self.count = len(self._modules)
        self.held = layout.layer_range(self.count)

    def __getitem__(self, number: int) -> Block:
        return cast(Block, self._modules[str(range(self.count)[number])])

    def __len__(self) -> int:
        return len(self.held)

    def __iter__(self) -> Iterator[Block]:
        return (self[number] for number in self.held)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return child_weight_loaders(self)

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
            states = (run_range or self._run_range)(range(self.count)[blocks], (x, *carried), *arguments)
            carried = states[1:]
            return states[0]

        return run_blocks(x, slice(None)) if cache is None else cache.run(run_blocks, x, batch.seq_shard)

    def _run_range(self, numbers: range, states: States, *arguments: Any) -> States:
        (x,) = states
        for number in numbers:
            x = self[number](x, *arguments)
        return (x,)
