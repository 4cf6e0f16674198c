"""HunyuanImage-3.0 in ComfyUI's single files: the main one with stacked experts, the VAE, vision tower and head."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator

import torch

from diptych.loader.stored import StoredWeight
from diptych.loader.weight_file import Parts, WeightFile
from diptych.models.hunyuan_image3 import BASE, DISTIL, INSTRUCT

_PART_PREFIXES = {
    "head": ("lm_head.", "model.ln_f."),
    "vision tower": ("vision_model.",),
    "vision aligner": ("vision_aligner.",),
    "VAE": ("vae.",),
}
PARTS = ("backbone", *_PART_PREFIXES)

_STACK = re.compile(r"(?P<mlp>.+\.mlp)\.experts_(?P<layer>gate_up_proj|down_proj)\.(?:(?P<expert>\d+)\.)?weight")
_PUBLISHED_LAYERS = {"gate_up_proj": "gate_and_up_proj", "down_proj": "down_proj"}

# Base and Instruct have the same names and shapes. The SHA-256 of this tensor's bytes tells the published models apart.
_FINGERPRINT = "model.layers.0.input_layernorm.weight"
_FINGERPRINTS = {"38576cd111049364": BASE, "47a6bac6de8a5785": INSTRUCT, "ddba8fb657790c51": DISTIL}


def part_of(name: str) -> str:
    """Return the part that a published tensor belongs to."""
    return next((part for part, prefixes in _PART_PREFIXES.items() if name.startswith(prefixes)), "backbone")


def model_for(file: WeightFile) -> str | None:
    """Return the published model to use a file with, or None if it is not one of HunyuanImage-3.0's."""
    names = {weight.name for weight in _published(file)}
    is_3d = any(weight.name.endswith("decoder.conv_in.weight") and len(weight.shape) == 5 for weight in file.weights)
    is_vae = is_3d and any(name.endswith("decoder.norm_out.weight") for name in names)  # Wan's has a gamma instead
    is_vision = "vision_model.embeddings.patch_embedding.weight" in names and "vision aligner" in map(part_of, names)
    if not (is_vae or is_vision or "model.ln_f.weight" in names or "model.layers.0.mlp.gate.wg.weight" in names):
        return None
    name = file.path.name.lower()
    return variant_of(file) or (DISTIL if "distil" in name else BASE if "base" in name else INSTRUCT)


def variant_of(file: WeightFile) -> str | None:
    """Return the published model that a main file was made from, if its content tells."""
    if any(weight.name.startswith("guidance_emb.") for weight in file.weights):
        return DISTIL
    stored = next((weight.tensors["values"] for weight in file.weights if weight.name == _FINGERPRINT), None)
    data = stored.read().view(torch.uint8).numpy().tobytes() if stored else b""
    return _FINGERPRINTS.get(hashlib.sha256(data).hexdigest()[:16])


def read_parts(file: WeightFile) -> Parts:
    """Return a file's weights by part, under the published names."""
    parts: Parts = defaultdict(list)
    for weight in _published(file):
        parts[part_of(weight.name)].append(weight)
    return dict(parts)


def _published(file: WeightFile) -> Iterator[StoredWeight]:
    for weight in file.weights:
        name = re.sub(r"^(model\.)?diffusion_model\.", "", weight.name)
        if name.startswith(("encoder.", "decoder.")):
            yield weight.renamed(f"vae.{name}")
        elif (stack := _STACK.fullmatch(name)) is None:
            yield weight.renamed(name)
        else:
            if stack["expert"] is not None or len(weight.shape) != 3:  # a quantized stack was split when it was read
                experts = {stack["expert"]: weight}
            else:
                values = weight.tensors["values"]
                experts = {str(n): StoredWeight.plain(values.select(n)) for n in range(weight.shape[0])}
            for expert, own in experts.items():
                yield own.renamed(f"{stack['mlp']}.experts.{expert}.{_PUBLISHED_LAYERS[stack['layer']]}.weight")
