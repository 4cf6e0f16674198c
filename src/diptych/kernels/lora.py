"""An adapter's update to a weight, as the matmul kernels take it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class LoRAWeights(NamedTuple):
    """An adapter's update to one tensor: `up @ down`, or `up` alone if it is not of low rank."""

    down: Tensor | None  # [rank, inputs]
    up: Tensor  # [outputs, rank]; without `down`, of the tensor's own shape

    def add_to(self, y: Tensor, x: Tensor) -> Tensor:
        """Add the update's output for `x` to the base layer's output `y`. In place, which spares two passes over it."""
        narrow = x if self.down is None else F.linear(x.to(self.down.dtype), self.down)
        y.view(-1, len(self.up)).addmm_(narrow.reshape(-1, self.up.shape[1]).to(y.dtype), self.up.T.to(y.dtype))
        return y

    def with_columns(self, select: Callable[[Tensor], Tensor]) -> "LoRAWeights":
        """Return the update to some of the matrix's columns."""
        return LoRAWeights(None, select(self.up)) if self.down is None else self._replace(down=select(self.down))

    def to(self, target: torch.device | torch.dtype, non_blocking: bool = False) -> "LoRAWeights":
        down = None if self.down is None else self.down.to(target, non_blocking=non_blocking)
        return LoRAWeights(down, self.up.to(target, non_blocking=non_blocking))

    def pinned(self) -> "LoRAWeights":
        """Return a low-rank update in pinned host memory. One of full rank may take gigabytes, and stays as it is."""
        return self if self.down is None else LoRAWeights(self.down.pin_memory(), self.up.pin_memory())
