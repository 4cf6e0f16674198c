"""Checkpoints in diffusers' layout: a `model_index.json`, and a folder for each part."""

from collections.abc import Callable, Mapping

from diptych.errors import CheckpointError
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.safetensors_file import StoredTensor

INDEX = "model_index.json"


class DiffusersCheckpoint(Checkpoint):
    """Its tensors are named `part.name`.

    `rename` gives a name's usual form, for libraries have saved them in several; None for a tied copy.
    """

    def __init__(self, checkpoint: Checkpoint, parts: tuple[str, ...], rename: Callable[[str], str | None]) -> None:
        vars(self).update(vars(checkpoint))
        self._parts, self._rename = parts, rename

    def configs(self) -> dict[str, Mapping[str, object]]:
        found = {part: self.json(f"{part}/config.json") for part in self._parts}
        return found | {"scheduler": self.json("scheduler/scheduler_config.json")}

    def tensors(self) -> list[StoredTensor]:
        found: dict[str, StoredTensor] = {}
        for part in self._parts:
            stem = "diffusion_pytorch_model" if part in ("transformer", "vae") else "model"
            for tensor in self._tensors_in(part, stem):
                if (name := self._rename(f"{part}.{tensor.name}")) is None:
                    continue
                if name in found and found[name].shape != tensor.shape:
                    raise CheckpointError(f"{tensor.path} holds {name} twice, in two shapes; download it again.")
                found.setdefault(name, tensor._replace(name=name))
        return list(found.values())
