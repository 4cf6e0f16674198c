"""What every layer is told when it is built."""

from dataclasses import dataclass, field, replace

import torch

from diptych.cache_settings import CacheSettings
from diptych.kernels import Kernels
from diptych.options import Phase
from diptych.parallel import Layout


@dataclass(frozen=True)
class Backend:
    """The default is the model's definition: one device, float32, plain and differentiable."""

    dtype: torch.dtype = torch.float32
    fp8: bool = False
    kernels: Kernels = field(default_factory=Kernels)
    layout: Layout = field(default_factory=Layout)
    vae_dtype: torch.dtype = torch.float32
    graphs: bool = False
    ar_layout: Layout = field(default_factory=Layout)
    vae_tiling: bool = False
    phase: Phase | None = None  # the only one that these ranks run
    widens: bool = False  # FP8 weights are only stored so, and the arithmetic is in `dtype`
    offloads: bool = False
    fp8_attention: bool = False
    cache: CacheSettings | None = None

    @property
    def quantization(self) -> str:
        return "none" if not self.fp8 else "fp8_weights" if self.widens else "fp8"

    def for_decoding(self) -> "Backend":
        """For the network that writes. `layout` is otherwise that of denoising."""
        return replace(self, layout=self.ar_layout)
