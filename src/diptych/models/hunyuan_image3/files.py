"""Reads the configs and the tokenizer of a checkpoint or a preset, and returns the builder of its model."""

import ast
import functools
from collections.abc import Callable, Sequence

from diptych.config.options import Options
from diptych.errors import CheckpointError
from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.weight_file import WeightFile
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.hunyuan_image3 import BASE, DISTIL, INSTRUCT
from diptych.models.hunyuan_image3.config import Config, GenerationConfig
from diptych.models.hunyuan_image3.model import HunyuanImage3
from diptych.models.hunyuan_image3.presets import PRESETS, stand_in_system_prompts, stand_in_tokenizer
from diptych.models.hunyuan_image3.single_files import PARTS, part_of, read_parts, variant_of

_PROMPTS_FILE = "system_prompt.py"

_MODE_BY_VARIABLE = {
    "t2i_system_prompt_en_vanilla": "en_vanilla",
    "t2i_system_prompt_en_recaption": "en_recaption",
    "t2i_system_prompt_en_think_recaption": "en_think_recaption",
    "unified_system_prompt_en": "en_unified",
}


def from_checkpoint(
    checkpoint: Checkpoint, options: Options, files: Sequence[WeightFile]
) -> tuple[Checkpoint, Callable[[BuildConfig], HunyuanImage3]]:
    """Read the configs, tokenizer and system prompts. Return the files, and a function that builds the model."""
    checkpoint.parts, checkpoint.part_of = PARTS, part_of
    checkpoint.replace_parts(files, read_parts)
    checkpoint.denoiser_part = "backbone"
    if preset := checkpoint.offline_preset(PRESETS, files):
        config, defaults = Config.read(preset[0], options.hf_overrides), preset[1]
    else:
        config = Config.read(checkpoint.json("config.json"), options.hf_overrides)
        defaults = GenerationConfig.read(checkpoint.json("generation_config.json"))
    undistilled = INSTRUCT if defaults.instruct else BASE
    variant = DISTIL if config.cfg_distilled else undistilled
    for file in files:
        if (made_from := variant_of(file)) not in (None, variant):
            raise CheckpointError(
                f"{file.name} was made from {made_from}, but {checkpoint.name} is another model; name that one."
            )
    return checkpoint, functools.partial(
        HunyuanImage3, config, defaults, Tokenizer.read(checkpoint), _read_system_prompts(checkpoint)
    )


def from_preset(checkpoint: Checkpoint, options: Options) -> Callable[[BuildConfig], HunyuanImage3]:
    """Return a function that builds a model of the published dimensions and defaults, without any of its files."""
    values, defaults = PRESETS[checkpoint.name]
    config = Config.read(values, options.hf_overrides)
    tokenizer = stand_in_tokenizer(config, defaults)
    return functools.partial(HunyuanImage3, config, defaults, tokenizer, stand_in_system_prompts())


def _read_system_prompts(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the prompts by the value of `use_system_prompt`. A checkpoint without their file has none.

    The file is Python source, which is parsed and never run. Offline, it is looked for in the tokenizer's folder.
    """
    if checkpoint.is_offline and checkpoint.tokenizer is not None:
        checkpoint = Checkpoint(checkpoint.tokenizer if checkpoint.tokenizer.is_dir() else checkpoint.tokenizer.parent)
    if not checkpoint.fetch(_PROMPTS_FILE).exists():
        return {}
    try:
        module = ast.parse(checkpoint.text(_PROMPTS_FILE))
    except (SyntaxError, ValueError) as error:
        raise CheckpointError(f"{checkpoint.folder / _PROMPTS_FILE} is damaged ({error}); download it again.") from None
    prompts = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))) if name in _MODE_BY_VARIABLE:
                prompts[_MODE_BY_VARIABLE[name]] = text
    return prompts
