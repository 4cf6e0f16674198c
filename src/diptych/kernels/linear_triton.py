"""`linear.linear` on a GPU: one kernel for a single token in INT8, a GEMV for a decode batch, and otherwise a GEMM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels import GEMV_MAX_TOKENS, single_token_triton
from diptych.kernels.decode_prologue_triton import prepare
from diptych.kernels.gemm_triton import fuses_lora, gemm
from diptych.kernels.gemv_triton import gemv
from diptych.kernels.linear import Gather, LoRAWeights, Prologue
from diptych.kernels.matrix import Matrix
from diptych.kernels.tokenwise_triton import swiglu

_BEFORE_CUBLAS = 32  # the most tokens for which the GEMV is faster in bfloat16


def linear(
    x: Tensor,
    weight: Matrix,
    prologue: Prologue = None,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    lora: LoRAWeights | None = None,
    gated: bool = False,
    gather: Gather | None = None,
) -> Tensor:
    if lora is None and gather is None and single_token_triton.supports(x, weight, prologue):
        return single_token_triton.linear(x, weight, prologue, residual, bias, gated)
    # A LoRA multiplies the prologue's output before it is quantized.
    kept = None if lora is None or prologue is None else x.new_empty(len(x), weight.shape[-1])
    operand = prepare(x, weight, prologue, kept)
    narrow = [] if lora is None else [lora.project_down(x if kept is None else kept)]
    if gather is not None:
        operand, narrow = gather(operand, *narrow)
    most_tokens = min(GEMV_MAX_TOKENS, _BEFORE_CUBLAS) if weight.format == "unquantized" else GEMV_MAX_TOKENS
    if len(operand.values) <= most_tokens:
        if lora is None:
            return gemv(operand, weight, x.dtype, residual=residual, bias=bias, up=gated)
        y = gemv(operand, weight, x.dtype, residual=residual, bias=bias)
    elif weight.format == "unquantized":  # cuBLAS has the fastest dense bfloat16 product
        y = _cublas(operand.values, weight.values, residual, bias)
    elif lora is None:
        return gemm(operand, weight, x.dtype, residual=residual, bias=bias, up=gated).values
    elif lora.down is not None and fuses_lora(*lora.down.shape):
        low_rank = narrow[0], lora.up.contiguous()
        return gemm(operand, weight, x.dtype, residual=residual, bias=bias, low_rank=low_rank, up=gated).values
    else:
        y = gemm(operand, weight, x.dtype, residual=residual, bias=bias).values
    y = y if lora is None else lora.add_up(y, narrow[0])
    return swiglu(y) if gated else y


def _cublas(x: Tensor, weight: Tensor, residual: Tensor | None, bias: Tensor | None) -> Tensor:
    if residual is None:
        return F.linear(x, weight, bias)
    return torch.addmm(residual if bias is None else residual + bias, x, weight.T)
