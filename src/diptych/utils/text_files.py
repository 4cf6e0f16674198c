"""Reads text files as editors on any system save them."""

import json
import os
import re
import sys
from pathlib import Path

from diptych.errors import InputError


def read_text(path: Path) -> str:
    """Return a UTF-8, UTF-16 or UTF-32 file's text, with plain line ends. The path `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Windows-1252, GBK and Shift JIS cannot be told apart with certainty, and a wrong guess garbles the prompt.
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"this is not {error.encoding.upper()} text"
        raise InputError(f"{path}, line {line}: {problem}; save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} is not a text file: it holds NUL characters. Save the file as UTF-8 text.")
    # Concatenated files have byte order marks in the middle, and DOS tools end a file with Ctrl-Z.
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
