"""A mixture of SwiGLU experts, as plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.linear import product, swiglu
from diptych.kernels.matrix import Matrix
from diptych.kernels.norm import Norm, normalize


class ExpertWeights(NamedTuple):
    """Routed experts, then shared ones, which every token visits with weight one.

    Where `holders` ranks split the routed experts, this stack has the run of number `holder`, and its shared
    experts take every `holders`-th token.
    """

    router: Tensor  # [routed, width], float32
    up: Matrix  # [routed + shared, 2 * inner, width]; rows alternate linear branch, SiLU branch
    down: Matrix  # [routed + shared, width, inner]
    top_k: int
    holder: int = 0
    holders: int = 1

    @property
    def held(self) -> int:
        return len(self.router) // self.holders

    @property
    def shared(self) -> int:
        return len(self.up.values) - self.held


def route(x: Tensor, weights: ExpertWeights) -> tuple[Tensor, Tensor]:
    """Each token's places in the stack, -1 for another holder's, and float32 shares: `[tokens, top_k + shared]`."""
    logits, choices = F.linear(x.float(), weights.router).topk(weights.top_k)
    choices = torch.where(choices // weights.held == weights.holder, choices % weights.held, -1)
    mine = torch.arange(len(x), device=x.device)[:, None] % weights.holders == weights.holder
    shared = torch.where(mine, torch.arange(weights.shared, device=x.device) + weights.held, -1)
    return torch.cat([choices, shared], 1), F.pad(logits.softmax(-1), (0, weights.shared), value=1.0)


def fused_moe(
    x: Tensor,
    weights: ExpertWeights,
    norm: Norm,
    residual: Tensor | None = None,
    multiply: Callable[[Tensor, Matrix, tuple[str, int]], Tensor] = lambda x, matrix, key: product(x, matrix),
) -> Tensor:
    """`residual` plus the weighted sum of each token's experts on `norm(x)`. No token is dropped."""
    normed = normalize(x, norm)
    choices, shares = route(normed, weights)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in choices[choices >= 0].unique().tolist():
        tokens, places = torch.where(choices == expert)
        inner = swiglu(multiply(normed[tokens], weights.up.select(expert), ("up", expert)))
        update = multiply(inner, weights.down.select(expert), ("down", expert)).to(x.dtype)
        total.index_add_(0, tokens, update * shares[tokens, places, None])
    return (total if residual is None else residual + total).to(x.dtype)
