"""GLM-Image. An AR model writes a grid of codes, and a DiT paints from them and from any quoted text."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from diptych.layers.backend import Backend
from diptych.models.checkpoint import Checkpoint
from diptych.models.glm_image.config import PRESETS, Config
from diptych.models.glm_image.model import GlmImage
from diptych.models.glm_image.prompt import SPECIAL_TOKENS
from diptych.models.pipeline import Pipeline
from diptych.models.tokenizer import Tokenizer

__all__ = ["MODEL_TYPE", "PRESETS", "Config", "from_checkpoint", "from_preset"]

MODEL_TYPE = "GlmImagePipeline"


def _usual_name(name: str) -> str:
    return name.replace("text_encoder.shared.", "text_encoder.encoder.embed_tokens.")


def _processor(files: Pipeline) -> dict[str, Any]:
    """As published, or as newer versions of transformers save it."""
    newer = "processor/processor_config.json"
    values = files.json(newer).get("image_processor") if (files.folder / newer).exists() else None
    values = values or files.json("processor/preprocessor_config.json")
    size = values.get("size") or {}
    return {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")} | _given(values)


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def from_checkpoint(
    checkpoint: Checkpoint, overrides: Mapping[str, Any]
) -> tuple[Checkpoint, Callable[[Backend], GlmImage]]:
    files = Pipeline(checkpoint, ("vision_language_encoder", "text_encoder", "transformer", "vae"), _usual_name)
    generation = _given(files.json("vision_language_encoder/generation_config.json"))
    config = Config.read(files.configs() | {"processor": _processor(files), "generation": generation}, overrides)
    return files, functools.partial(GlmImage, config, Tokenizer.read(files, "processor/"))


def from_preset(name: str, overrides: Mapping[str, Any]) -> Callable[[Backend], GlmImage]:
    return functools.partial(GlmImage, Config.read(PRESETS[name], overrides), Tokenizer.of_bytes(SPECIAL_TOKENS))
