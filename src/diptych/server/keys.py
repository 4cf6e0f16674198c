"""Reads named API keys, from a flag, a variable or a file. No error quotes its input, since that may be a key."""

import re
from collections.abc import Iterator
from pathlib import Path

from diptych.utils.text_files import read_text

# A key cannot begin with "=". Otherwise a key in base64 without a name would be taken for the name of its own padding.
_NAME = r"(?P<name>\w[\w.@-]{0,63})"
_ENTRY = re.compile(rf"{_NAME}=(?P<key>[^=].*)")
_LINE = re.compile(rf"""{_NAME}\s*[=:]\s*(?:(?P<quote>["'])(?P<quoted>.+?)(?P=quote)|(?P<key>[^\s="'#]\S*))(\s+#.*)?""")
_FORM = "NAME=KEY, with a name of at most 64 letters, digits and the signs _ . @ -"


def keys_in_list(text: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the key of each NAME=KEY in a list with commas or white space."""
    for number, entry in enumerate(re.split(r"[,\s]+", text.strip()), start=1):
        if not (found := _ENTRY.fullmatch(entry)):
            raise ValueError(
                f"named API key number {number} should be {_FORM}. Put a key with a comma or a space in --api-key-file"
            )
        yield found["name"], found["key"]


def keys_in_file(path: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the key of each line. The file may have comments and quotes, as a .env or YAML file does."""
    lines = enumerate(map(str.strip, read_text(Path(path).expanduser()).splitlines()), start=1)
    entries = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if not entries:
        raise ValueError(f"{path} holds no API key, which would leave the server open; write a line NAME=KEY for each")
    for number, line in entries:
        if not (found := _LINE.fullmatch(line)):
            raise ValueError(f"line {number} of {path} should be {_FORM}. Put quotes around a key with a space")
        yield found["name"], found["quoted"] or found["key"]
