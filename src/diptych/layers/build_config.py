"""The settings that every layer receives when it is built."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch

from diptych.config.options import DEFAULTS, Phase
from diptych.config.step_cache import StepCacheConfig
from diptych.kernels import Kernels
from diptych.parallel import Layout
from diptych.quant import QuantConfig

Part = TypeVar("Part")


@dataclass(frozen=True)
class BuildConfig:
    """How to build a model. The default is its reference definition: one device, float32, plain PyTorch, trainable."""

    dtype: torch.dtype = torch.float32
    quant: QuantConfig = field(default_factory=QuantConfig)
    kernels: Kernels = field(default_factory=Kernels)
    layout: Layout = field(default_factory=Layout)  # for denoising
    ar_layout: Layout = field(default_factory=Layout)  # for prefill and decode
    view_split: int = 1  # a second layout over the same storage splits each of this one's shards so many ways
    phase: Phase | None = None  # the only phase that these ranks run; None is both
    cuda_graphs: bool = False
    offloads: bool = False  # whether some weights live in host memory
    # Which weights of an MoE layer may be offloaded. The down projections alone are the smallest units, and so waste
    # the least memory. Including the shared expert is a last resort, since every token reads it.
    offloaded_experts: Literal["down", "routed", "all"] = "routed"
    vae_dtype: torch.dtype = torch.float32
    vae_tiling: bool = False
    step_cache: StepCacheConfig | None = None
    decode_rows: int = DEFAULTS.decode_rows  # see `Options`
    shared_parts: dict[Hashable, Any] | None = field(default=None, compare=False, repr=False)  # see `unsplit_part`

    def __post_init__(self) -> None:
        if self.offloads:  # offloaded weights come and go with a module's call, so two calls must not interleave
            object.__setattr__(self, "layout", replace(self.layout, overlaps=False))

    def unsplit_part(self, name: str, make: Callable[[], Part]) -> Part:
        """Return `make()`, a network whose weights depend on no setting but the dtypes.

        A dry run builds dozens of layouts that it only measures, and they share such a part.
        """
        if self.shared_parts is None:
            return make()
        key = name, self.dtype, self.vae_dtype
        if key not in self.shared_parts:
            self.shared_parts[key] = make()
        return self.shared_parts[key]

    @property
    def batches_images(self) -> bool:
        """Whether images may share a denoising pass. A step cache in the network serves only one."""
        return not (self.step_cache and self.step_cache.in_network)
