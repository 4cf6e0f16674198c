"""The kinds of adapters: which tensors each stores for a layer, and the update that they make.

Only a plain LoRA's update is of low rank. LoKr, LoHa, DoRA and `diff` are multiplied out to the weight's own shape.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from diptych.kernels.linear import LoRAWeights
from diptych.loader.stored import StoredWeight
from diptych.quant import UnquantizedMethod

_LOKR_ROLES = ("lokr_w1", "lokr_w2", "lokr_w1_a", "lokr_w1_b", "lokr_w2_a", "lokr_w2_b")
_LOHA_ROLES = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")
# A key is a module's name and a suffix. PEFT may add the adapter's name, and ".weight".
_SUFFIXES = {
    "down": r"(lora_A|lora_down|lora\.down)(\.\w+)?\.weight",
    "up": r"(lora_B|lora_up|lora\.up)(\.\w+)?\.weight",
    "magnitude": r"dora_scale|magnitude|lora_magnitude_vector(\.\w+){0,2}",
    **{role: role for role in ("alpha", "diff", "diff_b")},
    **{role: rf"{role}(\.\w+)?" for role in (*_LOKR_ROLES, *_LOHA_ROLES)},
}
_KEYS = {role: re.compile(rf"(.+?)\.({suffix})") for role, suffix in _SUFFIXES.items()}
ROTATION_KEY = re.compile(r"\.b?oft_")  # as in LyCORIS's oft_blocks, and PEFT's oft_R and boft_R


def is_adapter_key(key: str) -> bool:
    """Return whether a tensor's name shows that its file is an adapter, of a kind that we read or not."""
    return bool(split_key(key) or ROTATION_KEY.search(key) or "lora" in key.lower())


def is_controlnet_key(key: str) -> bool:
    """Return whether a tensor's name shows that its file is a ControlNet."""
    return key.startswith(("control_", "controlnet_"))


def split_key(key: str) -> tuple[str, str] | None:
    """Return the module and the role of a file's tensor, or None if it belongs to no known kind."""
    return next(((found[1], role) for role, pattern in _KEYS.items() if (found := pattern.fullmatch(key))), None)


def rank_of(tensors: Mapping[str, Tensor]) -> int | None:
    """Return the rank by which alpha is divided, or None for a kind that is not scaled."""
    ranks = (len(tensors[role]) for role in ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b") if role in tensors)
    return next(ranks, None)


def weight_update(tensors: Mapping[str, Tensor], factor: float) -> LoRAWeights:
    """Return `factor` times the update that a module's tensors make to its weight, before any DoRA.

    Raise KeyError, ValueError or RuntimeError if they are incomplete, of two kinds, or mismatched.
    """

    def matrix(name: str) -> Tensor:
        return tensors[name] if name in tensors else tensors[f"{name}_a"] @ tensors[f"{name}_b"]

    (kind,) = {role.partition("_")[0] for role in tensors} - {"up", "alpha", "magnitude"} or {"down"}
    if kind == "down":
        return LoRAWeights(tensors["down"], factor * tensors["up"])
    if kind == "hada":
        return LoRAWeights(None, factor * matrix("hada_w1") * matrix("hada_w2"))
    if kind == "lokr":
        return LoRAWeights(None, factor * torch.kron(matrix("lokr_w1").contiguous(), matrix("lokr_w2").contiguous()))
    return LoRAWeights(None, factor * tensors["diff"])


def update_shape(shapes: Mapping[str, list[int]]) -> list[int] | None:
    """Return the shape of the update that tensors of these shapes make, or None if they make none."""
    try:
        # Arithmetic on the meta device imports torch._dynamo, which takes seconds. A plain LoRA can do without.
        if shapes.keys() - {"alpha", "magnitude"} == {"down", "up"}:
            (outputs, rank), (down_rank, inputs) = shapes["up"], shapes["down"]
            return [outputs, inputs] if rank == down_rank > 0 else None
        return list(weight_update({role: torch.empty(shapes[role], device="meta") for role in shapes}, 1).up.shape)
    except (KeyError, ValueError, RuntimeError):
        return None


def with_magnitude(update: LoRAWeights, magnitude: Tensor, base: Tensor) -> LoRAWeights:
    """Return a DoRA's update: the adapted weight is rescaled so that its rows have the norms `magnitude`.

    A `magnitude` of the shape `[1, inputs]` gives the norms of its columns instead, as LyCORIS may train them.
    """
    adapted = base + (update.up if update.down is None else update.up @ update.down)
    by_column = magnitude.ndim == 2 and magnitude.shape[1] > 1
    norms = adapted.norm(dim=0 if by_column else 1, keepdim=True).clamp_min(1e-12)
    return LoRAWeights(None, adapted * (magnitude.reshape(norms.shape) / norms) - base)


def read_floats(weight: StoredWeight) -> Tensor:
    """Return a checkpoint's whole weight in float32 on the host, whatever its format."""
    weight = weight.for_method(UnquantizedMethod())
    values = weight.convert(weight.read(torch.device("cpu")), None, UnquantizedMethod())
    return (values if isinstance(values, Tensor) else values["values"]).float()
