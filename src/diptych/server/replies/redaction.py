"""Keeps the server's own paths out of everything that a client sees. The log has them in full."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

from diptych.request import request_fields, strings_in
from diptych.result import Provenance, Result
from diptych.utils.records import map_values

_START = r"(?<![\w./~-])"
_PART = r"[^\s/'\"`,;:()\[\]]+"  # a folder's or a file's name, as far as a sentence lets one tell
_ANY_PATH = re.compile(rf"{_START}(?!/v1/)~?(?:/{_PART})+/({_PART})")  # the server's routes are no files


def base_name(path: str) -> str:
    """Return the name of a file or a folder, also if the path is "." or ends with a slash."""
    return os.path.basename(_absolute(path))


def spellings(path: str) -> set[str]:
    """Return the ways in which a message or a client may write a path."""
    return {path, os.path.normpath(path), _absolute(path), os.path.realpath(_absolute(path))}


class Redactor:
    """Replaces the paths that the operator gave by their public names, and any other path by its last part.

    It is told of each path at start-up, since nothing shows that a relative path is one after its file has gone.
    """

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self.add(os.path.expanduser("~"), "~")  # it holds the hub's cache, and may have a space in its name

    def add(self, source: str, name: str) -> None:
        """Give a path or a hub id its public name, unless it has one."""
        names = {spelling: name for spelling in spellings(source) if "/" in spelling.rstrip("/")}
        self._names = names | self._names  # a new dict, since another thread may be reading

    def add_files_in(self, value: Any) -> None:
        """Give its base name to each file or folder that a setting names, however deeply."""
        for path in strings_in(value):
            if os.path.exists(os.path.expanduser(path)):
                self.add(path, base_name(path))

    def text(self, text: str) -> str:
        """Return a message without paths."""
        names = self._names
        if names:
            known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
            text = re.sub(rf"{_START}(?:{known})(?![\w-]|\.\w)", lambda found: names[found[0]], text)
        return _ANY_PATH.sub(r"\1", text)

    def result(self, result: Result, model: str, loras: Sequence[str]) -> Result:
        """Return a result without paths. `model` and `loras` are the names under which they were asked for."""
        settings = dict(result.settings)
        for name in settings.keys() - request_fields().keys():  # a request's own text stays as it is
            settings[name] = self._value(settings[name])
        settings["model"] = model
        if "lora" in settings:
            # A LoRA that the request did not name is a default of the deployment.
            names = loras[0] if len(loras) == 1 else list(loras)
            settings["lora"] = names or self._value(settings["lora"])
        warnings = [self.text(text) for text in result.warnings]
        provenance = self.provenance(result._provenance, model, loras)
        return dataclasses.replace(result, settings=settings, warnings=warnings, _provenance=provenance)

    def provenance(self, provenance: Provenance, model: str, loras: Sequence[str]) -> Provenance:
        """Return a provenance in which the model and the LoRAs have the names that clients know."""

        def engine() -> dict[str, Any]:
            entries = self._value(provenance.engine())
            return entries | {"model": entries["model"] | {"name": model}}

        request = dict(provenance.request)
        if "lora" in request:
            names = loras or [self.text(file["name"]) for file in request["lora"]]
            request["lora"] = [file | {"name": name} for file, name in zip(request["lora"], names, strict=True)]
        return dataclasses.replace(provenance, request=request, engine=engine)

    def _value(self, value: Any) -> Any:
        return map_values(value, lambda item: isinstance(item, str), self.text)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
