"""GLM-Image: an AR model generates a grid of VQ codes, and a DiT denoises an image from them.

The codes are what diffusers calls prior tokens. The DiT also reads the prompt's quoted text, through a glyph
encoder. `program.py` follows a request from end to end.
"""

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


def _canonical_name(name: str) -> str:
    """Return our name for a checkpoint's tensor. T5's tied embedding may be saved under either of two names."""
    return name.replace("text_encoder.shared.", "text_encoder.encoder.embed_tokens.")


def _processor_config(files: DiffusersCheckpoint) -> dict[str, Any]:
    """Read the image processor's config, either as published or as newer versions of transformers save it."""
    newer_file = "processor/processor_config.json"
    values = files.json(newer_file).get("image_processor") if (files.folder / newer_file).exists() else None
    values = values or files.json("processor/preprocessor_config.json")
    size = values.get("size") or {}
    return {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")} | _without_nulls(values)


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def model_for(file: WeightFile) -> str | None:
    """Return None, because no single file of weights is known for GLM-Image."""
    return None


def from_checkpoint(
    checkpoint: Checkpoint, overrides: Mapping[str, Any], weight_files: Sequence[WeightFile] = ()
) -> tuple[Checkpoint, Callable[[BuildConfig], GlmImage]]:
    """Read the configs and the tokenizer. Return the pipeline's files, and a function that builds the model."""
    files = DiffusersCheckpoint(
        checkpoint, ("vision_language_encoder", "text_encoder", "transformer", "vae"), _canonical_name
    )
    generation = _without_nulls(files.json("vision_language_encoder/generation_config.json"))
    config = Config.read(files.configs() | {"processor": _processor_config(files), "generation": generation}, overrides)
    return files, functools.partial(GlmImage, config, Tokenizer.read(files, "processor/"))


def from_preset(name: str, overrides: Mapping[str, Any]) -> Callable[[BuildConfig], GlmImage]:
    """Return a function that builds a model of the published dimensions, without any of its files."""
    return functools.partial(GlmImage, Config.read(PRESETS[name], overrides), Tokenizer.byte_level(SPECIAL_TOKENS))
