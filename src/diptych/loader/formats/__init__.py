"""File formats of quantized weights, with a module for each family of them.

A reader turns a file's tensors into `StoredWeight`s. It decides layer by layer, since one file can mix formats.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from diptych.errors import CheckpointError
from diptych.loader.formats import auto_round, bitsandbytes, comfy, modelopt, native
from diptych.loader.formats.layer import FLOATS, StoredLayer, unsupported
from diptych.loader.safetensors_file import Header
from diptych.loader.stored import StoredTensor, StoredWeight
from diptych.quant.fp8 import Fp8WeightOnlyMethod

# Formats that we cannot load, by the last part of a tensor's name that gives them away.
_SIGNS = {
    **dict.fromkeys(("wscales", "wcscales", "smooth_factor", "proj_down"), "Nunchaku"),
    **dict.fromkeys(("svd_up", "zero_point"), "SDNQ"),
    **dict.fromkeys(("_data", "_shift"), "quanto"),
    "weight_packed": "compressed-tensors",
    "weight_scale_inv": "block-scaled FP8",
    "qweight": "GPTQ or AWQ",
}
_CONFIG_KEY = "quantization_config"
_SCALES = {"weight_scale", "weight_scale_2", "scale_weight", "weight_s_rel", "weight_s_channel", "weight_codebook"}
_SCALES |= {"input_scale", "scale_input", "pre_quant_scale", "absmax", "comfy_quant"}


class Declared(NamedTuple):
    """What a checkpoint's config says about its quantization."""

    tool: str  # "diptych", "bitsandbytes", "modelopt" or "auto-round"
    quantization: str | None = None  # for our own formats, the options that it was quantized with
    ignored_layers: tuple[str, ...] = ()

    def follows_from(self, asked: str | None) -> bool:
        """Return whether the option `quantization` alone gives every layer a method that holds it as it is stored.

        Then no header is needed to plan, and so nothing is downloaded for that.
        """
        return self.quantization == "fp8" and asked in (None, "fp8", "fp8_weights", "none")


def read_declaration(config: object, path: Path) -> Declared:
    """Read the `quantization_config` of a config.json, or a hf_quant_config.json. Refuse what we cannot load."""
    if not isinstance(config, dict):
        raise unsupported(path, config)
    producer, details = config.get("producer"), config.get("quantization")
    method = str(config.get("quant_method") or (producer.get("name") if isinstance(producer, dict) else None))
    if method in native.FORMATS:
        native.check_version(path, config)
        ignored = tuple(map(str, config.get("ignored_layers") or ()))
        return Declared("diptych", native.FORMATS[method], ignored)
    if method.startswith("modelopt"):
        algorithm = (details if isinstance(details, dict) else config).get("quant_algo")
        if algorithm is not None and algorithm not in modelopt.ALGORITHMS:
            raise unsupported(path, f"ModelOpt's {algorithm}")
        return Declared("modelopt")
    if method in ("auto-round", "auto_round"):
        if (packing := config.get("packing_format", auto_round.PACKING)) != auto_round.PACKING:
            raise unsupported(path, f"AutoRound with the packing {packing}")
        return Declared("auto-round")
    if method == "bitsandbytes":
        return Declared(method)
    raise unsupported(path, {"sdnq": "SDNQ", "nunchaku": "Nunchaku", "None": "an unnamed format"}.get(method, method))


def recognize_weights(headers: Sequence[Header], declared: Declared | None = None) -> list[StoredWeight]:
    """Return the weights in the shards of one network, in the order in which they lie.

    Every tensor must be a float or belong to a format that we know: a scale that nothing uses is an error.
    """
    tensors: dict[str, StoredTensor] = {}
    weights: list[StoredWeight] = []
    markers: dict[str, comfy.Marker] = {}
    for header in headers:
        own = dict(header.tensors)
        if first := next(iter(own.values()), None):
            native.check_version(first.path, header.metadata)
            declared = declared or _declared_in_header(header.metadata, first.path)
            if declared is None or declared.tool != "modelopt":  # it writes ComfyUI's markers, but not its layouts
                markers |= comfy.markers_in(header.metadata, first.path)
        if header.metadata.get(native.FORMAT_KEY) == "diptych_fp8":
            weights += native.take_fp8_weights(own)
        tensors |= own  # another tool's scales may lie in another shard than their weights
    weights += comfy.take_weights(tensors, markers)
    weights += bitsandbytes.take_weights(tensors)
    if declared and declared.tool == "modelopt":
        weights += modelopt.take_weights(tensors, any(_CONFIG_KEY in header.metadata for header in headers))
    if declared and declared.tool == "auto-round":
        weights += auto_round.take_weights(tensors)
    _refuse_leftovers(tensors)
    weights += map(_unscaled, tensors.values())
    return sorted(weights, key=lambda weight: (weight.path, weight.tensors["values"].offset))


def _declared_in_header(metadata: Mapping[str, str], path: Path) -> Declared | None:
    """Read the copy of its config that ModelOpt puts into a file that is meant to be used without its folder."""
    if "modelopt" not in metadata.get(_CONFIG_KEY, ""):
        return None
    try:
        return read_declaration(json.loads(metadata[_CONFIG_KEY]), path)
    except (ValueError, RecursionError):
        raise CheckpointError(f"The {_CONFIG_KEY} of {path} is damaged; download or convert it again.") from None


def _refuse_leftovers(tensors: Mapping[str, StoredTensor]) -> None:
    by_suffix = {name.rpartition(".")[2]: tensor for name, tensor in tensors.items()}
    for sign, format in _SIGNS.items():
        if sign in by_suffix:
            raise unsupported(by_suffix[sign].path, format)
    for name, tensor in tensors.items():
        if name.rpartition(".")[2] in _SCALES:
            raise CheckpointError(
                f"{name} in {tensor.path} is a scale that nothing uses: no marker or quantization_config says which "
                "format it belongs to. Use the file with its config, or convert it again with a current tool."
            )
    for name, tensor in tensors.items():
        if tensor.dtype not in (*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2):
            if f"{name.removesuffix('.weight')}.scale" in tensors:
                raise unsupported(tensor.path, "SDNQ")
            raise CheckpointError(
                f"{name} in {tensor.path} holds {tensor.dtype} values without scales, in a format that we do not know. "
                "Use an unquantized, FP8, INT8 ConvRot, W4A8, NVFP4 or GGUF file instead."
            )


def _unscaled(tensor: StoredTensor) -> StoredWeight:
    """Return a tensor of floats as a weight. Plain FP8 says nothing about activations, so they stay unquantized."""
    if tensor.dtype == torch.float8_e4m3fn and len(tensor.shape) == 2 and tensor.name.endswith(".weight"):
        layer = StoredLayer(tensor.name.removesuffix(".weight"), "plain FP8", {tensor.name: tensor})
        return layer.row_scaled(Fp8WeightOnlyMethod(), tensor, None)
    weight = StoredWeight.plain(tensor)
    return replace(weight, format="plain FP8") if tensor.dtype.itemsize == 1 else weight
