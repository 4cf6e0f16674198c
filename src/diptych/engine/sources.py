"""Finds the files behind a path or a hub id, and describes them by their name and their content."""

import contextlib
import hashlib
import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diptych.errors import DiptychError
from diptych.loader.checkpoint import BUILT_IN, INDEX, Checkpoint
from diptych.loader.lora_sources import find_lora, lora_files
from diptych.loader.tokenizer_files import find_tokenizer, tokenizer_files
from diptych.loader.weight_file import find_weight_file
from diptych.utils.checksums import checksum, remember, stamp_of

# Stored records hold checksums over the files that these name, so changing them needs a new version of the record.
_SMALL_FILES = ("*config.json", INDEX, "tokenizer.json", "system_prompt.py")
_WEIGHT_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors")

_THREADS = 8


class Source:
    """A file or a folder that a request or an option names. Make it before its files are read, and `hash` it after.

    A file that changes in between gets no checksum, since either content may have been read.
    """

    def __init__(self, given: str, files: Sequence[Path], is_local: bool = True) -> None:
        self.path = os.path.abspath(os.path.expanduser(given)) if is_local else None
        self.name = given.partition("?")[0] if self.path is None else os.path.basename(self.path)
        self.files = [os.path.abspath(os.path.expanduser(file)) for file in files]
        self._stamps = [stamp_of(file) for file in self.files]
        self.checksums: list[str | None] = [None] * len(self.files)

    def hash(self) -> str | None:
        """Read the files, and return their checksum. For a single file it is that file's SHA-256."""

        def hash_share(first: int) -> None:
            for number in range(first, len(self.files), _THREADS):
                if stamp := self._stamps[number]:
                    self.checksums[number] = checksum(self.files[number], stamp)

        # Unlike the threads of a pool, these do not keep a program from ending.
        shares = range(1, min(len(self.files), _THREADS))
        threads = [threading.Thread(target=hash_share, args=[first], daemon=True) for first in shares]
        for thread in threads:
            thread.start()
        hash_share(0)
        for thread in threads:
            thread.join()
        if (digest := self._digest()) and self.path and self.files != [self.path]:
            remember(self.path, digest)
        return digest

    def describe(self, read_again: bool = False) -> dict[str, Any]:
        """Return its entry in a record. If it may have been `read_again` since it was hashed, it must be unchanged."""
        digest = self._digest()
        for file, stamp, known in zip(self.files, self._stamps, self.checksums, strict=True):
            if read_again and stamp_of(file) != stamp and checksum(file) != known:
                digest = None
        entry: dict[str, Any] = {"name": self.name, "sha256": digest}
        return entry if self.path else entry | {"published": True}

    def _digest(self) -> str | None:
        known = [digest for digest in self.checksums if digest]
        if not known or len(known) < len(self.files):
            return None
        return known[0] if len(known) == 1 else hashlib.sha256("".join(known).encode()).hexdigest()


def source_of(name: str, given: str | os.PathLike[str]) -> Source:
    """Return what the request field or the option `name` means by a path, or for LoRAs and weights by a hub id."""
    given = os.fsdecode(given)
    if name == "model" and given == BUILT_IN:
        return Source(given, _model_files(Checkpoint(given).folder), is_local=False)
    path = Path(os.path.expanduser(given))
    is_local = os.path.exists(path)
    files = [path]
    with contextlib.suppress(DiptychError, OSError):  # whatever reads the files reports that
        if name == "lora":
            files = lora_files(find_lora(given))
        elif name == "tokenizer":
            files = tokenizer_files(find_tokenizer(given))
        elif os.path.isdir(path):
            files = _model_files(path)
        elif name == "weights" and not is_local:
            files = [find_weight_file(given)]
    return Source(given, files, is_local or files == [path])


def controlnet_source(given: str, checkpoint: Checkpoint) -> Source:
    """Return what the option `controlnet` means. For a hub id, that is the file which the family has chosen."""
    if os.path.exists(os.path.expanduser(given)):
        return source_of("controlnet", given)
    return Source(given, sorted({weight.path for weight in checkpoint.replaced.get("controlnet", ())}), is_local=False)


def _model_files(folder: Path) -> list[Path]:
    """Return the configs, the tokenizer and the shards in a model's folder. Nothing else there affects an image."""
    files = []
    for part in [folder, *(folder / name for name in sorted(_json_object(folder / INDEX)))]:
        files += sorted(file for pattern in _SMALL_FILES for file in part.glob(pattern))
        for name in _WEIGHT_FILES:
            shards = _json_object(part / f"{name}.index.json").get("weight_map")
            names = sorted({*map(str, shards.values())}) if isinstance(shards, dict) else [name]
            files += [part / shard for shard in names if os.path.isfile(part / shard)]
    return files


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, TypeError, ValueError, RecursionError):
        return {}
