"""What the families in diffusers' layout share: the scheduler's config, and dummy weights."""

import math
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from diptych.models.common.config import ConfigModel


class SchedulerConfig(ConfigModel):
    """The config of diffusers' `FlowMatchEulerDiscreteScheduler`. Settings that are not implemented are refused."""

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
        """Return the timestep shift. Dynamic shifting uses `mu`, which each family derives from the image's size."""
        if not self.use_dynamic_shifting:
            return self.shift
        return mu if self.time_shift_type == "linear" else math.exp(mu)


def random_weight(name: str, noise: Tensor) -> Tensor:
    """Scale standard normal noise into a dummy weight, such that each layer keeps the magnitude of its input."""
    if noise.ndim == 1:
        return noise.mul_(0.02).add_(1 if name.endswith("weight") else 0)
    if name.endswith(("embed_tokens.weight", "embedding.weight", "_token")):
        return noise
    return noise.mul_(noise[0].numel() ** -0.5)
