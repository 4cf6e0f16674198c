"""`MemoryPlan`, which says how one rank uses its memory, and the sizes of a model that it is made from."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from diptych.engine.planning.loads import denoiser_load
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.weight import Weight
from diptych.quant import QuantConfig, QuantMethod, UnquantizedMethod
from diptych.runtime.model import Model
from diptych.runtime.offload.policy import OffloadPolicy, OffloadUnit
from diptych.runtime.work import WORK_KINDS

GIB = 2**30

Value = TypeVar("Value")

_USUAL_STEP = 2 * (4096 + 128)  # the tokens of a guided step at 1024 x 1024
_VELOCITIES_PER_TOKEN = 64  # the most among the published models


@dataclass(frozen=True)
class MemoryPlan:
    """How one rank uses its memory. Sizes are in bytes."""

    model: Model  # on the meta device
    build_config: BuildConfig
    available: int
    page: int  # one token's share of the pool, or 0 if there is no KV cache
    pool: int
    peak: int
    spare: int  # for requests to hold outside the pool
    most_tokens: int  # of a denoising pass whose activations fit
    offloaded_units: Sequence[OffloadUnit] = ()
    policy: OffloadPolicy = OffloadPolicy()  # noqa: RUF009
    streamed_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # by the work that uses them
    encoder_cache: int = 0  # the most that it holds, in host memory

    @property
    def quant(self) -> QuantConfig | QuantMethod:
        """The quantization to report: the one that was chosen, or else that of most weights in the files."""
        return main_quantization(self.model, self.build_config)

    @property
    def precision(self) -> str:
        """The weights' format in words, such as "bfloat16" or "INT8"."""
        return self.dtype if self.quant.name == UnquantizedMethod.name else self.quant.label

    @property
    def pages(self) -> int:
        return self.pool // self.page if self.page else 0

    @property
    def dtype(self) -> str:
        return str(self.build_config.dtype).removeprefix("torch.")

    @functools.cached_property
    def offloaded_bytes(self) -> int:
        return sum(unit.bytes for unit in self.offloaded_units)


def _once_per_model(count: Callable[[Model], Value]) -> Callable[[Model], Value]:
    """Cache a walk over a model's modules, which a search asks for many times. The cache keeps no model alive."""
    found = WeakKeyDictionary[nn.Module, Value]()

    @functools.wraps(count)
    def cached(model: Model) -> Value:
        if model.networks not in found:
            found[model.networks] = count(model)
        return found[model.networks]

    return cached


@_once_per_model
def main_method(model: Model) -> QuantMethod | None:
    """Return the method that holds the most quantized weights, or None if no weight is quantized."""
    counts = Counter[QuantMethod]()
    for module in model.networks.modules():
        if isinstance(module, Weight) and module.method != UnquantizedMethod():
            counts[module.method] += math.prod(module.shape)
    return counts.most_common(1)[0][0] if counts else None


def main_quantization(model: Model, build_config: BuildConfig) -> QuantConfig | QuantMethod:
    """Return the config if it quantizes, and otherwise the method that the files give to the most weights."""
    if build_config.quant.is_quantized:
        return build_config.quant
    return main_method(model) or build_config.quant


@_once_per_model
def weight_bytes(model: Model) -> int:
    return OffloadUnit(model.networks, ()).bytes


@_once_per_model
def unit_bytes(model: Model) -> Sequence[int]:
    """Return the size of each of the model's offload units."""
    return [unit.bytes for unit in model.offload_units()]


@_once_per_model
def unsplit_bytes(model: Model) -> int:
    """Return the size of the weights that every rank of any layout holds whole."""
    total, modules = 0, [model.networks]
    while modules:
        if not isinstance(module := modules.pop(), BlockStack | Weight):
            total += sum(tensor.nbytes for tensor in module.parameters(recurse=False))
            modules += module.children()
    return total


def activation_bytes(model: Model, tokens: int = 0) -> int:
    """Return the activation memory of the kind of work that needs the most."""
    return max(model.activation_bytes(work, tokens) for work in WORK_KINDS)


def step_cache_bytes(model: Model, build_config: BuildConfig, tokens: int = 0) -> int:
    """Return what one image's step cache holds, at the default size or with `tokens` in a step if those are more."""
    if build_config.step_cache is None or build_config.phase == "ar":
        return 0
    tokens = max(tokens, _USUAL_STEP)
    return build_config.step_cache.held_bytes(tokens * denoiser_load(model).width, tokens * _VELOCITIES_PER_TOKEN)
