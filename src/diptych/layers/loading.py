"""Strict loading: every tensor of a checkpoint has one destination, and every destination one tensor."""

import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from rich.progress import DownloadColumn, TransferSpeedColumn
from torch import Tensor, nn

from diptych.errors import CheckpointError
from diptych.layers.shards import Cut, StoredTensor, read_tensors
from diptych.progress import progress_bar


class LowRank(NamedTuple):
    """The change `up @ down` to a matrix."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]

    def add_to(self, y: Tensor, x: Tensor) -> Tensor:
        """For `y`, the product of `x` with the matrix. It is changed in place, which spares two passes over it."""
        narrow = F.linear(x.to(self.down.dtype), self.down).reshape(-1, len(self.down))
        y.view(-1, len(self.up)).addmm_(narrow.to(y.dtype), self.up.T.to(y.dtype))
        return y


Changes = Mapping[Hashable, LowRank]  # to a module, by the key of its matrix; None if it has only one
Change = tuple[nn.Module, Hashable, LowRank]  # to this rank's part of the module's matrix of that key


class Destination(NamedTuple):
    """The shape that a tensor has in the checkpoint, and what takes it; None if it is never used."""

    shape: tuple[int, ...]
    write: Callable[[Tensor], object] | None
    cut: Cut | None = None  # the only part that is read, and given to `write`
    adapt: Callable[[LowRank], list[Change]] | None = None  # given a change to the whole tensor
    in_fp8: bool = False

    @classmethod
    def of(cls, parameter: Tensor) -> "Destination":
        return cls(tuple(parameter.shape), parameter.copy_)


class Loadable(nn.Module):
    """A module that packs, shards or quantises what the checkpoint holds, and so says how."""

    def destinations(self) -> dict[str, Destination]:
        raise NotImplementedError


def find_destinations(module: nn.Module) -> dict[str, Destination]:
    """By dotted name. Parameters outside a `Loadable` are stored as they are."""
    if isinstance(module, Loadable):
        return module.destinations()
    found = {name: Destination.of(parameter) for name, parameter in module.named_parameters(recurse=False)}
    if isinstance(module, nn.Linear):
        found["weight"] = found["weight"]._replace(adapt=lambda change: [(module, None, change)])
    return found | child_destinations(module)


def child_destinations(module: nn.Module) -> dict[str, Destination]:
    return nest({name: find_destinations(child) for name, child in module.named_children()})


def rename(name: str, rules: Iterable[tuple[str, str]]) -> str:
    """Apply each pattern and its replacement in turn."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def nest(parts: Mapping[str, Mapping[str, Destination]]) -> dict[str, Destination]:
    return {f"{prefix}.{name}": value for prefix, part in parts.items() for name, value in part.items()}


def unused(destinations: Mapping[str, Destination]) -> dict[str, Destination]:
    """For tensors that a checkpoint must have, but that are never read."""
    return {name: destination._replace(write=None, in_fp8=False) for name, destination in destinations.items()}


def check_tensors(destinations: Mapping[str, Destination], shapes: Mapping[str, tuple[int, ...]]) -> None:
    problems = {
        "missing": [name for name in destinations if name not in shapes],
        "unexpected": [name for name in shapes if name not in destinations],
        "of the wrong shape": [
            f"{name} is {list(shapes[name])}, not {list(destination.shape)}"
            for name, destination in destinations.items()
            if shapes.get(name, destination.shape) != destination.shape
        ],
    }
    if found := [f"{len(names)} {kind} ({_some(names)})" for kind, names in problems.items() if names]:
        raise CheckpointError(
            f"The checkpoint's tensors do not match its config.json: {'; '.join(found)}. "
            "Use the unmodified files of one published model."
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


@torch.no_grad()
def load(
    destinations: Mapping[str, Destination],
    stored: Iterable[StoredTensor],
    device: torch.device,
    show_progress: bool = True,
) -> None:
    """Stream tensors to their destinations. Only a few are in transit at any time."""
    wanted = [(entry, destinations[entry.name]) for entry in stored if destinations[entry.name].write is not None]
    entries = [(entry, destination.cut) for entry, destination in wanted]
    bar = progress_bar(DownloadColumn(binary_units=True), TransferSpeedColumn(), only_on_terminal=True)
    bar.disable |= not show_progress
    with bar:
        task = bar.add_task("Loading", total=sum(entry.bytes for entry, _ in entries))
        for (entry, (_, write, *_)), tensor in zip(wanted, read_tensors(entries, device), strict=True):
            assert write is not None
            write(tensor)
            bar.advance(task, entry.bytes)


@torch.no_grad()
def randomise(
    destinations: Mapping[str, Destination], draw: Callable[[str, Tensor], Tensor], device: torch.device
) -> None:
    """Fill the destinations with `draw(name, unit normal noise)`, the same on every run and in any layout."""
    generator = torch.Generator(device)
    for name, (shape, write, cut, *_) in destinations.items():
        if write is not None:
            generator.manual_seed(zlib.crc32(name.encode()))
            whole = draw(name, torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16))
            write(cut.of(whole) if cut else whole)
