"""Activations for the kernels whose speed depends on them."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # Triton's interpreter runs no assembly
_SIGMOID_OF_LOG2 = tl.constexpr("{ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;}")


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Return the sigmoid in float32. It flushes denormals, which takes a third of `tl.sigmoid`'s instructions."""
    if _INTERPRETED:
        sigmoid = tl.sigmoid(x)
    else:
        sigmoid = tl.inline_asm_elementwise(_SIGMOID_OF_LOG2, "=f,f", [x * -1.4426950408889634], tl.float32, True, 1)
    return sigmoid


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * _sigmoid(x)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """Return GELU's tanh approximation, in which (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return x * _sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
