"""Reads the configs and the tokenizer of a checkpoint or a preset, and returns the builder of its model."""

import functools
from collections.abc import Callable, Sequence

from diptych.config.options import Options
from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import Checkpoint, DiffusersCheckpoint
from diptych.loader.weight_file import WeightFile
from diptych.models.common.qwen3_files import canonical_name, with_rope_of_files
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.z_image import controlnet_files
from diptych.models.z_image.config import PRESETS, Config
from diptych.models.z_image.controlnet import ControlNetConfig
from diptych.models.z_image.model import SPECIAL_TOKENS, ZImage
from diptych.models.z_image.single_files import read_parts


def from_checkpoint(
    checkpoint: Checkpoint, options: Options, files: Sequence[WeightFile]
) -> tuple[Checkpoint, Callable[[BuildConfig], ZImage]]:
    """Read the configs and the tokenizer. Return the pipeline's files, and a function that builds the model."""
    pipeline = DiffusersCheckpoint(checkpoint, ("text_encoder", "transformer", "vae"), canonical_name)
    pipeline.replace_parts(files, read_parts)
    config = Config.read(pipeline.offline_preset(PRESETS, files) or pipeline.configs(), options.hf_overrides)
    config = config.model_copy(update={"text_encoder": with_rope_of_files(config.text_encoder, files)})
    controlnet = _read_controlnet(pipeline, config, options)
    return pipeline, functools.partial(ZImage, config, Tokenizer.read(pipeline, "tokenizer/"), controlnet=controlnet)


def from_preset(checkpoint: Checkpoint, options: Options) -> Callable[[BuildConfig], ZImage]:
    """Return a function that builds a model of the published dimensions, without any of its files."""
    config = Config.read(PRESETS[checkpoint.name], options.hf_overrides)
    controlnet = _read_controlnet(checkpoint, config, options)
    return functools.partial(ZImage, config, Tokenizer.byte_level(SPECIAL_TOKENS), controlnet=controlnet)


def _read_controlnet(checkpoint: Checkpoint, config: Config, options: Options) -> ControlNetConfig | None:
    """Return the config of the ControlNet that the options name. Its weights become a further part of `checkpoint`."""
    if not (name := options.controlnet):
        return None
    controlnet_files.check_repository(name, config)
    if options.load_format == "dummy" and name in controlnet_files.PRESETS:
        return ControlNetConfig.read(controlnet_files.PRESETS[name])
    controlnet, weights = controlnet_files.read_controlnet(name, config.transformer)
    checkpoint.replaced = checkpoint.replaced | {"controlnet": weights}
    return controlnet
