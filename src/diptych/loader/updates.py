"""Replaces some weights of a loaded model, through the same `WeightLoader`s that loaded them.

The old values are not kept, since they may fill the device. Instead, all that could go wrong is tried before the first
weight is written: `stage_tensors` or `stage_files`, and then `check_values`. Only `apply` changes the model.
"""

import difflib
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from diptych.errors import InputError
from diptych.layers.weight_loader import Source, WeightLoader
from diptych.loader import zeros
from diptych.loader.stored import StoredWeight, Tensors
from diptych.loader.weights import read_weights, some
from diptych.quant import QuantMethod
from diptych.utils.host_memory import available_host_bytes

Staged = dict[str, Callable[[], Source]]
"""For each weight of which this rank holds a part, a function that returns that part on the device."""


def check_shapes(loaders: Mapping[str, WeightLoader], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raise unless each name is one of the model's, and has that tensor's shape."""
    if unknown := [name for name in shapes if name not in loaders]:
        endings = [name for name in loaders if name.endswith(f".{unknown[0]}")]
        example = (endings or difflib.get_close_matches(unknown[0][:200], loaders, 1) or list(loaders))[0]
        raise InputError(
            f"The model lacks {len(unknown)} of the update's tensors ({some(unknown):.1000}). Use the checkpoint's "
            f"names, such as {example}."
        )
    misshapen = [
        f"{name} is {list(shape)}, not {list(loaders[name].shape)}"
        for name, shape in shapes.items()
        if shape != loaders[name].shape
    ]
    if misshapen:
        raise InputError(
            f"The update has tensors of the wrong shape: {some(misshapen)}. Give each whole, as the checkpoint has it."
        )
    if not shapes:
        raise InputError("The update holds no tensor that the model reads.")


def stage_tensors(loaders: Mapping[str, WeightLoader], tensors: Mapping[str, Tensor], device: torch.device) -> Staged:
    """Stage whole tensors, wherever they are. Nothing is copied yet."""

    def own_part(name: str) -> Source:
        shard = loaders[name].shard
        part = shard.of(tensors[name]) if shard else tensors[name]
        return part.to(device).contiguous()

    _check_shared_tensors(loaders, dict.fromkeys(tensors, False))
    return {name: functools.partial(own_part, name) for name in tensors if loaders[name].load}


def stage_files(loaders: Mapping[str, WeightLoader], stored: Sequence[StoredWeight], device: torch.device) -> Staged:
    """Read this rank's parts of some files, and raise if one is damaged.

    They are kept on the host, so that a later change to a file does no harm. What would take more than half of the
    host's free memory is read again when it is needed.
    """

    def own_part(weight: StoredWeight, kept: Tensors | None) -> Source:
        loader = loaders[weight.name]
        tensors = weight.read(device, loader.shard) if kept is None else kept
        on_device = {key: tensor.to(device) for key, tensor in tensors.items()}
        return weight.convert(on_device, loader.shard, loader.quant_method)

    zeros.check_file_ends(stored)
    _check_shared_tensors(
        loaders, {each.name: loaders[each.name].quant_method.can_adopt(each.method) for each in stored}
    )
    wanted = [weight.for_method(loaders[weight.name].quant_method) for weight in stored if loaders[weight.name].load]
    entries = [(weight, loaders[weight.name].shard) for weight in wanted]
    staged: Staged = {}
    to_leave_free = available_host_bytes() // 2
    for weight, tensors in zip(wanted, read_weights(entries, torch.device("cpu")), strict=True):
        has_room = available_host_bytes() > to_leave_free
        staged[weight.name] = functools.partial(own_part, weight, tensors if has_room else None)
    return staged


def _check_shared_tensors(loaders: Mapping[str, WeightLoader], is_adopted: Mapping[str, bool]) -> None:
    """Refuse to change the codebook of a fused matrix for only some of its rows."""
    groups: dict[QuantMethod, list[str]] = defaultdict(list)
    for name, loader in loaders.items():
        if loader.quant_method.has_own_codebook:
            groups[loader.quant_method].append(name)
    for method, names in groups.items():
        if len({is_adopted.get(name) for name in names}) > 1:
            raise InputError(
                f"These {method.label} weights share a codebook from the model's files, so they can only be updated "
                f"together, and all in one format: {some(names)}."
            )


def check_values(loaders: Mapping[str, WeightLoader], staged: Staged, dtype: torch.dtype) -> None:
    """Raise if a weight is not finite in `dtype`, or if the device has no room to quantize it."""
    extremes = []
    tried = set()
    for name, own_part in staged.items():
        method, source = loaders[name].quant_method, own_part()
        floats = source if isinstance(source, Tensor) else method.operand(source).dequantize()
        extremes.append(torch.stack(floats.aminmax()).float())
        if (method, floats.shape, floats.dtype) not in tried:
            tried.add((method, floats.shape, floats.dtype))
            encoded = method.quantize(source) if isinstance(source, Tensor) else source
            encoded["values"].clone()  # storing it may reorder its rows first
    if not extremes:
        return
    is_finite = torch.stack(extremes).to(dtype).isfinite().all(1).tolist()  # the only wait for the device
    if bad := [name for name, is_good in zip(staged, is_finite, strict=True) if not is_good]:
        raise InputError(
            f"The update has NaN, infinity or values too large for {str(dtype).removeprefix('torch.')} in {some(bad)}."
        )


def apply(loaders: Mapping[str, WeightLoader], staged: Staged) -> None:
    """Quantize the weights and store them in place. Tensor-parallel ranks must do this together."""
    for name, own_part in staged.items():
        load = loaders[name].load
        assert load is not None
        load(own_part())
