"""The exceptions that Diptych raises. Every message says what was wrong and what would work."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class DiptychError(Exception):
    """The base of Diptych's exceptions. A request that fails with one leaves the engine usable, unless a rank died."""


class InputError(DiptychError):
    """An option, a request or an input file cannot be used as given."""


class ContextLengthError(InputError):
    """A request's text and images take more tokens than the model's context holds."""


class CheckpointError(DiptychError):
    """The model cannot be found, or its files are damaged or belong to an unsupported model."""


class OutOfMemoryError(DiptychError):
    """The model or a request does not fit on the device."""


class NotFiniteError(DiptychError):
    """A request's logits, latents or pixels contain NaN or infinity."""


class DeviceLostError(DiptychError):
    """The CUDA context is dead, as after a device-side assert. Only a new process can use the GPU again."""


class UnavailableError(DiptychError):
    """No worker can take or finish the request now. Try again: the same request may succeed later."""


class EngineClosedError(DiptychError):
    """The engine has been closed. This is no `UnavailableError`, because no retry on this engine can succeed."""

    def __init__(
        self, message: str = "The engine was closed. Create a new one, or keep it open until its requests are done."
    ) -> None:
        super().__init__(message)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on the host or on a device."""
    torch = sys.modules.get("torch")  # this module must not import torch, and if nothing has, the error is not torch's
    if torch is not None and isinstance(error, torch.OutOfMemoryError):
        return True
    return _is_out_of_host_memory(error) or _says(error, "out of memory")


def _is_out_of_host_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or _says(error, "DefaultCPUAllocator", "can't allocate memory", "bad_alloc")


def _says(error: BaseException, *phrases: str) -> bool:
    """Return whether the text of a plain RuntimeError has one of the phrases.

    Only torch's CUDA caching allocator has an exception type for a failed allocation. Its CPU allocator, the CUDA
    runtime and the libraries above it give nothing but text, so this is the one place that reads a message.
    """
    return isinstance(error, RuntimeError) and any(phrase in _first_line(error) for phrase in phrases)


def explain(error: Exception, doing: str) -> DiptychError:
    """Return `error` as a `DiptychError`. `doing` completes "while ...", as in "denoising"."""
    if isinstance(error, DiptychError):
        return error
    detail = _first_line(error)
    wrapped: DiptychError
    if _is_out_of_host_memory(error):
        wrapped = OutOfMemoryError(
            f"The host ran out of memory while {doing}. Free some RAM or raise the container's limit, send fewer or "
            f"smaller images, or run fewer requests at once. ({detail or 'MemoryError'})"
        )
    elif is_out_of_memory(error):
        without_statistics = detail.partition(". GPU")[0]
        wrapped = OutOfMemoryError(
            f"Ran out of memory while {doing}. Free some on the device, lower kv_cache_memory_bytes, choose "
            f"a smaller quantization, or send fewer input images. ({without_statistics})"
        )
    else:
        wrapped = DiptychError(f"Failed while {doing}: {type(error).__name__}: {detail}")
    wrapped.__cause__ = error
    return wrapped


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn any exception in the block into a `DiptychError`, as `explain` does."""
    try:
        yield
    except DiptychError:
        raise
    except Exception as error:
        raise explain(error, doing) from error


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
