"""Which `QuantMethod` each layer of a model gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from diptych.errors import InputError
from diptych.quant.method import QuantMethod, UnquantizedMethod

Role = Literal["attention", "dense_mlp", "shared_expert", "routed_expert", "head"]
"""What a linear layer does in its model. Routers, embedders and modulation have no role, and stay unquantized."""


@dataclass(frozen=True)
class QuantConfig:
    """Chooses each layer's method: by its name in the checkpoint, else as the files store it, else by its role.

    Names are such as "model.layers.0.self_attn.o_proj". A layer that none of the three covers is unquantized.
    """

    name: str = UnquantizedMethod.name  # the value of the option `quantization` that gives this config
    label: str = UnquantizedMethod.label  # its name in messages
    by_role: Mapping[Role, QuantMethod] = field(default_factory=dict)
    by_name: Mapping[str, QuantMethod] = field(default_factory=dict)
    stored: Mapping[str, QuantMethod] = field(default_factory=dict)  # the methods that hold layers as the files do
    keeps_stored: bool = True  # False if the user asked for no quantization at all
    substitutes: Mapping[QuantMethod, QuantMethod] = field(default_factory=dict)  # for what the device cannot run

    @property
    def is_quantized(self) -> bool:
        """Whether it quantizes layers that the files do not."""
        return any(method != UnquantizedMethod() for method in (*self.by_role.values(), *self.by_name.values()))

    def method_for(self, role: Role, *names: str) -> QuantMethod:
        """Return the method of a layer. One that fuses several of the checkpoint's layers gives all their `names`.

        If only some of those are chosen by name, the others follow them.
        """
        named = {self.by_name[name]: name for name in names if name in self.by_name}
        if len(named) > 1:
            each = ", and ".join(f"{name} is {method.label}" for method, name in named.items())
            raise InputError(f"Layers that run as one matmul need one format, but {each}. Ignore all of them, or none.")
        method = next(iter(named), None) or self._stored_or(self.by_role.get(role, UnquantizedMethod()), names)
        return self.substitutes.get(method, method)

    def _stored_or(self, usual: QuantMethod, names: Sequence[str]) -> QuantMethod:
        """Return the method in which the files hold these layers, or the role's `usual` one if that is smaller."""
        stored = {self.stored.get(name, UnquantizedMethod()) for name in names}
        if len(stored) > 1:
            stored = {method.unpacked() for method in stored}
        if len(stored) != 1 or not self.keeps_stored:
            return usual
        (method,) = stored
        return usual if usual.bits < method.bits or usual.can_adopt(method) else method

    def for_moe_model(self) -> "QuantConfig":
        """Return the config for a model with experts, in which only the routed experts go below 8 bits.

        They are nearly all of its weights, while attention and the shared expert see every token.
        """
        roles = self.by_role.items()
        return replace(self, by_role={role: own if role == "routed_expert" else own.unpacked() for role, own in roles})

    def without_roles(self) -> "QuantConfig":
        """Return the config for a network that stays unquantized, except for layers that are named or stored so."""
        return replace(self, by_role={})
