"""Reads the configs and the tokenizer of a checkpoint or a preset, and returns the builder of its model."""

import functools
from collections.abc import Callable, Sequence

from diptych.config.options import Options
from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import INDEX, Checkpoint, DiffusersCheckpoint
from diptych.loader.weight_file import WeightFile
from diptych.models.common.qwen3_files import VISION_TOWER, canonical_name, with_rope_of_files
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.qwen_image21.config import PRESETS, Config
from diptych.models.qwen_image21.model import QwenImage
from diptych.models.qwen_image21.prompt import SPECIAL_TOKENS
from diptych.models.qwen_image21.single_files import read_parts, warn_of_other_variant


def from_checkpoint(
    checkpoint: Checkpoint, options: Options, files: Sequence[WeightFile]
) -> tuple[Checkpoint, Callable[[BuildConfig], QwenImage]]:
    """Read the configs and the tokenizer. Return the pipeline's files, and a function that builds the model."""
    pipeline = DiffusersCheckpoint(checkpoint, ("text_encoder", "transformer", "vae"), canonical_name, VISION_TOWER)
    pipeline.replace_parts(files, read_parts)
    if (values := pipeline.offline_preset(PRESETS, files)) is None:
        values = {**pipeline.configs(), "sample_sigmas": pipeline.json(INDEX).get("sample_sigmas")}
    config = Config.read(values, options.hf_overrides)
    warn_of_other_variant(files, is_turbo=config.sample_sigmas is not None)
    text_config = with_rope_of_files(config.text_encoder.text_config, files)
    text_encoder = config.text_encoder.model_copy(update={"text_config": text_config})
    config = config.model_copy(update={"text_encoder": text_encoder})
    return pipeline, functools.partial(QwenImage, config, Tokenizer.read(pipeline, "processor/"))


def from_preset(checkpoint: Checkpoint, options: Options) -> Callable[[BuildConfig], QwenImage]:
    """Return a function that builds a model of the published dimensions, without any of its files."""
    config = Config.read(PRESETS[checkpoint.name], options.hf_overrides)
    return functools.partial(QwenImage, config, Tokenizer.byte_level(SPECIAL_TOKENS))
