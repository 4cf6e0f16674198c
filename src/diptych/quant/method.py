"""The interface of a weight format, and the format that leaves weights as they are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from diptych.kernels.matrix import Matrix

Capability = tuple[int, int]
"""An NVIDIA GPU's compute capability, such as (9, 0) for Hopper."""

SplitDim = Literal[-2, -1]
"""The dimension of a weight `[..., outputs, inputs]` that tensor parallelism splits."""

ReduceAmax = Callable[[Tensor], Tensor]
"""Turns the absolute maxima of a shard's rows into those of the whole rows."""


@dataclass(frozen=True)
class QuantMethod(ABC):
    """One way to hold a linear layer's weights and to multiply by them.

    A method is an immutable description. It stores a weight as named tensors, which `layers.weight.Weight` owns.
    Each of them starts with the weight's leading dimensions, `[..., outputs]`, so that rows and experts are indexed
    alike in all. Only those in `matrix_tensors` belong to a whole matrix, and lack the dimension of the rows.
    """

    name: ClassVar[str]  # the value of the option `quantization` that uses it
    label: ClassVar[str]  # the format's name in messages
    bits: ClassVar[int]  # of one weight, without its scales
    min_capability: ClassVar[Capability] = (0, 0)  # of the oldest GPU that its kernels run on
    activation_dtype: ClassVar[torch.dtype | None] = None  # of the matmul's operands; None is the model's dtype
    matrix_tensors: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def create_weights(self, shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the uninitialized tensors that hold a weight of this shape, in a model of this dtype."""

    @abstractmethod
    def quantize(self, source: Tensor, reduce_amax: ReduceAmax | None = None) -> dict[str, Tensor]:
        """Convert a checkpoint's floating-point rows to the tensors of `create_weights`.

        `reduce_amax` is given if `source` has only some of each row's columns. With it, the result is a slice of
        what the whole rows would give, so that weights do not depend on the tensor-parallel degree.
        """

    @abstractmethod
    def operand(self, tensors: Mapping[str, Tensor]) -> Matrix:
        """Return the weight as the linear and MoE kernels take it. Its `format` selects their arithmetic."""

    def narrow(self, tensors: Mapping[str, Tensor], dim: SplitDim, start: int, length: int) -> dict[str, Tensor]:
        """Return views of `tensors` that hold `length` of the weight's rows or columns, from `start` on.

        This serves a method with "values" and at most a "scale" for each row, which all slices of that row share.
        """
        sliced = {**tensors, "values": tensors["values"].narrow(dim, start, length)}
        if dim == -2 and "scale" in tensors:
            sliced["scale"] = tensors["scale"].narrow(-1, start, length)
        return sliced

    @property
    def column_block(self) -> int:
        """The number of neighboring columns that are quantized together, and that no shard may cut."""
        return 1

    @property
    def has_own_codebook(self) -> bool:
        """Whether all rows of a matrix share a codebook that came from a file, and that `quantize` would not give."""
        return False

    def for_shards(self, columns: int) -> "QuantMethod":
        """Return the method for a layer whose shards all start and end at multiples of so many input columns.

        A method that works on blocks of columns may shrink them to fit, or raise `InputError`.
        """
        return self

    def adopt(self, method: "QuantMethod", tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert a weight's `tensors` from another `method` to this one, exactly. `can_adopt` must allow it."""
        return dict(tensors)

    def can_adopt(self, method: "QuantMethod") -> bool:
        """Return whether this method holds exactly every weight that `method` can hold."""
        return method == self

    def unpacked(self) -> "QuantMethod":
        """Return the method that holds this one's weights exactly, and also those of its variants."""
        return self

    def workspace_bytes(self, shape: tuple[int, ...]) -> int:
        """Return the temporary memory that a matmul with a weight of this shape takes, beside its activations."""
        return 0

    def nbytes(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        """Return the memory that a weight of this shape takes."""
        with torch.device("meta"):
            return sum(tensor.nbytes for tensor in self.create_weights(shape, dtype).values())


class UnquantizedMethod(QuantMethod):
    """Holds weights in the model's dtype. They can be trained."""

    name, label, bits = "none", "unquantized", 16

    def create_weights(self, shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Tensor]:
        return {"values": torch.nn.Parameter(torch.empty(shape, dtype=dtype))}

    def quantize(self, source: Tensor, reduce_amax: ReduceAmax | None = None) -> dict[str, Tensor]:
        return {"values": source}

    def operand(self, tensors: Mapping[str, Tensor]) -> Matrix:
        return Matrix(tensors["values"])
