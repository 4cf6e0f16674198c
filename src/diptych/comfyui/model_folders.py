"""Lists the files and the folders among ComfyUI's models, which include those of its extra_model_paths.yaml.

ComfyUI's own lists would lack GGUF files and folders, and offer pickles, which are never loaded.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import folder_paths

from diptych.errors import CheckpointError
from diptych.family import families
from diptych.loader.checkpoint import BUILT_IN, INDEX
from diptych.loader.weight_file import SUFFIXES

NONE = "none"

# For each input that chooses a file, the kinds of model folder that it offers.
_KINDS = {
    "diffusion_model": ("diffusion_models", "checkpoints"),
    "text_encoder": ("text_encoders",),
    "vae": ("vae",),
    "clip_vision": ("clip_vision",),
    "extra_part": ("diffusion_models", "text_encoders"),
    "lora_name": ("loras",),
    "control_net_name": ("model_patches", "controlnet"),
}


def files(input_name: str) -> dict[str, Path]:
    """Return the weight files that an input offers, by their names in its menu."""
    found: dict[str, Path] = {}
    for root, folder, names in _walk(*_KINDS[input_name]):
        for name in names:
            if name.lower().endswith(SUFFIXES):
                found.setdefault(str((folder / name).relative_to(root)), folder / name)
    return dict(sorted(found.items()))


def folders_of(input_name: str) -> str:
    """Return the folders whose files an input offers, for messages."""
    return " or ".join(f"models/{kind}" for kind in _KINDS[input_name])


def find_file(input_name: str, name: str) -> str:
    """Return the path of the file that was chosen in an input's menu."""
    path = files(input_name).get(name.replace("\\", os.sep).replace("/", os.sep))  # a workflow may be from Windows
    if path is None:
        folders = folders_of(input_name)
        if name == NONE:
            raise CheckpointError(f"No {input_name} is chosen. Choose a file in {folders}, or remove the node.")
        raise CheckpointError(f"{name} is not in ComfyUI's {folders}. Put it there, or choose another {input_name}.")
    return str(path)


def models() -> dict[str, Path]:
    """Return the whole models in models/diffusers. A pipeline's components are not among them."""
    found = _folders_with({INDEX, "config.json"}, "diffusers")
    return {name: folder for name, folder in found.items() if not (folder.parent / INDEX).exists()}


def find_model(name: str) -> str:
    """Return the model that was chosen in the loader's menu. A folder that is gone must not pass for a hub id."""
    if name == BUILT_IN or any(name in family.presets for family in families().values()):
        return name
    if (folder := models().get(name)) is None:
        raise CheckpointError(f"{name} is not in ComfyUI's models folder. Choose another model, or write a hub_id.")
    return str(folder)


def tokenizers() -> dict[str, Path]:
    """Return the folders in models/text_encoders and models/diffusers that hold a tokenizer."""
    return _folders_with({"tokenizer.json", "vocab.json"}, "text_encoders", "diffusers")


def bundled_tokenizer(model: str) -> Path | None:
    """Return the tokenizer that ComfyUI itself uses for a published model, if it has one."""
    encoders = [family.tensor_names.comfy_text_encoder for family in families().values() if model in family.presets]
    folder = Path(folder_paths.__file__).parent / "comfy" / "text_encoders" / "qwen25_tokenizer"
    return folder if any((name or "").startswith("qwen") for name in encoders) and folder.is_dir() else None


def _folders_with(signs: set[str], *kinds: str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for root, folder, names in _walk(*kinds):
        if signs.intersection(names):
            found.setdefault(folder.relative_to(root.parent).as_posix(), folder)
    return dict(sorted(found.items()))


def _walk(*kinds: str) -> Iterator[tuple[Path, Path, list[str]]]:
    """Yield each model folder of these kinds, with each folder within it and the names of that folder's files."""
    for kind in kinds:
        if kind in folder_paths.folder_names_and_paths:  # older releases lack some
            for root in folder_paths.get_folder_paths(kind):
                for folder, subfolders, names in os.walk(root, followlinks=True):
                    subfolders[:] = [name for name in subfolders if not name.startswith(".")]
                    yield Path(root), Path(folder), names
