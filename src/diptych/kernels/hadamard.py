"""The block-wise Hadamard rotation that spreads a row's outliers before it is rounded to INT8 (ComfyUI's ConvRot)."""

import torch
from torch import Tensor

ROTATIONS = (256, 64, 16, 4, 1)  # the block sizes: powers of four


def rotate(x: Tensor, size: int) -> Tensor:
    """Multiply each block of `size` columns by the regular Hadamard matrix, in float32. Doing so twice gives `x` back.

    That matrix is a Kronecker power of H4, which has 1/2 everywhere except for -1/2 on its anti-diagonal. Applying
    H4 along each base-4 digit of the column index takes only sums, so every device gives the same bits.
    """
    x, stride = x.float(), 1
    while stride < size:
        a, b, c, d = x.unflatten(-1, (-1, 4, stride)).unbind(-2)
        ab, cd, a_b, c_d = a + b, c + d, a - b, c - d
        x = torch.stack([ab + c_d, ab - c_d, cd + a_b, cd - a_b], -2).flatten(-3) / 2
        stride *= 4
    return x
