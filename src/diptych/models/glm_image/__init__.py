"""GLM-Image. An AR model writes a grid of codes, and a DiT paints from them and from any quoted text."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.diffusers_checkpoint import DiffusersCheckpoint
from diptych.loader.weight_file import WeightFile
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.glm_image.capabilities import CAPABILITIES
from diptych.models.glm_image.config import PRESETS, Config
from diptych.models.glm_image.model import GlmImage
from diptych.models.glm_image.prompt import SPECIAL_TOKENS

__all__ = ["CAPABILITIES", "MODEL_TYPE", "PRESETS", "Config", "from_checkpoint", "from_preset", "model_for"]

MODEL_TYPE = "GlmImagePipeline"


def _usual_name(name: str) -> str:
    return name.replace("text_encoder.shared.", "text_encoder.encoder.embed_tokens.")


def _processor(files: DiffusersCheckpoint) -> dict[str, Any]:
    """As published, or as newer versions of transformers save it."""
    newer = "processor/processor_config.json"
    values = files.json(newer).get("image_processor") if (files.folder / newer).exists() else None
    values = values or files.json("processor/preprocessor_config.json")
    size = values.get("size") or {}
    return {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")} | _given(values)


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def model_for(file: WeightFile) -> str | None:
    """Return None: GLM-Image is not published in single files, so none is taken for one of its."""
    return None


def from_checkpoint(
    checkpoint: Checkpoint, overrides: Mapping[str, Any], weight_files: Sequence[WeightFile] = ()
) -> tuple[Checkpoint, Callable[[BuildConfig], GlmImage]]:
    files = DiffusersCheckpoint(
        checkpoint, ("vision_language_encoder", "text_encoder", "transformer", "vae"), _usual_name
    )
    generation = _given(files.json("vision_language_encoder/generation_config.json"))
    config = Config.read(files.configs() | {"processor": _processor(files), "generation": generation}, overrides)
    return files, functools.partial(GlmImage, config, Tokenizer.read(files, "processor/"))


def from_preset(name: str, overrides: Mapping[str, Any]) -> Callable[[BuildConfig], GlmImage]:
    return functools.partial(GlmImage, Config.read(PRESETS[name], overrides), Tokenizer.of_bytes(SPECIAL_TOKENS))
