"""Fills a model's parameters from a checkpoint, or with random values.

Loading is strict: every tensor of the checkpoint must have a `WeightLoader`, and every loader a tensor.
"""

import logging
import re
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
from diptych.loader.stored import StoredWeight, Tensors
from diptych.utils.progress import progress_bar

log = logging.getLogger("diptych")

_READERS = 8


def rename(name: str, rules: Iterable[tuple[str, str]]) -> str:
    """Apply each pattern and its replacement in turn."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def match_weights(
    weight_loaders: Mapping[str, WeightLoader], stored: Iterable[StoredWeight], replaced: Collection[Path] = ()
) -> list[StoredWeight]:
    """Check that the `stored` weights are exactly those that the model takes, and return them without any padding.

    The single files in `replaced` may leave out weights that the model never reads.
    """
    found = {weight.name: weight for weight in stored}
    found |= {name: found[name].fitted(loader.shape) for name, loader in weight_loaders.items() if name in found}
    missing = [name for name, loader in weight_loaders.items() if name not in found and (loader.load or not replaced)]
    unexpected = [name for name in found if name not in weight_loaders]
    misshapen = [name for name in found if name in weight_loaders and found[name].shape != weight_loaders[name].shape]
    problems = {
        "missing": missing,
        "unexpected": unexpected,
        "of the wrong shape": [
            f"{name} is {list(found[name].shape)}, not {list(weight_loaders[name].shape)}" for name in misshapen
        ],
    }
    if counts := [f"{len(names)} {kind} ({_some(names)})" for kind, names in problems.items() if names]:
        if replaced:
            files = {found[name].path for name in (*unexpected, *misshapen)} & set(replaced) or replaced
            raise CheckpointError(
                f"The tensors of {' and '.join(sorted(map(str, files)))} do not match the model's config: "
                f"{'; '.join(counts)}. Name the model that the weights were made from."
            )
        raise CheckpointError(
            f"The checkpoint's tensors do not match its config.json: {'; '.join(counts)}. "
            "Use the unmodified files of one published model."
        )
    return list(found.values())


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def read_weights(entries: Iterable[tuple[StoredWeight, ShardSpec | None]], device: torch.device) -> Iterator[Tensors]:
    """Yield the file's tensors for each weight or its shard, on `device` and in order. Threads read a few ahead."""
    largest_bytes: list[tuple[StoredWeight, Tensor]] = []  # on the device, so that reading never waits for one

    def read(weight: StoredWeight, shard: ShardSpec | None) -> Tensors:
        tensors = weight.read(device, shard)
        if len(weight.shape) > 1 and (values := tensors["values"]).numel():
            largest_bytes.append((weight, values.reshape(-1).view(torch.uint8).amax()))
        return tensors

    with ThreadPoolExecutor(_READERS, "diptych-read") as readers:
        ahead: deque[Future[Tensors]] = deque()
        for weight, shard in entries:
            ahead.append(readers.submit(read, weight, shard))
            if len(ahead) > _READERS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    if empty := [weight for weight, largest in largest_bytes if not largest]:
        log.warning(
            "These matrices hold only zeros, as after a download that was cut short: %s. Download %s again, unless "
            "the model was made so.",
            _some(sorted(weight.name for weight in empty)), _some(sorted({str(weight.path) for weight in empty})),
        )  # fmt: skip


@torch.no_grad()
def load_weights(
    weight_loaders: Mapping[str, WeightLoader],
    stored: Iterable[StoredWeight],
    device: torch.device,
    show_progress: bool = True,
) -> None:
    """Stream the weights into the model. Each is decoded or quantized on `device`, and only a few are in transit."""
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
