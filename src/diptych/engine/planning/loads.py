"""`Load`: what a network asks of a GPU, read off the shared layers that it is built from. It holds for any family."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from diptych.kernels.matrix import FP8
from diptych.layers.linear import LMHead
from diptych.layers.moe import MoE
from diptych.layers.self_attention import SelfAttention
from diptych.layers.weight import Weight
from diptych.runtime.model import Model
from diptych.runtime.work import DENOISE

_SPEEDUPS = {None: 1.0, FP8: 1.9, torch.int8: 2.1}  # of a matmul over bfloat16, by the dtype of its activations


class Load(NamedTuple):
    """The arithmetic and the sizes of some networks. Those of attention are the largest among the layers."""

    token_flops: float  # of one token's matmuls in the blocks; those in 8 bits count by the time that they take
    bytes: int  # of all the weights
    active_bytes: float  # of those that one token uses
    layers: int
    width: int  # of the hidden states
    query_heads: int
    kv_heads: int
    head_dim: int
    experts_per_token: int
    has_8_bit_inputs: bool


def load_of(networks: Iterable[object]) -> Load:
    """Return the load of some networks together. Whatever is not a module has none."""
    modules = {module for network in networks if isinstance(network, nn.Module) for module in network.modules()}
    moes = [module for module in modules if isinstance(module, MoE)]
    weights = [module for module in modules if isinstance(module, Weight)]
    attentions = [module for module in modules if isinstance(module, SelfAttention)]
    heads = {module.weight for module in modules if isinstance(module, LMHead)}
    active_share = dict.fromkeys(weights, 1.0)
    for moe in moes:
        chosen = moe.top_k * len(moe.held) / moe.routed + moe.weights.shared
        active_share |= dict.fromkeys((moe.up, moe.down), chosen / moe.up.shape[0])

    def flops(weight: Weight) -> float:
        return 2 * active_share[weight] * math.prod(weight.shape) / _SPEEDUPS[weight.method.activation_dtype]

    sizes = {weight: sum(tensor.nbytes for tensor in weight.tensors.values()) for weight in weights}
    query_heads, kv_heads, head_dim = max((attention.heads for attention in attentions), default=(1, 1, 0))
    return Load(
        token_flops=math.fsum(flops(weight) for weight in weights if weight not in heads),
        bytes=sum(sizes.values()),
        active_bytes=math.fsum(active_share[weight] * size for weight, size in sizes.items()),
        layers=len(attentions),
        width=max((attention.o_proj.full_shape[0] for attention in attentions), default=0),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        experts_per_token=max((moe.top_k + moe.shared for moe in moes), default=0),
        has_8_bit_inputs=any(weight.method.activation_dtype for weight in weights),
    )


def denoiser_load(model: Model) -> Load:
    """Return the load of a denoising pass: that of the modules which the model lists for it, or else of them all."""
    units = model.offload_units()
    if model.family.shares_weights or not units:
        return load_of([model.networks])
    return load_of(unit.module for unit in units if DENOISE in unit.work_kinds)
