"""Finds a model's files and its family."""

import contextlib
import os
import re
import shlex
from dataclasses import replace

from diptych.config.options import Options
from diptych.errors import CheckpointError, InputError
from diptych.family import Build, Family, families
from diptych.layers.build_config import BuildConfig
from diptych.loader.checkpoint import BUILT_IN, INDEX, Checkpoint
from diptych.loader.lora_updates import is_adapter_key, is_controlnet_key
from diptych.loader.tokenizer_files import find_tokenizer
from diptych.loader.weight_file import SUFFIXES, WeightFile
from diptych.loader.weights import ADVICE_ON_SHARDS
from diptych.quant import QuantMethod, UnquantizedMethod
from diptych.quant.config import match_layers
from diptych.runtime.model import Model, build_on_meta


def open_family(
    name: str | os.PathLike[str] | None, options: Options, headers_only: bool = False
) -> tuple[Checkpoint, Build]:
    """Find a model's files and read its configuration. Return the files, and a function that builds the model."""
    if name is not None and os.fspath(name).lower().endswith(SUFFIXES) and not os.path.isdir(name):
        raise _model_is_a_file(os.fspath(name))
    if (options.weights or options.tokenizer) and options.load_format == "dummy":
        option = "weights" if options.weights else "tokenizer"
        raise InputError(f"{option} names files, but load_format='dummy' reads none; leave one of them out.")
    checkpoint = Checkpoint(BUILT_IN if name is None else name, options.revision, headers_only)
    is_preset = checkpoint.name in _presets() and not checkpoint.is_local
    may_need_no_hub = is_preset and (options.weights or options.load_format == "dummy")
    family = _presets()[checkpoint.name] if may_need_no_hub else _family_of(checkpoint)
    checkpoint.tensor_names = family.tensor_names
    checkpoint.tokenizer = find_tokenizer(options.tokenizer) if options.tokenizer else None
    if is_preset and options.load_format == "dummy":
        build = family.from_preset(checkpoint, options)
    else:
        files = [WeightFile(file, family.tensor_names) for file in options.weights]
        for file in files:
            _refuse_add_ons(file)
            if family.model_for(file) is None or name is None:
                raise _file_is_for_another_model(file, checkpoint.name)
        checkpoint, build = family.from_checkpoint(checkpoint, options, files)
    return checkpoint, _with_layer_choices(build, checkpoint, options)


def _presets() -> dict[str, Family]:
    return {preset: family for family in families().values() for preset in family.presets}


def _family_of(checkpoint: Checkpoint) -> Family:
    is_pipeline = (checkpoint.folder / INDEX).exists()
    config = checkpoint.json(INDEX if is_pipeline else "config.json")
    for family in families().values():
        if family.recognizes(config):
            return family
    if (checkpoint.folder.parent / INDEX).exists():
        raise CheckpointError(f"{checkpoint.name} is one component of a diffusers pipeline; name the folder above it.")
    model_type = config.get("_class_name" if is_pipeline else "model_type")
    raise CheckpointError(f"{checkpoint.name} is of type {model_type!r}. These models work: {', '.join(_presets())}.")


def _with_layer_choices(build: Build, checkpoint: Checkpoint, options: Options) -> Build:
    """Return `build` with the methods of the layers that the files hold quantized, and that `ignored_layers` names."""
    declared = None if options.load_format == "dummy" else checkpoint.declared_quantization()
    stored: dict[str, QuantMethod] = {}
    if options.weights or (declared and not declared.follows_from(options.quantization)):
        stored = {weight.name.removesuffix(".weight"): weight.method for weight in checkpoint.weights()}
    by_name: dict[str, QuantMethod] = {}
    if patterns := (*options.ignored_layers, *(declared.ignored_layers if declared else ())):
        layers = [name.removesuffix(".weight") for name in build_on_meta(build).weight_loaders()]
        by_name = dict.fromkeys(match_layers(patterns, layers, checkpoint.tensor_names), UnquantizedMethod())

    def build_with_choices(config: BuildConfig) -> Model:
        quant = replace(config.quant, stored=stored, by_name={**by_name, **config.quant.by_name})
        return build(replace(config, quant=quant))

    return build_with_choices


def _model_for(file: WeightFile) -> str | None:
    """Return the published model that a file is for. A file that one family refuses may be another's."""
    for family in families().values():
        with contextlib.suppress(CheckpointError):
            if model := family.model_for(file):
                return model
    return None


def _refuse_add_ons(file: WeightFile) -> None:
    """Raise if a file that was named as weights adds to a model, instead of replacing a part of it."""
    names = [weight.name for weight in file.weights]
    if any(map(is_controlnet_key, names)):
        raise CheckpointError(f"{file.name} is a ControlNet; pass it as controlnet (--controlnet), not as weights.")
    if any(map(is_adapter_key, names)):
        raise CheckpointError(f"{file.name} is a LoRA or a similar adapter; pass it as lora (--lora), not as weights.")


def _model_is_a_file(name: str) -> CheckpointError:
    """Return the error for a weights file in the model's place. A file on the hub is not fetched just for this."""
    model = "<the published model>"
    if os.path.isfile(os.path.expanduser(name)):
        _refuse_add_ons(file := WeightFile(name))
        model = _model_for(file) or model
    return CheckpointError(
        f"{name} holds only weights. A model must also give the config and the tokenizer, as in: "
        f"diptych generate --model {model} --weights {shlex.quote(name)} PROMPT"
    )


def _file_is_for_another_model(file: WeightFile, name: str) -> CheckpointError:
    if model := _model_for(file):
        return CheckpointError(f"{file.name} is for another model than {name}; use --model {model}.")
    names = [weight.name for weight in file.weights]
    has_only_blocks = names and all(re.search(r"\.\d+\.\w+\.", name) for name in names)
    if has_only_blocks or re.search(r"-\d+-of-\d+\.", file.path.name):
        return CheckpointError(f"{file.name} is one shard of a network, not all of it. {ADVICE_ON_SHARDS}")
    return CheckpointError(
        f"{file.name} is for another model: its tensors ({', '.join(names[:3])}) are those of no known part. "
        f"Give a safetensors or GGUF file with the denoiser, the text encoder or the VAE of {name}."
    )
