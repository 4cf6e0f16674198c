"""What the engine needs of a model family."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from diptych.kv.pool import PageShape
from diptych.layers.backend import Backend
from diptych.layers.batch import Batch
from diptych.layers.loading import Destination
from diptych.layers.parts import Part
from diptych.options import Phase
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.job import Job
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

    family: str
    answers: bool  # whether it reads a conversation, and can answer in text
    reads_images: bool
    shares_weights: bool  # whether one network both writes and paints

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

    def parts(self) -> list[Part]:
        """What may be offloaded, in the order of a pass."""

    def destinations(self) -> dict[str, Destination]:
        """By the checkpoint's names."""

    def view_destinations(self) -> list[dict[str, Destination]]:
        """The same for each further layout over these weights, which an adapter must change too."""

    def random_weight(self, name: str, noise: Tensor) -> Tensor:
        """Shape unit normal noise into a weight that keeps activations of ordinary size."""

    def guides(self, scale: float | None = None) -> bool:
        """Whether a step has two branches at this guidance scale, or else at the default."""

    def program(self, request: Request) -> Program:
        """Check and prepare a request. This runs in the caller's thread and leaves the device alone."""


def blueprint(build: Callable[[Backend], Model], backend: Backend | None = None) -> Model:
    """The model without storage."""
    with torch.device("meta"):
        return build(backend or Backend())


def for_phase(build: Callable[[Backend], Model], phase: Phase | None) -> Callable[[Backend], Model]:
    return lambda backend: build(replace(backend, phase=phase))


def page_shape(model: Model, dtype: torch.dtype) -> PageShape:
    return PageShape(0, 0, 0, dtype) if model.transformer is None else model.transformer.page_shape
