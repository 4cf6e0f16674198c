"""From the option `quantization` and a device to a `QuantConfig`.

`capability` is a GPU's compute capability throughout, and None for a CPU.
"""

from diptych.quant.config import QuantConfig, Role
from diptych.quant.fp8 import Fp8Method, Fp8WeightOnlyMethod
from diptych.quant.method import Capability, QuantMethod

_BLOCK_ROLES: tuple[Role, ...] = ("attention", "dense_mlp", "shared_expert", "routed_expert")  # never the head


def _in_all_blocks(name: str, method: QuantMethod) -> QuantConfig:
    return QuantConfig(name, method.label, dict.fromkeys(_BLOCK_ROLES, method))


_CONFIGS = {
    config.name: config
    for config in (
        QuantConfig(),
        _in_all_blocks("fp8", Fp8Method()),
        _in_all_blocks("fp8_weights", Fp8WeightOnlyMethod()),
    )
}
_SUBSTITUTES = {"fp8": "fp8_weights"}  # for a GPU that lacks the arithmetic: the same weights, multiplied another way


def has_native_kernels(name: str, capability: Capability | None) -> bool:
    """Return whether the device has the arithmetic of `quantization=name`. A CPU only emulates it."""
    methods = _CONFIGS[name].by_role.values()
    return all(capability is not None and capability >= method.min_capability for method in methods)


def select_config(name: str | None, capability: Capability | None = None) -> QuantConfig:
    """Return the config for `quantization=name`, or its substitute on a GPU that cannot run it."""
    name = name or "none"
    if capability is not None and not has_native_kernels(name, capability):
        name = _SUBSTITUTES[name]
    return _CONFIGS[name]


def fallback_configs(capability: Capability | None) -> list[QuantConfig]:
    """Return what the memory plan tries, in order, if no quantization was named and the model does not fit."""
    return [] if capability is None else [select_config("fp8", capability)]


def slow_path_warning(name: str | None, capability: Capability | None) -> str | None:
    """Return what to tell a user whose `quantization=name` runs more slowly on this device than they may expect."""
    asked, used = select_config(name), select_config(name, capability)
    if used.name != asked.name:
        return f"This GPU has no {asked.label} arithmetic, so the model runs in {used.label}, which only saves memory."
    if capability is None and asked.is_quantized:
        return f"On a CPU, {asked.label} is emulated: it saves memory, but is slower than no quantization."
    return None
