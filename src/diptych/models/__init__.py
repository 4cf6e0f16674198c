"""Model families. Each is a package that knows nothing of the others."""

import os
from collections.abc import Callable

from diptych.errors import CheckpointError
from diptych.layers.backend import Backend
from diptych.models import hunyuan_image3
from diptych.models.checkpoint import BUILT_IN, Checkpoint
from diptych.options import Options
from diptych.runtime.model import Model


def open_family(name: str | os.PathLike[str] | None, options: Options) -> tuple[Checkpoint, Callable[[Backend], Model]]:
    """Find a model's files and read its configuration. Return them with what builds the model."""
    checkpoint = Checkpoint(BUILT_IN if name is None else name, options.revision)
    if options.load_format == "dummy" and checkpoint.name in hunyuan_image3.PRESETS and not checkpoint.is_local:
        return checkpoint, hunyuan_image3.from_preset(checkpoint.name, options.hf_overrides)
    if not (checkpoint.folder / "config.json").exists() and (checkpoint.folder / "model_index.json").exists():
        kind = "a diffusers pipeline"
    elif (model_type := checkpoint.json("config.json").get("model_type")) != hunyuan_image3.MODEL_TYPE:
        kind = f"of type {model_type!r}"
    else:
        return checkpoint, hunyuan_image3.from_checkpoint(checkpoint, options.hf_overrides)
    raise CheckpointError(f"{checkpoint.name} is {kind}. These models work: {', '.join(hunyuan_image3.PRESETS)}.")
