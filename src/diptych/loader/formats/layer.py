"""What the readers of all quantized formats share: a layer's tensors, and the weights that several formats have."""

import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diptych.errors import CheckpointError
from diptych.loader.stored import StoredTensor, StoredWeight, Tensors
from diptych.quant import QuantMethod

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
BYTES = (torch.uint8, torch.int8)
E4M3 = (torch.float8_e4m3fn, torch.uint8)  # some writers store the bytes alone

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def unsupported(where: object, format: object) -> CheckpointError:
    """Return the error for a quantization that we recognize, but cannot load."""
    return CheckpointError(
        f"{where} is quantized as {format}, which cannot be loaded. Use an INT8 ConvRot, W4A8 or FP8 file instead, or "
        "the unquantized checkpoint with quantization='int8'."
    )


class StoredLayer:
    """The tensors of one layer. A reader takes them out of the file's table, so that unused ones are noticed."""

    def __init__(self, name: str, format: str, tensors: dict[str, StoredTensor]) -> None:
        self.name, self.format, self._tensors = name, format, tensors
        self._path = next(iter(tensors.values())).path

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self._tensors

    def drop(self, *suffixes: str) -> None:
        """Take tensors that the format allows, but that we have no need of."""
        for suffix in suffixes:
            self._tensors.pop(f"{self.name}.{suffix}", None)

    def take(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> StoredTensor:
        """Take a tensor that must have one of these types, and one of these shapes if any are given."""
        if (tensor := self._tensors.pop(f"{self.name}.{suffix}", None)) is None:
            raise self.damaged(f"it lacks the tensor {suffix}")
        if tensor.dtype not in dtypes:
            raise self.damaged(f"its {suffix} is {tensor.dtype}, not {dtypes[0]}")
        if shapes and tensor.shape not in shapes:
            raise self.damaged(f"its {suffix} has the shape {list(tensor.shape)}, not {list(shapes[0])}")
        return tensor

    def take_matrix(self, suffix: str, dtypes: tuple[torch.dtype, ...]) -> StoredTensor:
        """Take a tensor that must have rows and columns."""
        tensor = self.take(suffix, dtypes)
        if len(tensor.shape) != 2 or not math.prod(tensor.shape):
            raise self.damaged(f"its {suffix} has the shape {list(tensor.shape)}, which is no matrix")
        return tensor

    def take_blocks(self, dtypes: tuple[torch.dtype, ...], block_bytes: int) -> tuple[StoredTensor, int, int]:
        """Take a weight whose rows are whole blocks. Return it, the number of rows, and the blocks in a row."""
        values = self.take_matrix("weight", dtypes)
        if values.shape[1] % block_bytes:
            raise self.damaged(f"its rows are not whole blocks of {block_bytes} bytes")
        return values, values.shape[0], values.shape[1] // block_bytes

    def take_row_scale(self, suffix: str, rows: int) -> StoredTensor:
        """Take a scale for each row, or one for all rows."""
        return self.take(suffix, FLOATS, (rows,), (rows, 1), (), (1,), (1, 1))

    def take_json(self, suffix: str) -> dict[str, Any]:
        """Take a JSON object that is stored as a tensor of bytes."""
        tensor = self.take(suffix, (torch.uint8,))
        try:
            content = json.loads(tensor.read().numpy().tobytes()) if tensor.bytes < 2**16 else None
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise self.damaged(f"its {suffix} is not a JSON object")
        return content

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} in {self._path} is not valid {self.format}: {problem}. Download or convert the file again."
        )

    def unsupported(self, format: object) -> CheckpointError:
        return unsupported(f"{self.name} in {self._path}", format)

    def as_method(
        self, method: QuantMethod, shape: tuple[int, ...], tensors: dict[str, StoredTensor],
        decode: Callable[[Tensors], Tensors], shardable: bool = False,
    ) -> StoredWeight:  # fmt: skip
        """Return the layer's weight, which `method` holds exactly."""
        return StoredWeight(f"{self.name}.weight", shape, tensors, self.format, method, decode, shardable)

    def as_floats(
        self, shape: tuple[int, ...], tensors: dict[str, StoredTensor], decode: Callable[[Tensors], Tensor]
    ) -> StoredWeight:
        """Return the layer's weight, which none of our methods holds as it is."""
        return StoredWeight(f"{self.name}.weight", shape, tensors, self.format, decode=lambda t: {"values": decode(t)})

    def row_scaled(
        self, method: QuantMethod, values: StoredTensor, scale: StoredTensor | None, divisor: int = 1
    ) -> StoredWeight:
        """Return the weight `values * scale / divisor`, for an 8-bit method."""

        def decode(tensors: Tensors) -> Tensors:
            values = tensors["values"]
            scale = tensors["scale"] if "scale" in tensors else torch.ones(1, device=values.device)
            return {"values": values, "scale": (scale.float().flatten() / divisor).expand(len(values))}

        tensors = {"values": values} if scale is None else {"values": values, "scale": scale}
        return self.as_method(method, values.shape, tensors, decode, shardable=True)

    def with_input_scale(self, weight: StoredWeight) -> StoredWeight:
        """Drop a static activation scale, since ours are dynamic, and fold any `pre_quant_scale` into the weight."""
        self.drop("input_scale", "scale_input")
        if not self.has("pre_quant_scale"):
            return weight
        columns = weight.shape[1]
        scale = self.take("pre_quant_scale", FLOATS, (columns,), (1, columns))

        def decode(tensors: Tensors) -> Tensor:
            return weight.method.operand(weight.decode(tensors)).dequantize() * tensors["pre_quant_scale"].float()

        scaled = self.as_floats(weight.shape, {**weight.tensors, "pre_quant_scale": scale}, decode)
        return scaled.padded_to(weight.padding)


def split_bits(packed: Tensor, bits: int, high_first: bool = False) -> Tensor:
    """Split each integer of the last axis into unsigned fields of so many bits, as int32."""
    shifts = torch.arange(0, 8 * packed.itemsize, bits, device=packed.device, dtype=torch.int32)
    fields = packed.int()[..., None] >> (shifts.flip(0) if high_first else shifts)
    return (fields & (2**bits - 1)).flatten(-2)


def untile(scale: Tensor, rows: int, blocks: int) -> Tensor:
    """Undo cuBLAS's layout of block scales: tiles of 128 rows and 4 blocks, in which row r lies beside r + 32."""
    tiles = scale.reshape(-1, scale.shape[1] // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(scale.shape)[:rows, :blocks]


def nvfp4_levels(packed: Tensor, high_first: bool) -> Tensor:
    """Return what NVFP4's E2M1 codes stand for, as `[rows, blocks, 16]`."""
    return torch.tensor(_E2M1, device=packed.device)[split_bits(packed, 4, high_first)].unflatten(1, (-1, 16))


def decode_nvfp4(packed: Tensor, block_scale: Tensor, scale: Tensor, high_first: bool) -> Tensor:
    """Return NVFP4 weights: E2M1 codes, times an E4M3 scale for each 16 columns, times one scale for the matrix."""
    block_scale = block_scale.view(torch.float8_e4m3fn).float().nan_to_num(448)  # ModelOpt 0.44 can overflow to NaN
    return (nvfp4_levels(packed, high_first) * (block_scale * scale.float().flatten())[..., None]).flatten(1)
