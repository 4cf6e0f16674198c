"""Tensor-parallel linear layers. Each fuses the norm or activation before it, and the residual after it."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.kernels.linear import Activation, Gather, LoRAWeights, Prologue, SigmoidGate
from diptych.kernels.norm import InputNorm
from diptych.kv.pool import Integers
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import LoRA
from diptych.layers.sequence_parallel import SequenceShard
from diptych.layers.weight import Weight
from diptych.layers.weight_loader import LoadableModule, LoRAShard, ShardSpec, Source, WeightLoader
from diptych.quant.method import QuantMethod, SplitDim


def scaled(run: range, unit: int) -> range:
    """Return the indices that `run` covers if each of its items is `unit` wide, such as the rows of some heads."""
    return range(run.start * unit, run.stop * unit)


def share_weights(view: nn.Module, owner: nn.Module) -> None:
    """Make `view`, the same network built for a finer tensor-parallel split, use the storage of `owner`."""
    for ours, theirs in zip(view.modules(), owner.modules(), strict=True):
        if isinstance(ours, Weight) and isinstance(theirs, Weight):
            ours.share_storage(theirs)
        elif isinstance(ours, ColumnParallelLinear) and isinstance(theirs, ColumnParallelLinear):
            if theirs.bias is not None:
                bias = theirs.bias.narrow(0, *ours.weight.span_in(theirs.weight))
                ours.bias = nn.Parameter(bias, requires_grad=False)
        else:
            for name, parameter in theirs.named_parameters(recurse=False):
                setattr(ours, name, parameter)


class _ParallelLinear(LoadableModule):
    """Holds a slice of the checkpoint's matrix along `SPLIT`. By default all ranks hold equal slices.

    A layer whose slices are uneven gives `unit`: the rows or columns that always stay together, such as a head's.

    A quantized weight works on blocks of columns. If a rank's share cuts one, the rank holds that block whole, and pads
    its inputs with zeros. The ranks' products add up all the same, so the weights never depend on the layout.
    """

    SPLIT: SplitDim

    def __init__(
        self,
        inputs: int,
        outputs: int,
        build_config: BuildConfig,
        quant_method: QuantMethod,
        bias: bool = False,
        unit: int | None = None,
    ) -> None:
        super().__init__()
        self.group, self.kernels, self.full_shape = build_config.layout.tensor, build_config.kernels, (outputs, inputs)
        split = self.full_shape[self.SPLIT]
        held = scaled(self.group.span(split // unit), unit) if unit else self.group.even_span(split, "features")
        quant_method = quant_method.for_shards(inputs)
        block = quant_method.column_block if self.SPLIT == -1 else 1
        self.padding = held.start % block, -held.stop % block  # the other ranks' columns, before and after its own
        held = range(held.start - self.padding[0], held.stop + self.padding[1])
        self.weight = Weight(self.full_shape, self.SPLIT, held, quant_method, build_config.dtype)
        self.bias = nn.Parameter(torch.empty(self.weight.shape[0], dtype=build_config.dtype)) if bias else None

    def _linear(
        self,
        x: Tensor,
        prologue: Prologue,
        residual: Tensor | None,
        bias: Tensor | None,
        lora: LoRA,
        gated: bool = False,
        gather: Gather | None = None,
    ) -> Tensor:
        """Run this rank's matmul, with an adapter's updates to the weight and the bias."""
        updates = lora.of(self)
        if bias is not None and "bias" in updates:
            bias = bias + updates["bias"].up
        return self.kernels.linear(
            x, self.weight.matrix, prologue, residual, bias, updates.get("weight"), gated, gather
        )


class ColumnParallelLinear(_ParallelLinear):
    """Computes this rank's share of the outputs of `W norm(x) + b`."""

    SPLIT = -2

    def forward(self, x: Tensor, norm: InputNorm, lora: LoRA, gather: Gather | None, gated: bool = False) -> Tensor:
        """Return this rank's outputs for `norm(x)`, and for the other ranks' tokens if it must `gather` them.

        With `gated`, the rows alternate between up and gate, and SwiGLU is applied to each pair of outputs.
        """
        return self._linear(x, norm, None, self.bias, lora, gated, gather)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return self._weight_loaders(self.full_shape[0], ShardSpec((self.weight.held,)), ..., ...)

    def fused_weight_loaders(self, outputs: int, theirs: Integers, ours: Integers) -> dict[str, WeightLoader]:
        """Return the loaders of one of the checkpoint's layers that this layer fuses, such as `q_proj`.

        That layer has `outputs` rows. Its rows `theirs` become the rows `ours` of this rank's shard.
        """
        wanted, order = np.unique(theirs.flatten(), return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        shard = ShardSpec(tuple(range(run[0], run[-1] + 1) for run in runs))
        return self._weight_loaders(outputs, shard, order, ours.flatten())

    def _weight_loaders(self, outputs: int, shard: ShardSpec, order: Any, ours: Any) -> dict[str, WeightLoader]:
        """Return loaders that read the rows `shard`, take them in `order`, and store them at `ours`."""

        def load_bias(values: Tensor) -> None:
            assert self.bias is not None
            self.bias[ours] = values[order].to(self.bias.dtype)

        def load_weight(rows: Source) -> None:
            self.weight.store(self.weight.encode(rows), ours, lambda tensor: tensor[order])

        def shard_lora(lora: LoRAWeights) -> list[LoRAShard]:
            up = lora.up.new_zeros(len(self.weight.held), *lora.up.shape[1:])
            up[ours] = shard.of(lora.up)[order]
            return [(self, "weight" if up.ndim == 2 else "bias", lora._replace(up=up))]

        shape = outputs, self.full_shape[1]
        loaders = {"weight": WeightLoader(shape, load_weight, shard, shard_lora, self.weight.method)}
        if self.bias is not None:
            loaders["bias"] = WeightLoader((outputs,), load_bias, shard, shard_lora)
        return loaders


class RowParallelLinear(_ParallelLinear):
    """Computes `residual + W activation(x) + b` from this rank's share of the inputs, and sums over the ranks."""

    SPLIT = -1

    def forward(
        self,
        x: Tensor,
        lora: LoRA,
        shard: SequenceShard,
        residual: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        """If `shard` scatters the tokens, `residual` and the result have only this rank's."""
        return shard.reduce_onto(residual, lambda onto: self.local_term(x, lora, onto, activation), self.group)

    def local_term(self, x: Tensor, lora: LoRA, onto: Tensor | None, activation: Activation | None = None) -> Tensor:
        """Return `onto` plus this rank's term of the sum over the ranks."""
        if any(self.padding):
            x = F.pad(x, self.padding)  # every activation keeps zeros at zero
            if isinstance(activation, SigmoidGate):
                activation = SigmoidGate(F.pad(activation.logits, self.padding))
        return self._linear(x, activation, onto, self.group.once(self.bias), lora)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        shard = ShardSpec((self.weight.held,), 1)

        def load_weight(columns: Source) -> None:
            self.weight.store(self.weight.encode(columns, self.group))

        def shard_lora(lora: LoRAWeights) -> list[LoRAShard]:
            if lora.up.ndim == 1:  # like the bias itself, it is added on one rank
                return [(self, "bias", lora if self.group.rank == 0 else None)]
            return [(self, "weight", lora.with_columns(shard.of))]

        loaders = {"weight": WeightLoader(self.full_shape, load_weight, shard, shard_lora, self.weight.method)}
        if self.bias is not None:
            loaders["bias"] = WeightLoader.of(self.bias)._replace(shard_lora=shard_lora)
        return loaders


class LMHead(ColumnParallelLinear):
    """Computes the logits of a shard of the vocabulary, and gathers all of them on every rank."""

    def __init__(self, width: int, vocab_size: int, build_config: BuildConfig, prefix: str) -> None:
        quant_method = build_config.quant.method_for("head", prefix)
        super().__init__(width, vocab_size, build_config, quant_method, unit=1)

    def forward(
        self, x: Tensor, norm: InputNorm, lora: LoRA, gather: Gather | None = None, gated: bool = False
    ) -> Tensor:
        return self.group.all_gather_columns(super().forward(x, norm, lora, gather, gated), self.full_shape[0])
