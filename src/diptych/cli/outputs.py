"""Where results go. Paths are proved writable before any work, and files appear whole or not at all."""

import itertools
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from diptych.cli import record
from diptych.errors import InputError
from diptych.request import Request
from diptych.result import Result

IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
TEXT_SUFFIXES = (".txt", ".md")


class Target(NamedTuple):
    path: Path
    replace: bool


def plan_targets(output: str | None, requests: Sequence[Request]) -> list[list[Target]]:
    """For each request, a path for each picture, or one for an answer if `output` is given.

    A named file is replaced. Names that we choose, in a folder or without `output`, never are.
    """
    target = Path(os.path.expanduser(output or "."))
    counts = [request.n if request.output == "image" or output else 0 for request in requests]
    in_folder = not output or output.endswith(("/", os.sep)) or os.path.isdir(target)
    if in_folder:
        names = {"image": _unused(target, ".png"), "text": _unused(target, ".txt")}
        paths = [
            [next(names[request.output]) for _ in range(count)] for request, count in zip(requests, counts, strict=True)
        ]
    else:
        for kind in {request.output for request in requests}:
            suffixes = IMAGE_FORMATS if kind == "image" else TEXT_SUFFIXES
            if target.suffix.lower() not in suffixes:
                raise InputError(
                    f"For {kind} output, {output} should end in {', '.join(suffixes)}, or in / for a folder."
                )
        numbered = (target.with_stem(f"{target.stem}_{number}") for number in itertools.count())
        paths = [[target]] if counts == [1] else [[next(numbered) for _ in range(count)] for count in counts]
    for path in itertools.chain(*paths):
        prove_writable(path)
    return [[Target(path, replace=not in_folder) for path in group] for group in paths]


def _unused(folder: Path, suffix: str) -> Iterator[Path]:
    names = (f"output_{number}{suffix}" if number else f"output{suffix}" for number in itertools.count())
    return (folder / name for name in names if not os.path.lexists(folder / name))


def prove_writable(path: Path) -> None:
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise InputError(f"{path} cannot be written: it is read-only or not a file. Choose another with -o.")
        # Folders are made only with the file, so that a run that fails leaves nothing behind.
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        tempfile.NamedTemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another with -o.") from None


def save(request: Request, result: Result, targets: Sequence[Target], warn: Callable[[str], None]) -> list[Path]:
    """Return where the files went: if a path has gone bad meanwhile, to the temporary folder."""
    saved = []
    for number, (path, replace) in enumerate(targets):

        def write(file: BinaryIO, number: int = number, suffix: str = path.suffix.lower()) -> None:
            if suffix in TEXT_SUFFIXES:
                file.write(f"{result.text}\n".encode())
            else:
                info = record.describe(request, result, number)
                result.images[number].save(file, IMAGE_FORMATS[suffix], pnginfo=info, quality=95)

        try:
            path = write_atomically(path, replace, write)
        except OSError as error:
            warn(f"{path} could not be written ({error.strerror or error}); using the temporary folder instead.")
            path = Path(tempfile.mkdtemp(prefix="diptych-")) / path.name
            write_atomically(path, True, write)
        saved.append(path)
    return saved


def write_atomically(path: Path, replace: bool, write: Callable[[BinaryIO], None]) -> Path:
    folder = path.resolve().parent  # through a link, not over it
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / (f".diptych-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            path = _claim(path)
        partial.replace(path.resolve())
    finally:
        partial.unlink(missing_ok=True)
    return path


def _claim(path: Path) -> Path:
    """`path`, or the next free name if another run has taken it meanwhile."""
    while True:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            path = next(_unused(path.parent, path.suffix))
        else:
            return path
