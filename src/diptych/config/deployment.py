"""`Deployment`: what runs where, after options and config files have been merged for a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from diptych.config.options import Options, Phase
from diptych.family import Family


class ModelTraits(NamedTuple):
    """What a config's meaning depends on: the model's family, what differs among its checkpoints, and the devices."""

    family: Family | None = None  # None until the model is known
    guides_by_default: bool = True
    embeds_guidance: bool = False  # whether the scale is an input of its network, in place of an unconditional branch
    devices_per_rank: int = 1  # at hand for each rank that the other degrees give, and so the longest pipeline

    @property
    def name(self) -> str:
        return self.family.name if self.family else "The model"

    @property
    def has_ar_phase(self) -> bool:
        """Without one, stage 0 is the stage that denoises. Until the model is known, both stages may be named."""
        return self.family is None or self.family.has_ar_phase


class ResolvedOption(NamedTuple):
    """A setting's final value, and where it came from: "default", "option", "stage_overrides" or a file's line."""

    value: Any
    source: str


@dataclass(frozen=True)
class Stage:
    """A group of ranks that share one copy of the weights and run one phase or both."""

    phase: Phase | None  # None runs both
    options: Options  # of one replica, so `gpus` counts its ranks
    devices: Sequence[Sequence[int]] | None = None  # for each replica; None takes the visible ones in order


@dataclass(frozen=True)
class Deployment:
    """The stages to start, and the settings of each phase."""

    stages: Sequence[Stage]  # one, or the AR stage and then the denoising stage
    settings: Mapping[Phase, Mapping[str, ResolvedOption]]  # every option and sampling default of each phase that runs
    sampling: Mapping[Phase, Mapping[str, Any]]  # defaults for request fields
    warnings: Sequence[str]
    for_images: bool = False  # whether its mode or its file says that it is meant to generate images
