"""A request's LoRA. It runs beside the weights, which may be in FP8 and are never touched."""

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
    def __init__(self, changes: Iterable[LoRAShard], networks: nn.Module, dtype: torch.dtype) -> None:
        """Several changes to one matrix, such as those of queries, keys and values, become one of a higher rank."""
        each: dict[tuple[nn.Module, Hashable], list[LoRAWeights]] = defaultdict(list)
        for module, key, change in changes:
            each[module, key].append(change)
        self.changes: dict[nn.Module, dict[Hashable, LoRAWeights]] = defaultdict(dict)
        for (module, key), own in each.items():
            downs, ups = zip(*own, strict=True)
            self.changes[module][key] = LoRAWeights(torch.cat(downs).to(dtype), torch.cat(ups, 1).to(dtype))
        self._networks = networks

    def copy(self) -> Self:
        """For one request. What that moves to the device goes with it."""
        own = copy.copy(self)
        own.changes = {module: dict(changes) for module, changes in self.changes.items()}
        return own

    def touches(self, network: Any) -> bool:
        return not self.changes.keys().isdisjoint(network.modules())

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """For one piece of its request's work. Graphs are set aside, since they hold the weights' products alone."""
        with ExitStack() as stack:
            stack.enter_context(without_cuda_graphs(self._networks))
            for module, changes in self.changes.items():
                changes |= {key: LoRAWeights(down.to(device), up.to(device)) for key, (down, up) in changes.items()}
                if isinstance(module, nn.Linear):
                    hook = module.register_forward_hook(functools.partial(_add, changes[None]))
                else:
                    hook = module.register_forward_pre_hook(functools.partial(_hand_in, changes), with_kwargs=True)
                stack.enter_context(hook)
            yield


def _add(change: LoRAWeights, module: nn.Module, arguments: tuple[Tensor], y: Tensor) -> Tensor:
    return change.add_to(y, arguments[0])


def _hand_in(changes: object, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    return arguments, keywords | {"lora": changes}
