"""Weight offloading. Weights live in pinned host memory, and are copied or streamed to the device when needed.

Kernels see the same values wherever a module's weights are, so the results equal those of the resident model.
"""

import functools
import mmap
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diptych.errors import OutOfMemoryError
from diptych.layers.linear import share_weights
from diptych.runtime.offload.policy import STAGING_BUFFERS, OffloadPolicy, OffloadUnit, choose_resident
from diptych.runtime.work import DECODE, DENOISE

_ALIGNMENT = 512
PINNING_THREADS = 8
_MARGIN = 2**29  # bytes left free for what libraries allocate while work runs
# Decoding leaves less free. It allocates only CUDA graphs, and every weight that stays on the host slows each token.
_DECODING_MARGIN = 2**27
_EXTRA_MARGIN = 2**30  # more bytes for denoising, once fragmentation has made a step run out of memory
_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped


class Pinned(NamedTuple):
    """Two flat byte tensors over the same pinned memory."""

    host: Tensor  # as a CPU tensor
    mapped: Tensor  # as a device tensor, which kernels read across the bus


class _Registration:
    """Keeps a CPU tensor's memory pinned while this object lives, and exposes it as a CUDA array.

    torch's own pinned allocator would round the size up to a power of two, and never give the memory back.
    """

    def __init__(self, host: Tensor) -> None:
        runtime, address = torch.cuda.cudart(), host.data_ptr()
        if int(runtime.cudaHostRegister(address, len(host), _PORTABLE_AND_MAPPED)):
            raise OutOfMemoryError(
                "Cannot pin host memory for the weights. Free some, use more GPUs, or make the weights "
                "smaller with quantization='int8' or 'w4a8'."
            )
        weakref.finalize(self, _unregister, host).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (len(host),),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _unregister(host: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def pin(size: int, device: torch.device) -> Pinned:
    """Allocate `size` bytes of pinned memory for `device`. For the CPU it is ordinary memory."""
    if device.type == "cpu":
        host = torch.empty(size, dtype=torch.uint8)
        return Pinned(host, host)
    host = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    host[:: mmap.PAGESIZE] = 0  # touch each page here, since the driver would fault them all in under one lock
    with torch.cuda.device(device):
        return Pinned(host, torch.as_tensor(_Registration(host), device=device))


class OffloadedModule:
    """The tensors of one `OffloadUnit`, laid out in one flat buffer so that a single copy moves them all."""

    pinned: Pinned

    def __init__(self, unit: OffloadUnit) -> None:
        self.unit = unit
        self.size = 0
        self.copy: Tensor | None = None  # of the flat buffer, while the unit is resident on the device
        self._tensors: list[tuple[nn.Module, str, Tensor, int]] = []
        for module, name, meta in unit.tensors():
            self._tensors.append((module, name, meta, self.size))
            self.size += meta.nbytes + -meta.nbytes % _ALIGNMENT

    def bind(self, data: Tensor) -> None:
        """Make the unit's parameters and buffers views of `data`, a flat buffer of bytes."""
        for module, name, meta, offset in self._tensors:
            view = data[offset : offset + meta.nbytes].view(meta.dtype).as_strided(meta.shape, meta.stride())
            if (tensor := getattr(module, name)).is_meta or view.is_meta:
                setattr(module, name, nn.Parameter(view, False) if isinstance(meta, nn.Parameter) else view)
            else:
                tensor.data = view
        for module_view in self.unit.views:
            share_weights(module_view, self.unit.module)


@dataclass
class _StagingBuffer:
    """Device memory that streamed units pass through."""

    data: Tensor
    offloaded: OffloadedModule | None = None  # the unit that it holds, or is being filled with
    filled: torch.cuda.Event | None = None  # happens when that copy is complete


class OffloadManager:
    """Owns the storage of `units`, and moves them as the kind of work changes.

    This process's tensors may take `available` more bytes of the device. `activation_bytes(work, tokens)` estimates
    what a piece of work needs of those.
    """

    def __init__(
        self,
        units: Sequence[OffloadUnit],
        available: int,
        activation_bytes: Callable[[str, int], int],
        policy: OffloadPolicy,
        device: torch.device,
    ) -> None:
        self._units, self._activation_bytes, self._policy, self._device = units, activation_bytes, policy, device
        self._limit = available + (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)
        self._offloaded_modules = [OffloadedModule(unit) for unit in units]
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.on_move: Callable[[], None] = lambda: None  # called before weights change their addresses
        self._streamed: list[OffloadedModule] = []
        self._buffers: list[_StagingBuffer] = []
        self._state: tuple[str, int] | None = None  # the work and the bytes that were last prepared for
        self._denoising_margin = 0
        self._sizes = [offloaded.size for offloaded in self._offloaded_modules]
        self.pin_host_memory()
        for offloaded in self._offloaded_modules:
            if not offloaded.unit.streams:
                continue
            for module in (offloaded.unit.module, *offloaded.unit.views):
                module.register_forward_pre_hook(functools.partial(self._before_forward, offloaded))
                module.register_forward_hook(functools.partial(self._after_forward, offloaded), always_call=True)

    def prepare(self, work: str, tokens: int = 0, held: int = 0) -> None:
        """Put the weights in place for a piece of work. Running requests hold `held` bytes of the device."""
        needed = self._activation_bytes(work, tokens) + held + (self._denoising_margin if work == DENOISE else 0)
        if self._device.type == "cuda":
            needed += _DECODING_MARGIN if work == DECODE else _MARGIN
        if self._state == (work, needed):
            return
        self._state = None  # in case moving fails halfway
        residency = choose_resident(self._units, self._sizes, work, self._measure_room() - needed, self._policy)
        to_evict, to_load, self._streamed = [], [], []
        for index, offloaded in enumerate(self._offloaded_modules):
            is_used, is_loaded = work in offloaded.unit.work_kinds, offloaded.copy is not None
            if index in residency.resident:
                if is_used and not is_loaded:
                    to_load.append(offloaded)
                continue
            if is_loaded:
                to_evict.append(offloaded)
            if is_used and work != DECODE:
                self._streamed.append(offloaded)
        staging = len(self._buffers[0].data) if self._buffers else 0
        if to_evict or to_load or residency.staging != staging:
            self._move(to_evict, to_load, residency.staging)
        self._state = work, needed

    def widen_margin(self) -> bool:
        """Leave more memory free during denoising from now on. Return False if that was done before."""
        was_narrow = not self._denoising_margin
        self._denoising_margin = _EXTRA_MARGIN
        return was_narrow

    def pin_host_memory(self) -> None:
        """Give the units uninitialized storage on the host."""
        with ThreadPoolExecutor(PINNING_THREADS) as pool:
            allocations = pool.map(functools.partial(pin, device=self._device), self._sizes)
            for offloaded, pinned in zip(self._offloaded_modules, allocations, strict=True):
                offloaded.pinned = pinned
                offloaded.bind(pinned.mapped)

    def free_device_memory(self) -> None:
        """Free the device copies and the staging buffers, until the next work needs them."""
        self._state, self._streamed = None, []
        self._move([offloaded for offloaded in self._offloaded_modules if offloaded.copy is not None], [], 0)

    def free_host_memory(self) -> None:
        """Free the pinned memory. The units' weights are lost, and their tensors are on the meta device again."""
        for offloaded in self._offloaded_modules:
            nothing = torch.empty(offloaded.size, dtype=torch.uint8, device="meta")
            offloaded.bind(nothing)
            offloaded.pinned = Pinned(nothing, nothing)

    def close(self) -> None:
        """Free the device copies and the pinned memory."""
        self.free_device_memory()
        self.free_host_memory()
        self._offloaded_modules = []
        self.on_move = lambda: None

    def _measure_room(self) -> int:
        """Return the bytes that units and activations may take.

        They are measured and not computed, since libraries and the allocator take a share.
        """
        if self._copy_stream is None:
            return self._limit
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        free = min(torch.cuda.mem_get_info(self._device)[0], self._limit - torch.cuda.memory_reserved(self._device))
        staging = sum(len(buffer.data) for buffer in self._buffers)
        resident = sum(len(offloaded.copy) for offloaded in self._offloaded_modules if offloaded.copy is not None)
        return free + staging + resident

    def _move(self, to_evict: Sequence[OffloadedModule], to_load: Sequence[OffloadedModule], staging: int) -> None:
        """Evict and load units, and allocate staging buffers. Nothing is copied back: weights never change."""
        if self._copy_stream:
            torch.cuda.synchronize(self._device)
        if to_evict or to_load:
            self.on_move()
        self._buffers.clear()
        for offloaded in to_evict:
            offloaded.bind(offloaded.pinned.mapped)
            offloaded.copy = None
        if self._copy_stream:  # otherwise small tensors would be placed in the freed blocks, and keep them reserved
            torch.cuda.empty_cache()
        for offloaded in to_load:
            offloaded.copy = offloaded.pinned.host.to(self._device, non_blocking=True, copy=True)
            offloaded.bind(offloaded.copy)
        for _ in range(STAGING_BUFFERS if staging else 0):
            self._buffers.append(_StagingBuffer(torch.empty(staging, dtype=torch.uint8, device=self._device)))

    def _before_forward(self, offloaded: OffloadedModule, *_: object) -> None:
        """Bind a streamed unit to its staging buffer, and make the compute stream wait for the copy."""
        if offloaded in self._streamed:
            buffer = self._prefetch_from(offloaded)
            if buffer.filled:
                torch.cuda.current_stream().wait_event(buffer.filled)
            offloaded.bind(buffer.data)
        elif self._streamed and all(buffer.offloaded not in self._streamed for buffer in self._buffers):
            self._prefetch_from(self._streamed[0])  # a pass has begun

    def _after_forward(self, offloaded: OffloadedModule, *_: object) -> None:
        """Unbind a streamed unit, and prefetch the next. After a pass's last unit comes the next pass's first."""
        if offloaded in self._streamed:
            offloaded.bind(offloaded.pinned.mapped)
            self._prefetch_from(self._streamed[(self._streamed.index(offloaded) + 1) % len(self._streamed)])

    def _prefetch_from(self, first: OffloadedModule) -> _StagingBuffer:
        """Start copying `first` and the units after it, unless they are staged already. Return `first`'s buffer."""
        index = self._streamed.index(first)
        due = (self._streamed[index:] + self._streamed[:index])[:STAGING_BUFFERS]
        for offloaded in due:
            if all(buffer.offloaded is not offloaded for buffer in self._buffers):
                buffer = next(buffer for buffer in self._buffers if buffer.offloaded not in due)
                if self._copy_stream:
                    self._copy_stream.wait_stream(torch.cuda.current_stream())  # which may still read the buffer
                with torch.cuda.stream(self._copy_stream) if self._copy_stream else nullcontext():
                    buffer.data[: offloaded.size].copy_(offloaded.pinned.host, non_blocking=True)
                buffer.offloaded = offloaded
                buffer.filled = self._copy_stream.record_event() if self._copy_stream else None
        return next(buffer for buffer in self._buffers if buffer.offloaded is first)
