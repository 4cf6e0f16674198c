"""The operations on the hot path.

Each is defined by a plain, differentiable PyTorch function in `NAME.py`, and made fast by a Triton function;
`tuned.py` lists which. Layers call them through a `Kernels` object, which holds one set or the other, and an
attention backend (`attention_backends.py`).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from diptych.kernels import attention, linear, moe, norm, sampling
from diptych.kernels.attention_backends import AttentionBackend

GEMV_MAX_TOKENS = 128  # up to here a dense matmul is a GEMV; beyond, it is a GEMM
MANY_TOKENS = 17  # from this many tokens on, the experts' matmuls are GEMMs; below, they are GEMVs

FusedMoE = Callable[[Tensor, moe.ExpertWeights, norm.Norm, Tensor | None, linear.Gather | None], Tensor]


class Kernels:
    """The plain PyTorch kernels, for any device and dtype. `tuned.TunedKernels` overrides every member."""

    tuned = False

    conv2d = staticmethod(linear.conv2d)
    moments = staticmethod(norm.moments)
    group_affine = staticmethod(norm.group_affine)
    affine_silu = staticmethod(norm.affine_silu)
    pixel_norm_silu = staticmethod(norm.pixel_norm_silu)
    normalize = staticmethod(norm.normalize)
    linear = staticmethod(linear.linear)
    fused_moe: FusedMoE = staticmethod(moe.fused_moe)
    rope = staticmethod(attention.rope)
    rope_and_cache = staticmethod(attention.rope_and_cache)
    attend_paged = staticmethod(attention.attend_paged)
    sample = staticmethod(sampling.sample)

    def __init__(self, attention_backend: AttentionBackend | None = None) -> None:
        self.attention_backend = attention_backend or AttentionBackend()

    def tunes_at_first_use(self, device: torch.device) -> bool:
        """Return whether a kernel may time itself when it meets a new shape, which it cannot do in a CUDA graph."""
        return False

    def __str__(self) -> str:
        return "plain PyTorch"
