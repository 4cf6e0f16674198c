"""Weight formats. Each is one `QuantMethod`, and a `QuantConfig` says which layers use which.

No layer, model or executor branches on a format. docs/architecture.md lists what adding one touches.
"""

from diptych.quant.config import QuantConfig, Role
from diptych.quant.method import Capability, QuantMethod, UnquantizedMethod
from diptych.quant.selection import (
    SMALLEST,
    fallback_configs,
    has_native_kernels,
    runs_from,
    select_config,
    slow_path_warning,
)

__all__ = [
    "SMALLEST",
    "Capability",
    "QuantConfig",
    "QuantMethod",
    "Role",
    "UnquantizedMethod",
    "fallback_configs",
    "has_native_kernels",
    "runs_from",
    "select_config",
    "slow_path_warning",
]
