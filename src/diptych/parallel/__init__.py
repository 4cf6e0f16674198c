"""Layouts: which processes share a network, and how. One device is the layout of groups of one."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from diptych.errors import InputError


@dataclass(frozen=True)
class Group:
    """This process's place among those that split one dimension of the work."""

    rank: int = 0
    size: int = 1
    processes: "dist.ProcessGroup | None" = None

    def share(self, count: int, what: str) -> int:
        """How many of `count` things each rank holds."""
        if count % self.size:
            degrees = [degree for degree in range(1, 9) if count % degree == 0]
            raise InputError(f"{count} {what} cannot be split {self.size} ways; these degrees work: {degrees}.")
        return count // self.size

    def shard(self, whole: Tensor, dim: int) -> Tensor:
        return whole.chunk(self.size, dim)[self.rank]

    def once(self, term: Tensor | None) -> Tensor | None:
        """`term` on one rank and None on the others, so that a later `sum` counts it once."""
        return term if self.rank == 0 else None

    def sum(self, part: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(part, group=self.processes)
        return part

    def gather(self, part: Tensor, dim: int) -> Tensor:
        if self.size == 1:
            return part
        parts = [torch.empty_like(part) for _ in range(self.size)]
        dist.all_gather(parts, part, group=self.processes)
        return torch.cat(parts, dim)


@dataclass(frozen=True)
class Layout:
    tensor: Group = Group()
    """Splits attention by KV head, experts by inner width, and the output head by token."""
