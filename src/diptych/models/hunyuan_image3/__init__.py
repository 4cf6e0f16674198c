"""HunyuanImage-3.0: base, Instruct and Instruct-Distil. One MoE backbone both decodes text and denoises images.

`program.py` follows a request from end to end, and `networks.py` holds the forward pass of a denoising step.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from diptych.errors import CheckpointError
from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.weight_file import WeightFile, assign_parts
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.hunyuan_image3.capabilities import CAPABILITIES
from diptych.models.hunyuan_image3.config import Config, GenerationConfig
from diptych.models.hunyuan_image3.model import HunyuanImage3
from diptych.models.hunyuan_image3.presets import PRESETS, stand_in_system_prompts, stand_in_tokenizer
from diptych.models.hunyuan_image3.single_files import (
    BASE,
    DISTIL,
    INSTRUCT,
    PARTS,
    model_for,
    part_of,
    read_parts,
    variant_of,
)
from diptych.models.hunyuan_image3.system_prompts import read_system_prompts

__all__ = ["ARCHITECTURE", "CAPABILITIES", "MODEL_TYPE", "PRESETS", "from_checkpoint", "from_preset", "model_for"]

MODEL_TYPE = "hunyuan_image_3_moe"
ARCHITECTURE = "HunyuanImage3ForCausalMM"


def from_checkpoint(
    checkpoint: Checkpoint, overrides: Mapping[str, Any], files: Sequence[WeightFile] = ()
) -> tuple[Checkpoint, Callable[[BuildConfig], HunyuanImage3]]:
    """Read the configs, tokenizer and system prompts. Return the files, and a function that builds the model."""
    config = Config.read(checkpoint.json("config.json"), overrides)
    defaults = GenerationConfig.read(checkpoint.json("generation_config.json"))
    variant = DISTIL if config.cfg_distilled else INSTRUCT if defaults.instruct else BASE
    for file in files:
        if (made_from := variant_of(file)) not in (None, variant):
            raise CheckpointError(
                f"{file.name} was made from {made_from}, but {checkpoint.name} is another model; name that one."
            )
    checkpoint.parts, checkpoint.part_of, checkpoint.replaced = PARTS, part_of, assign_parts(files, read_parts)
    return checkpoint, functools.partial(
        HunyuanImage3, config, defaults, Tokenizer.read(checkpoint), read_system_prompts(checkpoint)
    )


def from_preset(name: str, overrides: Mapping[str, Any]) -> Callable[[BuildConfig], HunyuanImage3]:
    """Return a function that builds a model of the published dimensions and defaults, without any of its files."""
    values, defaults = PRESETS[name]
    config = Config.read(values, overrides)
    tokenizer = stand_in_tokenizer(config, defaults)
    return functools.partial(HunyuanImage3, config, defaults, tokenizer, stand_in_system_prompts())
