"""The base of our own families, which keep the code that needs torch out of their package's `__init__.py`."""

import importlib
from collections.abc import Sequence, Set
from typing import TYPE_CHECKING

from diptych.family import Build, Family

if TYPE_CHECKING:
    from diptych.config.options import Options
    from diptych.loader.checkpoint import Checkpoint
    from diptych.loader.weight_file import WeightFile


class LazyFamily(Family):
    """Calls the functions of `files_module`, which is imported only when it is needed."""

    files_module: str

    def from_checkpoint(
        self, checkpoint: "Checkpoint", options: "Options", files: Sequence["WeightFile"]
    ) -> tuple["Checkpoint", Build]:
        return importlib.import_module(self.files_module).from_checkpoint(checkpoint, options, files)

    def from_preset(self, checkpoint: "Checkpoint", options: "Options") -> Build:
        return importlib.import_module(self.files_module).from_preset(checkpoint, options)

    def parts_in(self, file: "WeightFile") -> Set[str]:
        return set(importlib.import_module(self.files_module).read_parts(file))
