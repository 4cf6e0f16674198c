"""How a layer takes its tensors from a checkpoint, and its share of a LoRA.

Loading is strict: every tensor of a checkpoint has one `WeightLoader`, and every loader has one tensor.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from diptych.kernels.linear import LoRAWeights
from diptych.quant import QuantMethod, UnquantizedMethod

LoRAByMatrix = Mapping[Hashable, LoRAWeights]
"""An adapter's updates to one module. A linear layer's keys are "weight" and "bias"; an MoE has one a matrix."""


LoRAShard = tuple[nn.Module, Hashable, LoRAWeights | None]
"""A module, the key of one of its matrices, and the update to this rank's shard of it; None if another rank has it."""


Source = Tensor | Mapping[str, Tensor]
"""A checkpoint's tensor as it reaches a layer: in floating point, or as the tensors of the layer's `QuantMethod`."""


class ShardSpec(NamedTuple):
    """The part of a stored tensor that one rank needs: some runs of its rows, or of its columns."""

    runs: tuple[range, ...]
    dim: Literal[0, 1] = 0

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of this shard of a tensor of the shape `whole`."""
        return (*whole[: self.dim], sum(map(len, self.runs)), *whole[self.dim + 1 :])

    def of(self, whole: Tensor) -> Tensor:
        """Return this shard of the tensor `whole`."""
        if self.shape(whole.shape) == whole.shape:
            return whole
        return torch.cat([whole.narrow(self.dim, run.start, len(run)) for run in self.runs], self.dim)


class WeightLoader(NamedTuple):
    """Describes one tensor of a checkpoint, and stores it in the model."""

    shape: tuple[int, ...]  # in the checkpoint
    load: Callable[[Any], object] | None  # takes a `Source`; None if the tensor must exist, but is not read
    shard: ShardSpec | None = None  # the only part that is read and passed to `load`; None is the whole tensor
    shard_lora: Callable[[LoRAWeights], list[LoRAShard]] | None = None  # takes a LoRA's update to the whole tensor
    quant_method: QuantMethod = UnquantizedMethod()  # how the model holds the tensor
    is_elsewhere: bool = False  # it has no `load` only because another pipeline rank reads it

    @property
    def is_used(self) -> bool:
        """Whether any rank reads the tensor."""
        return self.load is not None or self.is_elsewhere

    @classmethod
    def of(cls, parameter: Tensor) -> "WeightLoader":
        """Return the loader that copies a tensor into `parameter` as it is."""
        return cls(tuple(parameter.shape), parameter.copy_)


class LoadableModule(nn.Module):
    """A module that provides its own loaders, since it fuses, shards or quantizes its tensors, or takes a LoRA."""

    def weight_loaders(self) -> dict[str, WeightLoader]:
        """Return the loaders by the checkpoint's names, relative to this module."""
        raise NotImplementedError


def find_weight_loaders(module: nn.Module) -> dict[str, WeightLoader]:
    """Return all loaders of a module tree by dotted name. Parameters outside a `LoadableModule` are simply copied."""
    if isinstance(module, LoadableModule):
        return module.weight_loaders()
    loaders = {name: WeightLoader.of(parameter) for name, parameter in module.named_parameters(recurse=False)}
    return loaders | child_weight_loaders(module)


def unsharded(module: nn.Module, name: str) -> WeightLoader:
    """Return the loader of a parameter that every rank holds whole, and that a LoRA may update."""
    return WeightLoader.of(module.get_parameter(name))._replace(shard_lora=lambda lora: [(module, name, lora)])


def child_weight_loaders(module: nn.Module) -> dict[str, WeightLoader]:
    """Return the loaders of a module's children, without those of its own parameters."""
    return nest({name: find_weight_loaders(child) for name, child in module.named_children()})


def nest(groups: Mapping[str, Mapping[str, WeightLoader]]) -> dict[str, WeightLoader]:
    """Join groups of loaders, with each group's key as a prefix of its names."""
    return {f"{prefix}.{name}": loader for prefix, group in groups.items() for name, loader in group.items()}


def held_elsewhere(loader: WeightLoader, parent: nn.Module) -> WeightLoader:
    """Return what stands for the loader of a tensor that only another pipeline rank has within `parent`.

    A LoRA's update to it is dropped, but its modules and `parent` are named. So every rank sees which networks and
    kinds of layers the LoRA targets, and runs the same passes.
    """

    def name_modules(lora: LoRAWeights) -> list[LoRAShard]:
        assert loader.shard_lora is not None
        return [(parent, None, None), *((module, key, None) for module, key, _ in loader.shard_lora(lora))]

    return loader._replace(
        load=None, shard_lora=name_modules if loader.shard_lora else None, is_elsewhere=loader.is_used
    )


def unused(modules: Mapping[str, nn.Module]) -> dict[str, WeightLoader]:
    """Return loaders for modules, by their names, whose tensors a checkpoint must have but which are never read."""
    loaders = nest({name: find_weight_loaders(module) for name, module in modules.items()})
    return {
        name: WeightLoader(loader.shape, None, shard_lora=(lambda lora: []) if loader.shard_lora else None)
        for name, loader in loaders.items()
    }
