"""The engines that loaders name, and how those in this process share the GPU with ComfyUI's own models.

ComfyUI has no callback for other owners of GPU memory, but all its loading and unloading goes through its function
`free_memory`. So that function is wrapped: when ComfyUI is short of memory, idle engines go to sleep first.
"""

import functools
import json
import logging
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import comfy.model_management as comfy_memory

import diptych
from diptych.config.options import Options
from diptych.engine.planning.memory_plan import GIB
from diptych.errors import DiptychError, OutOfMemoryError
from diptych.family import Family
from diptych.models.registry import open_family
from diptych.runtime.model import build_on_meta
from diptych.utils.checksums import stamp_of

log = logging.getLogger("diptych")

Value = TypeVar("Value")

_WORKING_BYTES = 4 * GIB  # what is freed for a run's activations; a run that needs more gets it on a second try

_engines: "weakref.WeakValueDictionary[str, LocalEngine]" = weakref.WeakValueDictionary()
_closing: list[threading.Thread] = []  # each frees an engine that ComfyUI has dropped


class LocalEngine:
    """An engine in this process, which loads at its first run and ends once ComfyUI has dropped the loader's output."""

    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options
        _, build = open_family(model, Options(**options))  # so that the loader's node reports a wrong file
        self.family: Family = build_on_meta(build).family
        self._engine: diptych.Engine | None = None
        self._on_drop: weakref.finalize[Any, LocalEngine] | None = None
        self._controlnet: object = None  # the path and the stamp of the one that `_engine` has
        self._bytes = 0  # that it took of ComfyUI's device
        self._is_running = False

    @classmethod
    def named(cls, model: str, options: Mapping[str, Any]) -> "LocalEngine":
        """Return the engine with these files and options, which all loaders that agree on them share."""
        _wrap_free_memory()
        stamps = [stamp_of(file) for file in options.get("weights", ())]
        key = json.dumps([model, options, stamps], sort_keys=True)
        if (engine := _engines.get(key)) is None:
            engine = _engines[key] = cls(model, options)
        return engine

    def run(self, work: Callable[["diptych.Engine"], Value], controlnet: str | None, has_mask: bool) -> Value:
        """Make room on the device, load or wake the engine, and return `work(engine)`.

        An engine with a ControlNet also serves runs without one, unless they have a mask, which it would read.
        """
        wanted = controlnet and (controlnet, stamp_of(controlnet))
        if wanted != self._controlnet and (wanted or has_mask):
            self.close()
        self._is_running = True
        try:
            if self._engine is None:
                self._engine, self._controlnet = self._load(controlnet), wanted
            try:
                return work(self._awake(self._engine))
            except OutOfMemoryError:
                if _free_device() <= 0:
                    raise
            return work(self._awake(self._engine))
        finally:
            self._is_running = False

    def sleep(self) -> None:
        """Free the device. The weights wait in host memory if there is room, and are otherwise read again."""
        if self._engine is not None and not self._is_running:
            try:
                self._engine.sleep(1)
            except DiptychError as error:  # which must not fail the node of ComfyUI's that needs the memory
                log.warning("%s is unloaded, since it cannot sleep: %s", self._model, error)
                self.close()

    def close(self) -> None:
        """Free the device and the host. The next run loads the model again."""
        if self._engine is not None and self._on_drop is not None:
            self._on_drop.detach()
            self._engine.close()
        self._engine = self._controlnet = None

    def _load(self, controlnet: str | None) -> "diptych.Engine":
        _free_device()  # the engine chooses its precision by the memory that is free
        device = comfy_memory.get_torch_device()
        options = Options(**self._options)
        chooses_devices = options.parallel or options.devices is not None
        placed = {"device": device.type if chooses_devices else str(device), **self._options}
        before = comfy_memory.get_free_memory(device)
        engine = diptych.Engine(self._model, controlnet=controlnet, **placed)
        self._bytes = max(before - comfy_memory.get_free_memory(device), 0)
        self._on_drop = weakref.finalize(self, _close_in_background, engine)
        self._on_drop.atexit = False
        return engine

    def _awake(self, engine: "diptych.Engine") -> "diptych.Engine":
        needed = _WORKING_BYTES + (self._bytes if engine.is_sleeping() else 0)
        comfy_memory.free_memory(needed, comfy_memory.get_torch_device())
        if engine.is_sleeping():
            engine.wake_up()
        return engine


def _close_in_background(engine: "diptych.Engine") -> None:
    """Close an engine in a thread. The garbage collector may call this in the engine's own, which closing waits for."""
    thread = threading.Thread(target=engine.close, name="diptych-close")
    thread.start()
    _closing.append(thread)


def _free_device() -> int:
    """Unload ComfyUI's models, put idle engines to sleep, and return the bytes that this has freed."""
    device = comfy_memory.get_torch_device()
    before = comfy_memory.get_free_memory(device)
    comfy_memory.unload_all_models()
    comfy_memory.soft_empty_cache()
    return comfy_memory.get_free_memory(device) - before


@functools.cache
def _wrap_free_memory() -> None:
    free_memory = comfy_memory.free_memory

    @functools.wraps(free_memory)
    def sleep_first(memory_required: float, device: Any, *arguments: Any, **keywords: Any) -> Any:
        while _closing:
            _closing.pop().join()
        if device == comfy_memory.get_torch_device():
            for engine in list(_engines.values()):
                if comfy_memory.get_free_memory(device) < memory_required:
                    engine.sleep()
        return free_memory(memory_required, device, *arguments, **keywords)

    comfy_memory.free_memory = sleep_first
