"""Applies a request's LoRA at run time. It is never merged into the base weights, which may be quantized."""

import functools
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from diptych.kernels.lora import LoRAWeights
from diptych.layers.norm import RMSNorm
from diptych.layers.weight_loader import LoRAByMatrix
from diptych.runtime.cuda_graph import without_cuda_graphs


class LoRA:
    """This rank's shards of a request's adapters, added up. `self.weights` holds them by module, and then by tensor.

    Requests with the same adapters and scales have the same object, and so share its memory and their passes.
    """

    def __init__(self, networks: nn.Module, dtype: torch.dtype) -> None:
        self.weights: dict[nn.Module, dict[Hashable, LoRAWeights]] = {}
        self.nbytes = 0  # a bound on its device memory, which is the same on all ranks
        self._networks, self._dtype = networks, dtype
        self._on_device: dict[nn.Module, dict[Hashable, LoRAWeights]] = {}
        self._users = 0

    def add(self, module: nn.Module, key: Hashable, update: LoRAWeights) -> None:
        """Add an update. Several to one matrix, as to a fused QKV projection, join to one of a higher rank."""
        by_key = self.weights.setdefault(module, {})
        if (earlier := by_key.get(key)) is not None:
            if earlier.down is None or update.down is None:
                update = LoRAWeights(None, _multiplied_out(earlier) + _multiplied_out(update))
            else:
                update = LoRAWeights(torch.cat([earlier.down, update.down]), torch.cat([earlier.up, update.up], 1))
        by_key[key] = update.to(self._dtype)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the copy that `applied` makes on the device until the last request leaves this context."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._on_device = {}

    def applies_to(self, network: Any) -> bool:
        """Return whether the LoRA has weights for any module of `network`."""
        return not self.weights.keys().isdisjoint(network.modules())

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """Apply the LoRA with hooks, for one piece of work. CUDA graphs are off, since they hold the base model."""
        self._on_device = self._on_device or self._upload(device)
        with ExitStack() as stack:
            stack.enter_context(without_cuda_graphs(self._networks))
            for module, by_key in self._on_device.items():
                if isinstance(module, RMSNorm):  # it is never called, but fused into the next layer's kernel
                    module.lora_update = by_key["weight"].up
                    stack.callback(setattr, module, "lora_update", None)
                elif isinstance(module, nn.Linear):
                    stack.enter_context(module.register_forward_hook(functools.partial(_add_to_output, by_key)))
                else:  # our own layers take a `lora` argument
                    pass_lora = functools.partial(_pass_as_argument, by_key)
                    stack.enter_context(module.register_forward_pre_hook(pass_lora, with_kwargs=True))
            yield

    def _upload(self, device: torch.device) -> dict[nn.Module, dict[Hashable, LoRAWeights]]:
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


def _add_to_output(lora: LoRAByMatrix, module: nn.Module, arguments: tuple[Tensor], y: Tensor) -> Tensor:
    y = lora["weight"].add_to(y, arguments[0]) if "weight" in lora else y
    return y + lora["bias"].up if "bias" in lora else y


def _pass_as_argument(lora: object, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    return arguments, keywords | {"lora": lora}
