"""A phase's groups, and the degrees from which they follow."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from diptych.parallel.communicator import Communicator
from diptych.parallel.group import Group

Connect = Callable[[list[list[int]]], Communicator]
"""Given all ranks divided into groups, the link within this rank's. Every rank makes the same calls."""


@dataclass(frozen=True)
class Layout:
    tensor: Group = Group()
    """Splits weights: attention by KV head, feed-forward networks by inner unit, the output head by token."""

    sequence: Group = Group()
    """Splits a pass's tokens. It is `ring` times `ulysses`."""

    ulysses: Group = Group()
    """For attention, trades its tokens for a share of the heads."""

    ring: Group = Group()
    """For attention, passes keys and values round."""

    branch: Group = Group()
    """Works on the same guidance branches. It is `tensor` times `sequence`."""

    cfg: Group = Group()
    """Splits the guidance branches."""

    patches: Group = Group()
    """Splits a picture's rows in the VAE."""

    twins: Group = Group()
    """Holds the same weights while denoising, and splits them further while decoding."""

    expert_parts: int = 1
    """With expert parallelism, `tensor` splits the experts so many ways, and only then their units."""

    head_parts: int = 1
    """KV heads are repeated until they can be split so many ways."""

    @property
    def captures(self) -> bool:
        """Whether a CUDA graph can hold a denoising pass."""
        return all(group.communicator.captures for group in (self.tensor, self.sequence, self.branch))


@dataclass(frozen=True)
class Degrees:
    """By the names of the options. Ranks count through tensor first, then Ulysses, ring and CFG."""

    tensor_parallel_size: int = 1
    ulysses_degree: int = 1
    ring_degree: int = 1
    cfg_parallel_size: int = 1
    ar_tensor_parallel_size: int = 1
    vae_patch_parallel_size: int = 1
    enable_expert_parallel: bool = False

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.ulysses_degree * self.ring_degree * self.cfg_parallel_size

    def __str__(self) -> str:
        named = {"EP" if self.enable_expert_parallel else "TP": self.tensor_parallel_size}
        named |= {"Ulysses": self.ulysses_degree, "ring": self.ring_degree, "CFG": self.cfg_parallel_size}
        return " x ".join(f"{name}{degree}" for name, degree in named.items() if degree > 1) or "one device"

    def layouts(self, rank: int, connect: Connect) -> tuple[Layout, Layout]:
        """For denoising and for decoding. If the latter is finer, a rank's shares of the weights nest."""
        tensor, ulysses, ar = self.tensor_parallel_size, self.ulysses_degree, self.ar_tensor_parallel_size

        def group(size: int, stride: int = 1) -> Group:
            firsts = [first for first in range(self.ranks) if first // stride % size == 0]
            members = [[first + stride * number for number in range(size)] for first in firsts]
            return Group(rank // stride % size, size, connect(members)) if size > 1 else Group()

        finer = ar // tensor if ar % tensor == 0 else 1
        denoise = Layout(
            tensor=group(tensor),
            sequence=group(ulysses * self.ring_degree, tensor),
            ulysses=group(ulysses, tensor),
            ring=group(self.ring_degree, tensor * ulysses),
            branch=group(self.ranks // self.cfg_parallel_size),
            cfg=group(self.cfg_parallel_size, self.ranks // self.cfg_parallel_size),
            patches=group(self.vae_patch_parallel_size),
            twins=group(finer, tensor),
            expert_parts=tensor if self.enable_expert_parallel else 1,
            head_parts=tensor * ulysses,
        )
        writers = group(ar)
        if finer > 1:
            writers = replace(writers, rank=denoise.tensor.rank * finer + denoise.twins.rank, finer=finer)
        return denoise, Layout(tensor=writers, expert_parts=denoise.expert_parts, head_parts=ar)


def on_the_same_weights(denoise: Layout, decode: Layout) -> tuple[Layout, Layout]:
    """The two layouts of one network, which must repeat its KV heads alike."""
    parts = math.lcm(denoise.head_parts, decode.head_parts)
    return replace(denoise, head_parts=parts), replace(decode, head_parts=parts)
