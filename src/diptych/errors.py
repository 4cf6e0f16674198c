"""What the engine raises. Every message says what was wrong and what would work."""

from collections.abc import Iterator
from contextlib import contextmanager


class DiptychError(Exception):
    """The base of all our errors. A request that fails with one leaves the engine usable, unless a rank failed."""


class InputError(DiptychError):
    """An option, a request or an input file cannot be used as given."""


class CheckpointError(DiptychError):
    """The model cannot be found, or its files are damaged or of another kind."""


class OutOfMemoryError(DiptychError):
    """The model or a request does not fit on the device."""


class NotFiniteError(DiptychError):
    """A request's numbers have overflowed."""


class UnavailableError(DiptychError):
    """No worker can take or finish the request now. The same request may succeed later."""


def explain(error: Exception, doing: str) -> DiptychError:
    """`error` as one of ours. `doing` completes "while ...", as in "denoising"."""
    if isinstance(error, DiptychError):
        return error
    detail = str(error).partition("\n")[0]
    explained: DiptychError
    if isinstance(error, MemoryError) or "out of memory" in detail or "can't allocate memory" in detail:
        explained = OutOfMemoryError(
            f"Ran out of memory while {doing}. Free some on the device, lower kv_cache_memory_bytes, use "
            f"quantization='fp8', or send fewer input images. ({detail.partition('. GPU')[0] or 'MemoryError'})"
        )
    else:
        explained = DiptychError(f"Failed while {doing}: {type(error).__name__}: {detail}")
    explained.__cause__ = error
    return explained


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Let only our errors out."""
    try:
        yield
    except DiptychError:
        raise
    except Exception as error:
        raise explain(error, doing) from error
