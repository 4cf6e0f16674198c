"""Layers that Intel's AutoRound has quantized and packed as GPTQ does."""

from collections.abc import Iterator

import torch
from torch import Tensor

from diptych.loader.formats.layer import FLOATS, StoredLayer, split_bits
from diptych.loader.stored import StoredTensor, StoredWeight, Tensors

PACKING = "auto_round:auto_gptq"  # the other packings have the same tensor names, but other zero points or orders


def take_weights(tensors: dict[str, StoredTensor]) -> Iterator[StoredWeight]:
    """Take every packed layer out of `tensors`."""
    for name in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        yield _read(StoredLayer(name, "AutoRound", tensors))


def _read(layer: StoredLayer) -> StoredWeight:
    """The tensors are transposed: each has a column for an output channel. Their shapes give the bits and groups."""
    values, zeros = (layer.take_matrix(suffix, (torch.int32,)) for suffix in ("qweight", "qzeros"))
    rows, groups = values.shape[1], zeros.shape[0]
    bits = 32 * zeros.shape[1] / rows
    if bits not in (2, 4, 8):
        raise layer.unsupported(f"AutoRound with {bits:g} bits")
    columns, layer.format = values.shape[0] * 32 // int(bits), f"AutoRound INT{bits:g}"
    tensors = {"values": values, "zeros": zeros, "scale": layer.take("scales", FLOATS, (groups, rows))}
    if layer.has("g_idx"):
        tensors["group"] = layer.take("g_idx", (torch.int32, torch.int64), (columns,))
    elif columns % groups:
        raise layer.unsupported(f"AutoRound with {groups} uneven groups in {columns} columns")

    def decode(t: Tensors) -> Tensor:
        codes, zero_points = split_bits(t["values"].T, int(bits)), split_bits(t["zeros"], int(bits)).T + 1
        group = t.get("group", torch.arange(columns, device=codes.device) // max(columns // groups, 1))
        group = group.clamp(0, groups - 1)
        return (codes - zero_points[:, group]) * t["scale"].float().T[:, group]

    return layer.as_floats((rows, columns), tensors, decode)
