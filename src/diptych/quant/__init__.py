"""Weight formats. Each is one `QuantMethod`, and a `QuantConfig` says which layers use which.

Only this package and the kernels know which formats exist. docs/architecture.md lists what adding one touches.
"""

from diptych.quant.config import QuantConfig, Role
from diptych.quant.method import Capability, QuantMethod, UnquantizedMethod
from diptych.quant.selection import fallback_configs, has_native_kernels, select_config, slow_path_warning

__all__ = [
    "Capability",
    "QuantConfig",
    "QuantMethod",
    "Role",
    "UnquantizedMethod",
    "fallback_configs",
    "has_native_kernels",
    "select_config",
    "slow_path_warning",
]
