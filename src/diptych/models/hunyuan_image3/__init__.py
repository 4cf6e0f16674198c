"""HunyuanImage-3.0: base, Instruct and Instruct-Distil. One MoE backbone both decodes text and denoises images.

`program.py` follows a request from end to end, and `networks.py` holds the forward pass of a denoising step.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import Checkpoint
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.hunyuan_image3.capabilities import CAPABILITIES
from diptych.models.hunyuan_image3.config import Config, GenerationConfig
from diptych.models.hunyuan_image3.model import HunyuanImage3
from diptych.models.hunyuan_image3.presets import PRESETS, stand_in_system_prompts, stand_in_tokenizer
from diptych.models.hunyuan_image3.system_prompts import read_system_prompts

__all__ = ["CAPABILITIES", "MODEL_TYPE", "PRESETS", "from_checkpoint", "from_preset"]

MODEL_TYPE = "hunyuan_image_3_moe"


def from_checkpoint(
    checkpoint: Checkpoint, overrides: Mapping[str, Any]
) -> tuple[Checkpoint, Callable[[BuildConfig], HunyuanImage3]]:
    """Read the configs, tokenizer and system prompts. Return the files, and a function that builds the model."""
    config = Config.read(checkpoint.json("config.json"), overrides)
    defaults = GenerationConfig.read(checkpoint.json("generation_config.json"))
    return checkpoint, functools.partial(
        HunyuanImage3, config, defaults, Tokenizer.read(checkpoint), read_system_prompts(checkpoint)
    )


def from_preset(name: str, overrides: Mapping[str, Any]) -> Callable[[BuildConfig], HunyuanImage3]:
    """Return a function that builds a model of the published dimensions and defaults, without any of its files."""
    values, defaults = PRESETS[name]
    config = Config.read(values, overrides)
    tokenizer = stand_in_tokenizer(config, defaults)
    return functools.partial(HunyuanImage3, config, defaults, tokenizer, stand_in_system_prompts())
