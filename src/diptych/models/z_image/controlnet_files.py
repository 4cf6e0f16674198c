"""Finds a ControlNet's weights: diffusers' folder, or the publisher's single file, whose version its tensors tell."""

import os
import re
from collections.abc import Sequence
from typing import Any

from diptych.errors import CheckpointError
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.lora_updates import read_floats
from diptych.loader.stored import StoredWeight
from diptych.loader.weight_file import WeightFile
from diptych.models.z_image.config import DiTConfig
from diptych.models.z_image.controlnet import ControlNetConfig

_EMBEDDER = "control_all_x_embedder.2-1.weight"
_REFINER_INPUT = "control_noise_refiner.0.before_proj.weight"
_VERSION_1 = {"control_layers_places": [0, 5, 10, 15, 20, 25], "control_in_dim": 16}
_VERSION_2 = {
    "control_layers_places": [*range(0, 30, 2)],
    "control_refiner_layers_places": [0, 1],
    "control_in_dim": 33,
}

PRESETS: dict[str, dict[str, Any]] = {
    "alibaba-pai/Z-Image-Turbo-Fun-Controlnet-Union": _VERSION_1,
    "alibaba-pai/Z-Image-Turbo-Fun-Controlnet-Union-2.0": _VERSION_2 | {"add_control_noise_refiner": "control_layers"},
    "alibaba-pai/Z-Image-Turbo-Fun-Controlnet-Union-2.1": _VERSION_2
    | {"add_control_noise_refiner": "control_noise_refiner"},
}


def read_controlnet(name: str, dit: DiTConfig) -> tuple[ControlNetConfig, list[StoredWeight]]:
    """Return a ControlNet's config, and its weights under the prefix `controlnet.`."""
    if name in PRESETS and not os.path.exists(name):  # the publisher's repositories hold only single files
        name = f"{name}/{name.partition('/')[2]}.safetensors"
    if os.path.isdir(os.path.expanduser(name)) or re.fullmatch(r"[^/]+/[^/]+(?<!\.safetensors)", name):
        folder = Checkpoint(name)
        if (values := folder.json("config.json")).get("_class_name") != "ZImageControlNetModel":
            raise _not_a_controlnet(name)
        config, weights = (
            ControlNetConfig.read(values),
            WeightFile(f"{name}/diffusion_pytorch_model.safetensors").weights,
        )
    else:
        weights = WeightFile(name).weights
        config = _config_of(name, weights, dit)
    # Version 2.0's file has a refiner that was never trained, and diffusers may save the DiT's shared modules too.
    used = "control_(all|layers)" if config.add_control_noise_refiner == "control_layers" else "control_"
    return config, [weight.renamed(f"controlnet.{weight.name}") for weight in weights if re.match(used, weight.name)]


def _config_of(name: str, weights: Sequence[StoredWeight], dit: DiTConfig) -> ControlNetConfig:
    """Return the config of a single file. Its blocks are spread evenly over the DiT's."""
    by_name = {weight.name: weight for weight in weights}
    count = sum(bool(re.fullmatch(r"control_layers\.\d+\.after_proj\.weight", key)) for key in by_name)
    if _EMBEDDER not in by_name or not 0 < count <= dit.n_layers:
        raise _not_a_controlnet(name)
    channels, refiner = by_name[_EMBEDDER].shape[-1] // 4, None
    if channels > dit.in_channels:  # version 2, in which a trained refiner marks 2.1
        trained = _REFINER_INPUT in by_name and read_floats(by_name[_REFINER_INPUT]).any()
        refiner = "control_noise_refiner" if trained else "control_layers"
    return ControlNetConfig.read(
        {
            "control_layers_places": [number * (dit.n_layers // count) for number in range(count)],
            "control_refiner_layers_places": [*range(dit.n_refiner_layers)],
            "control_in_dim": channels,
            "n_refiner_layers": dit.n_refiner_layers,
            "add_control_noise_refiner": refiner,
        }
    )


def _not_a_controlnet(name: str) -> CheckpointError:
    return CheckpointError(f"{name} is not a ControlNet for this Z-Image model. These work: {', '.join(PRESETS)}.")
