"""The messages between an engine's processes. Each is a typed struct, encoded once as MessagePack.

Tensors and images travel as raw bytes. Nothing is pickled, so a message can only make the types that are named here.
`serialization` converts requests and events to and from these structs.
"""

from typing import Any, Literal, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from diptych import errors
from diptych.config.options import Phase
from diptych.engine.step_loop import LoopStats
from diptych.errors import DiptychError
from diptych.loader.hub import Snapshot
from diptych.parallel import Degrees
from diptych.runtime.kv_transfer import HandoffMetadata, TransferDone

Decoded = TypeVar("Decoded")

RAW_TEXT = 1
"""The MessagePack extension for a free-form string that is not valid Unicode, such as an undecodable file name."""


class TensorData(Struct, frozen=True):
    dtype: str
    shape: list[int]
    data: bytes


class ImageData(Struct, frozen=True):
    mode: str
    size: tuple[int, int]
    data: memoryview  # into the message, so that decoding one on the step loop's thread copies no pixels
    original_size: tuple[int, int] | None = None  # of an input image, before it was reduced


class ErrorData(Struct, frozen=True, tag=True):
    """A `DiptychError`, as the name of its class and its text."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: DiptychError) -> Self:
        """Return an error's data. A subclass from outside `diptych.errors` becomes its nearest base class there."""
        kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        return cls(kind.__name__, printable(str(error)))

    def to_error(self, prefix: str = "") -> DiptychError:
        """Return the exception, with `prefix` before its text. An unknown class becomes `DiptychError`."""
        kind = getattr(errors, self.kind, None)
        if isinstance(kind, type) and issubclass(kind, DiptychError):
            return kind(prefix + self.message)
        return DiptychError(prefix + self.message)


class ChatTurn(Struct, frozen=True):
    role: str
    content: list[str | ImageData]


class RequestData(Struct, frozen=True):
    """A `Request` whose images have been read."""

    fields: dict[str, Any]  # all but the four below
    images: list[ImageData]
    messages: list[ChatTurn] | None
    tensors: dict[str, TensorData]
    image_fields: dict[str, ImageData]  # the mask and the control image
    warnings: list[str]  # from reading the images


class PackedRequest(Struct, frozen=True):
    """A request as executors with worker processes take it."""

    data: RequestData
    fingerprint: bytes  # a hash of `data`, by which the processes of torchrun check that they made the same request
    default_seed: int  # random, so that all ranks and stages use one seed if the request gives none
    handoffs: list[HandoffMetadata] = []  # for the denoising stage, from each rank of the AR stage


# From an executor to its workers.


class StoreAddress(Struct, frozen=True):
    """Where ranks find the torch.distributed store."""

    location: str  # a file's path, or a host if there is a port
    port: int = 0
    prefix: str = ""  # of the keys, if the store is torchrun's


class WorkerConfig(Struct, frozen=True):
    """The first message that a worker gets."""

    model: bytes  # its name or path, from `os.fsencode`
    options: dict[str, Any]  # the `Options` that were set, with this rank's device
    degrees: Degrees
    phase: Phase | None  # None runs both
    rank: int
    store: StoreAddress
    reports: bool  # whether to send events and log records; all ranks have the same, so the parent needs one's
    snapshots: list[Snapshot] = []  # the hub's commits that the parent has resolved


class Submit(Struct, frozen=True, tag=True):
    request_id: int
    request: PackedRequest


class Cancel(Struct, frozen=True, tag=True):
    request_id: int


class Stop(Struct, frozen=True, tag=True):
    pass


Command = Submit | Cancel | Stop


# From a worker to its executor.


class Accepted(Struct, frozen=True, tag=True):
    """The first event of every request."""

    fingerprint: bytes


class TextData(Struct, frozen=True, tag=True):
    text: str


class ProgressData(Struct, frozen=True, tag=True):
    step: int
    total: int


class PreviewData(Struct, frozen=True, tag=True):
    image: ImageData
    image_index: int
    index: int


class ResultData(Struct, frozen=True, tag=True):
    images: list[ImageData]
    text: str
    token_ids: list[int]
    latents: TensorData | None
    seed: int
    settings: dict[str, Any]
    timings: dict[str, int | float]  # counts of tokens stay integers
    warnings: list[str]


EventData = Accepted | TextData | ProgressData | PreviewData | ResultData | ErrorData | HandoffMetadata | TransferDone


class RequestEvent(Struct, frozen=True, tag=True):
    request_id: int
    event: EventData


class LogRecord(Struct, frozen=True, tag=True):
    level: int
    text: str


class WorkerStatus(Struct, frozen=True, tag=True):
    """A worker's heartbeat. `health.Watchdog` judges these, and the server's metrics report them."""

    state: Literal["starting", "running", "stopped", "failed"] = "starting"
    heartbeat: int = 0  # counts the statuses sent
    progress: tuple[int, int] = (0, 0)  # the loop's iterations, and the collectives in the current one
    activity: int = 0  # an opaque value that changes while the loop's thread advances between collectives
    location: str = ""  # of that thread in the source; only for error messages
    compiling: bool = False
    connecting: bool = False  # NCCL is starting
    waiting: bool = False  # for other ranks or for its GPU
    asleep: bool = False  # since the last heartbeat, that thread has neither used the CPU nor waited for the GPU
    got_sigterm: bool = False
    error: ErrorData | None = None
    failed_in_collective: bool = False  # such an error is usually a consequence of another rank's
    settings: dict[str, Any] = {}
    load_seconds: float = 0.0
    peak_bytes: tuple[int, int] = (0, 0)  # of GPU memory: allocated, and reserved
    gpu_bytes: int = 0  # allocated now
    resident_bytes: int = 0  # of host memory
    stats: LoopStats = LoopStats()
    is_leader: bool = False  # it is rank 0, whose `stats` stand for all ranks of its executor


Report = RequestEvent | LogRecord | WorkerStatus


def encode(message: object) -> bytes:
    """Return a message as bytes. This takes no lock, so finalizers may call it."""
    return msgspec.msgpack.encode(message, enc_hook=_encode_numpy_scalar)


def decode(data: bytes | bytearray, kind: type[Decoded] | Any) -> Decoded:
    """Return the message in `data`. Raise `msgspec.DecodeError` unless it is a `kind`, which may be a union."""
    return msgspec.msgpack.decode(data, type=kind, ext_hook=_decode_raw_text)


def printable(text: str) -> str:
    """Return `text` with escapes in place of whatever is not valid Unicode, which MessagePack cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def _encode_numpy_scalar(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent to another process")


def _decode_raw_text(code: int, data: memoryview) -> str:
    if code != RAW_TEXT:
        raise msgspec.DecodeError(f"unknown extension {code}")
    return bytes(data).decode(errors="surrogatepass")
