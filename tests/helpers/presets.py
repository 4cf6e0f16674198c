"""Makes a tiny checkpoint stand for a published model that is given as single files."""

import importlib
import json
import re

from diptych.models.hunyuan_image3.config import GenerationConfig
from weight_files import load_folder, save

PRESET_IDS = {
    "z_image": "Tongyi-MAI/Z-Image-Turbo",
    "qwen_image21": "Qwen/Qwen-Image-2.1",
    "krea2": "krea/Krea-2-Turbo",
    "tiny-instruct": "tencent/HunyuanImage-3.0-Instruct",
}
_PARTS = ("transformer", "text_encoder", "vae")


def use_tiny_preset(name, folder, monkeypatch):
    """Give the preset of the family `name` the configs in a tiny checkpoint's folder."""

    def read(file):
        return json.loads((folder / file).read_text())

    if name.startswith("tiny"):
        package, preset = "hunyuan_image3", (read("config.json"), GenerationConfig.read(read("generation_config.json")))
    else:
        package, preset = name, read("model_index.json") | {part: read(f"{part}/config.json") for part in _PARTS}
        preset["scheduler"] = read("scheduler/scheduler_config.json")
    monkeypatch.setitem(importlib.import_module(f"diptych.models.{package}.files").PRESETS, PRESET_IDS[name], preset)


def single_files(folder, target):
    """Write a checkpoint's weights as single files into `target`, and return their paths by part."""
    if (folder / "model_index.json").exists():
        parts = {part: load_folder(folder / part) for part in _PARTS}
    else:
        tensors, parts = load_folder(folder), {}
        for part, pattern in {"vae": r"vae\.", "head": r"lm_head|model\.ln_f", "main": ""}.items():
            parts[part] = {name: tensors.pop(name) for name in list(tensors) if re.match(pattern, name)}
    return {part: save(tensors, target / f"{part}.safetensors") for part, tensors in parts.items()}
