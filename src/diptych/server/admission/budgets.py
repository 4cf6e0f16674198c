"""Bounds the host memory of all requests together: that of the bodies that arrive, and of the requests in flight."""

import asyncio
import contextlib
import ctypes
import threading
from collections import Counter
from dataclasses import dataclass

from starlette.requests import Request

from diptych.server.replies.errors import HttpError

_PAUSE_SECONDS = 20  # the longest silence within an upload
_MIN_BYTES_PER_SECOND = 8192  # on average, after that many seconds of grace
_M_MMAP_THRESHOLD = -3  # in glibc's malloc.h
_LARGE_BLOCK_BYTES = 2**20


@dataclass(eq=False)
class _Upload:
    timeout: asyncio.Timeout
    last_heard: float
    tenant: str
    size: int = 0


class Uploads:
    """The bodies that are arriving. They hold no place in the queue, so they have bounds of their own.

    If there are too many, or too many bytes, the tenant who has the most loses the one that is silent longest.
    """

    def __init__(self, max_body_bytes: int, max_count: int, max_bytes: int) -> None:
        self._max_body_bytes, self._max_count, self._max_bytes = max_body_bytes, max_count, max_bytes
        self._arriving: set[_Upload] = set()

    def __len__(self) -> int:
        return len(self._arriving)

    async def read(self, request: Request, tenant: str = "") -> bytes:
        """Return a request's body, or raise `HttpError` if it is too large or too slow, or must give way."""
        self._check_length(int(request.headers.get("content-length", 0)))
        clock, body = asyncio.get_running_loop().time, bytearray()
        began = clock()
        upload = _Upload(asyncio.timeout(_PAUSE_SECONDS), began, tenant)
        try:
            async with upload.timeout, contextlib.aclosing(request.stream()) as chunks:
                self._arriving.add(upload)
                self._make_room(upload)
                async for chunk in chunks:
                    if upload not in self._arriving:  # it gave way just as this chunk arrived
                        raise TimeoutError
                    body += chunk
                    self._check_length(len(body))
                    upload.size, upload.last_heard = len(body), clock()
                    upload.timeout.reschedule(min(clock(), began + len(body) / _MIN_BYTES_PER_SECOND) + _PAUSE_SECONDS)
                    self._make_room(upload)
            return bytes(body)
        except TimeoutError:
            if upload in self._arriving:
                raise HttpError(408, "timeout", "The upload stalled or was too slow. Send it again.") from None
            raise HttpError(429, "too_many_uploads", "Too many uploads are under way. Try again shortly.") from None
        finally:
            self._arriving.discard(upload)
            body.clear()  # or an error's traceback would keep it

    def _check_length(self, length: int) -> None:
        if length > self._max_body_bytes:
            raise HttpError(
                413, "too_large", f"The request is larger than the limit of {self._max_body_bytes:,} bytes."
            )

    def _make_room(self, active: _Upload) -> None:
        while len(self._arriving) > 1:
            too_many = len(self._arriving) > self._max_count
            if not too_many and sum(upload.size for upload in self._arriving) <= self._max_bytes:
                return
            others = [upload for upload in self._arriving - {active} if too_many or upload.size]
            if not others:
                return
            held = Counter[str]()
            for upload in self._arriving:
                held[upload.tenant] += 1 if too_many else upload.size
            stalled = min(others, key=lambda upload: (-held[upload.tenant], upload.last_heard))
            self._arriving.remove(stalled)
            if not stalled.timeout.expired():
                stalled.timeout.reschedule(0)


def return_large_blocks_at_once() -> None:
    """Have glibc unmap a large block when it is freed. By default each thread that has decoded a photo keeps some."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)


class MemoryBudget:
    """Counts the bytes that each request is expected to hold. It is safe for any thread.

    A request that is alone always fits, since the limits on one request already bound it.

    If the memory `is_shared` among tenants, each must leave as much free as its other requests hold, and no request
    counts as more than half of the limit. So one tenant never leaves the others without room.
    """

    def __init__(self, limit: int, is_shared: bool = False) -> None:
        self._limit, self._is_shared = limit, is_shared
        self._claims: dict[object, int] = {}
        self._tenants: dict[object, str] = {}  # by request
        self._lock = threading.Lock()

    @property
    def claimed(self) -> int:
        with self._lock:
            return sum(self._claims.values())

    def claimed_by(self, request: object) -> int:
        return self._claims.get(request, 0)

    def claim(self, request: object, size: int, tenant: str = "") -> None:
        """Count `size` more bytes for a request, or raise a 429 if the others leave no room for them."""
        with self._lock:
            wanted = self._claims.get(request, 0) + size
            others = {other: held for other, held in self._claims.items() if other is not request}
            taken = sum(others.values())
            if self._is_shared:
                taken = sum(min(held, self._limit // 2) for held in others.values())
                taken += sum(held for other, held in others.items() if self._tenants[other] == tenant)
            if taken and taken + wanted > self._limit:
                message = "The requests in flight leave too little memory for this one. Try again shortly."
                raise HttpError(429, "memory_full", message)
            self._claims[request], self._tenants[request] = wanted, tenant

    def release(self, request: object) -> None:
        with self._lock:
            self._claims.pop(request, None)
            self._tenants.pop(request, None)
