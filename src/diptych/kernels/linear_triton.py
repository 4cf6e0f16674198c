"""`linear.linear` on the matmul that suits the token count."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.fp8 import Matrix
from diptych.kernels.fp8_triton import prepare
from diptych.kernels.matmul_triton import matmul
from diptych.kernels.matvec_triton import MOST_TOKENS, matvec
from diptych.kernels.norm import Norm


def linear(x: Tensor, weight: Matrix, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
    operand = prepare(x, weight, norm)
    if len(x) <= MOST_TOKENS:
        return matvec(operand, weight, x.dtype, residual=residual)
    if weight.scale is not None:
        return matmul(operand, weight, x.dtype, residual=residual).values
    if residual is None:  # cuBLAS has the fastest dense bfloat16 product
        return F.linear(operand.values, weight.values)
    return torch.addmm(residual, operand.values, weight.values.T)
