"""Weights whose home is the host: they come to the device for the work that needs them, or stream in behind it.

Kernels see the same values wherever a part is, so results are those of the resident model.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from diptych.layers.linear import share_weights
from diptych.runtime.offload.pinned import Pinned, pin
from diptych.runtime.offload.policy import STAGING_BUFFERS, OffloadPolicy, OffloadUnit, choose_resident
from diptych.runtime.work import DECODE

_ALIGNMENT = 512
_PINNERS = 8
_MARGIN = 2**29  # for what libraries load during a work


class OffloadedModule:
    """A part's tensors, laid out in one run of bytes."""

    home: Pinned

    def __init__(self, part: OffloadUnit) -> None:
        self.part, self.size = part, 0
        self.copy: Tensor | None = None  # on the device
        self._places: list[tuple[nn.Module, str, Tensor, int]] = []
        for module in part.module.modules():
            for name, like in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                self._places.append((module, name, like, self.size))
                self.size += like.nbytes + -like.nbytes % _ALIGNMENT

    def bind(self, run: Tensor) -> None:
        for module, name, like, at in self._places:
            view = run[at : at + like.nbytes].view(like.dtype).as_strided(like.shape, like.stride())
            if (tensor := getattr(module, name)).is_meta:
                setattr(module, name, nn.Parameter(view, False) if isinstance(like, nn.Parameter) else view)
            else:
                tensor.data = view
        for other in self.part.views:
            share_weights(other, self.part.module)


@dataclass
class _Buffer:
    run: Tensor
    offloaded: OffloadedModule | None = None
    filled: torch.cuda.Event | None = None


class OffloadManager:
    """It gives `parts` their storage. `needs(work, tokens)` is a work's activations.

    All of this process's tensors may take `available` bytes of the device.
    """

    def __init__(
        self,
        parts: Sequence[OffloadUnit],
        available: int,
        needs: Callable[[str, int], int],
        policy: OffloadPolicy,
        device: torch.device,
    ) -> None:
        self._parts, self._needs, self._policy, self._device = parts, needs, policy, device
        self._limit = available + (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)
        self._offloaded_modules = [OffloadedModule(part) for part in parts]
        self._copier = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.on_move: Callable[[], None] = lambda: None  # for whatever holds the weights' addresses
        self._streamed: list[OffloadedModule] = []
        self._buffers: list[_Buffer] = []
        self._state: tuple[str, int] | None = None
        with ThreadPoolExecutor(_PINNERS) as pool:
            homes = pool.map(
                functools.partial(pin, device=device), [offloaded.size for offloaded in self._offloaded_modules]
            )
            for offloaded, home in zip(self._offloaded_modules, homes, strict=True):
                offloaded.home = home
                offloaded.bind(home.mapped)
        for offloaded in self._offloaded_modules:
            for module in (offloaded.part.module, *offloaded.part.views) if offloaded.part.streams else ():
                module.register_forward_pre_hook(functools.partial(self._before, offloaded))
                module.register_forward_hook(functools.partial(self._after, offloaded), always_call=True)

    def prepare(self, work: str, tokens: int = 0, held: int = 0) -> None:
        """Requests have `held` bytes of the device."""
        if self._state == (state := (work, self._needs(work, tokens) + held)):
            return
        self._state, sizes = None, [offloaded.size for offloaded in self._offloaded_modules]
        choice = choose_resident(self._parts, sizes, work, self._room() - state[1], self._policy)
        leaving = [g for n, g in enumerate(self._offloaded_modules) if n not in choice.resident and g.copy is not None]
        wanted = [(n in choice.resident, g) for n, g in enumerate(self._offloaded_modules) if work in g.part.works]
        coming = [offloaded for stays, offloaded in wanted if stays and offloaded.copy is None]
        self._streamed = [offloaded for stays, offloaded in wanted if not stays and work != DECODE]
        if leaving or coming or choice.staging != (len(self._buffers[0].run) if self._buffers else 0):
            self._move(leaving, coming, choice.staging)
        self._state = state

    def close(self) -> None:
        self._move([offloaded for offloaded in self._offloaded_modules if offloaded.copy is not None], [], 0)
        for offloaded in self._offloaded_modules:
            del offloaded.home
        self._offloaded_modules, self._streamed, self.on_move = [], [], lambda: None

    def _room(self) -> int:
        """For the parts and the activations. It is measured, since libraries and the allocator take a share."""
        if self._copier is None:
            return self._limit
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        free = min(torch.cuda.mem_get_info(self._device)[0], self._limit - torch.cuda.memory_reserved(self._device))
        ours = [buffer.run for buffer in self._buffers] + [
            g.copy for g in self._offloaded_modules if g.copy is not None
        ]
        return free + sum(map(len, ours)) - _MARGIN

    def _move(self, leaving: Sequence[OffloadedModule], coming: Sequence[OffloadedModule], staging: int) -> None:
        """Nothing is copied back, since weights do not change."""
        if self._copier:
            torch.cuda.synchronize(self._device)
        if leaving or coming:
            self.on_move()
        self._buffers.clear()
        for offloaded in leaving:
            offloaded.bind(offloaded.home.mapped)
            offloaded.copy = None
        if self._copier:  # or small tensors would settle in the freed blocks, and keep them
            torch.cuda.empty_cache()
        for offloaded in coming:
            offloaded.copy = offloaded.home.host.to(self._device, non_blocking=True, copy=True)
            offloaded.bind(offloaded.copy)
        for _ in range(STAGING_BUFFERS if staging else 0):
            self._buffers.append(_Buffer(torch.empty(staging, dtype=torch.uint8, device=self._device)))

    def _before(self, offloaded: OffloadedModule, *_: object) -> None:
        if offloaded in self._streamed:
            buffer = self._fetch_from(offloaded)
            if buffer.filled:
                torch.cuda.current_stream().wait_event(buffer.filled)
            offloaded.bind(buffer.run)
        elif self._streamed and all(buffer.offloaded not in self._streamed for buffer in self._buffers):
            self._fetch_from(self._streamed[0])  # a pass has begun

    def _after(self, offloaded: OffloadedModule, *_: object) -> None:
        """After a pass's last parts come the next pass's first."""
        if offloaded in self._streamed:
            offloaded.bind(offloaded.home.mapped)
            self._fetch_from(self._streamed[(self._streamed.index(offloaded) + 1) % len(self._streamed)])

    def _fetch_from(self, first: OffloadedModule) -> _Buffer:
        """Have `first` and the parts after it in the buffers, or on their way. Return that of `first`."""
        at = self._streamed.index(first)
        due = (self._streamed[at:] + self._streamed[:at])[:STAGING_BUFFERS]
        for offloaded in due:
            if all(buffer.offloaded is not offloaded for buffer in self._buffers):
                buffer = next(buffer for buffer in self._buffers if buffer.offloaded not in due)
                if self._copier:
                    self._copier.wait_stream(torch.cuda.current_stream())  # which may still read the buffer
                with torch.cuda.stream(self._copier) if self._copier else nullcontext():
                    buffer.run[: offloaded.size].copy_(offloaded.home.host, non_blocking=True)
                buffer.offloaded, buffer.filled = offloaded, self._copier.record_event() if self._copier else None
        return next(buffer for buffer in self._buffers if buffer.offloaded is first)
