"""Finds the weights in a file or a folder that is to update a loaded model. It may hold any part of the model."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from diptych.errors import CheckpointError
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.stored import StoredWeight
from diptych.loader.weight_file import WeightFile

_STEMS = ("diffusion_pytorch_model", "model")


def find_updates(checkpoint: Checkpoint, path: Path, known: Collection[str]) -> list[StoredWeight]:
    """Return the weights at `path`, under the names of `checkpoint`, whose tensors are `known`. Read only headers."""
    components = sorted({name.partition(".")[0] for name in known})

    def with_component(weights: list[StoredWeight]) -> list[StoredWeight]:
        """Put the component's name before names that lack it. It is the component in which most of them exist."""
        prefixes = ["", *(f"{component}." for component in components)]
        choices = [_renamed(checkpoint, weights, prefix) for prefix in prefixes]
        counts = [sum(weight.name in known for weight in choice) for choice in choices]
        best = [number for number, count in enumerate(counts) if count == max(counts)]
        if len(best) > 1 and best[0] > 0:
            either = " or ".join(prefixes[number] for number in best)
            raise CheckpointError(f"The names in {path} fit several components; begin them with {either}")
        return choices[best[0]]

    found: list[StoredWeight] = []
    if path.is_dir():
        if stem := _stem_in(path):
            found = with_component(Checkpoint(path).weights_in("", stem))
        else:
            for component in components:
                found += _renamed(checkpoint, _in_component(path / component), f"{component}.")
        if not found:
            raise CheckpointError(
                f"{path} holds no weights. Name a model's or a component's folder, with model.safetensors or "
                "diffusion_pytorch_model.safetensors or their shards, or name one file."
            )
    else:
        file = WeightFile(path, checkpoint.tensor_names)
        found = with_component(file.weights)
        if any(weight.name not in known for weight in found):
            found = _under_other_names(checkpoint, file, known) or found
    return [replace(weight, may_be_zero=checkpoint.tensor_names.may_be_zero(weight.name)) for weight in found]


def _stem_in(folder: Path) -> str | None:
    """Return how the names of a folder's weight files begin, if it has any."""
    for stem in _STEMS:
        if (folder / f"{stem}.safetensors").exists() or (folder / f"{stem}.safetensors.index.json").exists():
            return stem
    return None


def _in_component(folder: Path) -> list[StoredWeight]:
    """Return the weights in a component's folder. An update may lack that folder, but not only its weights."""
    if not folder.is_dir():
        return []
    if stem := _stem_in(folder):
        return Checkpoint(folder).weights_in("", stem)
    raise CheckpointError(
        f"{folder} has neither diffusion_pytorch_model.safetensors nor model.safetensors, nor an index of shards. "
        "Complete it, or name the folder of each component that is to change."
    )


def _renamed(checkpoint: Checkpoint, weights: list[StoredWeight], prefix: str) -> list[StoredWeight]:
    """Return the weights under their usual names. As in loading, a tied weight that is stored twice counts once."""
    found: dict[str, StoredWeight] = {}
    for weight in weights:
        if name := checkpoint.usual_name(prefix + weight.name):
            found.setdefault(name, weight.renamed(name))
    return list(found.values())


def _under_other_names(checkpoint: Checkpoint, file: WeightFile, known: Collection[str]) -> list[StoredWeight]:
    """Return the weights of one of ComfyUI's or of GGUF's files, or none if the family does not recognize it."""
    weights = [weight for part in checkpoint.read_parts(file).values() for weight in part]
    return weights if any(weight.name in known for weight in weights) else []
