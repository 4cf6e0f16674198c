"""Which `QuantMethod` each layer of a model gets."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from diptych.errors import InputError
from diptych.quant.method import QuantMethod, UnquantizedMethod
from diptych.utils.tensor_names import TensorNames
from diptych.utils.validation import suggest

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
        stored = {self.stored[name] for name in names if name in self.stored}
        if not all(name in self.stored for name in names):
            stored.add(UnquantizedMethod())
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


def match_layers(patterns: Iterable[str], layers: Collection[str], tensor_names: TensorNames) -> list[str]:
    """Return the `layers` that any pattern of `ignored_layers` names. A pattern that names none is an error.

    A pattern is a run of whole parts of a dotted name, such as "layers.0" or "to_out", and may have the wildcards of
    a shell. After "re:" it is a regular expression that must match from the name's start, as in vLLM.
    """
    matched = []
    for pattern in patterns:
        pattern = pattern.strip().removesuffix(".weight")
        parent, dot, last = pattern.rpartition(".")
        first_of_fused = tensor_names.fused_layers().get(last, [last])[0]  # the others follow it
        found = _matching(pattern, layers) or _matching(f"{parent}{dot}{first_of_fused}", layers)
        if not found:
            parts = {part for layer in layers for part in layer.split(".") if not part.isdigit()}
            example = max(layers, key=lambda layer: "layers.0." in layer or "blocks.0." in layer)
            raise InputError(
                f"ignored_layers has {pattern!r}, which matches no layer of the model. Layers have names such as "
                f"{example}; {suggest(last, parts)}"
            )
        matched += found
    return matched


def _matching(pattern: str, layers: Iterable[str]) -> list[str]:
    if not pattern.startswith("re:"):
        expression = re.compile(fnmatch.translate(f"*.{pattern.strip('.')}.*"))
        return [layer for layer in layers if expression.match(f".{layer}.")]
    try:
        expression = re.compile(pattern.removeprefix("re:"))
    except re.error as error:
        raise InputError(f"ignored_layers has {pattern!r}, which is not a valid regular expression: {error}.") from None
    return [layer for layer in layers if expression.match(layer)]
