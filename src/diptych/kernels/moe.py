"""A mixture of SwiGLU experts, in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.linear import Gather, product, quantize_for, swiglu
from diptych.kernels.matrix import Matrix
from diptych.kernels.norm import Norm, normalize


class ExpertWeights(NamedTuple):
    """The router and the stacked experts of one rank: routed experts first, then shared ones.

    Every token visits the shared experts, with weight one. With expert parallelism the stack has only this rank's run
    of the routed experts, and its shared experts take every `ep_size`-th token.
    """

    router: Tensor  # [routed, width], float32
    up: Matrix  # [routed + shared, 2 * inner, width]; rows alternate linear branch, SiLU branch
    down: Matrix  # [routed + shared, width, inner]
    top_k: int
    ep_rank: int = 0
    ep_size: int = 1
    offloaded: bool = False  # whether the stack may lie in host memory

    @property
    def held(self) -> int:
        """The number of routed experts in the stack."""
        return len(self.router) // self.ep_size

    @property
    def shared(self) -> int:
        """The number of shared experts in the stack."""
        return len(self.up.values) - self.held


def route(x: Tensor, weights: ExpertWeights) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their float32 routing weights, both `[tokens, top_k + shared]`.

    An expert is given by its index in the stack, or as -1 if another rank runs it.
    """
    return _assign(*_top_experts(x, weights), weights)


def _top_experts(x: Tensor, weights: ExpertWeights) -> tuple[Tensor, Tensor]:
    """Return each token's `top_k` experts, numbered over all ranks, and their routing weights."""
    logits, experts = F.linear(x.float(), weights.router).topk(weights.top_k)
    return experts.int(), logits.softmax(-1)


def _assign(experts: Tensor, gates: Tensor, weights: ExpertWeights) -> tuple[Tensor, Tensor]:
    """Turn `_top_experts` into this rank's `route`."""
    choices = torch.where(experts // weights.held == weights.ep_rank, experts % weights.held, -1)
    mine = torch.arange(len(experts), device=experts.device)[:, None] % weights.ep_size == weights.ep_rank
    shared = torch.where(mine, torch.arange(weights.shared, device=experts.device) + weights.held, -1)
    return torch.cat([choices, shared], 1), F.pad(gates, (0, weights.shared), value=1.0)


def _plain_product(x: Tensor, matrix: Matrix, key: tuple[str, int]) -> Tensor:
    return product(x, matrix)


def fused_moe(
    x: Tensor,
    weights: ExpertWeights,
    norm: Norm,
    residual: Tensor | None = None,
    gather: Gather | None = None,
    multiply: Callable[[Tensor, Matrix, tuple[str, int]], Tensor] = _plain_product,
) -> Tensor:
    """Return `residual` plus the weighted sum of each token's experts on `norm(x)`. No token is dropped.

    `multiply` computes one expert's matmul. A LoRA replaces it, to add its update, and needs the tokens
    unquantized.
    """
    normed = normalize(x, norm)
    routing: Sequence[Tensor] = _top_experts(normed, weights)
    if gather is not None:
        operand = quantize_for(normed, weights.up) if multiply is _plain_product else Matrix(normed)
        operand, routing = gather(operand, *routing)
        normed = operand.values if operand.scale is None else operand.dequantize()  # which quantizes to the same codes
    choices, gates = _assign(routing[0], routing[1], weights)
    total = torch.zeros_like(normed, dtype=torch.float32)
    for expert in choices[choices >= 0].unique().tolist():
        tokens, ranks = torch.where(choices == expert)
        inner = swiglu(multiply(normed[tokens], weights.up.select(expert), ("up", expert)))
        update = multiply(inner, weights.down.select(expert), ("down", expert)).to(x.dtype)
        total.index_add_(0, tokens, update * gates[tokens, ranks, None])
    return (total if residual is None else residual + total).to(x.dtype)
