"""GGUF files. The `gguf` library reads the header, and we decode the blocks with torch, so that a GPU can do it.

The rarer block types are left to the library, which decodes them on the CPU.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych.errors import CheckpointError
from diptych.loader.formats.layer import split_bits, unsupported
from diptych.loader.stored import StoredTensor, StoredWeight, Tensors
from diptych.utils.checksums import stamp_of

MAGIC = b"GGUF"
TOKENIZER_ARRAYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.ggml.merges")

_FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_VALUES_AT_A_TIME = 2**25  # bounds the memory of decoding an embedding table
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_MAX_ARRAY_LENGTH = 2**20  # in the metadata, where the longest arrays are a tokenizer's


def _half(two_bytes: Tensor) -> Tensor:
    return two_bytes.contiguous().view(torch.float16).float()


def _planes(packed: Tensor, bits: int, width: int) -> Tensor:
    """Unpack runs of `width` bytes: first the lowest field of each byte of a run, then the next field, and so on."""
    return split_bits(packed, bits).view(len(packed), -1, width, 8 // bits).transpose(2, 3).flatten(1)


def _by_group(scales: Tensor, size: int) -> Tensor:
    return scales.repeat_interleave(size, 1)


def _small_block(blocks: Tensor, offset: int | None, fifth_bit: bool) -> Tensor:
    """Decode Q4_0, Q4_1, Q5_0 or Q5_1. Without a fixed `offset`, a block stores its minimum."""
    codes, scale = _planes(blocks[:, -16:], 4, 16), _half(blocks[:, :2])
    if fifth_bit:
        codes |= split_bits(blocks[:, -20:-16], 1) << 4
    return scale * codes + _half(blocks[:, 2:4]) if offset is None else scale * (codes - offset)


def _q8_0(blocks: Tensor) -> Tensor:
    return _half(blocks[:, :2]) * blocks[:, 2:].view(torch.int8)


def _q2_k(blocks: Tensor) -> Tensor:
    scales, codes, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    minima = _by_group(_half(minimum) * (scales >> 4), 16)
    return _by_group(_half(scale) * (scales & 15), 16) * _planes(codes, 2, 32) - minima


def _q3_k(blocks: Tensor) -> Tensor:
    high, low, scales_low, scales_high, scale = blocks.split([32, 64, 8, 4, 2], 1)
    scales = (_planes(scales_low, 4, 8) | _planes(scales_high, 2, 4) << 4) - 32
    return _by_group(_half(scale) * scales, 16) * ((_planes(low, 2, 32) | _planes(high, 1, 32) << 2) - 4)


def _q4_k_or_q5_k(blocks: Tensor) -> Tensor:
    scale, minimum, first_scales, first_minima, rest = blocks[:, :16].split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([first_scales & 63, rest & 15 | first_scales >> 6 << 4], 1)  # of six bits each
    minima = torch.cat([first_minima & 63, rest >> 4 | first_minima >> 6 << 4], 1)
    codes = _planes(blocks[:, -128:], 4, 32)
    if blocks.shape[1] == 176:
        codes |= _planes(blocks[:, 16:48], 1, 32) << 4
    return _by_group(_half(scale) * scales, 32) * codes - _by_group(_half(minimum) * minima, 32)


def _q6_k(blocks: Tensor) -> Tensor:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], 1)
    codes = (_planes(low, 4, 64) | _planes(high, 2, 32) << 4) - 32
    return _by_group(_half(scale) * scales.view(torch.int8), 16) * codes


def _iq4_levels(packed: Tensor) -> Tensor:
    """Return the unevenly spaced levels that the 4-bit codes of IQ4_NL and IQ4_XS stand for."""
    from gguf.quants import IQ4_NL

    return torch.tensor(IQ4_NL.kvalues, device=packed.device)[_planes(packed, 4, 16)]


def _iq4_nl(blocks: Tensor) -> Tensor:
    return _half(blocks[:, :2]) * _iq4_levels(blocks[:, 2:])


def _iq4_xs(blocks: Tensor) -> Tensor:
    scale, scales_high, scales_low, codes = blocks.split([2, 2, 4, 128], 1)
    scales = (split_bits(scales_low, 4) | split_bits(scales_high, 2) << 4) - 32
    return _by_group(_half(scale) * scales, 32) * _iq4_levels(codes)


def _with_library(kind: Any, blocks: Tensor) -> Tensor:
    from gguf.quants import dequantize

    return torch.from_numpy(dequantize(blocks.cpu().numpy(), kind))


# For each type, what decodes `[blocks, bytes]`.
_DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": _q8_0,
    "Q4_0": functools.partial(_small_block, offset=8, fifth_bit=False),
    "Q4_1": functools.partial(_small_block, offset=None, fifth_bit=False),
    "Q5_0": functools.partial(_small_block, offset=16, fifth_bit=True),
    "Q5_1": functools.partial(_small_block, offset=None, fifth_bit=True),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k_or_q5_k,
    "Q5_K": _q4_k_or_q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}


def read_file(path: Path) -> tuple[list[StoredWeight], dict[str, Any]]:
    """Return a file's weights, and its metadata without any arrays but those of a tokenizer."""
    import gguf

    class Reader(gguf.GGUFReader):
        """The library believes an array's length, and reads a damaged one without end, even past the file's."""

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type == gguf.GGUFValueType.ARRAY:
                length = int(self._get(orig_offs + 4, np.uint64)[0])  # it follows the items' type
                if length > min(len(self.data) - orig_offs, _MAX_ARRAY_LENGTH):
                    raise ValueError(f"an array in its header claims {length} items")
            return super()._get_field_parts(orig_offs, raw_type)

    stamp = stamp_of(path)
    try:
        reader = Reader(path)
        fields = reader.fields.items()
        shapes = {key: tuple(map(int, field.contents())) for key, field in fields if key.startswith(_ORIGINAL_SHAPE)}
        metadata = {key: field.contents() for key, field in fields if field.types[:1] != [gguf.GGUFValueType.ARRAY]}
        metadata |= {key: field.contents() for key, field in fields if key in TOKENIZER_ARRAYS}
    except (ValueError, IndexError, KeyError, TypeError, OverflowError, RecursionError, OSError) as error:
        raise CheckpointError(f"The GGUF file {path} is truncated or damaged ({error}); download it again.") from None
    if reader.byte_order != "I":
        raise CheckpointError(f"The GGUF file {path} is big-endian; use a little-endian one.")
    weights = []
    for tensor in reader.tensors:
        listed = tuple(int(size) for size in reversed(tensor.shape))  # GGUF lists the innermost axis first
        shape = shapes.get(_ORIGINAL_SHAPE + tensor.name, listed)
        if math.prod(shape) != math.prod(listed):
            raise CheckpointError(f"{tensor.name} in {path} has two shapes that disagree; convert the file again.")
        stored = StoredTensor(tensor.name, path, int(tensor.data_offset), shape, torch.uint8, stamp)
        weights.append(_weight(stored, tensor.tensor_type))
    return weights, metadata


def _weight(tensor: StoredTensor, kind: Any) -> StoredWeight:
    """Return the weight that a tensor of the `GGMLQuantizationType` `kind` holds."""
    from gguf import GGML_QUANT_SIZES

    if kind.name in _FLOAT_TYPES:
        return StoredWeight.plain(tensor._replace(dtype=_FLOAT_TYPES[kind.name]))
    values, size = GGML_QUANT_SIZES[kind]
    if (decode_blocks := _DECODERS.get(kind.name)) is None:
        decode_blocks = functools.partial(_with_library, kind)
        try:
            decode_blocks(torch.zeros(1, size, dtype=torch.uint8, device="cpu"))
        except NotImplementedError:
            raise unsupported(f"{tensor.name} in {tensor.path}", f"GGUF's {kind.name}") from None

    def decode(tensors: Tensors) -> Tensors:
        blocks = tensors["values"]
        out, step = blocks.new_empty(len(blocks), values, dtype=torch.float32), _VALUES_AT_A_TIME // values
        for target, source in zip(out.split(step), blocks.split(step), strict=True):
            target.copy_(decode_blocks(source))
        return {"values": out.view(tensor.shape)}

    blocks = tensor._replace(shape=(math.prod(tensor.shape) // values, size))
    return StoredWeight(tensor.name, tensor.shape, {"values": blocks}, f"GGUF {kind.name}", decode=decode)
