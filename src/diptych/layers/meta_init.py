"""Keeps torch's layers from drawing initial values that have no storage to go to."""

from torch import Tensor


class SkipsInitOnMeta:
    """A first base class for a linear layer or a convolution of torch's.

    Drawing values on the meta device runs in Python. It is a third of a build, and planning makes dozens of builds.
    """

    weight: Tensor

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()  # type: ignore[misc]
