"""Which `QuantMethod` each layer of a model gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from diptych.errors import InputError
from diptych.quant.method import QuantMethod, UnquantizedMethod

Role = Literal["attention", "dense_mlp", "shared_expert", "routed_expert", "head"]
"""What a linear layer does in its model. Routers, embedders and modulation have no role, and stay unquantized."""


@dataclass(frozen=True)
class QuantConfig:
    """Chooses a layer's method by its name in the checkpoint, or else by its role. Other layers are unquantized."""

    name: str = "none"  # the value of the option `quantization` that gives this config
    label: str = UnquantizedMethod.label  # its name in messages
    by_role: Mapping[Role, QuantMethod] = field(default_factory=dict)
    by_name: Mapping[str, QuantMethod] = field(default_factory=dict)  # such as "model.layers.0.self_attn.o_proj"

    @property
    def is_quantized(self) -> bool:
        """Whether any layer is quantized."""
        return any(method != UnquantizedMethod() for method in (*self.by_role.values(), *self.by_name.values()))

    def method_for(self, role: Role, *names: str) -> QuantMethod:
        """Return the method of a layer. One that fuses several of the checkpoint's layers gives all their `names`."""
        usual = self.by_role.get(role, UnquantizedMethod())
        methods = {self.by_name.get(name, usual): name for name in names}
        if len(methods) > 1:
            each = ", and ".join(f"{name} is {method.label}" for method, name in methods.items())
            raise InputError(f"Layers that run as one matmul need one format, but {each}. Treat them alike.")
        return next(iter(methods), usual)

    def without_roles(self) -> "QuantConfig":
        """Return the config for a network that stays unquantized, except for layers that are chosen by name."""
        return replace(self, by_role={})
