"""The kinds of work that a program yields to the step loop.

A program is a generator that describes one request. It yields a piece of work, and is sent that work's outcome. It
may be closed at any `yield`, so whatever needs releasing belongs to its `Job`.
"""

from collections.abc import Callable, Collection, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from diptych.kernels.sampling import SamplingParams
from diptych.kv.pool import Integers, Lease
from diptych.layers.batch import SpanBatch
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import LoRA

ENCODE, PREFILL, DECODE, DENOISE, DECODE_IMAGE = WORK_KINDS = "encode", "prefill", "decode", "denoise", "decode_image"
PIXELS_PER_COST = 128  # a VAE takes about as long for this many pixels as a transformer does for one token


@dataclass(frozen=True)
class Reserve:
    """Waits until the scheduler has reserved KV pages and device memory for the job, which must hold no pages."""

    pages: int
    bytes: int = 0  # device memory outside the pool that the job will hold between steps
    text_only: bool = False  # the job generates no image, so it need not queue behind those that do


class Hold:
    """Does nothing until the request is cancelled. The job must hold no pages, and keeps only its reserved bytes."""


@dataclass(frozen=True)
class Prefix:
    """The start of a sequence, in the form that a `PrefillModel` takes."""

    token_keys: Integers  # see `Lease`
    positions: Integers  # [tokens, axes]
    spans: Sequence[tuple[int, int]]  # [start, stop) of bidirectional attention; each has a single token key
    embed: Callable[[LoRA], Tensor]  # returns [tokens, width]; it is not called if all of the KV is reused
    public_length: int = 0  # of the leading tokens that are the checkpoint's own text, which any request may reuse


@dataclass(frozen=True)
class Prefill:
    """Makes `lease` hold the KV of `prefix`. Only the tokens whose KV cannot be reused are computed.

    With a `sibling`, which is the lease of another guidance branch, KV is reused from that. Otherwise it is reused
    from `lease` itself or from the prefix cache.

    If it is `deferred` and any KV is missing, the outcome is a `DeferredPrefill`, for the next `Denoise` to compute.
    If it is `chunked` instead, each of the prefix's spans has a pass of its own, which bounds the activations' memory.
    """

    lease: Lease
    prefix: Prefix
    sibling: Lease | None = None
    deferred: bool = False
    chunked: bool = False

    name: ClassVar = PREFILL
    activity: ClassVar = "prefilling the prompt"


class DeferredPrefill(NamedTuple):
    """A prefill that is piggybacked on a denoising pass, so that streamed weights cross the bus once for both.

    Its pages are already allocated.
    """

    embeddings: Tensor  # [tokens, width], of the tokens whose KV is missing
    batch: SpanBatch
    publish: Callable[[], None]  # offers the KV to other requests, once the pass has computed it


@dataclass(frozen=True, eq=False)
class Decode:
    """Generates tokens until one is in `stop`, or there are as many as `seeds`. The outcome is their ids.

    Both before and after, `lease` holds the KV of every token but the last, which has not been through the model
    yet.
    """

    lease: Lease
    history: Sequence[int]  # the token ids so far, the prompt's included
    sampling: SamplingParams
    seeds: Sequence[int]  # for each token that may be generated, the seed of its noise; see `token_seeds`
    stop: Collection[int]
    forced: Sequence[int] = ()  # these take the place of the first sampled tokens
    allowed: Sequence[int] | None = None  # the only tokens that may be sampled; None allows all
    on_token: Callable[[int], bool] = lambda token: False  # called with each token; True ends the work there
    positions: Integers | None = None  # [seeds, axes] of each token's predecessor; by default its index
    is_output: bool = True  # whether its tokens join the result's `token_ids`, and so get log-probabilities
    forced_tokens_per_pass: float | None = None  # for benchmarks: accept guesses at this rate, right or wrong

    name: ClassVar = DECODE
    activity: ClassVar = "decoding tokens"


class Denoiser(Hashable, Protocol):
    """A network that runs one denoising step for several images in one forward pass."""

    build_config: BuildConfig
    width: int  # of its hidden states

    @property
    def device(self) -> torch.device:
        """The device of its weights."""

    def denoise_inputs(self, images: Sequence[Sequence[Any]], lora: LoRA) -> Any:
        """Prepare what stays the same from step to step, given each image's guidance branches."""

    def predict(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: Any, cache: Any, lora: LoRA
    ) -> Sequence[Tensor]:
        """Return each image's velocities, `[branches, C, H, W]`. `scalars` has a row for each image, on the device."""


class PrefillingDenoiser(Denoiser, Protocol):
    """A denoiser whose layers are also those of the AR model."""

    def with_prefills(self, inputs: Any, prefills: Sequence[DeferredPrefill]) -> Any:
        """Return inputs with which `predict` also computes the prefills, ahead of the images."""


class ImageStep(NamedTuple):
    """One image at one denoising step."""

    latents: Tensor  # [1, C, H, W]
    scalars: Sequence[float]  # its timestep, and any other number that the family's network is conditioned on
    branches: Sequence[Any]  # the family's conditioning for each guidance branch; the same objects at every step
    cache: Any = None  # a step cache that the network applies; an image that has one never shares a pass


@dataclass(frozen=True, eq=False)
class Denoise:
    """Runs one denoising step for some of a request's images. The outcome is each image's velocities.

    Images of other requests may join the pass, whatever their size and step, if their `Job.denoising` allows it.
    """

    denoiser: Denoiser
    images: Sequence[ImageStep]
    image_tokens: int  # of all its images and branches
    prefills: Sequence[DeferredPrefill] = ()

    name: ClassVar = DENOISE
    activity: ClassVar = "denoising"

    @property
    def prefill_tokens(self) -> int:
        return sum(len(prefill.embeddings) for prefill in self.prefills)

    @property
    def tokens(self) -> int:
        return self.image_tokens + self.prefill_tokens


@dataclass(frozen=True)
class Compute:
    """Work that the family runs itself, in one tick of the step loop. The outcome is what `run` returns."""

    run: Callable[[LoRA], Any]  # it is given the request's LoRA, to hand to the networks
    tokens: int  # its cost to the scheduler: a forward pass over this many tokens takes about as long

    name: ClassVar[str]  # its time is reported as `<name>_seconds`
    activity: ClassVar[str]  # completes "Failed while ..." in an error message


@dataclass(frozen=True)
class Encode(Compute):
    """Runs an encoder on text or on an input image.

    With a `cache_key`, later requests get the outcome from the `EncoderCache`, and no weights are moved for them. The
    outcome is then a tensor, or nested sequences of tensors.
    """

    cache_key: bytes | None = None  # the `content_hash` of a name for the work and of all its inputs but the LoRA
    uses: str = ENCODE  # the kind of work whose offloaded weights it needs

    name, activity = ENCODE, "encoding the input"


class DecodeImage(Compute):
    """Turns latents into an image with the VAE."""

    name, activity = DECODE_IMAGE, "decoding the image"


class Transfer(Compute):
    """Sends or receives a `Handoff`, when the two phases run as separate stages."""

    name, activity = "handoff", "passing the handoff between stages"


@dataclass(frozen=True)
class Agree:
    """Asks whether a condition on the device holds on every rank, after a denoising step. It takes no tick.

    The step loop answers all requests of the pass together, with one wait for the device and one exchange among ranks.
    """

    condition: Tensor  # a boolean scalar


Work = Reserve | Hold | Agree | Prefill | Decode | Denoise | Compute

Outcome = TypeVar("Outcome")
Steps = Generator[Work, Any, Outcome]
"""A running program, or a piece of one: it yields work, and finally returns an `Outcome`."""
