"""Matrix products, as plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.fp8 import Matrix, quantize
from diptych.kernels.norm import Norm, rms_norm


def product(x: Tensor, weight: Matrix) -> Tensor:
    """`x @ weight.T`. Against FP8 weights, `x` is rounded to FP8 too and the result is float32."""
    if weight.scale is None:
        return F.linear(x, weight.values)
    return F.linear(quantize(x).to_float(), weight.to_float())


def linear(x: Tensor, weight: Matrix, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
    """`residual + norm(x) @ weight.T` for `x [tokens, in]`; norm and residual are optional."""
    y = product(x if norm is None else rms_norm(x, norm), weight)
    return (y if residual is None else residual + y).to(x.dtype)
