"""Safetensors files, read at the speed of the disk."""

import json
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from diptych.errors import CheckpointError
from diptych.layers.weight_loader import ShardSpec

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
FORMAT_KEY, FORMAT, VERSION = "quant_method", "diptych_fp8", 1  # in a shard's metadata, and in config.json
QUANTIZATION = "fp8"  # the value of the option `quantization` that such a checkpoint holds
SCALE_SUFFIX = "_scale"

_SIGNS = {  # in a tensor's name
    "qweight": "GPTQ or AWQ",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_packed": "compressed-tensors",
    "weight_scale_inv": "block-scaled FP8",
    "scale_weight": "ComfyUI's scaled FP8",
    "comfy_quant": "ComfyUI's quantisation",
    "wscales": "Nunchaku",
}
_READERS = 8


class StoredTensor(NamedTuple):
    name: str
    path: Path
    offset: int
    bytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    scale: "StoredTensor | None" = None  # of each row, if it is in FP8


def foreign_format(where: object, name: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is quantised already, as {name}, which cannot be loaded. Use the unquantised checkpoint: "
        "quantization='fp8' converts it while loading, and `diptych quantize` once and for all."
    )


def check_version(path: Path, version: object) -> None:
    if str(version) != str(VERSION):
        raise CheckpointError(f"{path} has version {version} of {FORMAT}, and we read {VERSION}; upgrade Diptych.")


def list_tensors(path: Path) -> list[StoredTensor]:
    """The tensors of one file, in the order in which they lie."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the header against the file
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except FileNotFoundError:
        raise CheckpointError(f"The shard {path} is missing; download it again.") from None
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"The shard {path} is truncated or damaged ({error}); download it again. "
            "If it has only a few bytes, it is a Git LFS pointer: run `git lfs pull`."
        ) from None
    metadata, tensors = header.pop("__metadata__", None) or {}, {}
    if ours := metadata.get(FORMAT_KEY) == FORMAT:
        check_version(path, metadata.get("version"))
    if kind := next((kind for sign, kind in _SIGNS.items() for name in header if sign in name.split(".")), None):
        raise foreign_format(path, kind)
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES or (entry["dtype"] == "F8_E4M3" and not ours):
            raise foreign_format(f"{name} in {path}", entry["dtype"])
        start, stop = entry["data_offsets"]
        shape, dtype = tuple(entry["shape"]), DTYPES[entry["dtype"]]
        tensors[name] = StoredTensor(name, path, 8 + length + start, stop - start, shape, dtype)
    for name in [name for name, tensor in tensors.items() if tensor.dtype.itemsize == 1]:
        if (scale := tensors.pop(name + SCALE_SUFFIX, None)) is None or scale.shape != tensors[name].shape[:1]:
            raise CheckpointError(f"{name} in {path} lacks its scales; run `diptych quantize` again.")
        tensors[name] = tensors[name]._replace(scale=scale)
    return sorted(tensors.values(), key=lambda tensor: tensor.offset)


def read_tensors(entries: Sequence[tuple[StoredTensor, ShardSpec | None]], device: torch.device) -> Iterator[Tensor]:
    """Each tensor, or its cut, on `device`, in order. Threads read ahead, into pinned memory for a GPU."""
    with ThreadPoolExecutor(_READERS, "diptych-read") as readers:
        ahead: deque[Future[Tensor]] = deque()
        for entry, cut in entries:
            ahead.append(readers.submit(_read, entry, cut, device))
            if len(ahead) > _READERS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _read(entry: StoredTensor, cut: ShardSpec | None, device: torch.device) -> Tensor:
    on_gpu, shape = device.type == "cuda", cut.shape(entry.shape) if cut else entry.shape
    with torch.cuda.device(device if on_gpu else -1), entry.path.open("rb", buffering=0) as file:
        if entry.path.stat().st_size < entry.offset + entry.bytes:
            raise CheckpointError(f"The shard {entry.path} ends inside {entry.name}; download it again.")
        buffer = torch.empty(math.prod(shape) * entry.dtype.itemsize, dtype=torch.uint8, pin_memory=on_gpu)
        if cut is None or shape == entry.shape:
            _fill(buffer.numpy(), file, entry.offset)
        elif cut.dim == 0:
            rows, at = buffer.numpy().reshape(shape[0], -1), 0
            for run in cut.runs:
                _fill(rows[at : (at := at + len(run))], file, entry.offset + run.start * rows.shape[1])
        else:  # a call for each row would be slow, so this tensor alone is mapped
            whole = np.memmap(file, np.uint8, "r", entry.offset, (*entry.shape, entry.dtype.itemsize))
            np.concatenate([whole[:, run.start : run.stop] for run in cut.runs], 1, buffer.numpy().reshape(*shape, -1))
        values = buffer.view(entry.dtype).view(shape).to(device)
        if entry.scale is None:
            return values
        # Exactly, since scales are powers of two; and quantising this again changes no value.
        return values.bfloat16() * _read(entry.scale, cut if cut and cut.dim == 0 else None, device).bfloat16()[:, None]


def _fill(target: NDArray[np.uint8], file: FileIO, offset: int) -> None:
    file.seek(offset)
    left = target.reshape(-1).data
    while left:  # one read gives at most 2 GiB
        if not (count := file.readinto(left)):
            raise CheckpointError(f"The shard {file.name} became shorter while it was read; try again.")
        left = left[count:]
