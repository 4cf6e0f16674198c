"""Layers that bitsandbytes has quantized: 4-bit NF4 or FP4, and LLM.int8()."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from diptych.loader.formats.layer import FLOATS, StoredLayer, split_bits
from diptych.loader.stored import StoredTensor, StoredWeight, Tensors
from diptych.quant.int8 import Int8WeightOnlyMethod

_STATE = ".weight.quant_state.bitsandbytes__"


def take_weights(tensors: dict[str, StoredTensor]) -> Iterator[StoredWeight]:
    """Take every such layer out of `tensors`. Any linear layer may be one, whatever the config says it spares."""
    for name in list(tensors):
        if _STATE in name:
            layer, _, kind = name.partition(_STATE)
            yield _read_4bit(StoredLayer(layer, f"bitsandbytes {kind.upper()}", tensors), kind)
        elif name.endswith(".SCB"):
            yield _read_int8(StoredLayer(name.removesuffix(".SCB"), "bitsandbytes INT8", tensors))


def _read_int8(layer: StoredLayer) -> StoredWeight:
    """bitsandbytes keeps the activations' outliers in 16 bits, so we quantize none of the activations."""
    values = layer.take_matrix("weight", (torch.int8,))
    if layer.has("weight_format") and layer.take("weight_format", (torch.uint8,)).read().any():
        raise layer.unsupported("bitsandbytes INT8 in the tiled layout of one GPU generation")
    return layer.row_scaled(Int8WeightOnlyMethod(), values, layer.take("SCB", FLOATS, values.shape[:1]), divisor=127)


def _read_4bit(layer: StoredLayer, kind: str) -> StoredWeight:
    state = layer.take_json(f"{_STATE[1:]}{kind}")
    try:
        rows, columns = map(int, state["shape"])
        block, nested_block = int(state["blocksize"]), int(state.get("nested_blocksize", 1))
        blocks, offset = math.ceil(rows * columns / block), float(state.get("nested_offset", 0))
        nested_blocks = math.ceil(blocks / nested_block)
    except (KeyError, TypeError, ValueError, ZeroDivisionError, OverflowError):
        raise layer.damaged("its quant_state lacks a shape or a block size") from None
    values = layer.take("weight", (torch.uint8, *FLOATS))  # bnb_4bit_quant_storage only relabels the bytes
    if values.bytes != math.ceil(rows * columns / 2):
        raise layer.damaged(f"its weight has {values.bytes} bytes for {rows} x {columns} values")
    nested = layer.has("weight.nested_absmax")
    tensors = {
        "values": values._replace(shape=(values.bytes,), dtype=torch.uint8),
        "levels": layer.take("weight.quant_map", FLOATS, (16,)),
        "absmax": layer.take("weight.absmax", (torch.uint8,) if nested else FLOATS, (blocks,)),
    }
    if nested:  # the blocks' scales are quantized too
        tensors["nested_levels"] = layer.take("weight.nested_quant_map", FLOATS, (256,))
        tensors["nested_absmax"] = layer.take("weight.nested_absmax", FLOATS, (nested_blocks,))

    def decode(t: Tensors) -> Tensor:
        absmax = t["absmax"]
        if nested:
            nested_absmax = t["nested_absmax"].float().repeat_interleave(nested_block)[:blocks]
            absmax = t["nested_levels"].float()[absmax.int()] * nested_absmax + offset
        levels = t["levels"].float()[split_bits(t["values"], 4, high_first=True)[: rows * columns]]
        return (levels * absmax.float().repeat_interleave(block)[: len(levels)]).view(rows, columns)

    return layer.as_floats((rows, columns), tensors, decode)
