"""Reads LoRA files as PEFT, diffusers, kohya and ComfyUI save them. Every key must match a layer of the model."""

import json
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from diptych.errors import InputError
from diptych.layers.weight_loader import LoRAWeights, WeightLoader
from diptych.loader.weights import rename

_FILES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
_CONFIG = "adapter_config.json"
_COARSEST_CLOCK = 2  # seconds: the resolution of the coarsest file system's timestamps
_KEY = re.compile(r"(.+?)\.(?:(lora_A|lora_down|lora\.down)|(lora_B|lora_up|lora\.up))(?:\.\w+)?\.weight|(.+)\.alpha")
_OTHER_KINDS = {"dora_scale": "DoRA", "lora_magnitude_vector": "DoRA", "lokr_": "LoKr", "hada_": "LoHa"}
_OTHER_SETTINGS = {  # PEFT's, under which an adapter is more than B A on the published weights
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config"),
}
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of init_lora_weights

# Names are compared with underscores for dots, since kohya's cannot be split back.
_RENAMES = (
    (r"\.", "_"),
    (r"^base_model_model_", ""),
    (r"^(diffusion_model|lora_unet|lora_transformer)_", "transformer_"),
    (r"^(text_encoder|lora_te)_(model_)?", "text_encoder_"),
)
_COMFY = (
    (r"attention_out$", "attention_to_out_0"),
    (r"^(transformer_)?(x_embedder|final_layer)", r"\1all_\2_2-1"),
)


class LoRAFile:
    """A LoRA whose keys have been matched to a model's layers. Opening it reads and checks only its header."""

    def __init__(self, source: str | os.PathLike[str], weight_loaders: Mapping[str, WeightLoader]) -> None:
        self._path = path = _find(source)
        try:
            with safe_open(path, "pt") as file:
                self._shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
                self._config, self.warnings = _read_config(path, file.metadata() or {})
        except (SafetensorError, OSError, ValueError, AttributeError) as error:
            raise InputError(
                f"The LoRA {path} is damaged or not in safetensors ({error}); save it as safetensors."
            ) from None
        if kind := next(self._other_kinds(), None):
            raise InputError(f"{path} is {kind}, and only plain LoRA is loaded; merge it into the weights instead.")
        self._names = {name.replace(".", "_"): name for name, each in weight_loaders.items() if each.shard_lora}
        self._parts = ["", *dict.fromkeys(f"{name.partition('.')[0]}_" for name in self._names.values())]
        self._modules: dict[str, dict[str, str]] = defaultdict(dict)
        unmatched = []
        for key in self._shapes:
            if (found := _KEY.fullmatch(key)) and self._targets(module := found[1] or found[4]):
                role = "down" if found[2] else "up" if found[3] else "alpha"
                if self._modules[module].setdefault(role, key) != key:
                    raise InputError(f"{path} holds several adapters, as in {key}; save one of them alone.")
            else:
                unmatched.append(key)
        if unmatched or not self._modules:
            raise InputError(
                f"{len(unmatched)} of the {len(self._shapes)} keys in {path} match no linear layer of this model "
                f"({', '.join(unmatched[:3])}). Use a LoRA that was trained for it."
            )
        for module, keys in self._modules.items():
            self._check(module, keys, [weight_loaders[name].shape for name in self._targets(module)])
            try:
                self._factor(module, 1)
            except (TypeError, AttributeError, re.error):
                raise InputError(
                    f"The settings of {path} are damaged: lora_alpha and alpha_pattern take numbers."
                ) from None

    def updates(self, scale: float) -> Iterator[tuple[str, LoRAWeights]]:
        """Yield each layer's update by its name in the checkpoint.

        If a file has both fused and split keys, the split ones count.
        """
        seen = set()
        with safe_open(self._path, "pt") as file:
            for module in sorted(self._modules, key=lambda module: module.endswith(("qkv", "out"))):
                tensors = {role: self._read(file, key) for role, key in self._modules[module].items()}
                down, alpha, targets = tensors["down"], tensors.get("alpha"), self._targets(module)
                factor = scale * (self._factor(module, len(down)) if alpha is None else alpha.item() / len(down))
                for name, up in zip(targets, tensors["up"].chunk(len(targets)), strict=True):
                    if name not in seen:
                        seen.add(name)
                        yield name, LoRAWeights(down, factor * up)

    def _read(self, file: Any, key: str) -> Tensor:
        tensor: Tensor = file.get_tensor(key)
        if not (tensor.is_floating_point() or key.endswith(".alpha")):
            raise InputError(f"In {self._path}, {key} is quantized as {tensor.dtype}; use the unquantized LoRA.")
        if not (tensor := tensor.float()).isfinite().all():
            raise InputError(f"In {self._path}, {key} is not finite; its training may have diverged. Use another.")
        return tensor

    def _other_kinds(self) -> Iterator[str]:
        """Yield a description of each sign that the file is more than a plain LoRA."""
        yield from (kind for mark, kind in _OTHER_KINDS.items() if any(mark in key for key in self._shapes))
        for key, value in self._config.items():
            if (name := key.rpartition(".")[2]) in _OTHER_SETTINGS and value:
                yield f"made with {name}"
            elif name == "init_lora_weights" and str(value).lower().startswith(_CHANGING_THE_BASE):
                yield f"made with {name}={value!r}, which changes the base weights"

    def _targets(self, module: str) -> list[str]:
        """Return the checkpoint's weights that a module of the file updates: one, three for a fused QKV, or none.

        The module's name may leave out the pipeline's component.
        """
        name = rename(module, _RENAMES)
        fused = [re.sub(r"qkv$", f"to_{letter}", name) for letter in "qkv"]
        for forms in ([name], [rename(name, _COMFY)], fused):
            for part in self._parts:
                if all(f"{part}{form}_weight" in self._names for form in forms):
                    return [self._names[f"{part}{form}_weight"] for form in forms]
        return []

    def _check(self, module: str, keys: Mapping[str, str], wholes: list[tuple[int, ...]]) -> None:
        """Refuse a module whose matrices do not have the shapes of its target weights."""
        down, up, alpha = (self._shapes.get(keys.get(role, ""), []) for role in ("down", "up", "alpha"))
        rank, inputs, outputs = down[0] if down else 0, wholes[0][1], sum(whole[0] for whole in wholes)
        if not rank or (down, up, math.prod(alpha)) != ([rank, inputs], [outputs, rank], 1):
            raise InputError(
                f"In {self._path}, {module} has matrices of {down or 'nothing'} and {up or 'nothing'}, but this model "
                f"takes [rank, {inputs}] and [{outputs}, rank]. Use a LoRA that was trained for it."
            )

    def _factor(self, module: str, rank: int) -> float:
        """Return PEFT's scaling, `alpha / rank`, from its settings.

        diffusers stores those under each component's name.
        """
        config = self._config
        prefix = next((part for part in (f"{module.partition('.')[0]}.", "transformer.") if f"{part}r" in config), "")
        patterns = config.get(f"{prefix}alpha_pattern") or {}
        trained = module.removeprefix("base_model.model.").removeprefix(prefix)  # its name as PEFT saw it
        alpha = next((own for name, own in patterns.items() if re.search(rf"(^|\.)({name})$", trained)), None)
        if (alpha := config.get(f"{prefix}lora_alpha") if alpha is None else alpha) is None:
            return 1.0
        return alpha / (math.sqrt(rank) if config.get(f"{prefix}use_rslora") else rank)


def version_of(source: str | os.PathLike[str]) -> Hashable:
    """Return a value that changes whenever the LoRA's files do.

    It is None if they are so new that another change could get the same time.
    """
    path = _find(source)
    files = [path, *path.parent.glob(_CONFIG)]
    try:
        stats = [file.stat() for file in files]
    except OSError:
        return None
    if time.time() - max(stat.st_ctime for stat in stats) < _COARSEST_CLOCK:
        return None
    return _is_alone(path), *((stat.st_dev, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)


def _is_alone(path: Path) -> bool:
    return list(path.parent.glob("*.safetensors")) == [path]


def _find(source: str | os.PathLike[str]) -> Path:
    """Return the LoRA's file, given that file or its folder."""
    path = Path(os.path.expanduser(source))
    if not path.is_dir():
        if not path.is_file():
            raise InputError(f"The LoRA {path} does not exist; name a .safetensors file or its folder.")
        return path
    found = [path / name for name in _FILES if (path / name).exists()] or sorted(path.glob("*.safetensors"))
    if len(found) != 1:
        raise InputError(f"{path} has {len(found)} .safetensors files; name the LoRA's file. Pickles are never loaded.")
    return found[0]


def _read_config(path: Path, metadata: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """Return the LoRA's PEFT settings, and any warnings.

    `adapter_config.json` belongs to the file with PEFT's usual name, or else to the only one in its folder.
    """
    text, beside, warnings = metadata.get("lora_adapter_metadata"), path.with_name(_CONFIG), []
    if beside.exists():
        if path.name == _FILES[0] or (text is None and _is_alone(path)):
            text = beside.read_text(encoding="utf-8-sig")
        elif text is None:
            warnings.append(
                f"{beside} is not used, because its folder holds several LoRAs. If it belongs to {path.name}, "
                "move the two to a folder of their own."
            )
    return dict(json.loads(text or "{}").items()), warnings
