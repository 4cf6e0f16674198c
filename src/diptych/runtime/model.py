"""The interface between the engine and a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from diptych.family import Family
from diptych.kernels import Kernels
from diptych.kv.pool import PageShape
from diptych.layers.batch import Batch, SpanBatch
from diptych.layers.build_config import BuildConfig
from diptych.layers.linear import share_weights
from diptych.layers.lora import LoRA
from diptych.layers.weight_loader import WeightLoader, find_weight_loaders
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.job import Job
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import Steps

Program = Callable[[Job], Steps[Result]]
"""One checked request, ready to run. See `runtime.work`."""


class PrefillModel(Protocol):
    """A transformer whose KV lives in the pool. It may be an `ARModel`, or a DiT that attends to a constant prefix."""

    page_shape: PageShape

    def __call__(self, x: Tensor, batch: SpanBatch, lora: LoRA) -> object:
        """Run all layers on `[tokens, width]`, writing the KV where `batch` says."""


class ARModel(Protocol):
    """The autoregressive transformer that prefills and decodes. Its KV lives in the pool."""

    kernels: Kernels
    page_shape: PageShape
    kv_head_numbers: Sequence[int]  # for each KV head in this rank's pages, its index in the checkpoint
    vocab_size: int  # the width of the logits
    position_axes: int  # how many coordinates a token's RoPE position has while decoding

    def embed(self, ids: Tensor) -> Tensor:
        """Return the embeddings of token ids, as `[tokens, width]`."""

    def __call__(self, x: Tensor, batch: Batch, lora: LoRA) -> Tensor:
        """Run all layers on `[tokens, width]`, writing the KV where `batch` says. Return the hidden states."""

    def logits(self, hidden: Tensor, lora: LoRA) -> Tensor:
        """Apply the final norm and the LM head."""


class Model(ABC):
    """One model of any family. It is built on the meta device, and the engine then allocates and loads `networks`.

    The defaults describe a model with no AR phase and one layout, whose modules have the checkpoint's names.
    """

    family: Family
    networks: nn.Module  # the module that owns all weights
    ar_model: ARModel | None = None  # the network of the AR phase, if this process has a use for one
    max_length = 0  # the longest sequence of `prefill_model`, in tokens
    min_pool_tokens: int | None = None  # the KV pool may be this small if memory is short; None is `max_length`
    default_pages_per_seq = 0  # the KV pages to allocate for each of `max_num_seqs` requests, if memory allows
    # These two weigh the phases against each other when a layout is chosen.
    usual_new_tokens = 0  # that the AR phase decodes for an image, by default
    default_steps: int | None = None  # of denoising; needed only if the program is no `DiffusionProgram`

    @property
    def prefill_model(self) -> PrefillModel | None:
        """The network that runs `Prefill` work, and whose KV the pool holds."""
        return self.ar_model

    @abstractmethod
    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        """Return the memory that a kind of work needs besides the weights and the KV pool.

        The estimate is for the default image size, or for work that costs `tokens` if that needs more.
        """

    @abstractmethod
    def step_tokens(self, request: Request) -> int:
        """Check a request's size, and return the image tokens of one of its denoising steps with guidance."""

    def offload_units(self) -> list[OffloadUnit]:
        """Return the modules that may be offloaded, in the order in which a forward pass uses them."""
        return []

    def weight_loaders(self) -> dict[str, WeightLoader]:
        """Return a loader for every tensor of the checkpoint, by its name there."""
        return find_weight_loaders(self.networks)

    def weight_views(self) -> list[tuple[nn.Module, nn.Module]]:
        """Return each module tree that runs a further layout, with the tree in `networks` whose storage it shares."""
        return []

    def view_weight_loaders(self) -> list[dict[str, WeightLoader]]:
        """Return the loaders of each tree in `weight_views`. A LoRA must be sharded for those trees too."""
        return []

    @staticmethod
    def random_weight(name: str, noise: Tensor) -> Tensor:
        """Scale standard normal noise into a dummy weight, such that each layer keeps the magnitude of its input."""
        if noise.ndim == 1:
            return noise.mul_(0.02).add_(1 if name.endswith("weight") else 0)
        if name.endswith(("embed_tokens.weight", "embedding.weight", "_token")):
            return noise
        return noise.mul_(noise[0].numel() ** -0.5)

    @abstractmethod
    def uses_cfg(self, scale: float | None = None) -> bool:
        """Return whether denoising runs an unconditional branch at this guidance scale. None is the default scale."""

    @abstractmethod
    def program(self, request: Request) -> Program:
        """Check a request and return its program. This runs in the caller's thread and must not use the device.

        The program is sent to the workers, so it is a dataclass, and the return annotation names its class. Its fields
        are plain values, dataclasses, named tuples, tensors, arrays and images. They may also be the request, the
        model, its attributes or the children of `networks`, for which each worker takes its own. A worker
        rebuilds each field as the class that its annotation names, so a subclass needs an annotation of its own. The
        caller's model has the default `BuildConfig`, so read that while the program runs, and not here.
        """


def build_on_meta(build: Callable[[BuildConfig], Model], build_config: BuildConfig | None = None) -> Model:
    """Build the model on the meta device, where its weights have shapes but no storage."""
    with torch.device("meta"):
        return build(build_config or BuildConfig())


def allocate_weights(model: Model, device: torch.device) -> list[tuple[nn.Module, str]]:
    """Give uninitialized storage on `device` to every weight that has none, and return their modules and names.

    Offloaded weights have theirs already.
    """
    allocated = []
    for module in model.networks.requires_grad_(False).modules():
        for name, meta in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if meta.is_meta:
                # For a meta tensor, `empty_like` would import SymPy, which takes a second or more.
                tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=device)
                setattr(module, name, nn.Parameter(tensor, False) if isinstance(meta, nn.Parameter) else tensor)
                allocated.append((module, name))
    for view, owner in model.weight_views():
        share_weights(view, owner)
    return allocated


def free_weights(model: Model) -> None:
    """Give up the weights' storage, even if something still refers to the model."""
    for network in _module_trees(model):
        network.to_empty(device="meta")
    clear_graphs(model)


def clear_graphs(model: Model) -> None:
    """Drop the CUDA graphs of all the model's layouts, which hold the addresses of its weights."""
    for network in _module_trees(model):
        for module in network.modules():
            if isinstance(module, CudaGraphRunner):
                module.clear()


def _module_trees(model: Model) -> list[nn.Module]:
    return [model.networks, *(view for view, _ in model.weight_views())]


def page_shape(model: Model, dtype: torch.dtype) -> PageShape:
    """Return the shape of the model's KV pages, which are empty if it keeps no KV."""
    return PageShape(0, 0, 0, dtype) if model.prefill_model is None else model.prefill_model.page_shape
