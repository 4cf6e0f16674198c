"""A mixture of SwiGLU experts, in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.linear import product, swiglu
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
    logits, choices = F.linear(x.float(), weights.router).topk(weights.top_k)
    choices = torch.where(choices // weights.held == weights.ep_rank, choices % weights.held, -1)
    mine = torch.arange(len(x), device=x.device)[:, None] % weights.ep_size == weights.ep_rank
    shared = torch.where(mine, torch.arange(weights.shared, device=x.device) + weights.held, -1)
    return torch.cat([choices, shared], 1), F.pad(logits.softmax(-1), (0, weights.shared), value=1.0)


def fused_moe(
    x: Tensor,
    weights: ExpertWeights,
    norm: Norm,
    residual: Tensor | None = None,
    multiply: Callable[[Tensor, Matrix, tuple[str, int]], Tensor] = lambda x, matrix, key: product(x, matrix),
) -> Tensor:
    """Return `residual` plus the weighted sum of each token's experts on `norm(x)`. No token is dropped.

    `multiply` computes one expert's matmul. A LoRA replaces it, to add its update.
    """
    normed = normalize(x, norm)
    choices, gates = route(normed, weights)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in choices[choices >= 0].unique().tolist():
        tokens, ranks = torch.where(choices == expert)
        inner = swiglu(multiply(normed[tokens], weights.up.select(expert), ("up", expert)))
        update = multiply(inner, weights.down.select(expert), ("down", expert)).to(x.dtype)
        total.index_add_(0, tokens, update * gates[tokens, ranks, None])
    return (total if residual is None else residual + total).to(x.dtype)
