"""What every connector does."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor

from diptych.errors import InputError
from diptych.utils.validation import suggest

Ticket = dict[str, Any]  # JSON: all that another process needs to fetch an offer


class Connector:
    """Moves bytes from one process to another. Either call may fail, and `fetch` runs in a thread of its own."""

    SETTINGS: ClassVar[Mapping[str, Any]] = {}  # with their defaults

    def __init__(self, device: torch.device, settings: Mapping[str, Any], timeout: float) -> None:
        if unknown := [name for name in settings if name not in self.SETTINGS]:
            advice = suggest(unknown[0], self.SETTINGS) if self.SETTINGS else "this connector has no settings"
            raise InputError(f"connector_config has {unknown[0]!r}; {advice}")
        self.device, self.settings, self.timeout = device, {**self.SETTINGS, **settings}, timeout
        self.open()

    def open(self) -> None:
        pass

    def offer(self, data: Tensor) -> AbstractContextManager[Ticket]:
        """`data` is flat bytes on the device. It can be fetched until the context ends."""
        raise NotImplementedError

    def fetch(self, ticket: Ticket, size: int) -> Tensor:
        """A copy, on the device or in the host's memory."""
        raise NotImplementedError
