"""Random LoRAs, and checkpoints with them merged in."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from diptych.config.options import Options
from diptych.models.registry import open_family
from diptych.runtime.model import build_on_meta


def _weight_loaders(model, options):
    return build_on_meta(open_family(model, Options(**options))[1]).weight_loaders()


def for_every_layer(model, only="", **options):
    """Return random matrices A and B for each layer that takes a LoRA, by its checkpoint name without `.weight`."""
    generator, found = torch.Generator().manual_seed(0), {}
    for name, (shape, load, _, shard_lora, *_) in _weight_loaders(model, options).items():
        if shard_lora and load and only in name and len(shape) == 2:
            down, up = (torch.randn(size, generator=generator) for size in ((2, shape[1]), (shape[0], 2)))
            found[name.removesuffix(".weight")] = down * shape[1] ** -0.5, up * 0.05
    return found


def for_every_vector(model, **options):
    """Return a random update for each bias and each norm's weight that takes one, by its checkpoint name."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: 0.05 * torch.randn(loader.shape, generator=generator)
        for name, loader in _weight_loaders(model, options).items()
        if loader.shard_lora and loader.load and len(loader.shape) == 1
    }


def save(pairs, folder, key="base_model.model.{}.lora_{}.weight".format, more=None, metadata=None):
    """Save pairs of matrices as a LoRA file, and return its path."""
    tensors = {key(name, half): matrix for name, pair in pairs.items() for half, matrix in zip("AB", pair, strict=True)}
    tensors = {name: tensor.clone() for name, tensor in (tensors | (more or {})).items()}
    save_file(tensors, path := folder / "adapter_model.safetensors", metadata)
    return path


def merged(model, pairs, scale, folder, vectors=None):
    """Copy a model to `folder` with a LoRA merged into it in float32, and return the folder."""
    unmerged = {f"{name}.weight": up @ down for name, (down, up) in pairs.items()} | (vectors or {})
    for path in shutil.copytree(model, folder).rglob("*.safetensors"):
        prefix, tensors = "" if path.parent == folder else f"{path.parent.name}.", load_file(path)
        for name, weight in tensors.items():
            update = unmerged.pop(prefix + name, None)
            tensors[name] = weight.clone() if update is None else weight.float() + scale * update
        save_file(tensors, path)
    assert not unmerged
    return folder
