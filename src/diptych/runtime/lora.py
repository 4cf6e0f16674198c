"""Applies a request's LoRA at run time. It is never merged into the base weights, which may be quantized."""

import copy
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from diptych.layers.weight_loader import LoRAShard, LoRAWeights
from diptych.runtime.cuda_graph import without_cuda_graphs


class LoRA:
    """This rank's shards of one LoRA. `self.weights` holds them by module, and then by the module's matrix."""

    def __init__(self, shards: Iterable[LoRAShard], networks: nn.Module, dtype: torch.dtype) -> None:
        """Join the shards for one matrix, such as those of a fused QKV projection, into one LoRA of a higher rank."""
        by_matrix: dict[tuple[nn.Module, Hashable], list[LoRAWeights]] = defaultdict(list)
        for module, key, weights in shards:
            by_matrix[module, key].append(weights)
        self.weights: dict[nn.Module, dict[Hashable, LoRAWeights]] = defaultdict(dict)
        for (module, key), pieces in by_matrix.items():
            downs, ups = zip(*pieces, strict=True)
            self.weights[module][key] = LoRAWeights(torch.cat(downs).to(dtype), torch.cat(ups, 1).to(dtype))
        self._networks = networks

    def copy(self) -> Self:
        """Return a copy for one request, so that the weights that it moves to the device are freed with it."""
        lora = copy.copy(self)
        lora.weights = {module: dict(by_key) for module, by_key in self.weights.items()}
        return lora

    def applies_to(self, network: Any) -> bool:
        """Return whether the LoRA has weights for any module of `network`."""
        return not self.weights.keys().isdisjoint(network.modules())

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """Apply the LoRA with hooks, for one piece of work. CUDA graphs are off, since they hold the base model."""
        with ExitStack() as stack:
            stack.enter_context(without_cuda_graphs(self._networks))
            for module, by_key in self.weights.items():
                by_key |= {key: LoRAWeights(down.to(device), up.to(device)) for key, (down, up) in by_key.items()}
                if isinstance(module, nn.Linear):
                    hook = module.register_forward_hook(functools.partial(_add_to_output, by_key[None]))
                else:  # our own layers take a `lora` argument
                    pass_lora = functools.partial(_pass_as_argument, by_key)
                    hook = module.register_forward_pre_hook(pass_lora, with_kwargs=True)
                stack.enter_context(hook)
            yield


def _add_to_output(weights: LoRAWeights, module: nn.Module, arguments: tuple[Tensor], y: Tensor) -> Tensor:
    return weights.add_to(y, arguments[0])


def _pass_as_argument(lora: object, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    return arguments, keywords | {"lora": lora}
