"""Sleep mode, as in vLLM: a rank gives up its device's memory, and takes it back later.

Level 1 keeps the weights in host memory, and level 2 reads them from their files again. Both drop the KV pool, the
prefix cache, the CUDA graphs and any LoRA's copy on the device.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from diptych.engine.commands import Commit, EngineCommand
from diptych.engine.planning.memory import free_gpu_bytes
from diptych.engine.planning.memory_plan import GIB, activation_bytes
from diptych.engine.step_loop import ASLEEP, StepLoop
from diptych.errors import CheckpointError, InputError, OutOfMemoryError, UnavailableError, is_out_of_memory
from diptych.kv.pool import NULL_PAGE
from diptych.loader.stored import StoredWeight
from diptych.parallel import waiting
from diptych.runtime.model import Model, clear_graphs
from diptych.runtime.offload.storages import Storages
from diptych.utils.checksums import stamp_of
from diptych.utils.host_memory import release_freed_memory

if TYPE_CHECKING:
    from diptych.engine.startup import LoadedModel

log = logging.getLogger("diptych")

_JITTER_BYTES = 2**28  # by which a card's free memory may differ between two readings, with no new job on it


@dataclass(frozen=True)
class Sleep(EngineCommand):
    """Frees the device. On a sleeping engine it can only raise the level."""

    level: int
    activity = "going to sleep"

    def __post_init__(self) -> None:
        if type(self.level) is not int or self.level not in (1, 2):
            raise InputError(
                f"The level is {self.level!r}, but it should be 1, which keeps the weights in host memory, or 2, which "
                "reads them again on waking."
            )

    def prepare(self, loaded: "LoadedModel", undo: ExitStack) -> Commit:
        return loaded.sleeper.prepare_sleep(self.level, undo)

    def replaces(self, earlier: EngineCommand) -> bool:
        return isinstance(earlier, WakeUp) or earlier == self


@dataclass(frozen=True)
class WakeUp(EngineCommand):
    """Takes the device's memory back. It does nothing to an engine that is awake."""

    activity = "waking up"

    def prepare(self, loaded: "LoadedModel", undo: ExitStack) -> Commit:
        return loaded.sleeper.prepare_wake_up(undo)

    def replaces(self, earlier: EngineCommand) -> bool:
        return isinstance(earlier, Sleep | WakeUp)


class Sleeper:
    """Puts one rank to sleep, and wakes it.

    `weights` names those that stay on the device, and so belong to no `OffloadManager`. `load` fills all weights from
    the files in `stored`, and may call collectives if there are `peers`.
    """

    def __init__(
        self,
        model: Model,
        loop: StepLoop,
        weights: Sequence[tuple[nn.Module, str]],
        stored: Sequence[StoredWeight],
        load: Callable[[], None],
        peers: bool,
    ) -> None:
        self.level = 0  # while awake
        self.differs_from_files = False  # set once the weights have been changed, so that level 2 must keep them
        self._model, self._loop, self._load, self._peers = model, loop, load, peers
        self._device = device = loop.pool.storage.device
        self._stamps = {tensor.path: tensor.stamp for weight in stored for tensor in weight.tensors.values()}
        self._weights = Storages((getattr(module, name) for module, name in weights), device)
        self._pool = Storages([loop.pool.storage], device)
        # It is small, but each tensor could keep a large block of the allocator from being freed.
        self._decoder_state = Storages(loop.decoder_tensors, device)
        self._moves_weights = device.type != "cpu"  # at level 1
        self._weights_are_dropped = False
        self._bytes_to_wake = 0

    def require_awake(self) -> None:
        if self.level:
            raise UnavailableError(ASLEEP)

    def prepare_sleep(self, level: int, undo: ExitStack) -> Commit:
        """Copy what must be kept to the host. Nothing is freed before the commit."""
        drops_weights = level == 2 and not self.differs_from_files
        if drops_weights and not self._weights_are_dropped:
            self._require_unchanged_files("so level 2 could not read the weights again. Sleep at level 1")
        if not self.level:
            undo.callback(self._weights.drop_host_copy)
            undo.callback(self._synchronize)
            self._decoder_state.copy_to_host()
            if self._moves_weights and not drops_weights:
                self._weights.copy_to_host()
            self._synchronize()
        if level == 2 and not drops_weights:
            log.warning("The weights have been updated and are in no file, so level 2 keeps them in host memory.")

        def commit() -> dict[str, Any]:
            available_before = self._available_bytes()
            self._loop.sleep()
            clear_graphs(self._model)
            self._weights_are_dropped |= drops_weights
            self._release()
            self._free_library_memory()
            if not self.level:
                self._bytes_to_wake = self._count_bytes_to_wake()
            self.level = max(self.level, level)
            return {"sleep_level": self.level, "freed_bytes": max(self._available_bytes() - available_before, 0)}

        return commit

    def prepare_wake_up(self, undo: ExitStack) -> Commit:
        """Allocate and fill the memory. The host's copy stays as it is, so undoing this loses nothing."""
        if not self.level:
            return lambda: {"sleep_level": 0}
        if self._weights_are_dropped:
            self._require_unchanged_files("and level 2 has dropped the weights. Start a new engine")
        if self._device.type == "cuda" and self._available_bytes() < self._bytes_to_wake:
            raise self._too_full()
        undo.callback(self._release)
        try:
            self._restore()
        except RuntimeError as error:
            if self._device.type != "cuda" or not is_out_of_memory(error):
                raise
            self._release()
            raise self._too_full() from None

        def commit() -> dict[str, Any]:
            if self._weights_are_dropped and self._peers:  # only now is it certain that they all join the collectives
                self._load()
            self.level, self._weights_are_dropped, self._loop.is_asleep = 0, False, False
            return {"sleep_level": 0}

        return commit

    def close(self) -> None:
        """Let go of the storages, and of their copies on the host."""
        self._weights = self._pool = self._decoder_state = Storages([], self._device)

    def _restore(self) -> None:
        if self._weights_are_dropped or self._moves_weights:
            self._weights.restore()
        self._pool.restore()
        self._loop.pool.storage[:, NULL_PAGE].zero_()  # padding reads it, and the memory may hold anything
        self._decoder_state.restore()
        if self._weights_are_dropped and self._loop.offload_manager:
            self._loop.offload_manager.pin_host_memory()
        if self._weights_are_dropped and not self._peers:
            self._load()
        self._synchronize()

    def _release(self) -> None:
        """Free all that `_restore` allocates."""
        self._synchronize()
        self._pool.release()
        self._decoder_state.release()
        if self._weights_are_dropped or self._moves_weights:
            self._weights.release()
        if self._weights_are_dropped:
            self._weights.drop_host_copy()
            if self._loop.offload_manager:
                self._loop.offload_manager.free_host_memory()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        release_freed_memory()

    def _free_library_memory(self) -> None:
        """Free what CUDA graphs and cuBLAS still hold. Each of its workspaces can keep a much larger block reserved."""
        if self._device.type != "cuda":
            return
        gc.collect()
        # The workspaces belong to the whole process, and a graph of another engine or of the caller may use one.
        if not any(issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects()):
            torch._C._cuda_clearCublasWorkspaces()
        self._synchronize()
        torch.cuda.empty_cache()

    def _count_bytes_to_wake(self) -> int:
        """Return the memory for the storages and for a request, or as much of the latter as the engine had before."""
        storages = self._weights.bytes + self._pool.bytes + self._decoder_state.bytes
        return max(storages, min(storages + activation_bytes(self._model), self._available_bytes() - _JITTER_BYTES))

    def _available_bytes(self) -> int:
        """Return the GPU's free memory, or 0 for a CPU."""
        return free_gpu_bytes(self._device) if self._device.type == "cuda" else 0

    def _too_full(self) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self._device} is too full to wake up on: the engine needs {self._bytes_to_wake / GIB:.1f} GiB, and "
            f"{self._available_bytes() / GIB:.1f} GiB are free. It is still asleep. Free some, and wake it again."
        )

    def _require_unchanged_files(self, consequence: str) -> None:
        for path, stamp in self._stamps.items():
            if stamp_of(path) != stamp:
                raise CheckpointError(f"{path} has been changed or deleted since it was loaded, {consequence}.")

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            with waiting.FOR_DEVICE:
                torch.cuda.synchronize(self._device)
