"""Holds a request's LoRA for its passes. It is never merged into the base weights, which may be quantized."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from diptych.kernels.linear import LoRAWeights
from diptych.layers.lora import LoRA
from diptych.layers.moe import MoE
from diptych.layers.weight_loader import LoRAByMatrix


class LoadedLoRA:
    """This rank's shards of a request's adapters, added up. `self.weights` holds them by module, and then by tensor.

    Requests with the same adapters and scales have the same object, and so share its memory and their passes.
    Every rank lists the same modules, even those of which it holds no update, so all ranks run the same passes.
    """

    def __init__(self, dtype: torch.dtype, content: Hashable = None) -> None:
        self.content = content  # the adapters' checksums, settings and scales
        self.weights: dict[nn.Module, dict[Hashable, LoRAWeights]] = {}
        self.nbytes = 0  # a bound on its device memory, which is the same on all ranks
        self.warnings: list[str] = []
        self.rescaled: set[str] = set()  # the checkpoint's weights from which a DoRA's updates were computed
        self._dtype = dtype
        self._on_device: LoRA | None = None
        self._users = 0

    def add(self, module: nn.Module, key: Hashable, update: LoRAWeights | None) -> None:
        """Add an update. Several to one matrix, as to a fused QKV projection, join to one of a higher rank."""
        by_key = self.weights.setdefault(module, {})
        if update is None:
            return
        if (earlier := by_key.get(key)) is not None:
            if earlier.down is None or update.down is None:
                update = LoRAWeights(None, _multiplied_out(earlier) + _multiplied_out(update))
            else:
                update = LoRAWeights(torch.cat([earlier.down, update.down]), torch.cat([earlier.up, update.up], 1))
        by_key[key] = update.to(self._dtype)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the copy that `on_device` makes, and its graphs, until all have left this context."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._on_device = None

    @property
    def has_experts(self) -> bool:
        """Whether it updates experts. They then run one by one, as the host picks them, which no graph can hold."""
        return any(isinstance(module, MoE) for module in self.weights)

    def applies_to(self, network: Any) -> bool:
        """Return whether the LoRA has weights for any module of `network`."""
        return not self.weights.keys().isdisjoint(network.modules())

    def on_device(self, device: torch.device) -> LoRA:
        """Return the argument for a pass. The first call within `in_use` copies the weights to the device."""
        if self._on_device is None:
            self._on_device = LoRA(self._upload(device), capturable=not self.has_experts)
        return self._on_device

    def _upload(self, device: torch.device) -> Mapping[nn.Module, LoRAByMatrix]:
        """Return a copy on the device. The first call pins the host's copy, so that none has to wait for the bus."""
        if device.type == "cuda":
            for by_key in self.weights.values():
                by_key.update({key: update.pinned() for key, update in by_key.items()})
        return {
            module: {key: update.to(device, non_blocking=True) for key, update in by_key.items()}
            for module, by_key in self.weights.items()
        }


def _multiplied_out(update: LoRAWeights) -> Tensor:
    return update.up.float() if update.down is None else update.up.float() @ update.down.float()
