"""What is to run where, once options and files have been weighed against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from diptych.config.options import Options, Phase


class ResolvedOption(NamedTuple):
    value: Any
    source: str


@dataclass(frozen=True)
class Stage:
    """Ranks that share one copy of the weights."""

    phase: Phase | None  # None runs both
    options: Options  # of one replica, so `gpus` counts its ranks
    devices: Sequence[Sequence[int]] | None = None  # for each replica; None takes the visible ones in order


@dataclass(frozen=True)
class Deployment:
    stages: Sequence[Stage]  # one, or the AR stage and then the denoising stage
    settings: Mapping[Phase, Mapping[str, ResolvedOption]]  # every option and sampling default of each phase that runs
    sampling: Mapping[Phase, Mapping[str, Any]]  # request fields
    warnings: Sequence[str]
