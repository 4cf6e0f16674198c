"""`moe.fused_moe` in Triton: routing, two grouped matmuls and a weighted sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import single_token_triton
from diptych.kernels.decode_prologue_triton import prepare
from diptych.kernels.gemm_triton import gemm
from diptych.kernels.gemv_triton import gemv
from diptych.kernels.launch_triton import launch, pdl_options, pdl_wait
from diptych.kernels.linear import Gather
from diptych.kernels.matrix import Matrix
from diptych.kernels.moe import ExpertWeights
from diptych.kernels.norm import Norm
from diptych.kernels.routing_triton import route, sort_by_expert, top_experts


@triton.jit
def _weighted_sum(
    updates: tl.tensor, choices: tl.tensor, rows: tl.tensor, gates: tl.tensor, residual: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add up each token's expert outputs in float32 and in a fixed order, which atomic adds from the matmul would not
    do.
    """
    pdl_wait(PDL, LAUNCH_FIRST=True)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        row = pair if rows is None else tl.load(rows + pair).to(tl.int64)
        # Another rank's expert has no columns here. Triton 3.9's interpreter cannot `&` a mask with a scalar.
        here = inside if choices is None else columns < tl.where(tl.load(choices + pair) >= 0, WIDTH, 0)
        total += tl.load(gates + pair) * tl.load(updates + row * WIDTH + columns, here, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, inside)


def _few_tokens(tokens: Matrix, weights: ExpertWeights, choices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the output of each token's experts, with a row for each of `choices`."""
    is_single = len(choices) == 1 and weights.ep_size == 1  # one token, and all its experts are here
    inner_dtype = torch.float32 if weights.down.activation_format == "fp8" else dtype
    inner = gemv(tokens, weights.up, inner_dtype, choices=choices, up=True, shared=weights.shared if is_single else 0)
    # Across the bus, the single token's kernel reads a fifth more slowly than the GEMV.
    if is_single and not weights.offloaded and single_token_triton.supports(tokens.values, weights.down):
        return single_token_triton.linear(inner, weights.down, choices=choices)
    return gemv(prepare(inner, weights.down), weights.down, dtype, choices=choices)


def fused_moe(
    x: Tensor, weights: ExpertWeights, norm: Norm, residual: Tensor | None = None, gather: Gather | None = None
) -> Tensor:
    normed = torch.empty_like(x)
    tokens = prepare(x, weights.up, norm, keep=normed)
    if gather is None:
        choices, gates, rows, groups = route(normed, weights)
    else:
        tokens, (experts, gates) = gather(tokens, *top_experts(normed, weights))
        choices, gates, rows, groups = sort_by_expert(experts, gates, weights)
    if groups is None:  # too few tokens to sort
        updates = _few_tokens(tokens, weights, choices, x.dtype)
    else:
        in_fp8 = weights.down.activation_format == "fp8"
        inner = gemm(tokens, weights.up, x.dtype, groups=groups, up=True, quantize=in_fp8)
        if not in_fp8:
            inner = prepare(inner.values, weights.down)
        updates = gemm(inner, weights.down, x.dtype, groups=groups).values
    count, width = tokens.values.shape
    out = x.new_empty(count, width)
    launch(_weighted_sum, (count, triton.cdiv(width, 1024)))(
        updates, choices if weights.ep_size > 1 else None, rows, gates, residual, out, width, choices.shape[1], 1024,
        **pdl_options(x.device),
    )  # fmt: skip
    return out
