"""The one rule by which options, config files and defaults become a deployment.

`sources` reads what the user gave into layers, `precedence` weighs them, `stages` joins the phases or keeps them apart,
and `devices` gives each stage its own.
"""

from diptych.deployment.resolution import resolve
from diptych.deployment.resolved import Deployment, Setting, Stage
from diptych.deployment.sampling import with_defaults

__all__ = ["Deployment", "Setting", "Stage", "resolve", "with_defaults"]
