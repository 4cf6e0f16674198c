"""The LoRAs in the folder of `--lora-dir`, as they come and go."""

import logging
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path

from diptych.errors import DiptychError, InputError
from diptych.loader.lora_sources import PEFT_CONFIG, PEFT_FILE, find_lora
from diptych.utils.checksums import stamp_of

log = logging.getLogger("diptych")

_SUFFIX = ".safetensors"
_SETTLING_SECONDS = 2  # a file that has changed within this time may still be being written


class LoRAFolder:
    """Finds each NAME.safetensors, and each subfolder NAME with an adapter, that is complete and fits the model.

    A client's name is only ever compared with the folder's entries, and never becomes part of a path. The methods read
    the disk, so call them outside the event loop.
    """

    def __init__(self, folder: str, reserved: Collection[str], check: Callable[[str], None]) -> None:
        self._folder = Path(os.path.abspath(os.path.expanduser(folder)))
        self._reserved, self._check = reserved, check
        self._verdicts: dict[Path, tuple[object, bool]] = {}  # by file: its stamps when checked, and if it passed
        self._complaints: dict[Path, str] = {}  # the last that was logged of each entry

    def names(self) -> list[str]:
        return [name for name, entry in self._entries().items() if self._usable_file(name, entry)]

    def find(self, name: str) -> str | None:
        """Return the file of the LoRA with this name, or None."""
        entry = self._entries().get(name)
        return self._usable_file(name, entry) if entry else None

    def _entries(self) -> dict[str, Path]:
        """Return the folder's candidates by name. A file hides a subfolder of the same name."""
        try:
            paths = sorted(self._folder.iterdir())
        except OSError as error:
            self._complain(self._folder, f"It cannot be read: {error.strerror}.")
            return {}
        visible = [path for path in paths if path.name.isprintable() and not path.name.startswith(".")]
        return {
            path.name.removesuffix(_SUFFIX): path for path in visible if path.suffix == _SUFFIX or os.path.isdir(path)
        }

    def _usable_file(self, name: str, entry: Path) -> str | None:
        try:
            if name in self._reserved:
                raise InputError("It has the model's name; rename it.")
            file = find_lora(str(entry))
            if not Path(os.path.realpath(file)).is_relative_to(os.path.realpath(self._folder)):
                raise InputError("It is a link that leaves the folder; copy the file, or name it in --lora-modules.")
            if file.name == PEFT_FILE and not file.with_name(PEFT_CONFIG).exists():  # PEFT writes that last
                raise InputError(f"Its strength is in its {PEFT_CONFIG}, which is missing.")
            return str(file) if self._passes(file) else None
        except (DiptychError, OSError) as error:
            self._complain(entry, str(error))
            return None

    def _passes(self, file: Path) -> bool:
        """Return whether a file is whole and fits the model. It is checked again only when it has changed."""
        stamps = stamp_of(file), stamp_of(file.with_name(PEFT_CONFIG))
        if stamps[0] is None:  # it has just gone, or is no regular file
            return False
        checked_stamps, passed = self._verdicts.get(file, (None, False))
        if checked_stamps == stamps:
            return passed
        is_settled = all(abs(time.time() - stamp.ctime_ns / 1e9) > _SETTLING_SECONDS for stamp in stamps if stamp)
        try:
            self._check(str(file))
        except DiptychError as error:
            if is_settled:
                self._verdicts[file] = stamps, False
                self._complain(file, str(error))
            return False
        self._verdicts[file] = stamps, True
        return True

    def _complain(self, path: Path, reason: str) -> None:
        if self._complaints.get(path) != reason:
            self._complaints[path] = reason
            log.warning("%s is not offered as a LoRA. %s", path, reason)
