"""Text as editors on any system save it."""

import codecs
import os
import re
import sys
from pathlib import Path

from diptych.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    """Without byte order marks, and with plain line ends. `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Windows-1252, GBK and Shift JIS cannot be told apart with certainty, and a wrong guess paints nonsense.
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not {encoding.upper()} text; save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} is binary, or UTF-16 without a byte order mark; save it as UTF-8 text.")
    # Joined files have marks in the middle, and DOS tools end a file with Ctrl-Z.
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
