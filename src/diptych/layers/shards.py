"""Safetensors files, read at the speed of the disk and without mapping them into memory."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from diptych.errors import CheckpointError

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_READERS = 8


class StoredTensor(NamedTuple):
    name: str
    path: Path
    offset: int
    bytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype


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
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(
                f"{name} in {path} is {entry['dtype']}, but only {', '.join(_DTYPES)} can be loaded. "
                "Use the unquantised checkpoint; quantization='fp8' converts it while loading."
            )
        start, stop = entry["data_offsets"]
        shape, dtype = tuple(entry["shape"]), _DTYPES[entry["dtype"]]
        tensors.append(StoredTensor(name, path, 8 + length + start, stop - start, shape, dtype))
    return sorted(tensors, key=lambda tensor: tensor.offset)


def read_tensors(entries: Sequence[StoredTensor], device: torch.device) -> Iterator[Tensor]:
    """Each tensor on `device`, in order. Threads read ahead, into pinned memory for a GPU."""
    with ThreadPoolExecutor(_READERS, "diptych-read") as readers:
        ahead: deque[Future[Tensor]] = deque()
        for entry in entries:
            ahead.append(readers.submit(_read, entry, device))
            if len(ahead) > _READERS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _read(entry: StoredTensor, device: torch.device) -> Tensor:
    on_gpu = device.type == "cuda"
    with torch.cuda.device(device if on_gpu else -1), entry.path.open("rb") as file:
        buffer = torch.empty(entry.bytes, dtype=torch.uint8, pin_memory=on_gpu)
        file.seek(entry.offset)
        if file.readinto(buffer.numpy().data) != entry.bytes:
            raise CheckpointError(f"The shard {entry.path} ends inside {entry.name}; download it again.")
        return buffer.view(entry.dtype).view(entry.shape).to(device)
