"""Checkpoints in diffusers' layout: a `model_index.json`, and a folder for each part."""

import math
from collections.abc import Callable, Mapping
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from diptych.errors import CheckpointError
from diptych.layers.shards import StoredTensor
from diptych.models.checkpoint import Checkpoint
from diptych.models.config import Section

INDEX = "model_index.json"


class Pipeline(Checkpoint):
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


class SchedulerConfig(Section):
    """Settings that we would not honour are refused."""

    kind: Literal["FlowMatchEulerDiscreteScheduler"] = Field("FlowMatchEulerDiscreteScheduler", alias="_class_name")
    num_train_timesteps: PositiveInt = 1000
    shift: PositiveFloat = 1.0
    use_dynamic_shifting: bool = False
    time_shift_type: Literal["linear", "exponential"] = "exponential"
    base_shift: float = 0.5
    max_shift: float = 1.15
    base_image_seq_len: PositiveInt = 256
    max_image_seq_len: PositiveInt = 4096
    shift_terminal: None = None
    invert_sigmas: Literal[False] = False
    use_karras_sigmas: Literal[False] = False
    use_exponential_sigmas: Literal[False] = False
    use_beta_sigmas: Literal[False] = False
    stochastic_sampling: Literal[False] = False

    def shift_for(self, mu: float) -> float:
        """`mu` is what the family makes of the picture's size."""
        if not self.use_dynamic_shifting:
            return self.shift
        return mu if self.time_shift_type == "linear" else math.exp(mu)


def random_weight(name: str, noise: Tensor) -> Tensor:
    """Layers keep the size of what passes through."""
    if noise.ndim == 1:
        return noise.mul_(0.02).add_(1 if name.endswith("weight") else 0)
    if name.endswith(("embed_tokens.weight", "embedding.weight", "_token")):
        return noise
    return noise.mul_(noise[0].numel() ** -0.5)
