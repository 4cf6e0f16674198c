"""Everything that the user gave, as layers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diptych.config.dialects import lightx2v, vllm_omni
from diptych.config.documents import ConfigSection, error_at, read_document
from diptych.config.layer import DEPLOY_CONFIG, OF_THE_CALL, OPTION, OVERRIDE, STAGE_CONFIGS, ConfigLayer, ConfigSources
from diptych.config.notes import Notes
from diptych.config.options import Options, Phase
from diptych.errors import InputError

_FOR_A_STAGE = re.compile(r"stage_(\d+|ar|denoise)_(\w+)")


def gather(given: Mapping[str, Any], writes: bool, notes: Notes) -> ConfigSources:
    """The layers of the file, the options and the overrides, the weakest first."""
    call = Options.model_validate({name: given.get(name) for name in OF_THE_CALL})
    keywords = [found for name in given if (found := _FOR_A_STAGE.fullmatch(name))]
    options = ConfigLayer(None, OPTION, notes).read(
        ConfigSection(given, "option"), [*OF_THE_CALL, *(key[0] for key in keywords)]
    )
    if call.stage_configs_path and call.deploy_config:
        raise InputError("Give either stage_configs_path, whose file beats other options, or deploy_config; not both.")
    file = ConfigSources([], {"0": "ar", "1": "denoise"} if writes else {"0": None})
    if path := call.stage_configs_path or call.deploy_config:
        platform = "cpu" if str(given.get("device")) == "cpu" else "cuda"
        file = _read_file(path, STAGE_CONFIGS if call.stage_configs_path else DEPLOY_CONFIG, platform, notes)

    layers = [*file.layers, options]
    for stage, values in call.default_sampling_params.items():
        layers.append(layer := ConfigLayer(_phase(stage, file, "default_sampling_params"), OPTION, notes))
        layer.read_sampling(ConfigSection(values, "option"))
    overrides = [(stage, values, "stage_overrides") for stage, values in call.stage_overrides.items()]
    overrides += [(key[1], {key[2]: given[key[0]]}, key[0]) for key in keywords if given[key[0]] is not None]
    by_phase: dict[Phase | None, ConfigLayer] = {}
    for stage, values, name in overrides:
        phase = _phase(stage, file, name)
        by_phase.setdefault(phase, ConfigLayer(phase, OVERRIDE, notes)).read(ConfigSection(values, "stage_overrides"))
    layers += by_phase.values()
    return ConfigSources(sorted(layers, key=lambda layer: (layer.strength, layer.phase is not None)), file.stages)


def _read_file(path: Path, strength: float, platform: str, notes: Notes) -> ConfigSources:
    document = read_document(path)
    if not document.keys() & {*vllm_omni.TOP_KEYS} and (
        path.suffix.lower() == ".json" or lightx2v.recognises(document)
    ):
        return lightx2v.read(document, strength, notes)
    return vllm_omni.read(document, path.expanduser(), strength, platform, notes)


def _phase(stage: int | str, file: ConfigSources, name: str) -> Phase | None:
    stages = dict(file.stages)
    for phase in file.stages.values():
        stages |= {"ar": "ar", "denoise": None} if phase is None else {phase: phase}
    if str(stage) not in stages:
        raise error_at("option", f"{name} names the stage {stage!r}, but the stages are {', '.join(stages)}.")
    return stages[str(stage)]
