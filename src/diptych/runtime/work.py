"""A program is a generator: it yields work, and is sent each piece's outcome.

It may be closed at any `yield`, so whatever needs releasing belongs to its `Job`.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from diptych.kv.pool import Integers, Lease
from diptych.runtime.sampler import SamplingParams

ENCODE, PREFILL, DECODE, DENOISE, DECODE_IMAGE = WORK_KINDS = "encode", "prefill", "decode", "denoise", "decode_image"
PIXELS_PER_COST = 128  # a VAE takes about as long for so many as a network does for a token


@dataclass(frozen=True)
class Reserve:
    """Wait until the pool can promise this job `pages` at once. The job must hold none."""

    pages: int
    bytes: int = 0  # of the device's memory that it will hold outside the pool, from step to step
    text_only: bool = False  # it paints nothing, so it should not queue behind pictures


class Hold:
    """Do nothing, and keep what was reserved, until the request is cancelled."""


@dataclass(frozen=True)
class Prefix:
    """The start of a sequence, in the form that a network takes."""

    token_keys: Integers  # see `Lease`
    positions: Integers  # [tokens, axes]
    spans: Sequence[tuple[int, int]]  # of full attention; the labels of one span are all equal
    embed: Callable[[], Tensor]  # [tokens, width]


@dataclass(frozen=True)
class Prefill:
    """Make `lease` hold `prefix`, computing only what `sibling`, or else itself or the cache, lacks."""

    lease: Lease
    prefix: Prefix
    sibling: Lease | None = None

    name: ClassVar = PREFILL
    doing: ClassVar = "reading the prompt"


@dataclass(frozen=True, eq=False)
class Decode:
    """Write tokens until one is in `stop` or the draws run out. The outcome is their ids.

    Before and after, `lease` holds every token but the last, which has not been run yet.
    """

    lease: Lease
    history: Sequence[int]  # the sequence so far
    sampling: SamplingParams
    draws: Sequence[float]  # a uniform number for each token that may be written
    stop: Collection[int]
    forced: Sequence[int] = ()  # these replace the first samples
    allowed: Sequence[int] | None = None
    on_token: Callable[[int], None] = lambda token: None
    positions: Integers | None = None  # [draws, axes] of the tokens that are run; by default their indices

    name: ClassVar = DECODE
    doing: ClassVar = "writing"


@dataclass(frozen=True)
class Compute:
    """Work that the family runs itself, in one tick. The outcome is what `run` returns."""

    run: Callable[[], Any]
    tokens: int  # its cost: a pass of the network over this many tokens takes about as long

    name: ClassVar[str]
    doing: ClassVar[str]


class Encode(Compute):
    name, doing = ENCODE, "encoding the input"


class Denoise(Compute):
    name, doing = DENOISE, "denoising"


class DecodeImage(Compute):
    name, doing = DECODE_IMAGE, "decoding the picture"


class Transfer(Compute):
    name, doing = "handoff", "passing the handoff between stages"


Work = Reserve | Hold | Prefill | Decode | Compute

Outcome = TypeVar("Outcome")
Steps = Generator[Work, Any, Outcome]
