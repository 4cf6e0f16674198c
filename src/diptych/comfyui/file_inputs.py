"""Refuses a file that was chosen in the wrong input. The engine goes by a file's content, and would just use it."""

import contextlib
import os

from diptych.comfyui import model_folders
from diptych.errors import CheckpointError
from diptych.family import families
from diptych.loader.lora_updates import is_adapter_key, is_controlnet_key
from diptych.loader.weight_file import WeightFile

# The input for each kind of content. A file with several belongs to the first of them.
_INPUTS = {
    "lora": ("a LoRA", "lora_name"),
    "controlnet": ("a ControlNet", "control_net_name"),
    "transformer": ("a diffusion model", "diffusion_model"),
    "backbone": ("a diffusion model", "diffusion_model"),
    "text_encoder": ("a text encoder", "text_encoder"),
    "vae": ("a VAE", "vae"),
    "vision tower": ("a vision tower", "clip_vision"),
    "head": ("a language model's head", "extra_part"),
}
_NODES = {"lora_name": "a LoRA node", "control_net_name": "a ControlNet node"}


def chosen_file(input_name: str, name: str) -> str:
    """Return the path of the file that was chosen in an input's menu, unless it belongs in another input."""
    path = model_folders.find_file(input_name, name)
    contents = _contents_of(path)
    known = [found for content, found in _INPUTS.items() if content in contents]
    if not known or (right_input := known[0][1]) == input_name:
        return path
    action = "Choose it"
    if os.path.realpath(path) not in map(os.path.realpath, model_folders.files(right_input).values()):
        action = f"Move it to {model_folders.folders_of(right_input)}, and choose it"
    raise CheckpointError(
        f"{name} is chosen as {input_name}, but it holds {' and '.join(what for what, _ in known)}. "
        f"{action} as {right_input} in {_NODES.get(right_input, 'the loader')}."
    )


def _contents_of(path: str) -> set[str]:
    """Return what a file holds. That is empty for a damaged or an unknown file, which the engine explains."""
    try:
        file = WeightFile(path)
    except CheckpointError:
        return set()
    names = [weight.name for weight in file.weights]
    if any(map(is_adapter_key, names)):
        return {"lora"}
    if any(map(is_controlnet_key, names)):
        return {"controlnet"}
    for family in families().values():
        with contextlib.suppress(CheckpointError):  # a file that one family refuses may be another's
            if family.model_for(file):
                return {part.lower() for part in family.parts_in(file)}
    return set()
