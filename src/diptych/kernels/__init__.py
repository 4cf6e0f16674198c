"""The operations on the hot path.

Each is defined by a plain, differentiable PyTorch function in `NAME.py`, and made fast by a Triton or FlashAttention
function; `tuned.py` lists which. Layers call them through a `Kernels` object, which holds one set or the other.
"""

from collections.abc import Callable

from torch import Tensor

from diptych.kernels import attention, linear, moe, norm

MANY_TOKENS = 17  # from this many tokens on, a matmul is a GEMM; below, it is a GEMV

FusedMoE = Callable[[Tensor, moe.ExpertWeights, norm.Norm, Tensor | None], Tensor]


class Kernels:
    """The plain PyTorch kernels, for any device and dtype. `tuned.TunedKernels` overrides every member."""

    tuned = False

    moments = staticmethod(norm.moments)
    affine_silu = staticmethod(norm.affine_silu)
    normalize = staticmethod(norm.normalize)
    linear = staticmethod(linear.linear)
    fused_moe: FusedMoE = staticmethod(moe.fused_moe)
    rope_and_cache = staticmethod(attention.rope_and_cache)
    attend = staticmethod(attention.attend)
    attend_with_lse = staticmethod(attention.attend_with_lse)
    attend_paged = staticmethod(attention.attend_paged)

    def why_no_fp8_attention(self) -> str | None:
        """Return the reason why attention cannot run in FP8 with these kernels, or None if it can."""
        return None

    def __str__(self) -> str:
        return "plain PyTorch"
