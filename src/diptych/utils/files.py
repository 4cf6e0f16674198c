"""Small operations on files."""

import hashlib
import os


def checksum(path: str) -> str | None:
    """Return the SHA-256 of a regular file, or None if there is none to read."""
    path = os.path.expanduser(path)
    if not os.path.isfile(path):  # reading a pipe would use it up
        return None
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
