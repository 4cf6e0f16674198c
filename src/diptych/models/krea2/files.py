"""Reads the configs and the tokenizer of a checkpoint or a preset, and returns the builder of its model."""

import functools
from collections.abc import Callable, Sequence

from diptych.config.options import Options
from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import INDEX, Checkpoint, DiffusersCheckpoint
from diptych.loader.weight_file import WeightFile
from diptych.models.common.qwen3_files import canonical_name_without_vision, with_rope_of_files
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.krea2.config import PRESETS, Config
from diptych.models.krea2.model import Krea2
from diptych.models.krea2.single_files import read_parts
from diptych.models.krea2.template import stand_in_tokenizer


def from_checkpoint(
    checkpoint: Checkpoint, options: Options, files: Sequence[WeightFile]
) -> tuple[Checkpoint, Callable[[BuildConfig], Krea2]]:
    """Read the configs and the tokenizer. Return the pipeline's files, and a function that builds the model."""
    pipeline = DiffusersCheckpoint(checkpoint, ("text_encoder", "transformer", "vae"), canonical_name_without_vision)
    pipeline.replace_parts(files, read_parts)
    values = pipeline.offline_preset(PRESETS, files) or {**pipeline.json(INDEX), **pipeline.configs()}
    config = Config.read(values, options.hf_overrides)
    text_config = with_rope_of_files(config.text_encoder.text_config, files)
    text_encoder = config.text_encoder.model_copy(update={"text_config": text_config})
    config = config.model_copy(update={"text_encoder": text_encoder})
    return pipeline, functools.partial(Krea2, config, Tokenizer.read(pipeline, "tokenizer/"))


def from_preset(checkpoint: Checkpoint, options: Options) -> Callable[[BuildConfig], Krea2]:
    """Return a function that builds a model of the published dimensions, without any of its files."""
    config = Config.read(PRESETS[checkpoint.name], options.hf_overrides)
    return functools.partial(Krea2, config, Tokenizer(stand_in_tokenizer(), clean_up=False))
