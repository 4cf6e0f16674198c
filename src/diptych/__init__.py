"""An inference engine for image models that decode autoregressively and then denoise."""

from typing import TYPE_CHECKING, Any

from diptych.errors import CheckpointError, DiptychError, InputError, OutOfMemoryError, UnavailableError
from diptych.request import Request
from diptych.result import Preview, Progress, Result, TextDelta, TokenLogprob

if TYPE_CHECKING:
    from diptych.engine.api import Engine

__all__ = [
    "CheckpointError",
    "DiptychError",
    "Engine",
    "InputError",
    "OutOfMemoryError",
    "Preview",
    "Progress",
    "Request",
    "Result",
    "TextDelta",
    "TokenLogprob",
    "UnavailableError",
]


def __getattr__(name: str) -> Any:
    if name == "Engine":  # on demand, because it imports torch
        from diptych.engine.api import Engine

        return Engine
    raise AttributeError(f"module 'diptych' has no attribute {name!r}")
