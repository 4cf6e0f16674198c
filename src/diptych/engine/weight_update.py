"""`update_weights`: the caller's half, which checks and describes a source, and the command that each rank runs."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from diptych.engine.commands import Commit, EngineCommand
from diptych.engine.identity import EngineIdentity
from diptych.engine.sources import Source
from diptych.errors import CheckpointError, InputError
from diptych.layers.weight_loader import WeightLoader
from diptych.loader import updates
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.conversions import log_conversions
from diptych.loader.stored import StoredWeight
from diptych.loader.update_files import find_updates, warn_of_other_configs
from diptych.loader.weight_file import find_weight_file
from diptych.parallel import waiting
from diptych.utils.checksums import Stamp, checksum

if TYPE_CHECKING:
    from diptych.engine.startup import LoadedModel

WeightSource = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
"""A file, a folder, or the checkpoint's names with tensors."""


@dataclass(frozen=True, eq=False)
class UpdateWeights(EngineCommand):
    """Replaces the weights `names`, with `tensors` or with those at `path`."""

    names: frozenset[str]
    tensors: dict[str, Any] = field(default_factory=dict, repr=False)
    path: str | None = None
    components: tuple[str, ...] = ()  # those to take from `path`; none means all
    files: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # the stamp and checksum that the caller saw
    settings: dict[str, Any] = field(default_factory=dict)  # what results say of the weights from then on
    activity = "updating the weights"

    def prepare(self, loaded: "LoadedModel", undo: ExitStack) -> Commit:
        loaded.sleeper.require_awake()
        if loaded.loop.offload_manager is not None:
            loaded.loop.offload_manager.free_device_memory()  # so that the weights on the host are the only ones
        loaders, device = loaded.model.weight_loaders(), loaded.loop.pool.storage.device
        if self.path is None:
            staged = updates.stage_tensors(loaders, self.tensors, device)
        else:
            stored = _find_in_files(loaded.checkpoint, self.path, self.components, loaders)
            self._require_same_files(stored)
            log_conversions(loaders, stored, loaded.settings["dtype"], asked=None)
            staged = updates.stage_files(loaders, stored, device)
        updates.check_values(loaders, staged, getattr(torch, loaded.settings["dtype"]))

        def commit() -> dict[str, Any]:
            updates.apply(loaders, staged)
            loaded.loop.clear_caches()
            loaded.lora_manager.note_update(self.names)
            loaded.sleeper.differs_from_files = True
            loaded.settings.update(self.settings)
            if device.type == "cuda":
                with waiting.FOR_DEVICE:  # the caller may change its tensors once it has the reply
                    torch.cuda.current_stream(device).synchronize()
            return {}

        return commit

    def replaces(self, earlier: EngineCommand) -> bool:
        return isinstance(earlier, UpdateWeights) and earlier.names <= self.names

    def _require_same_files(self, stored: list[StoredWeight]) -> None:
        """Raise unless the files have the content that the caller saw. On another host, only that is the same."""
        found = _stamps_of(stored)
        for path in found.keys() | self.files.keys():
            if path in found and path in self.files:
                stamp, digest = self.files[path]
                if repr(found[path]) == stamp or checksum(path, found[path]) == digest:
                    continue
            raise CheckpointError(f"{path} has been changed or deleted since it was given to update_weights.")


class WeightUpdater:
    """Turns sources into commands, one at a time, and numbers the versions.

    With `copies`, a command has its own copies of the tensors, as it must if a restarted worker is to repeat it.
    """

    def __init__(self, checkpoint: Checkpoint, identity: EngineIdentity, copies: bool) -> None:
        self.version = 0
        self._checkpoint, self._identity, self._copies = checkpoint, identity, copies
        # The updates of which some weight is still in use: those weights' names, and the update's entry in a record.
        self._in_use: list[tuple[frozenset[str], dict[str, Any]]] = []
        self._lock = threading.Lock()

    def update(
        self,
        source: WeightSource,
        components: tuple[str, ...],
        loaders: Mapping[str, WeightLoader],
        run: Callable[[EngineCommand], Future[Any]],
    ) -> int:
        """Check the source against the model's `loaders`, `run` its command, and return the new version."""
        if isinstance(source, str | os.PathLike):
            command, entry = self._from_files(os.fspath(source), components, loaders)
        else:
            command, entry = self._from_tensors(source, loaders), {"name": None, "sha256": None}
        self._lock.acquire()  # until the command has ended, even if the caller stops waiting
        try:
            version = self.version + 1
            in_use = [(names - command.names, earlier) for names, earlier in self._in_use if names - command.names]
            in_use.append((command.names, entry))
            entries = [each for _, each in in_use]
            future = run(replace(command, settings={"weight_version": version, "weight_updates": entries}))
        except BaseException:
            self._lock.release()
            raise
        ended = threading.Event()

        def end(future: Future[Any]) -> None:
            if future.exception() is None:
                self.version, self._in_use, self._identity.weight_updates = version, in_use, entries
            self._lock.release()
            ended.set()

        future.add_done_callback(end)
        ended.wait()
        future.result()
        return version

    def _from_files(
        self, given: str, components: tuple[str, ...], loaders: Mapping[str, WeightLoader]
    ) -> tuple[UpdateWeights, dict[str, Any]]:
        if not given:
            raise InputError("The path of the weights is empty.")
        path = os.path.expanduser(given)
        path = os.path.abspath(path if os.path.isdir(path) else find_weight_file(given))
        stored = _find_in_files(self._checkpoint, path, components, loaders)
        warn_of_other_configs(self._checkpoint, Path(path), stored)
        stamps = _stamps_of(stored)
        source = Source(path, [Path(file) for file in stamps])
        if source.hash() is None:
            raise CheckpointError(f"{given} was changed or deleted while it was being read; try again.")
        files = {file: (repr(stamps[file]), digest) for file, digest in zip(stamps, source.checksums, strict=True)}
        names = frozenset(weight.name for weight in stored)
        return UpdateWeights(names, path=path, components=components, files=files), source.describe()

    def _from_tensors(self, source: object, loaders: Mapping[str, WeightLoader]) -> UpdateWeights:
        tensors: dict[str, Tensor] = {}
        writes: dict[str, int] = {}
        for given, tensor in _named_tensors(source):
            if (name := self._checkpoint.usual_name(given)) is None:
                continue
            if name in tensors and not torch.equal(tensors[name].cpu(), tensor.cpu()):
                raise InputError(f"The update has two different tensors for {name}, one of them under {given}.")
            tensors[name] = tensor.to("cpu", copy=True) if self._copies else tensor
            writes[name] = _count_writes(tensors[name])
        if reused := [name for name, tensor in tensors.items() if _count_writes(tensor) != writes[name]]:
            raise InputError(f"{reused[0]} was overwritten after it had been yielded. Yield a copy of a reused buffer.")
        updates.check_shapes(loaders, {name: tuple(tensor.shape) for name, tensor in tensors.items()})
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # the step loop may use another stream
        return UpdateWeights(frozenset(tensors), tensors)


def _named_tensors(source: object) -> Iterable[tuple[str, Tensor]]:
    """Yield a source's names with their tensors, each checked and detached."""
    pairs = source.items() if isinstance(source, Mapping) else source
    expected = "update_weights takes a file, a folder, or names with tensors as in a state_dict()"
    if not isinstance(pairs, Iterable) or isinstance(pairs, Tensor | nn.Module | bytes):
        raise InputError(f"{expected}, not {type(source).__name__}.")
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise InputError(f"{expected}, but this {type(source).__name__} holds something else.")
        name, tensor = pair
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.layout != torch.strided:
            raise InputError(
                f"{name} is no plain tensor with data, but a {type(tensor).__name__}. Give a dense torch.Tensor on the "
                "CPU or a GPU; for a DTensor, that is its full_tensor()."
            )
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise InputError(
                f"{name} holds {tensor.dtype} values. Give bfloat16, float16 or float32, which the engine quantizes, "
                "or name a quantized file."
            )
        yield name, tensor.detach()


def _count_writes(tensor: Tensor) -> int:
    """Return torch's count of the changes to a tensor's memory. It keeps none in inference mode."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _find_in_files(
    checkpoint: Checkpoint, path: str, components: tuple[str, ...], loaders: Mapping[str, WeightLoader]
) -> list[StoredWeight]:
    found = find_updates(checkpoint, Path(path), loaders, components)
    stored = [weight.fitted(loaders[weight.name].shape) if weight.name in loaders else weight for weight in found]
    updates.check_shapes(loaders, {weight.name: weight.shape for weight in stored})
    return stored


def _stamps_of(stored: Iterable[StoredWeight]) -> dict[str, Stamp | None]:
    """Return the files that hold the weights, each with its stamp from before its header was read."""
    stamps = {os.path.abspath(tensor.path): tensor.stamp for weight in stored for tensor in weight.tensors.values()}
    return dict(sorted(stamps.items()))
