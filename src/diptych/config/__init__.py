"""The one rule by which options, config files and defaults become a deployment.

`sources` reads what the user gave into layers, `precedence` weighs them, `stages` joins the phases or keeps them apart,
and `devices` gives each stage its own.
"""

from diptych.config.deployment import Deployment, ResolvedOption, Stage
from diptych.config.resolution import resolve
from diptych.config.sampling import with_defaults

__all__ = ["Deployment", "ResolvedOption", "Stage", "resolve", "with_defaults"]
