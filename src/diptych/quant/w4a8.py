"""4-bit weights that unpack to rotated INT8 ones: ComfyUI's `asym_w4a8_int8`. `kernels/w4a8.py` has the layout."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from diptych.errors import InputError
from diptych.kernels import w4a8
from diptych.kernels.matrix import Matrix, rotate_and_scale
from diptych.quant.int8 import Int8Method
from diptych.quant.method import QuantMethod, ReduceAmax, SplitDim


@dataclass(frozen=True)
class W4A8Method(Int8Method):
    """W4A8: the weights stay packed wherever they are, and are unpacked for each matmul with INT8 activations.

    A matrix has one codebook, so layers that run as one matmul must agree on it. `codebook` is a field so that methods
    with different codebooks compare unequal. It is None for the experts of a stored stack, which each have their own.
    """

    name, label, bits = "w4a8", "W4A8", 4
    matrix_tensors = frozenset({"table"})

    group_size: int = w4a8.GROUP_SIZE
    codebook: tuple[float, ...] | None = w4a8.CODEBOOK

    @property
    def column_block(self) -> int:
        return math.lcm(super().column_block, self.group_size)

    @property
    def has_own_codebook(self) -> bool:
        return self.codebook not in (None, w4a8.CODEBOOK)

    def for_shards(self, columns: int) -> QuantMethod:
        if columns % self.group_size:
            raise InputError(
                f"W4A8 weights have groups of {self.group_size} columns, which shards of {columns} columns would cut"
            )
        return super().for_shards(columns)

    def create_weights(self, shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Tensor]:
        *stack, rows, columns = shape
        return {
            "values": torch.empty(*stack, rows, columns // 2, dtype=torch.uint8),
            "scale": torch.empty(*stack, rows, dtype=torch.float32),
            "group_scale": torch.empty(*stack, rows, columns // self.group_size, dtype=torch.uint8),
            "table": torch.empty(*stack, 256, 16, dtype=torch.int8),
        }

    def quantize(self, source: Tensor, reduce_amax: ReduceAmax | None = None) -> dict[str, Tensor]:
        scaled, scale = rotate_and_scale(source, self.rotation or 1, reduce_amax)
        values, group_scale = w4a8.pack(scaled)
        table = w4a8.make_table(torch.tensor(w4a8.CODEBOOK)).to(source.device).expand(*source.shape[:-2], -1, -1)
        return {"values": values, "scale": scale, "group_scale": group_scale, "table": table}

    def narrow(self, tensors: Mapping[str, Tensor], dim: SplitDim, start: int, length: int) -> dict[str, Tensor]:
        if dim == -2:
            group_scale = tensors["group_scale"].narrow(-2, start, length)
            return super().narrow(tensors, dim, start, length) | {"group_scale": group_scale}
        group_scale = tensors["group_scale"].narrow(-1, start // self.group_size, length // self.group_size)
        return super().narrow(tensors, dim, start // 2, length // 2) | {"group_scale": group_scale}

    def operand(self, tensors: Mapping[str, Tensor]) -> Matrix:
        values, scale, group_scale, table = (tensors[name] for name in ("values", "scale", "group_scale", "table"))
        return Matrix(values, scale, "w4a8", self.rotation or 1, group_scale, table)

    def can_adopt(self, method: QuantMethod) -> bool:
        return method == self

    def adopt(self, method: QuantMethod, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(tensors)

    def unpacked(self) -> QuantMethod:
        return Int8Method(self.rotation)

    def workspace_bytes(self, shape: tuple[int, ...]) -> int:
        experts = len(w4a8.unpacking_runs(shape)[0]) if len(shape) == 3 else 1
        return experts * math.prod(shape[-2:])
