"""A LoRA as an argument of a forward pass, and the plain layers that take it.

Every module that a LoRA can target requires the argument `lora`, so a forward pass cannot forget it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from diptych.layers.meta_init import SkipsInitOnMeta
from diptych.layers.weight_loader import LoadableModule, LoRAByMatrix, WeightLoader, unsharded


@dataclass(frozen=True, eq=False)
class LoRA:
    """The updates that a pass adds to the weights, on its device. Each layer looks up its own."""

    weights: Mapping[nn.Module, LoRAByMatrix]
    capturable: bool = True  # whether a CUDA graph can hold a pass with it

    def of(self, module: nn.Module) -> LoRAByMatrix:
        """Return the updates to a module's own tensors, which may be none."""
        return self.weights.get(module, {})


NO_LORA = LoRA({})


class Linear(SkipsInitOnMeta, nn.Linear, LoadableModule):
    """A small linear layer, which is never sharded or quantized. A LoRA cannot target a plain `nn.Linear`."""

    def forward(self, x: Tensor, lora: LoRA) -> Tensor:  # type: ignore[override]
        y, updates = F.linear(x, self.weight, self.bias), lora.of(self)
        if "weight" in updates:
            y = updates["weight"].add_to(y, x)
        return y + updates["bias"].up if "bias" in updates else y

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return {name: unsharded(self, name) for name, _ in self.named_parameters()}


class Sequential(nn.Sequential):
    """Runs linear layers, norms and activations in turn. Those with weights get the LoRA."""

    def forward(self, x: Tensor, lora: LoRA) -> Tensor:  # type: ignore[override]
        for layer in self:
            x = layer(x, lora) if isinstance(layer, LoadableModule) else layer(x)
        return x
