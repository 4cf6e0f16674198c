"""Fills a model's parameters from a checkpoint, or with random values.

Loading is strict: every tensor of the checkpoint must have a `WeightLoader`, and every loader a tensor.
"""

import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from rich.progress import DownloadColumn, TransferSpeedColumn
from torch import Tensor

from diptych.errors import CheckpointError
from diptych.layers.weight_loader import ShardSpec, WeightLoader
from diptych.loader import zeros
from diptych.loader.stored import StoredWeight, Tensors
from diptych.utils.progress import progress_bar

ADVICE_ON_SHARDS = (
    "To use shards, put all of them and their index into a copy of the model's folder, and name that as the model."
)

_READERS = 8


def match_weights(
    weight_loaders: Mapping[str, WeightLoader], stored: Iterable[StoredWeight], replaced: Collection[Path] = ()
) -> list[StoredWeight]:
    """Check that the `stored` weights are exactly those that the model takes, and return them without any padding.

    The single files in `replaced` may leave out weights that the model never reads.
    """
    found = {weight.name: weight for weight in stored}
    found |= {name: found[name].fitted(loader.shape) for name, loader in weight_loaders.items() if name in found}
    missing = [
        name for name, loader in weight_loaders.items() if name not in found and (loader.is_used or not replaced)
    ]
    unexpected = [name for name in found if name not in weight_loaders]
    misshapen = [name for name in found if name in weight_loaders and found[name].shape != weight_loaders[name].shape]
    problems = {
        "missing": missing,
        "unexpected": unexpected,
        "of the wrong shape": [
            f"{name} is {list(found[name].shape)}, not {list(weight_loaders[name].shape)}" for name in misshapen
        ],
    }
    summary = "; ".join(f"{len(names)} {kind} ({some(names)})" for kind, names in problems.items() if names)
    if not summary:
        return list(found.values())
    if not replaced:
        raise CheckpointError(
            f"The checkpoint's tensors do not match its config.json: {summary}. "
            "Use the unmodified files of one published model."
        )
    at_fault = {found[name].path for name in (*unexpected, *misshapen)} & set(replaced)
    files = " and ".join(sorted(map(str, at_fault or replaced)))
    advice = "Name the model that the weights were made from."
    if not unexpected and not misshapen:
        advice = f"A file must hold a whole network. {ADVICE_ON_SHARDS}"
    raise CheckpointError(f"The tensors of {files} do not match the model's config: {summary}. {advice}")


def some(names: list[str]) -> str:
    """Return the first few names, for a message."""
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def read_weights(entries: Iterable[tuple[StoredWeight, ShardSpec | None]], device: torch.device) -> Iterator[Tensors]:
    """Yield the file's tensors for each weight or its shard, on `device` and in order. Threads read a few ahead.

    After the last one, it raises if any of them had a download's gap.
    """
    suspects: list[tuple[StoredWeight, Tensor]] = []  # flags on the device, so that reading never waits for one

    def read(weight: StoredWeight, shard: ShardSpec | None) -> Tensors:
        tensors = weight.read(device, shard)
        for key, stored in zeros.weight_data(weight).items():
            suspects.append((weight, zeros.may_have_gap(stored, tensors[key])))
        return tensors

    with ThreadPoolExecutor(_READERS, "diptych-read") as readers:
        ahead: deque[Future[Tensors]] = deque()
        for weight, shard in entries:
            ahead.append(readers.submit(read, weight, shard))
            if len(ahead) > _READERS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    for weight, is_suspect in suspects:
        if is_suspect:
            zeros.check_weight(weight)


@torch.no_grad()
def load_weights(
    weight_loaders: Mapping[str, WeightLoader],
    stored: Collection[StoredWeight],
    device: torch.device,
    show_progress: bool = True,
) -> None:
    """Stream the weights into the model. Each is decoded or quantized on `device`, and only a few are in transit."""
    zeros.check_file_ends(stored)
    pairs = ((weight, weight_loaders[weight.name]) for weight in stored)
    wanted = [(weight.for_method(loader.quant_method), loader) for weight, loader in pairs if loader.load is not None]
    bar = progress_bar(DownloadColumn(binary_units=True), TransferSpeedColumn(), only_on_terminal=True)
    bar.disable |= not show_progress
    with bar:
        task = bar.add_task("Loading", total=sum(weight.bytes for weight, _ in wanted))
        entries = [(weight, loader.shard) for weight, loader in wanted]
        for (weight, loader), tensors in zip(wanted, read_weights(entries, device), strict=True):
            assert loader.load is not None
            loader.load(weight.convert(tensors, loader.shard, loader.quant_method))
            bar.advance(task, weight.bytes)


@torch.no_grad()
def load_dummy_weights(
    weight_loaders: Mapping[str, WeightLoader], draw: Callable[[str, Tensor], Tensor], device: torch.device
) -> None:
    """Fill the model with `draw(name, unit normal noise)`. The values are the same on every run and in any layout."""
    generator = torch.Generator(device)
    for name, loader in weight_loaders.items():
        if loader.load is not None:
            generator.manual_seed(zlib.crc32(name.encode()))
            whole = draw(name, torch.randn(loader.shape, generator=generator, device=device, dtype=torch.bfloat16))
            loader.load(loader.shard.of(whole) if loader.shard else whole)
