"""Keeps the server's own paths out of replies."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from diptych.result import Result
from diptych.server.state import ServerState


def without_paths(result: Result, lora_names: Sequence[str], state: ServerState) -> Result:
    """Return a result whose settings and warnings have names in place of paths.

    The model has its served name, and a LoRA the name that the request used. Any other file keeps its base name.
    """
    settings, names = dict(result.settings), dict[str, str]()
    for key in settings.keys() & {"lora", "weights", "controlnet"}:
        is_list = isinstance(settings[key], list | tuple)
        sources = settings[key] if is_list else [settings[key]]
        is_named = key == "lora" and len(lora_names) == len(sources)
        public = list(lora_names) if is_named else [_public_name(source, state) for source in sources]
        settings[key] = public if is_list else public[0]
        names |= dict(zip(sources, public, strict=True))
    if state.settings.served_names:
        settings["model"] = state.name

    def redact(text: str) -> str:
        for source in sorted(filter(os.path.isabs, names), key=len, reverse=True):
            text = text.replace(source, names[source])
        return text

    return dataclasses.replace(result, settings=settings, warnings=[redact(text) for text in result.warnings])


def _public_name(source: Any, state: ServerState) -> str:
    served = [name for name, path in state.adapters.sources.items() if path == source]
    if served:
        return served[0]
    return os.path.basename(os.path.normpath(source)) if os.path.exists(os.path.expanduser(source)) else source
