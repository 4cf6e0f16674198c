"""Takes the memory from under tensors, and gives it back.

Resizing a storage keeps every tensor and view on it, as in FSDP, and works with any of torch's allocators. Only the
addresses change, so CUDA graphs have to be captured again.
"""

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, UntypedStorage

from diptych.errors import OutOfMemoryError
from diptych.runtime.offload.manager import PINNING_THREADS, pin
from diptych.utils.host_memory import available_host_bytes

_CHUNK_BYTES = 2**29
_ALIGNMENT = 512  # of torch's CUDA allocator
_SMALL_BYTES = 2**20  # up to this size, that allocator takes blocks from a pool of their own
_HOST_MARGIN = 2**30


class _Chunk:
    """Storages that share one allocation on the device, and one on the host."""

    def __init__(self) -> None:
        self.entries: list[tuple[UntypedStorage, slice]] = []  # each with its part of `host`
        self.size = 0
        self.large_bytes = 0
        self.host: Tensor | None = None
        self.registration: Tensor | None = None  # `host` stays pinned while this lives

    def add(self, storage: UntypedStorage) -> None:
        size = storage.nbytes()
        self.entries.append((storage, slice(self.size, self.size + size)))
        aligned = size + -size % _ALIGNMENT
        self.size += aligned
        if size > _SMALL_BYTES:
            self.large_bytes += aligned


class Storages:
    """The storages of some tensors on `device`. While they are released, any use of those tensors crashes."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self._device = device
        self._chunks: list[_Chunk] = []
        distinct = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        for storage in distinct.values():
            if not storage.nbytes() or not storage.resizable():  # NumPy may share a CPU tensor's memory
                continue
            if not self._chunks or self._chunks[-1].size >= _CHUNK_BYTES:
                self._chunks.append(_Chunk())
            self._chunks[-1].add(storage)
        self.bytes = sum(chunk.size for chunk in self._chunks)

    def copy_to_host(self) -> None:
        """Copy the contents to pinned memory. That is kept for the next call, since pinning is slower than copying."""
        unpinned = [chunk for chunk in self._chunks if chunk.host is None]
        if unpinned:
            _require_host_memory(sum(chunk.size for chunk in unpinned))
        with ThreadPoolExecutor(PINNING_THREADS) as pool:
            list(pool.map(self._pin, unpinned))
        for chunk in self._chunks:
            for on_device, on_host in self._pairs(chunk):
                on_host.copy_(on_device, non_blocking=True)

    def drop_host_copy(self) -> None:
        for chunk in self._chunks:
            chunk.host = chunk.registration = None

    def release(self) -> None:
        """Give the memory back to torch's allocator. The device must have finished all work on it."""
        for chunk in self._chunks:
            for storage, _ in chunk.entries:
                storage.resize_(0)

    def restore(self) -> None:
        """Allocate the memory again, and begin to fill it from the host's copy if there is one."""
        for chunk in self._chunks:
            if self._device.type == "cuda":
                # The allocator caches this block and cuts the storages from it, with one call of the driver for all.
                torch.empty(chunk.large_bytes, dtype=torch.uint8, device=self._device)
            for storage, part in chunk.entries:
                storage.resize_(part.stop - part.start)
            for on_device, on_host in self._pairs(chunk):
                on_device.copy_(on_host, non_blocking=True)

    def _pin(self, chunk: _Chunk) -> None:
        _require_host_memory(chunk.size)  # again, since other ranks on this host are taking memory too
        chunk.host, chunk.registration = pin(chunk.size, self._device)

    def _pairs(self, chunk: _Chunk) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the bytes of each storage with those of its copy on the host, if there is one."""
        new_bytes = functools.partial(torch.empty, 0, dtype=torch.uint8, device=self._device)
        if chunk.host is not None:
            for storage, part in chunk.entries:
                yield new_bytes().set_(storage), chunk.host[part]


def _require_host_memory(size: int) -> None:
    """Refuse to pin more than the host has. Pinned memory cannot be swapped, so Linux would kill a process instead."""
    available = available_host_bytes()
    if size + min(size, _HOST_MARGIN) > available:
        raise OutOfMemoryError(
            f"The host has {available / 2**30:.1f} GiB of memory available, which is too little for the weights. "
            "The engine is still awake. Free some, or sleep at level 2, which reads the files again on waking."
        )
