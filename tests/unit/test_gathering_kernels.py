"""The Triton kernels that gather other ranks' tokens after their prologue, against the same kernels on all tokens."""

import pytest

pytest.importorskip("triton")

from test_kernels import (
    CLOSE,
    GPU,
    error,
    fewer_programs,
    lean_interpreter,
    make_experts,
    make_matrix,
    make_norm,
    randn,
    seeded,
)

from diptych.kernels import linear_triton, moe_triton
from diptych.kernels.linear import LoRAWeights
from diptych.layers.sequence_parallel import SequenceShard
from diptych.parallel import Degrees
from diptych.parallel.world import World

__all__ = ["fewer_programs", "lean_interpreter", "seeded"]  # fixtures

TOKENS, WIDTH = (515, 1024) if GPU else (17, 32)
formats = pytest.mark.parametrize(
    "format", ["int8", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("none", "fp8", "w4a8"))]
)


def gather_twice():
    """Return the gather of a rank without peers, which repeats its own tokens."""
    layout, _ = World(Degrees(tensor_parallel_size=2, ar_tensor_parallel_size=2)).layouts()
    return SequenceShard(0, tensor=layout.tensor).gather()


@formats
def test_a_linear_layer_with_a_lora(format):
    x, weight, norm = randn(TOKENS, WIDTH), make_matrix(format, 2 * WIDTH, WIDTH), make_norm(WIDTH)
    lora = LoRAWeights(randn(8, WIDTH) / WIDTH, randn(2 * WIDTH, 8))
    gathered = linear_triton.linear(x, weight, norm, lora=lora, gather=gather_twice())
    whole = linear_triton.linear(x.repeat(2, 1), weight, norm, lora=lora)
    assert error(gathered, whole) < CLOSE


@formats
def test_experts_under_expert_parallelism(format):
    x, norm, whole = randn(TOKENS, WIDTH), make_norm(WIDTH), make_experts(format, WIDTH, WIDTH // 2, 4, 2, 1)
    held = [2, 3, 4]
    weights = whole._replace(up=whole.up.select(held), down=whole.down.select(held), ep_rank=1, ep_size=2)
    gathered = moe_triton.fused_moe(x, weights, norm, None, gather_twice())
    assert error(gathered, moe_triton.fused_moe(x.repeat(2, 1), weights, norm)) < 1e-5
