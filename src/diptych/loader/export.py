"""Writes a quantized checkpoint, with a few tensors in memory at a time. docs/formats.md describes the result."""

import glob
import json
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from rich.progress import DownloadColumn

from diptych.errors import InputError
from diptych.layers.weight_loader import WeightLoader
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.safetensors_file import (
    DTYPES,
    FORMAT,
    FORMAT_KEY,
    SCALE_SUFFIX,
    VERSION,
    StoredTensor,
    list_tensors,
    read_tensors,
)
from diptych.loader.weights import check_tensors
from diptych.quant import QuantMethod, UnquantizedMethod, select_config
from diptych.utils.progress import progress_bar

log = logging.getLogger("diptych")

_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt")
_SUFFIXES = {"values": "", "scale": SCALE_SUFFIX}  # of a method's tensors, after the name of the weight
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_quantized(
    checkpoint: Checkpoint, weight_loaders: Mapping[str, WeightLoader], target: Path, device: torch.device
) -> None:
    """Copy `checkpoint` to `target`, with each tensor in the format of its loader's `QuantMethod`.

    `target` appears whole or not at all.
    """
    if stored_as := checkpoint.quantization():
        raise InputError(f"{checkpoint.name} is in {select_config(stored_as).label} already.")
    stored = checkpoint.tensors()
    check_tensors(weight_loaders, {tensor.name: tensor.shape for tensor in stored})
    # Keyed by shard and offset, since a tensor's name in its file may differ from its loader's.
    methods: dict[Path, dict[int, QuantMethod]] = {tensor.path: {} for tensor in stored}
    saved = 0
    for tensor in stored:
        if (method := weight_loaders[tensor.name].quant_method) != UnquantizedMethod():
            methods[tensor.path][tensor.offset] = method
            saved += tensor.bytes - method.nbytes(tensor.shape, tensor.dtype)
    others = [path for path in _files(checkpoint.folder) if path.suffix not in _WEIGHTS]
    total = sum(path.stat().st_size for path in methods)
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
            task = bar.add_task("Quantizing", total=total)
            for path, by_offset in methods.items():
                _write_shard(list_tensors(path), by_offset, place(path), device, lambda size: bar.advance(task, size))
            bar.update(task, completed=total)
        for folder in {place(path).parent for path, by_offset in methods.items() if by_offset}:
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
    tensors: Sequence[StoredTensor],
    methods: Mapping[int, QuantMethod],
    path: Path,
    device: torch.device,
    advance: Callable[[int], None],
) -> None:
    """Write one safetensors file tensor by tensor. The library's own writer needs a whole shard in memory."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", FORMAT_KEY: FORMAT, "version": str(VERSION)}}
    at = 0
    for tensor in tensors:
        with torch.device("meta"):
            parts = methods.get(tensor.offset, UnquantizedMethod()).create_weights(tensor.shape, tensor.dtype)
        for kind, part in parts.items():
            offsets = at, (at := at + part.nbytes)
            entry = {"dtype": _NAMES[part.dtype], "shape": part.shape, "data_offsets": offsets}
            header[tensor.name + _SUFFIXES[kind]] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor, values in zip(tensors, read_tensors([(t, None) for t in tensors], device), strict=True):
            for part in methods.get(tensor.offset, UnquantizedMethod()).quantize(values).values():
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
