"""Finds the weights in a file or a folder that is to update a loaded model. It may hold any part of the model."""

import contextlib
import logging
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from diptych.errors import CheckpointError, InputError
from diptych.loader.checkpoint import INDEX, Checkpoint
from diptych.loader.lora_updates import is_adapter_key, is_controlnet_key
from diptych.loader.stored import StoredWeight
from diptych.loader.weight_file import WeightFile
from diptych.loader.weights import some

log = logging.getLogger("diptych")

_STEMS = ("diffusion_pytorch_model", "model")
_ABOUT_THE_FILES = re.compile(r"^_|_version$|dtype$|^quantization_config$")  # keys that each saving may change


def find_updates(
    checkpoint: Checkpoint, path: Path, known: Collection[str], only: Collection[str] = ()
) -> list[StoredWeight]:
    """Return the weights at `path`, under the names of `checkpoint`, whose tensors are `known`. Read only headers.

    If `only` names any components, the others are left out.
    """
    components = sorted({_component_of(name) for name in known})
    found: list[StoredWeight] = []
    if not path.is_dir():
        file = WeightFile(path, checkpoint.tensor_names)
        found = _with_component(checkpoint, file.weights, known)
        if any(weight.name not in known for weight in found):
            found = _under_other_names(checkpoint, file, known) or found
    elif stem := _stem_in(path):
        found = _with_component(checkpoint, Checkpoint(path).weights_in("", stem), known)
    else:
        for component in components:
            if not only or component in only:
                found += _renamed(checkpoint, _in_component(path / component), f"{component}.")
    if only:
        found = [weight for weight in found if _component_of(weight.name) in only]
        if absent := set(only) - {_component_of(weight.name) for weight in found}:
            raise CheckpointError(f"{path} has no {min(absent):.80}. The model has {', '.join(components)}.")
    _refuse_add_ons(path, [weight.name for weight in found if weight.name not in known])
    if not found and path.is_dir():
        raise CheckpointError(
            f"{path} holds no weights. Name a model's or a component's folder, with model.safetensors or "
            "diffusion_pytorch_model.safetensors or their shards, or name one file."
        )
    return [replace(weight, may_be_zero=checkpoint.tensor_names.may_be_zero(weight.name)) for weight in found]


def warn_of_other_configs(checkpoint: Checkpoint, path: Path, weights: list[StoredWeight]) -> None:
    """Log the settings in which a folder's configs differ from the model's, since an update takes only weights."""
    own_folder = vars(checkpoint).get("folder")  # it is there only if the model's configs were read from files
    if own_folder is None or not path.is_dir():
        return
    if _stem_in(path) and (own_folder / INDEX).exists():
        own_folder /= _component_of(weights[0].name)
    for file in sorted([*path.glob("*config.json"), *path.glob("*/*config.json")]):
        with contextlib.suppress(CheckpointError):
            name = str(file.relative_to(path))
            ours, theirs = Checkpoint(own_folder).json(name), Checkpoint(path).json(name)
            keys = sorted(key for key in ours.keys() & theirs.keys() if not _ABOUT_THE_FILES.search(key))
            if differing := [key for key in keys if ours[key] != theirs[key]]:
                log.warning("%s differs in %s, but only weights are updated. Restart to use it.", file, some(differing))


def _refuse_add_ons(path: Path, unknown: list[str]) -> None:
    """Raise if the tensors that the model lacks show that an update is a LoRA or a ControlNet."""
    if any(map(is_adapter_key, unknown)):
        raise InputError(f"{path} is a LoRA or a similar adapter, not an update; name it as a request's lora.")
    if any(map(is_controlnet_key, unknown)):
        raise InputError(f"{path} is a ControlNet that this engine does not have; start one with it as controlnet.")


def _component_of(name: str) -> str:
    return name.partition(".")[0]


def _with_component(checkpoint: Checkpoint, weights: list[StoredWeight], known: Collection[str]) -> list[StoredWeight]:
    """Put the component's name before names that lack it. It is the component in which most of them exist."""
    prefixes = ["", *sorted({f"{_component_of(name)}." for name in known})]
    choices = {prefix: _renamed(checkpoint, weights, prefix) for prefix in prefixes}
    counts = {prefix: sum(weight.name in known for weight in choice) for prefix, choice in choices.items()}
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if len(best) > 1 and "" not in best:
        either = " or ".join(map(repr, best))
        raise CheckpointError(f"The names in {weights[0].path} fit several components. Begin them with {either}.")
    return choices[best[0]]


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
