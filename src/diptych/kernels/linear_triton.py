"""`linear.linear` on the matmul that suits the token count."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.fp8 import Matrix
from diptych.kernels.linear import Prologue
from diptych.kernels.matmul_triton import matmul
from diptych.kernels.matvec_triton import MOST_TOKENS, matvec
from diptych.kernels.tokenwise_triton import prepare


def linear(
    x: Tensor, weight: Matrix, prologue: Prologue = None, residual: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    operand = prepare(x, weight, prologue)
    if len(x) <= MOST_TOKENS:
        return matvec(operand, weight, x.dtype, residual=residual, bias=bias)
    if weight.scale is not None:
        return matmul(operand, weight, x.dtype, residual=residual, bias=bias).values
    if residual is None:  # cuBLAS has the fastest dense bfloat16 product
        return F.linear(operand.values, weight.values, bias)
    return torch.addmm(residual if bias is None else residual + bias, operand.values, weight.values.T)
