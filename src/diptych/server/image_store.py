"""Keeps the images of `response_format="url"` in memory, for a limited time and up to a total size."""

import re
import secrets
import threading
import time
from collections.abc import Sequence

from diptych.errors import InputError

FILES = "/v1/images/files"
FILE_PATH = re.compile(FILES + r"/([\w-]{32}\.(?:png|jpeg|webp))", re.ASCII)


class ImageStore:
    """Image files under unguessable names. The oldest give way to new ones. It is safe for any thread."""

    def __init__(self, max_bytes: int, max_seconds: float) -> None:
        self._max_bytes, self._max_seconds = max_bytes, max_seconds
        self._files: dict[str, tuple[bytes, float]] = {}  # each with the time when it expires, oldest first
        self._lock = threading.Lock()
        self.size = 0

    def add(self, files: Sequence[bytes], image_format: str) -> list[str]:
        """Store the files of one reply, and return their names."""
        size = sum(map(len, files))
        if size > self._max_bytes:
            raise InputError(
                f"The images take {size:,} bytes, and the server's --image-store-bytes is {self._max_bytes:,}. "
                "Use response_format='b64_json', or output_format='jpeg'."
            )
        names = [f"{secrets.token_urlsafe(24)}.{image_format}" for _ in files]
        with self._lock:
            expires = time.monotonic() + self._max_seconds
            self._files |= {name: (data, expires) for name, data in zip(names, files, strict=True)}
            self.size += size
        self.prune()
        return names

    def get(self, name: str) -> bytes | None:
        self.prune()
        found = self._files.get(name)
        return found[0] if found else None

    def prune(self) -> None:
        """Drop the files that have expired, and the oldest of any that do not fit."""
        with self._lock:
            while self._files:
                name, (data, expires) = next(iter(self._files.items()))
                if self.size <= self._max_bytes and time.monotonic() < expires:
                    return
                del self._files[name]
                self.size -= len(data)
