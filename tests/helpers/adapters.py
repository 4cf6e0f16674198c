"""Random LoRAs, and checkpoints with them merged in."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from diptych.config.options import Options
from diptych.models import open_family
from diptych.runtime.model import build_on_meta


def for_every_layer(model, only=""):
    """By the checkpoint's name without `.weight`: A and B."""
    generator, found = torch.Generator().manual_seed(0), {}
    for name, (shape, write, _, adapt, _) in build_on_meta(open_family(model, Options())[1]).weight_loaders().items():
        if adapt and write and only in name:
            down, up = (torch.randn(size, generator=generator) for size in ((2, shape[1]), (shape[0], 2)))
            found[name.removesuffix(".weight")] = down * shape[1] ** -0.5, up * 0.05
    return found


def save(pairs, folder, key="base_model.model.{}.lora_{}.weight".format, more=None, metadata=None):
    tensors = {key(name, half): matrix for name, pair in pairs.items() for half, matrix in zip("AB", pair, strict=True)}
    tensors = {name: tensor.clone() for name, tensor in (tensors | (more or {})).items()}
    save_file(tensors, path := folder / "adapter_model.safetensors", metadata)
    return path


def merged(model, pairs, scale, folder):
    """A copy of the model, in float32."""
    left = dict(pairs)
    for path in shutil.copytree(model, folder).rglob("*.safetensors"):
        part, tensors = "" if path.parent == folder else f"{path.parent.name}.", load_file(path)
        for name, weight in tensors.items():
            pair = left.pop(part + name.removesuffix(".weight"), None)
            tensors[name] = weight.clone() if pair is None else weight.float() + scale * pair[1] @ pair[0]
        save_file(tensors, path)
    assert not left
    return folder
