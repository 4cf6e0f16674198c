"""`linear.linear` on a GPU: a GEMV for a few tokens, and otherwise a GEMM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.gemm_triton import gemm
from diptych.kernels.gemv_triton import GEMV_MAX_TOKENS, gemv
from diptych.kernels.linear import Prologue
from diptych.kernels.matrix import Matrix
from diptych.kernels.tokenwise_triton import prepare


def linear(
    x: Tensor, weight: Matrix, prologue: Prologue = None, residual: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    operand = prepare(x, weight, prologue)
    if len(x) <= GEMV_MAX_TOKENS:
        return gemv(operand, weight, x.dtype, residual=residual, bias=bias)
    if weight.format != "unquantized":
        return gemm(operand, weight, x.dtype, residual=residual, bias=bias).values
    if residual is None:  # cuBLAS has the fastest dense bfloat16 product
        return F.linear(operand.values, weight.values, bias)
    return torch.addmm(residual if bias is None else residual + bias, operand.values, weight.values.T)
