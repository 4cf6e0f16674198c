"""The LoRAs that a server offers. Clients know them only by name, and can reach no other file or repository."""

import logging
import os
import reprlib
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from diptych.errors import DiptychError, InputError
from diptych.request import Request
from diptych.runtime.lora_manager import check_lora
from diptych.runtime.model import Model
from diptych.server.lora_folder import LoRAFolder
from diptych.server.replies.errors import HttpError

log = logging.getLogger("diptych")

_NAME_KEYS = ("name", "adapter", "path", "local_path")


class _Given(NamedTuple):
    spelling: str  # as the operator wrote it
    source: str


class Adapters:
    """Translates between the names of LoRAs and the paths or hub ids behind them.

    The names come from `--lora-modules`, from /v1/load_lora_adapter and, last, from `--lora-dir`. The engine knows a
    LoRA by its content and reads it when a request starts, so none of this needs a command to the workers. The methods
    may read the disk, and are safe for any thread.
    """

    def __init__(self, given: Mapping[str, str], folder: str | None, reserved: Collection[str]) -> None:
        self.model: Model | None = None  # set before the server is ready
        self._given = {name: _Given(source, _absolute(source)) for name, source in given.items()}
        self._reserved = reserved  # the model's own names
        self._folder = LoRAFolder(folder, reserved, self._check) if folder is not None else None
        self._changing = threading.Lock()  # a change replaces `_given`, so that readers need no lock

    def names(self) -> list[str]:
        """Return the names that are on offer now."""
        return list(dict.fromkeys([*self._given, *(self._folder.names() if self._folder else ())]))

    def find(self, name: str) -> str | None:
        """Return the path or the hub id behind a name, or None."""
        if given := self._given.get(name):
            return given.source
        return self._folder.find(name) if self._folder else None

    def load(self, name: str, source: str, replace: bool) -> None:
        """Offer a LoRA under a name, if it fits the model."""
        if name in self._reserved:
            raise InputError(f"{name!r} is the model's name; choose another lora_name.")
        given = _Given(source, _absolute(source))
        self._check(given.source)
        with self._changing:
            if self.find(name) and not replace:
                raise InputError(f"The LoRA {name!r} has already been loaded. To replace it, set load_inplace to true.")
            self._given = self._given | {name: given}

    def unload(self, name: str) -> None:
        """Stop offering a LoRA. Requests that have been accepted keep it."""
        with self._changing:
            if name in self._given:
                self._given = {other: given for other, given in self._given.items() if other != name}
            elif self.find(name):
                raise InputError(f"The LoRA {name!r} is in --lora-dir, and is offered until you remove it from there.")
            else:
                raise HttpError(404, "lora_not_found", f"The LoRA {reprlib.repr(name)} cannot be found.")

    def resolve(self, value: Any, warn: Callable[[str], None]) -> tuple[dict[str, str], dict[str, Any]]:
        """Return the sources that a request's `lora` asks for, by name, and the request fields that select them.

        `value` is a name, an object in vLLM-Omni's form, or a list of either.
        """
        items = value if isinstance(value, list) else [value]
        found = [self._resolve_one(item, warn) for item in items if item != ""]
        sources, scales = {name: source for name, source, _ in found}, [scale for _, _, scale in found]
        if len(sources) < len(found):
            raise InputError("lora names an adapter twice; name it once, with the sum of its scales.")
        fields: dict[str, Any] = {"lora": list(sources.values()) or ""}  # "" turns a default off
        if any(scale is not None for scale in scales):
            fields["lora_scale"] = [1 if scale is None else scale for scale in scales]
        if len(sources) == 1:
            fields = {name: values[0] for name, values in fields.items()}
        return sources, fields

    def check_all(self) -> None:
        """Raise if a LoRA that the operator named is unusable, and log those in the folder that are."""
        for given in self._given.values():
            self._check(given.source)
        self.names()

    def _check(self, source: str) -> None:
        """Raise if an adapter's file is unreadable now, or does not fit the model."""
        assert self.model is not None
        check_lora(self.model, Request(prompt="-", lora=source))

    def blame(self, error: DiptychError, sources: Mapping[str, str]) -> DiptychError:
        """Return the error of a request with these adapters, as the server's own if one of their files is at fault.

        To the engine a bad LoRA is bad input, but here the operator chose the file, and the client can do nothing.
        """
        for name, source in sources.items():
            cause = error
            if source not in str(error):  # the file of a hub id has another name, so read it again
                try:
                    self._check(source)
                    continue
                except DiptychError as found:
                    cause = found
            log.error("The LoRA %r cannot be loaded. %s", name, cause)
            message = f"The server cannot load its LoRA {name!r} now. Its log has the cause. Use another, or none."
            return HttpError(500, "lora_unavailable", message)
        return error

    def _resolve_one(self, value: Any, warn: Callable[[str], None]) -> tuple[str, str, Any]:
        """Return an adapter's name, its source, and its scale or None. A path counts only if the operator gave it."""
        entries = {key.removeprefix("lora_"): item for key, item in value.items()} if isinstance(value, dict) else {}
        if unknown := sorted(entries.keys() - {*_NAME_KEYS, "scale", "int_id"}):
            warn(f"In lora, {reprlib.repr(unknown)} will have no effect: a LoRA has a name and a scale.")
        name_by_spelling = {given.spelling: name for name, given in reversed(self._given.items())}
        candidates = [entries.get(key) for key in _NAME_KEYS] if entries else [value]
        for candidate in (each for each in candidates if isinstance(each, str)):
            for name in (candidate, name_by_spelling.get(candidate)):
                if name is not None and (source := self.find(name)):
                    return name, source, entries.get("scale")
        names = self.names()
        choices = f"these LoRAs: {', '.join(names)}" if names else "no LoRAs; see --lora-modules and --lora-dir"
        raise InputError(f"lora is {reprlib.repr(value)}, but this server has {choices}.")


def _absolute(source: str) -> str:
    """Return a local path as workers report it, and a hub id as it is."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else source
