"""`Deployment`: what runs where, after options and config files have been merged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from diptych.config.options import Options, Phase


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
