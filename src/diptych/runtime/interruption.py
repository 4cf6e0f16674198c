"""Ends a forward pass early once nobody wants its result."""

from collections.abc import Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


class PassInterruptedError(Exception):
    """All requests of the running pass have been cancelled."""


def interrupt_when(networks: nn.Module, is_unwanted: Callable[[], bool]) -> list[RemovableHandle]:
    """Raise `PassInterruptedError` before the next block or convolution whenever `is_unwanted()`. Return the hooks."""

    def check(*_: object) -> None:
        if is_unwanted() and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            raise PassInterruptedError

    blocks = {block for module in networks.modules() if isinstance(module, nn.ModuleList) for block in module}
    convolutions = {module for module in networks.modules() if isinstance(module, nn.Conv2d | nn.Conv3d)}
    return [module.register_forward_pre_hook(check) for module in blocks | convolutions]
