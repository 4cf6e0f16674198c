"""Reads adapters as PEFT, diffusers, kohya, LyCORIS and ComfyUI save them. Every key must match a layer,
except those of tensors that no network reads.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from diptych.errors import InputError
from diptych.kernels.linear import LoRAWeights
from diptych.layers.weight_loader import WeightLoader
from diptych.loader import zeros
from diptych.loader.lora_sources import LoRASource
from diptych.loader.lora_updates import (
    ROTATION_KEY,
    is_adapter_key,
    is_controlnet_key,
    rank_of,
    split_key,
    update_shape,
    weight_update,
    with_magnitude,
)
from diptych.utils.tensor_names import TensorNames, rename

_OTHER_SETTINGS = {  # PEFT's, under which an adapter is more than B A on the published weights
    *("use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config"),
}
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of init_lora_weights

# Names are compared with underscores for dots, since kohya's cannot be split back.
_RENAMES = (
    (r"^base_model_model_", ""),
    (r"^lycoris_", ""),
    (r"^(diffusion_model|lora_unet|lora_transformer)_+", "transformer_"),
    (r"^(text_encoder|lora_te1?)_+(transformer_)?(model_)?(language_model_)?", "text_encoder_"),
)


class LoRAFile:
    """A LoRA whose keys have been matched to a model's layers. Opening it checks only its header and its end."""

    def __init__(self, source: LoRASource, weight_loaders: Mapping[str, WeightLoader], names: TensorNames) -> None:
        self._path = path = source.path
        self._tensor_names, self._loaders = names, weight_loaders
        self._tensors, self._config = source.header.tensors, source.config
        self.skipped: list[str] = []  # the keys of tensors that no network reads
        _refuse_other_kinds(source)
        self._names = {name.replace(".", "_"): name for name, each in weight_loaders.items() if each.shard_lora}
        self._parts = ["", *dict.fromkeys(f"{name.partition('.')[0]}_" for name in self._names.values())]
        # By module and by the tensor that is updated, "weight" or "bias": the key of each role.
        self._modules: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        unmatched = []
        for key in self._tensors:
            if names.is_unread(key):
                self.skipped.append(key)
                continue
            module, role = split_key(key) or ("", "")
            tensor, role = ("bias", "diff") if role == "diff_b" else ("weight", role)
            if not (module and self._targets(module, tensor)):
                unmatched.append(key)
            elif self._modules[module, tensor].setdefault(role, key) != key:
                raise InputError(f"{path} holds several adapters, as in {key}; save one of them alone.")
        if any(ROTATION_KEY.search(key) for key in unmatched):
            raise InputError(
                f"{path} is an OFT or BOFT adapter, which rotates the weights instead of adding to them. Merge it into "
                "the model with the tool that trained it, and pass the result as weights."
            )
        if unmatched and not any(map(is_adapter_key, self._tensors)):
            kind = "controlnet" if any(map(is_controlnet_key, unmatched)) else "weights"
            raise InputError(f"{path} holds a network's own weights, and is no LoRA; pass it as {kind} (--{kind}).")
        if unmatched or not self._modules:
            raise InputError(
                f"{len(unmatched)} of the {len(self._tensors)} keys in {path} match no linear layer or RMS norm of "
                f"this model ({', '.join(unmatched[:3])}). Use a LoRA that was trained for it."
            )
        for (module, tensor), keys in self._modules.items():
            self._check(module, keys, [weight_loaders[name].shape for name in self._targets(module, tensor)])
            try:
                self._factor(module, rank=1)
                self._factor(module, rank=None)
            except (TypeError, AttributeError, re.error):
                raise InputError(
                    f"The settings of {path} are damaged: lora_alpha and alpha_pattern take numbers."
                ) from None
        self._check_end()

    def updates(self, scale: float, base_weight: Callable[[str], Tensor]) -> Iterator[tuple[str, LoRAWeights]]:
        """Yield the update to each of the checkpoint's tensors, by its name. `base_weight` reads one, for a DoRA.

        If a file has both fused and split keys, the split ones count.
        """
        seen = set()
        for module, tensor in sorted(self._modules, key=self._precedence):
            tensors = self._read(self._modules[module, tensor])
            targets, update = self._targets(module, tensor), weight_update(tensors, self._scaling(module, tensors))
            if "magnitude" in tensors:
                update = with_magnitude(update, tensors["magnitude"], torch.cat([*map(base_weight, targets)]))
            rows = [self._loaders[name].shape[0] for name in targets]
            for name, up in zip(targets, update.up.split(rows), strict=True):
                if name not in seen:
                    seen.add(name)
                    yield name, update._replace(up=scale * up)

    def _precedence(self, found: tuple[str, str]) -> bool:
        """Order the modules that have the checkpoint's own names before those that are fused or renamed."""
        module, tensor = found
        layer = self._targets(module, tensor)[0].removesuffix(f".{tensor}").partition(".")[2]
        return not module.replace(".", "_").endswith(layer.replace(".", "_"))

    def _check_end(self) -> None:
        """Check the modules that lie in any zeros at the file's end, so that a server refuses it when it starts."""
        last_first = reversed(self._tensors)
        in_zeros = set(itertools.takewhile(lambda key: zeros.ends_in_zeros(self._tensors[key]), last_first))
        for keys in self._modules.values():
            if not in_zeros.isdisjoint(keys.values()):
                self._read(keys)
        if len(in_zeros) == len(self._tensors) and all(zeros.is_zero(each.read()) for each in self._tensors.values()):
            raise InputError(f"The LoRA {zeros.damaged(self._tensors[min(in_zeros)])}")

    def _scaling(self, module: str, tensors: Mapping[str, Tensor]) -> float:
        """Return `alpha / rank`. LyCORIS does not scale a LoKr of two whole matrices, but PEFT does."""
        rank = rank_of(tensors)
        if "alpha" in tensors:
            return tensors["alpha"].item() / rank if rank else 1.0
        return 1.0 if "diff" in tensors else self._factor(module, rank)

    def _read(self, keys: Mapping[str, str]) -> dict[str, Tensor]:
        """Return a module's tensors in float32 by their roles, after checking their values."""
        tensors = {}
        for role, key in keys.items():
            stored = self._tensors[key]
            tensor = stored.read()
            if not (tensor.is_floating_point() or role == "alpha"):
                raise InputError(f"In {self._path}, {key} is quantized as {tensor.dtype}; use the unquantized LoRA.")
            if tensor.ndim and zeros.has_gap(stored, tensor, len(tensor)):
                raise InputError(f"The LoRA {zeros.damaged(stored)}")
            tensors[role] = tensor.float()
        for role, tensor in tensors.items():
            is_used = role != "alpha" or rank_of(tensors)
            if is_used and not tensor.isfinite().all():
                raise InputError(
                    f"In {self._path}, {keys[role]} is not finite; its training may have diverged. Use another."
                )
        # Training starts with one factor at zero, which is never `down`. A `diff` is zero if its layer is unchanged.
        factors = tensors.keys() - {"alpha", "magnitude", "diff"}
        empty = {role for role, tensor in tensors.items() if zeros.is_zero(tensor)}
        lost = empty & {"down", "magnitude"}
        if not lost and factors <= empty:
            lost = factors
        if lost:
            raise InputError(f"The LoRA {zeros.damaged(self._tensors[keys[min(lost)]])}")
        return tensors

    def _targets(self, module: str, tensor: str) -> list[str]:
        """Return the checkpoint's weights that a module of the file updates: one, several if it is fused, or none.

        The module's name may leave out the pipeline's component.
        """
        names, name = self._tensor_names, module.replace(".", "_")
        if names.comfy_text_encoder:
            name = name.replace(f"text_encoders_{names.comfy_text_encoder}_", "text_encoder_")
        name = rename(name, _RENAMES)
        rules = [(pattern.replace(r"\.", "_"), published.replace(".", "_")) for pattern, published in names.renames]
        within = name.removeprefix("transformer_")
        renamed = name.removesuffix(within) + rename(f"{within}_", rules).removesuffix("_")
        candidates = [[name], [renamed]]
        for fused, layers in names.fused_layers().items():
            if renamed.endswith(f"_{fused}"):
                candidates.append([renamed.removesuffix(fused) + layer for layer in layers])
        for forms in candidates:
            for part in self._parts:
                if all(f"{part}{form}_{tensor}" in self._names for form in forms):
                    return [self._names[f"{part}{form}_{tensor}"] for form in forms]
        return []

    def _check(self, module: str, keys: Mapping[str, str], wholes: list[tuple[int, ...]]) -> None:
        """Refuse a module whose tensors do not make an update of the shape of its targets."""
        shapes = {role: list(self._tensors[key].shape) for role, key in keys.items()}
        wanted = [sum(shape[0] for shape in wholes), *wholes[0][1:]]
        fits = update_shape(shapes) == wanted
        magnitudes = ([wanted[0]], [wanted[0], 1], [1, wanted[-1]]) if len(wanted) == 2 else ()
        if not fits or math.prod(shapes.get("alpha", ())) != 1 or shapes.get("magnitude") not in (None, *magnitudes):
            found = ", ".join(f"{role} {shape}" for role, shape in shapes.items())
            raise InputError(
                f"In {self._path}, {module} has {found}, which make no update to this model's tensor of {wanted}. "
                "Use a LoRA that was trained for it."
            )

    def _factor(self, module: str, rank: int | None) -> float:
        """Return PEFT's scaling, `alpha / rank`, from its settings.

        diffusers stores those under each component's name.
        """
        config = self._config
        prefix = next((part for part in (f"{module.partition('.')[0]}.", "transformer.") if f"{part}r" in config), "")
        patterns = config.get(f"{prefix}alpha_pattern") or {}
        trained = module.removeprefix("base_model.model.").removeprefix(prefix)  # its name as PEFT saw it
        alpha = next((own for name, own in patterns.items() if re.search(rf"(^|\.)({name})$", trained)), None)
        if alpha is None:
            alpha = config.get(f"{prefix}lora_alpha", config.get(f"{prefix}alpha"))
        rank = rank or config.get(f"{prefix}r")
        if alpha is None or not rank:
            return 1.0
        return alpha / (math.sqrt(rank) if config.get(f"{prefix}use_rslora") else rank)


def _refuse_other_kinds(source: LoRASource) -> None:
    """Raise if PEFT's settings show that the file needs more than an update to the published weights."""
    advice = "which cannot be applied beside the weights; merge it into the weights instead."
    for key, value in source.config.items():
        name = key.rpartition(".")[2]
        if name in _OTHER_SETTINGS and value:
            raise InputError(f"{source.path} is made with {name}, {advice}")
        if name == "init_lora_weights" and str(value).lower().startswith(_CHANGING_THE_BASE):
            raise InputError(f"{source.path} is made with {name}={value!r}, which changes the base weights, {advice}")
