"""Fills a model's parameters from a checkpoint, or with random values.

Loading is strict: every tensor of the checkpoint must have a `WeightLoader`, and every loader a tensor.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping

import torch
from rich.progress import DownloadColumn, TransferSpeedColumn
from torch import Tensor

from diptych.errors import CheckpointError
from diptych.layers.weight_loader import WeightLoader
from diptych.loader.safetensors_file import StoredTensor, read_tensors
from diptych.utils.progress import progress_bar


def rename(name: str, rules: Iterable[tuple[str, str]]) -> str:
    """Apply each pattern and its replacement in turn."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def check_tensors(weight_loaders: Mapping[str, WeightLoader], shapes: Mapping[str, tuple[int, ...]]) -> None:
    problems = {
        "missing": [name for name in weight_loaders if name not in shapes],
        "unexpected": [name for name in shapes if name not in weight_loaders],
        "of the wrong shape": [
            f"{name} is {list(shapes[name])}, not {list(weight_loader.shape)}"
            for name, weight_loader in weight_loaders.items()
            if shapes.get(name, weight_loader.shape) != weight_loader.shape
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
def load_weights(
    weight_loaders: Mapping[str, WeightLoader],
    stored: Iterable[StoredTensor],
    device: torch.device,
    show_progress: bool = True,
) -> None:
    """Stream tensors to their destinations. Only a few are in transit at any time."""
    wanted = [(entry, weight_loaders[entry.name]) for entry in stored if weight_loaders[entry.name].load is not None]
    entries = [(entry, weight_loader.shard) for entry, weight_loader in wanted]
    bar = progress_bar(DownloadColumn(binary_units=True), TransferSpeedColumn(), only_on_terminal=True)
    bar.disable |= not show_progress
    with bar:
        task = bar.add_task("Loading", total=sum(entry.bytes for entry, _ in entries))
        for (entry, (_, write, *_)), tensor in zip(wanted, read_tensors(entries, device), strict=True):
            assert write is not None
            write(tensor)
            bar.advance(task, entry.bytes)


@torch.no_grad()
def load_dummy_weights(
    weight_loaders: Mapping[str, WeightLoader], draw: Callable[[str, Tensor], Tensor], device: torch.device
) -> None:
    """Fill the destinations with `draw(name, unit normal noise)`, the same on every run and in any layout."""
    generator = torch.Generator(device)
    for name, (shape, write, cut, *_) in weight_loaders.items():
        if write is not None:
            generator.manual_seed(zlib.crc32(name.encode()))
            whole = draw(name, torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16))
            write(cut.of(whole) if cut else whole)
