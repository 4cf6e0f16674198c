"""What the engine needs of a model family."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from diptych.config.options import Phase
from diptych.kv.pool import PageShape
from diptych.layers.batch import Batch
from diptych.layers.build_config import BuildConfig
from diptych.layers.linear import share_weights
from diptych.layers.weight_loader import WeightLoader
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.capabilities import Capabilities
from diptych.runtime.job import Job
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import Steps

Program = Callable[[Job], Steps[Result]]


class Transformer(Protocol):
    """A network whose keys and values live in the pool."""

    page_shape: PageShape
    kv_head_numbers: Sequence[int]  # the checkpoint's, of the heads in this rank's pages
    vocab_size: int  # of its logits
    axes: int  # of a position while it decodes

    def embed(self, ids: Tensor) -> Tensor: ...
    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...
    def logits(self, hidden: Tensor) -> Tensor: ...


class Model(Protocol):
    """It is built on the meta device; the engine then allocates `networks` and fills them."""

    capabilities: Capabilities

    @property
    def networks(self) -> nn.Module: ...
    @property
    def transformer(self) -> Transformer | None:
        """None if the model writes nothing."""

    @property
    def max_length(self) -> int: ...
    @property
    def usual_pages(self) -> int:
        """What the pool holds for each seat by default, if there is room."""

    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        """What a kind of work needs beside the weights and the pool: at the usual size, or for more `tokens`."""

    def offload_units(self) -> list[OffloadUnit]:
        """What may be offloaded, in the order of a pass."""

    def weight_loaders(self) -> dict[str, WeightLoader]:
        """By the checkpoint's names."""

    def weight_views(self) -> list[tuple[nn.Module, nn.Module]]:
        """Return each module tree that runs a further layout, with the tree in `networks` whose storage it shares."""

    def view_weight_loaders(self) -> list[dict[str, WeightLoader]]:
        """The same for each further layout over these weights, which an adapter must change too."""

    def random_weight(self, name: str, noise: Tensor) -> Tensor:
        """Shape unit normal noise into a weight that keeps activations of ordinary size."""

    def guides(self, scale: float | None = None) -> bool:
        """Whether a step has two branches at this guidance scale, or else at the default."""

    def program(self, request: Request) -> Program:
        """Check and prepare a request. This runs in the caller's thread and leaves the device alone."""


def build_on_meta(build: Callable[[BuildConfig], Model], build_config: BuildConfig | None = None) -> Model:
    """The model without storage."""
    with torch.device("meta"):
        return build(build_config or BuildConfig())


def allocate_weights(model: Model, device: torch.device) -> None:
    """Give uninitialized storage on `device` to every weight that has none. Offloaded weights have theirs already."""
    for module in model.networks.requires_grad_(False).modules():
        for name, like in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if like.is_meta:
                # For a meta tensor, `empty_like` would import SymPy, which takes a second or more.
                tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
                setattr(module, name, nn.Parameter(tensor, False) if isinstance(like, nn.Parameter) else tensor)
    for view, owner in model.weight_views():
        share_weights(view, owner)


def free_weights(model: Model) -> None:
    """Give up the weights' storage, even if something still refers to the model."""
    for network in (model.networks, *(view for view, _ in model.weight_views())):
        network.to_empty(device="meta")


def for_phase(build: Callable[[BuildConfig], Model], phase: Phase | None) -> Callable[[BuildConfig], Model]:
    return lambda build_config: build(replace(build_config, phase=phase))


def page_shape(model: Model, dtype: torch.dtype) -> PageShape:
    return PageShape(0, 0, 0, dtype) if model.transformer is None else model.transformer.page_shape
