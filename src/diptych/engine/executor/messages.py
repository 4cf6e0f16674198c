"""The messages between an engine's processes. Each is a typed struct, encoded once as MessagePack.

Tensors and images travel as raw bytes. Nothing is pickled, so a message can only make the types that its reader names.
`serialization` puts requests and events into these structs.
"""

import dataclasses
import functools
import os
import reprlib
from collections.abc import Mapping
from typing import Any, Literal, Self

import msgspec
import numpy as np
import torch
from msgspec import Raw, Struct
from msgspec.msgpack import Ext
from PIL import Image

from diptych import errors
from diptych.config.options import Phase
from diptych.config.torchrun import Launch
from diptych.engine.commands import CommandReply, CommitStep
from diptych.engine.step_loop import LoopStats
from diptych.errors import DiptychError, InputError
from diptych.loader.hub import Snapshot
from diptych.parallel import Degrees
from diptych.runtime.kv_transfer import HandoffMetadata, TransferDone
from diptych.utils.images import is_opened, original_size, with_original_size

_INTEGERS = range(-(2**63), 2**64)  # those that MessagePack holds


class _Extension:
    """The codes of what MessagePack has no type for."""

    RAW_TEXT = 1  # a string that is not valid Unicode, such as an undecodable file name
    TENSOR = 2
    ARRAY = 3
    IMAGE = 4
    REFERENCE = 5  # the name of an object of which the reader has its own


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


class PackedRequest(Struct, frozen=True):
    """A parsed request, as executors with worker processes take it.

    The large parts stay encoded, so that decoding a command on the step loop's thread copies no pixels.
    """

    fields: Raw  # of the `Request`
    program: Raw
    fingerprint: bytes  # a hash of `fields`, by which the processes of torchrun check that they made the same request
    seed: int  # the request's or else a random one, so that all ranks and stages use the same
    priority: int
    output: str
    warnings: list[str]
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
    snapshots: list[Snapshot]  # the hub's commits that the parent has resolved
    launch: Launch | None


class Submit(Struct, frozen=True, tag=True):
    request_id: int
    request: PackedRequest


class RunCommand(Struct, frozen=True, tag=True):
    """A `CommandCall`. It is numbered along with the requests."""

    request_id: int
    kind: str  # the name of its class
    fields: Raw
    step: CommitStep | None


class Cancel(Struct, frozen=True, tag=True):
    request_id: int


class Stop(Struct, frozen=True, tag=True):
    pass


Command = Submit | RunCommand | Cancel | Stop


# From a worker to its executor.


class Accepted(Struct, frozen=True, tag=True):
    """The first event of every request."""

    fingerprint: bytes


class PublicEvent(Struct, frozen=True, tag=True):
    """One of the dataclasses in `result.Event`. They need this wrapper because msgspec cannot tag a dataclass."""

    kind: str
    fields: dict[str, Any]


EventData = Accepted | PublicEvent | ErrorData | HandoffMetadata | TransferDone | CommandReply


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
    commanding: bool = False  # it runs a command, which may take as long as loading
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


def decode(data: bytes | bytearray | Raw, kind: Any, shared: Mapping[str, object] | None = None) -> Any:
    """Return the message in `data`. Raise `msgspec.DecodeError` unless it is a `kind`, which may be a union.

    `shared` has the objects that the message may refer to by name.
    """
    return msgspec.msgpack.decode(data, type=kind, ext_hook=functools.partial(_decode_extension, shared))


def printable(text: str) -> str:
    """Return `text` with escapes in place of whatever is not valid Unicode, which MessagePack cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def to_plain(value: Any, name: str, references: Mapping[int, str] | None = None) -> Any:
    """Return a free-form value in the types that `encode` takes, or raise an `InputError` that names the bad part.

    `references` has, by their `id`, the names of the objects that `decode` is given as `shared`. msgspec's own hook
    would not do: it sees no strings, integers or dataclasses, and cannot say where a value is.
    """
    match value:
        case np.generic():
            return to_plain(value.item(), name)
        case None | bool() | bytes():
            return value
        case int() if int(value) in _INTEGERS:
            return int(value)
        case float():
            return float(value)
        case str():
            raw = value.encode(errors="surrogatepass")
            return raw.decode() if printable(value) == value else Ext(_Extension.RAW_TEXT, raw)
        case os.PathLike():
            return to_plain(os.fspath(value), name)
        case Mapping():
            return {to_plain(key, name): to_plain(item, f"{name}[{key!r}]", references) for key, item in value.items()}
        case list() | tuple():
            return [to_plain(item, name, references) for item in value]
        case set() | frozenset():
            return to_plain(sorted(value, key=repr), name, references)
        case _ if references and id(value) in references:
            return Ext(_Extension.REFERENCE, references[id(value)].encode())
        case _ if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return to_plain(fields, name, references)
        case torch.Tensor():
            return _encode_tensor(value)
        case np.ndarray() if not value.dtype.hasobject:
            return Ext(_Extension.ARRAY, encode([value.dtype.str, value.shape, value.tobytes()]))
        case Image.Image():
            original = original_size(value) if is_opened(value) else None
            return Ext(_Extension.IMAGE, encode([value.mode, value.size, original, value.tobytes()]))
    raise InputError(
        f"{name} is {reprlib.repr(value)}, which cannot be sent to a worker process. "
        "Use None, booleans, 64-bit numbers, strings, lists and dicts."
    )


def _encode_tensor(tensor: torch.Tensor) -> Ext:
    """Encode a tensor with its strides, since a convolution chooses its kernel by them."""
    dense = tensor.detach().to("cpu", copy=True)
    data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data
    dtype = str(dense.dtype).removeprefix("torch.")
    return Ext(_Extension.TENSOR, encode([dtype, list(dense.shape), dense.stride(), data]))


def _decode_extension(shared: Mapping[str, object] | None, code: int, payload: memoryview) -> object:
    match code:
        case _Extension.REFERENCE if shared is not None:
            return shared[bytes(payload).decode()]
        case _Extension.RAW_TEXT:
            return bytes(payload).decode(errors="surrogatepass")
        case _Extension.TENSOR:
            dtype, shape, strides, data = msgspec.msgpack.decode(payload)
            tensor = torch.empty(len(data), dtype=torch.uint8)
            tensor.numpy().data[:] = data
            return tensor.view(getattr(torch, dtype)).as_strided(shape, strides)
        case _Extension.ARRAY:
            dtype, shape, data = msgspec.msgpack.decode(payload)
            return np.frombuffer(data, dtype).reshape(shape).copy()
        case _Extension.IMAGE:
            mode, size, original, data = msgspec.msgpack.decode(payload)
            image = Image.frombytes(mode, tuple(size), data)
            return with_original_size(image, tuple(original)) if original else image
    raise msgspec.DecodeError(f"unknown extension {code}")


def _encode_numpy_scalar(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent to another process")
