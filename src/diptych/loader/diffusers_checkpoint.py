"""Checkpoints in diffusers' layout: a `model_index.json`, and a folder for each part."""

from collections.abc import Callable, Mapping

from diptych.errors import CheckpointError
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.stored import StoredWeight

INDEX = "model_index.json"


class DiffusersCheckpoint(Checkpoint):
    """A pipeline's checkpoint, whose weights are named `part.name`.

    Libraries have saved some names in several forms. `rename` returns the usual one, or None for a tied copy.
    """

    def __init__(self, checkpoint: Checkpoint, parts: tuple[str, ...], rename: Callable[[str], str | None]) -> None:
        vars(self).update(vars(checkpoint))
        self.parts = self._folders = parts
        self._rename = rename

    def configs(self) -> dict[str, Mapping[str, object]]:
        """Return each part's config, and the scheduler's."""
        found = {part: self.json(f"{part}/config.json") for part in self.parts}
        return found | {"scheduler": self.json("scheduler/scheduler_config.json")}

    def _own_weights(self) -> list[StoredWeight]:
        found: dict[str, StoredWeight] = {}
        for part in (part for part in self.parts if part not in self.replaced):
            stem = "diffusion_pytorch_model" if part in ("transformer", "vae") else "model"
            for weight in self._weights_in(part, stem):
                if (name := self._rename(f"{part}.{weight.name}")) is None:
                    continue
                if name in found and found[name].shape != weight.shape:
                    raise CheckpointError(f"{weight.path} holds {name} twice, in two shapes; download it again.")
                found.setdefault(name, weight.renamed(name))
        return list(found.values())
