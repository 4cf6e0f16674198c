"""Weights that may be held in FP8 and split among ranks, and the linear layers made of them."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from diptych.kernels.fp8 import FP8, Matrix, quantize
from diptych.kernels.linear import Activation, activate
from diptych.kernels.norm import Norm
from diptych.kv.pool import Integers
from diptych.layers.backend import Backend
from diptych.layers.loading import Change, Changes, Destination, Loadable, LowRank
from diptych.layers.shards import Cut
from diptych.parallel import Group


def scaled(run: range, unit: int) -> range:
    return range(run.start * unit, run.stop * unit)


class Weight(nn.Module):
    """A matrix, or a stack of them, in the backend's format. Of its rows or columns, a rank has those `held`."""

    scale: Tensor | None

    def __init__(self, whole: tuple[int, ...], dim: Literal[-2, -1], held: range, backend: Backend) -> None:
        super().__init__()
        self.dim, self.held, shape, self._widens = dim, held, list(whole), backend.fp8 and backend.widens
        shape[dim] = len(held)
        dtype = FP8 if backend.fp8 else backend.dtype
        self.values = nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=not backend.fp8)
        self.register_buffer("scale", torch.empty(shape[:-1], dtype=torch.float32) if backend.fp8 else None)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.values.view(torch.uint8) if self._widens else self.values, self.scale)

    def peaks(self, columns: Tensor, sharers: Group) -> Tensor | None:
        """For quantising: each whole row's, where `sharers` split the columns. So no layout changes a weight."""
        if self.scale is None:
            return None
        return sharers.gather(columns.abs().amax(-1).float()[None], 0, sharers.size).amax(0)

    def write(self, source: Tensor, index: Any = ..., peaks: Tensor | None = None) -> None:
        """Fill `self[index]`, quantising on the way if need be."""
        if self.scale is None:
            self.values[index] = source.to(self.values.dtype)
        else:
            source, self.scale[index] = quantize(source, peaks)  # type: ignore[assignment]
            self.values.view(torch.uint8)[index] = source.view(torch.uint8)

    def within(self, owner: Self) -> tuple[int, int]:
        """Where this rank's part starts in the owner's, and its length."""
        return self.held.start - owner.held.start, len(self.held)

    def borrow(self, owner: Self) -> None:
        """Become a slice of a coarser layout's weight. Scales are cut with their rows, and shared by columns."""
        self.values = nn.Parameter(owner.values.narrow(self.dim, *self.within(owner)), requires_grad=False)
        if owner.scale is not None:
            self.scale = owner.scale.narrow(-1, *self.within(owner)) if self.dim == -2 else owner.scale


def borrow_weights(view: nn.Module, owner: nn.Module) -> None:
    """Let `view`, the same network built for a finer layout, compute on the storage of `owner`."""
    for module, theirs in zip(view.modules(), owner.modules(), strict=True):
        if isinstance(module, Weight) and isinstance(theirs, Weight):
            module.borrow(theirs)
        elif isinstance(module, ColumnLinear) and isinstance(theirs, ColumnLinear) and theirs.bias is not None:
            module.bias = nn.Parameter(theirs.bias.narrow(0, *module.weight.within(theirs.weight)), requires_grad=False)
        else:
            for name, parameter in theirs.named_parameters(recurse=False):
                setattr(module, name, parameter)


class _Linear(Loadable):
    """Each rank holds one slice of the checkpoint's matrix along `SPLIT`: by default an equal one."""

    SPLIT: Literal[-2, -1]

    def __init__(
        self, inputs: int, outputs: int, backend: Backend, bias: bool = False, held: range | None = None
    ) -> None:
        super().__init__()
        self.group, self.kernels, self.whole = backend.layout.tensor, backend.kernels, (outputs, inputs)
        held = held or self.group.even_span(self.whole[self.SPLIT], "features")
        self.weight = Weight(self.whole, self.SPLIT, held, backend)
        self.bias = nn.Parameter(torch.empty(len(self.weight.values), dtype=backend.dtype)) if bias else None


class ColumnLinear(_Linear):
    """Reads the residual stream: this rank's outputs of `W norm(x) + b`."""

    SPLIT = -2

    def forward(self, x: Tensor, norm: Norm, changes: Changes | None = None) -> Tensor:
        y = self.kernels.linear(x, self.weight.matrix, norm, None, self.bias)
        return changes[None].add_to(y, self.kernels.normalise(x, norm)) if changes else y

    def destinations(self) -> dict[str, Destination]:
        return self._destinations(self.whole[0], Cut((self.weight.held,)), ..., ...)

    def part(self, outputs: int, theirs: Integers, ours: Integers) -> dict[str, Destination]:
        """For a checkpoint's layer with so many `outputs`: those at `theirs` become this rank's at `ours`."""
        wanted, order = np.unique(theirs.flatten(), return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        return self._destinations(
            outputs, Cut(tuple(range(run[0], run[-1] + 1) for run in runs)), order, ours.flatten()
        )

    def _destinations(self, outputs: int, cut: Cut, order: Any, ours: Any) -> dict[str, Destination]:
        def write_bias(values: Tensor) -> None:
            assert self.bias is not None
            self.bias[ours] = values[order].to(self.bias.dtype)

        def write(rows: Tensor) -> None:
            self.weight.write(rows[order], ours)

        def adapt(change: LowRank) -> list[Change]:
            up = change.up.new_zeros(len(self.weight.held), len(change.down))
            up[ours] = cut.of(change.up)[order]
            return [(self, None, change._replace(up=up))]

        found = {"weight": Destination((outputs, self.whole[1]), write, cut, adapt, self.weight.scale is not None)}
        return found if self.bias is None else found | {"bias": Destination((outputs,), write_bias, cut)}


class RowLinear(_Linear):
    """Writes the residual stream: `residual + W activation(x) + b`, from this rank's part of `x`."""

    SPLIT = -1

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        activation: Activation | None = None,
        changes: Changes | None = None,
    ) -> Tensor:
        def term(onto: Tensor | None) -> Tensor:
            y = self.kernels.linear(x, self.weight.matrix, activation, onto, self.group.once(self.bias))
            return changes[None].add_to(y, activate(x, activation)) if changes else y

        return self.group.sum_onto(residual, term)

    def destinations(self) -> dict[str, Destination]:
        weight, cut = self.weight, Cut((self.weight.held,), 1)

        def write(columns: Tensor) -> None:
            weight.write(columns, ..., weight.peaks(columns, self.group))

        def adapt(change: LowRank) -> list[Change]:
            return [(self, None, change._replace(down=cut.of(change.down)))]

        found = {"weight": Destination(self.whole, write, cut, adapt, weight.scale is not None)}
        return found if self.bias is None else found | {"bias": Destination.of(self.bias)}


class OutputHead(ColumnLinear):
    """All logits, on every rank. It is never in FP8."""

    def __init__(self, width: int, vocab_size: int, backend: Backend) -> None:
        super().__init__(width, vocab_size, replace(backend, fp8=False), held=backend.layout.tensor.span(vocab_size))

    def forward(self, x: Tensor, norm: Norm, changes: Changes | None = None) -> Tensor:
        return self.group.sum_columns(super().forward(x, norm, changes), self.whole[0])


class Table(nn.Module):
    """Embeddings. Unlike `nn.Embedding` it draws no values, which costs seconds on the meta device."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width, dtype=dtype))
