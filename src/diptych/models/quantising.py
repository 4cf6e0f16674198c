"""Writes a checkpoint in FP8, with a few tensors in memory at a time. docs/formats.md describes the result."""

import glob
import json
import logging
import math
import os
import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path

import torch
from rich.progress import DownloadColumn

from diptych.errors import InputError
from diptych.kernels.fp8 import FP8, quantize
from diptych.layers.backend import Backend
from diptych.layers.loading import check_tensors
from diptych.layers.shards import (
    DTYPES,
    FORMAT,
    FORMAT_KEY,
    SCALE_SUFFIX,
    VERSION,
    StoredTensor,
    list_tensors,
    read_tensors,
)
from diptych.models import open_family
from diptych.options import Options
from diptych.progress import progress_bar
from diptych.runtime.model import blueprint

log = logging.getLogger("diptych")

_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt")
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_quantised(model: str, target: Path, options: Options, device: torch.device) -> None:
    """`target` appears whole or not at all."""
    checkpoint, build = open_family(model, options)
    if checkpoint.is_quantised():
        raise InputError(f"{model} is in FP8 already.")
    destinations, stored = blueprint(build, Backend(fp8=True)).destinations(), checkpoint.tensors()
    check_tensors(destinations, {tensor.name: tensor.shape for tensor in stored})
    chosen: dict[Path, set[int]] = defaultdict(set)  # by shard, the offsets of what is quantised
    for tensor in stored:
        chosen[tensor.path].update([tensor.offset] * destinations[tensor.name].in_fp8)
    others = [path for path in _files(checkpoint.folder) if path.suffix not in _WEIGHTS]
    total = sum(path.stat().st_size for path in chosen)
    saved = sum(tensor.bytes - math.prod(tensor.shape) for tensor in stored if destinations[tensor.name].in_fp8)
    target.parent.mkdir(parents=True, exist_ok=True)
    for left in target.parent.glob(f".{glob.escape(target.name)}-*.partial"):
        log.warning("%s is another run's unfinished copy. Unless that one still runs, delete it.", left)
    if (free := shutil.disk_usage(target.parent).free) < total - saved:
        raise InputError(f"{target} takes {(total - saved) / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free.")

    partial = target.with_name(f".{target.name}-{secrets.token_hex(4)}.partial")

    def place(path: Path) -> Path:
        (copy := partial / path.relative_to(checkpoint.folder)).parent.mkdir(parents=True, exist_ok=True)
        return copy

    try:
        for path in others:
            shutil.copyfile(path, place(path))
        with progress_bar(DownloadColumn(binary_units=True)) as bar:
            task = bar.add_task("Quantising", total=total)
            for path, offsets in chosen.items():
                _write_shard(list_tensors(path), offsets, place(path), device, lambda size: bar.advance(task, size))
            bar.update(task, completed=total)
        for folder in {place(path).parent for path, offsets in chosen.items() if offsets}:
            _describe(folder)
        os.sync()
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _write_shard(
    tensors: Sequence[StoredTensor], chosen: Set[int], path: Path, device: torch.device, advance: Callable[[int], None]
) -> None:
    """By hand, since safetensors' own writer takes a whole shard at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", FORMAT_KEY: FORMAT, "version": str(VERSION)}}
    at = 0
    for tensor in tensors:
        entries = [(tensor.name, tensor.shape, FP8 if tensor.offset in chosen else tensor.dtype)]
        entries += [(tensor.name + SCALE_SUFFIX, tensor.shape[:1], torch.float32)] * (tensor.offset in chosen)
        for name, shape, dtype in entries:
            offsets = at, (at := at + math.prod(shape) * dtype.itemsize)
            header[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor, values in zip(tensors, read_tensors([(t, None) for t in tensors], device), strict=True):
            for part in quantize(values) if tensor.offset in chosen else [values]:
                assert part is not None
                file.write(part.cpu().reshape(-1).view(torch.uint8).numpy().data)
            advance(tensor.bytes)


def _describe(folder: Path) -> None:
    """Name the format in the config, and the scales in any index."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    config["quantization_config"] = {FORMAT_KEY: FORMAT, "version": VERSION}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tensors = [own for path in folder.glob("*.safetensors") for t in list_tensors(path) for own in (t, t.scale) if own]
    index = {
        "metadata": {"total_size": sum(t.bytes for t in tensors)},
        "weight_map": {t.name: t.path.name for t in tensors},
    }
    for path in folder.glob("*.safetensors.index.json"):
        path.write_text(json.dumps(index, indent=2))
