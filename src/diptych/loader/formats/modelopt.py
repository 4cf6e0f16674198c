"""Layers that NVIDIA's ModelOpt has quantized: FP8 and NVFP4.

Its tensors have ComfyUI's names in another layout, so only the checkpoint's config tells the two apart.
"""

from collections.abc import Iterator

import torch

from diptych.loader.formats.layer import E4M3, FLOATS, StoredLayer, decode_nvfp4
from diptych.loader.stored import StoredTensor, StoredWeight
from diptych.quant.fp8 import Fp8Method

ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "NVFP4_AWQ", "MIXED_PRECISION")


def take_weights(tensors: dict[str, StoredTensor]) -> Iterator[StoredWeight]:
    """Take every layer with a scale out of `tensors`. Its tensors say which of the two formats it has."""
    for name in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        if f"{name}.weight_scale_2" in tensors:
            weight = _read_nvfp4(layer := StoredLayer(name, "ModelOpt NVFP4", tensors))
        else:
            layer = StoredLayer(name, "ModelOpt FP8", tensors)
            values = layer.take_matrix("weight", (torch.float8_e4m3fn,))
            weight = layer.row_scaled(Fp8Method(), values, layer.take_row_scale("weight_scale", values.shape[0]))
        yield layer.with_input_scale(weight)


def _read_nvfp4(layer: StoredLayer) -> StoredWeight:
    values = layer.take_matrix("weight", (torch.uint8,))
    rows, columns = values.shape[0], 2 * values.shape[1]
    if columns % 16:
        raise layer.damaged("its rows are not whole blocks of 16 columns")
    tensors = {"values": values, "block_scale": layer.take("weight_scale", E4M3, (rows, columns // 16))}
    tensors["scale"] = layer.take("weight_scale_2", FLOATS, (), (1,))
    return layer.as_floats(
        (rows, columns), tensors, lambda t: decode_nvfp4(t["values"], t["block_scale"], t["scale"], high_first=False)
    )
