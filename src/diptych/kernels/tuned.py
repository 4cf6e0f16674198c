"""The tuned path. Importing this module imports Triton."""

from diptych.kernels import (
    Kernels,
    attention_triton,
    experts_triton,
    flash,
    linear_triton,
    norm_triton,
    tokenwise_triton,
)


class TunedKernels(Kernels):
    """For bfloat16 inference on NVIDIA GPUs from Ampere on. No member waits for the host."""

    tuned = True

    moments = staticmethod(norm_triton.moments)
    affine_silu = staticmethod(norm_triton.affine_silu)
    normalise = staticmethod(tokenwise_triton.normalise)
    linear = staticmethod(linear_triton.linear)
    mixture = staticmethod(experts_triton.mixture)
    rotate = staticmethod(attention_triton.rotate)
    attend = staticmethod(flash.attend)
    attend_part = staticmethod(flash.attend_part)
    attend_paged = staticmethod(attention_triton.attend_paged)

    def why_no_fp8_attention(self) -> str | None:
        return flash.why_no_fp8()

    def __str__(self) -> str:
        return f"Triton and {flash.describe()}"
