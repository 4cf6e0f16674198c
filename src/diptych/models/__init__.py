"""The model families, and the registry that finds a checkpoint's family.

Each family is a package that knows nothing of the others. It exports `CAPABILITIES`, `MODEL_TYPE`, `PRESETS`,
`from_checkpoint` and `from_preset`.
"""

import os
from collections.abc import Callable

from diptych.config.options import Options
from diptych.errors import CheckpointError
from diptych.layers.build_config import BuildConfig
from diptych.loader import diffusers_checkpoint
from diptych.loader.checkpoint import BUILT_IN, Checkpoint
from diptych.models import glm_image, hunyuan_image3, z_image
from diptych.runtime.capabilities import Capabilities
from diptych.runtime.model import Model

_FAMILIES = (hunyuan_image3, glm_image, z_image)


def capabilities_of(family: str) -> Capabilities:
    """Return the declaration of the family with this name, as a result's `settings["family"]` gives it."""
    return next(each.CAPABILITIES for each in _FAMILIES if each.CAPABILITIES.family == family)


def open_family(
    name: str | os.PathLike[str] | None, options: Options
) -> tuple[Checkpoint, Callable[[BuildConfig], Model]]:
    """Find a model's files and read its configuration. Return the files, and a function that builds the model."""
    checkpoint = Checkpoint(BUILT_IN if name is None else name, options.revision)
    presets = {preset: family for family in _FAMILIES for preset in family.PRESETS}
    if options.load_format == "dummy" and checkpoint.name in presets and not checkpoint.is_local:
        return checkpoint, presets[checkpoint.name].from_preset(checkpoint.name, options.hf_overrides)
    if (checkpoint.folder / diffusers_checkpoint.INDEX).exists():
        model_type = checkpoint.json(diffusers_checkpoint.INDEX).get("_class_name")
    else:
        model_type = checkpoint.json("config.json").get("model_type")
    for family in _FAMILIES:
        if model_type == family.MODEL_TYPE:
            return family.from_checkpoint(checkpoint, options.hf_overrides)
    if (checkpoint.folder.parent / diffusers_checkpoint.INDEX).exists():
        raise CheckpointError(f"{checkpoint.name} is one component of a diffusers pipeline; name the folder above it.")
    raise CheckpointError(f"{checkpoint.name} is of type {model_type!r}. These models work: {', '.join(presets)}.")
