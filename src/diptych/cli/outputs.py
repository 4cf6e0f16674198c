"""Chooses and writes output files. Paths are checked before any work, and a file appears whole or not at all."""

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


class OutputFile(NamedTuple):
    path: Path
    overwrite: bool  # otherwise the next free name is taken if the path exists by then


def choose_output_files(output: str | None, requests: Sequence[Request]) -> list[list[OutputFile]]:
    """Return each request's files: one for each image, or one for a text answer if `output` is given.

    A file that the user names is overwritten. Names that we choose, in a folder or without `output`, never are.
    """
    target = Path(os.path.expanduser(output or "."))
    counts = [request.n if request.output == "image" or output else 0 for request in requests]
    in_folder = not output or output.endswith(("/", os.sep)) or os.path.isdir(target)
    if in_folder:
        names = {"image": _unused_paths(target, ".png"), "text": _unused_paths(target, ".txt")}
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
        if counts == [1]:
            paths = [[target]]
        else:
            numbered = (target.with_stem(f"{target.stem}_{number}") for number in itertools.count())
            paths = [list(itertools.islice(numbered, count)) for count in counts]
    for path in itertools.chain(*paths):
        check_writable(path)
    return [[OutputFile(path, overwrite=not in_folder) for path in group] for group in paths]


def _unused_paths(folder: Path, suffix: str) -> Iterator[Path]:
    """Yield the paths output.png, output_1.png and so on that do not exist yet."""
    names = (f"output_{number}{suffix}" if number else f"output{suffix}" for number in itertools.count())
    return (folder / name for name in names if not os.path.lexists(folder / name))


def check_writable(path: Path) -> None:
    """Raise an error unless a file can be written at `path`. Nothing is created."""
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise InputError(f"{path} cannot be written: it is read-only or not a file. Choose another with -o.")
        # Folders are made only with the file, so that a run that fails leaves nothing behind.
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        tempfile.NamedTemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another with -o.") from None


def save(
    request: Request, result: Result, output_files: Sequence[OutputFile], warn: Callable[[str], None]
) -> list[Path]:
    """Write a result's files and return their paths. If a write fails, the file goes to a temporary folder instead."""
    saved = []
    for number, (path, overwrite) in enumerate(output_files):

        def write(file: BinaryIO, number: int = number, suffix: str = path.suffix.lower()) -> None:
            if suffix in TEXT_SUFFIXES:
                file.write(f"{result.text}\n".encode())
            else:
                info = record.make_png_info(request, result, number)
                result.images[number].save(file, IMAGE_FORMATS[suffix], pnginfo=info, quality=95)

        try:
            path = write_atomically(path, overwrite, write)
        except OSError as error:
            warn(f"{path} could not be written ({error.strerror or error}); using the temporary folder instead.")
            path = Path(tempfile.mkdtemp(prefix="diptych-")) / path.name
            write_atomically(path, True, write)
        saved.append(path)
    return saved


def write_atomically(path: Path, overwrite: bool, write: Callable[[BinaryIO], None]) -> Path:
    """Call `write` on a temporary file, and then rename that to `path`. Return the path that was used."""
    folder = path.resolve().parent  # a symbolic link is followed, not replaced
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / (f".diptych-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            path = _claim(path)
        partial.replace(path.resolve())
    finally:
        partial.unlink(missing_ok=True)
    return path


def _claim(path: Path) -> Path:
    """Create and return `path`, or the next free name if another run has taken it in the meantime."""
    while True:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            path = next(_unused_paths(path.parent, path.suffix))
        else:
            return path
