"""Z-Image and Z-Image-Turbo. They write nothing: a text encoder reads the prompt, and a DiT paints."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.diffusers_checkpoint import DiffusersCheckpoint
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.z_image.capabilities import CAPABILITIES
from diptych.models.z_image.config import PRESETS, Config
from diptych.models.z_image.model import SPECIAL_TOKENS, ZImage

__all__ = ["CAPABILITIES", "MODEL_TYPE", "PRESETS", "Config", "from_checkpoint", "from_preset"]

MODEL_TYPE = "ZImagePipeline"


def _usual_name(name: str) -> str | None:
    return None if name == "text_encoder.lm_head.weight" else name.replace("text_encoder.model.", "text_encoder.")


def from_checkpoint(
    checkpoint: Checkpoint, overrides: Mapping[str, Any]
) -> tuple[Checkpoint, Callable[[BuildConfig], ZImage]]:
    files = DiffusersCheckpoint(checkpoint, ("text_encoder", "transformer", "vae"), _usual_name)
    return files, functools.partial(
        ZImage, Config.read(files.configs(), overrides), Tokenizer.read(files, "tokenizer/")
    )


def from_preset(name: str, overrides: Mapping[str, Any]) -> Callable[[BuildConfig], ZImage]:
    return functools.partial(ZImage, Config.read(PRESETS[name], overrides), Tokenizer.of_bytes(SPECIAL_TOKENS))
