"""`Layout`, the process groups that one phase runs on, and `Degrees`, from which layouts are derived."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from diptych.errors import InputError
from diptych.parallel.communicator import Communicator
from diptych.parallel.group import Group

Connect = Callable[[list[list[int]]], Communicator]
"""Takes all ranks divided into groups, and returns the communicator of this rank's group. All ranks call it alike."""


@dataclass(frozen=True)
class Layout:
    """The process groups of one phase. Layers are given it when they are built."""

    tensor: Group = Group()
    """Tensor parallelism. It splits attention by KV head, MLPs by intermediate unit, and the LM head by vocabulary."""

    sequence: Group = Group()
    """Sequence parallelism, which splits a forward pass's tokens. It is `ring` times `ulysses`."""

    ulysses: Group = Group()
    """Ulysses attention: an all-to-all gives each rank all of the group's tokens for a share of the heads."""

    ring: Group = Group()
    """Ring attention: keys and values pass from rank to rank."""

    branch: Group = Group()
    """The ranks that work on the same CFG branches. It is `tensor` times `sequence`."""

    cfg: Group = Group()
    """CFG parallelism, which splits the guidance branches."""

    vae_patches: Group = Group()
    """VAE patch parallelism, which splits an image's rows."""

    weight_peers: Group = Group()
    """The ranks that hold the same weights while denoising, and subdivide them while decoding."""

    replicas: Group = Group()
    """While decoding: this rank and its counterparts in the other TP groups, which all take the first one's tokens.

    That includes those of other pipeline ranks, since unequal cards may round the same logits differently.
    """

    pipeline: Group = Group()
    """Pipeline parallelism, which splits a network's layers. Both phases have the same group."""

    pipeline_layer_partition: tuple[int, ...] = ()
    """The layers are divided among the pipeline ranks in these proportions, or evenly if there are none."""

    ep_size: int = 1
    """The degree of expert parallelism: `tensor` splits the experts this many ways, and only then each expert."""

    kv_head_shards: int = 1
    """KV heads are repeated until they can be split this many ways."""

    overlaps: bool = True
    """Whether a denoising pass hides its collectives behind arithmetic, as `layers/micro_batches.py` describes."""

    def layer_ranges(self, layers: int) -> list[range]:
        """Return which of a network's layers each pipeline rank holds."""
        return split_layers(layers, self.pipeline_layer_partition or (1,) * self.pipeline.size)

    def layer_range(self, layers: int) -> range:
        """Return which of a network's layers this rank holds."""
        return self.layer_ranges(layers)[self.pipeline.rank]

    def most_layers(self, layers: int) -> int:
        """Return the most of a network's layers that any rank holds."""
        return max(map(len, self.layer_ranges(layers)))


def split_layers(layers: int, shares: Sequence[int]) -> list[range]:
    """Divide layers into consecutive ranges of at least one, as nearly in the proportions of `shares` as possible."""
    if len(shares) == 1:
        return [range(layers)]
    if layers < len(shares):
        raise InputError(
            f"one of its networks has only {layers} layers, so pipeline_parallel_size can be at most {layers}"
        )
    counts = [1] * len(shares)
    for _ in range(layers - len(shares)):  # each further layer goes where it adds the least load
        counts[min(range(len(shares)), key=lambda rank: (counts[rank] + 1) / shares[rank])] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


@dataclass(frozen=True)
class Degrees:
    """The parallel degrees, named as in `Options`.

    In rank order, TP varies fastest, then Ulysses, ring, CFG and the pipeline.
    """

    tensor_parallel_size: int = 1
    ulysses_degree: int = 1
    ring_degree: int = 1
    cfg_parallel_size: int = 1
    ar_tensor_parallel_size: int = 1
    vae_patch_parallel_size: int = 1
    enable_expert_parallel: bool = False
    pipeline_parallel_size: int = 1
    pipeline_layer_partition: tuple[int, ...] = ()  # as in `Layout`

    @property
    def ranks(self) -> int:
        return self.ranks_per_layer * self.pipeline_parallel_size

    @property
    def ranks_per_layer(self) -> int:
        """The number of ranks that hold the same range of layers. `ar_tensor_parallel_size` divides it."""
        return self.tensor_parallel_size * self.ulysses_degree * self.ring_degree * self.cfg_parallel_size

    def __str__(self) -> str:
        named = {
            "EP" if self.enable_expert_parallel else "TP": self.tensor_parallel_size,
            "Ulysses": self.ulysses_degree,
            "ring": self.ring_degree,
            "CFG": self.cfg_parallel_size,
            "PP": self.pipeline_parallel_size,
        }
        return " x ".join(f"{name}{degree}" for name, degree in named.items() if degree > 1) or "one device"

    def layouts(self, rank: int, connect: Connect) -> tuple[Layout, Layout]:
        """Return a rank's layouts for denoising and for decoding.

        If decoding has the higher TP degree, the rank's shard for it lies inside its shard for denoising, so both use
        the same storage.
        """
        tensor, ulysses, ar = self.tensor_parallel_size, self.ulysses_degree, self.ar_tensor_parallel_size

        def group(size: int, stride: int = 1) -> Group:
            """Return this rank's group of `size` ranks that lie `stride` apart."""
            if size == 1:
                return Group()
            firsts = [first for first in range(self.ranks) if first // stride % size == 0]
            members = [[first + stride * number for number in range(size)] for first in firsts]
            return Group(rank // stride % size, size, connect(members))

        finer = ar // tensor if ar % tensor == 0 else 1
        denoise = Layout(
            tensor=group(tensor),
            sequence=group(ulysses * self.ring_degree, tensor),
            ulysses=group(ulysses, tensor),
            ring=group(self.ring_degree, tensor * ulysses),
            branch=group(self.ranks_per_layer // self.cfg_parallel_size),
            cfg=group(self.cfg_parallel_size, self.ranks_per_layer // self.cfg_parallel_size),
            vae_patches=group(self.vae_patch_parallel_size),
            weight_peers=group(finer, tensor),
            pipeline=group(self.pipeline_parallel_size, self.ranks_per_layer),
            pipeline_layer_partition=self.pipeline_layer_partition,
            ep_size=tensor if self.enable_expert_parallel else 1,
            kv_head_shards=tensor * ulysses,
        )
        ar_tensor = group(ar)
        if finer > 1:
            ar_tensor = replace(ar_tensor, rank=denoise.tensor.rank * finer + denoise.weight_peers.rank, finer=finer)
        return denoise, Layout(
            tensor=ar_tensor,
            replicas=group(self.ranks // ar, ar),
            pipeline=denoise.pipeline,
            pipeline_layer_partition=self.pipeline_layer_partition,
            ep_size=denoise.ep_size,
            kv_head_shards=ar,
        )


def with_shared_kv_heads(denoise: Layout, decode: Layout) -> tuple[Layout, Layout]:
    """Adjust two layouts of one network so that both repeat its KV heads equally often."""
    shards = math.lcm(denoise.kv_head_shards, decode.kv_head_shards)
    return replace(denoise, kv_head_shards=shards), replace(decode, kv_head_shards=shards)
