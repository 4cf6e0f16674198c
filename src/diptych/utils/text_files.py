"""Reads text files as editors on any system save them."""

import contextlib
import json
import os
import sys
from pathlib import Path

from diptych.errors import InputError

MAX_BYTES = 256 * 2**20

_DOCUMENTS = {  # by their first bytes
    b"{\\rtf": "RTF (rich text)",
    b"PK\x03\x04": "a ZIP archive, as workbooks and Word documents are",
    b"\xd0\xcf\x11\xe0": "an Excel workbook or a Word document",
    b"%PDF-": "a PDF",
    b"PAR1\x15": "a Parquet table",
}


def read_text(path: Path) -> str:
    """Return a UTF-8, UTF-16 or UTF-32 file's text, with plain line ends. The path `-` is standard input."""
    try:
        with contextlib.ExitStack() as stack:
            file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(open(os.path.expanduser(path), "rb"))
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"{str(path)!r} cannot be read: it has a character that no file name may have.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB; split it.")
    for start, kind in _DOCUMENTS.items():
        if data.startswith(start):
            raise InputError(f"{path} is not a text file: it is {kind}. Save it as plain text, or a table as CSV.")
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
    text = text.replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
