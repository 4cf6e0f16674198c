"""The public API, and the step loop and scheduler behind it."""

from diptych.engine.api import Engine

__all__ = ["Engine"]
