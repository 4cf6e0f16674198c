"""The embedding table."""

import torch
from torch import nn


class Embedding(nn.Module):
    """An embedding table.

    Unlike `nn.Embedding` it draws no initial values, which would cost seconds on the meta device.
    """

    def __init__(self, rows: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width, dtype=dtype))
