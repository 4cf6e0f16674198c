"""Linear layers with their fused prologue and epilogue, and the 2D VAEs' convolution, in plain PyTorch."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.matrix import Matrix, quantize_fp8, quantize_int8
from diptych.kernels.norm import InputNorm, Norm, ResidualNorm, normalize


class SigmoidGate(NamedTuple):
    """Describes `x * sigmoid(logits)`, the output gate of gated attention. `logits` has the shape of `x`."""

    logits: Tensor


Activation = Literal["gelu"] | SigmoidGate
Prologue = InputNorm | Activation | None
"""The norm or activation that is applied to each token before a matmul."""


class Gather(Protocol):
    """Adds the other ranks' tokens to a matmul's operand, and to any further tensors that have a row for each token.

    A kernel calls it after its prologue and its quantization, so that no rank repeats those and fewer bytes travel.
    """

    def __call__(self, operand: Matrix, *extras: Tensor) -> tuple[Matrix, list[Tensor]]: ...


class LoRAWeights(NamedTuple):
    """An adapter's update to one tensor: `up @ down`, or `up` alone if it is not of low rank."""

    down: Tensor | None  # [rank, inputs]
    up: Tensor  # [outputs, rank]; without `down`, of the tensor's own shape

    def add_to(self, y: Tensor, x: Tensor) -> Tensor:
        """Add the update's output for `x` to the base layer's output `y`. In place, which spares two passes over it."""
        return self.add_up(y, self.project_down(x))

    def project_down(self, x: Tensor) -> Tensor:
        return x if self.down is None else F.linear(x.to(self.down.dtype), self.down)

    def add_up(self, y: Tensor, narrow: Tensor) -> Tensor:
        """Finish `add_to`, given the result of `project_down`."""
        y.view(-1, len(self.up)).addmm_(narrow.reshape(-1, self.up.shape[1]).to(y.dtype), self.up.T.to(y.dtype))
        return y

    def with_columns(self, select: Callable[[Tensor], Tensor]) -> "LoRAWeights":
        """Return the update to some of the matrix's columns."""
        return LoRAWeights(None, select(self.up)) if self.down is None else self._replace(down=select(self.down))

    def to(self, target: torch.device | torch.dtype, non_blocking: bool = False) -> "LoRAWeights":
        down = None if self.down is None else self.down.to(target, non_blocking=non_blocking)
        return LoRAWeights(down, self.up.to(target, non_blocking=non_blocking))

    def pinned(self) -> "LoRAWeights":
        """Return a low-rank update in pinned host memory. One of full rank may take gigabytes, and stays as it is."""
        return self if self.down is None else LoRAWeights(self.down.pin_memory(), self.up.pin_memory())


def swiglu(paired: Tensor) -> Tensor:
    """Return `up * silu(gate)`, where the channels of `paired` alternate between up and gate."""
    return paired[..., 0::2] * F.silu(paired[..., 1::2])


def apply_prologue(x: Tensor, prologue: Prologue) -> Tensor:
    """Apply the norm or the activation that precedes a matmul. A `ResidualNorm` also has its `total` filled."""
    if isinstance(prologue, ResidualNorm):
        return normalize(prologue.total.copy_(normalize(x, prologue.post, prologue.residual)), prologue.pre)
    if isinstance(prologue, Norm):
        return normalize(x, prologue)
    if isinstance(prologue, SigmoidGate):
        return x * prologue.logits.sigmoid()
    return x if prologue is None else F.gelu(x, approximate="tanh")


def quantize_for(x: Tensor, weight: Matrix) -> Matrix:
    """Return the activations `x` in the format in which `weight` multiplies them."""
    if weight.activation_format == "fp8":
        return quantize_fp8(x)
    if weight.activation_format == "int8":
        return quantize_int8(x, weight.rotation)
    return Matrix(x)


def product(x: Tensor, weight: Matrix) -> Tensor:
    """Return `x @ weight.T`. With a quantized weight the result is float32."""
    return _operand_product(quantize_for(x, weight), weight)


def _operand_product(operand: Matrix, weight: Matrix) -> Tensor:
    if weight.format == "unquantized":
        return F.linear(operand.values, weight.values)
    return F.linear(operand.apply_scale(), weight.apply_scale())


def linear(
    x: Tensor,
    weight: Matrix,
    prologue: Prologue = None,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    lora: LoRAWeights | None = None,
    gated: bool = False,
    gather: Gather | None = None,
) -> Tensor:
    """Return `residual + prologue(x) @ (weight + lora).T + bias` for `x [tokens, inputs]`.

    With `gated`, return `swiglu` of that. A gated layer has no residual.
    """
    x = apply_prologue(x, prologue)
    operand, narrow = quantize_for(x, weight), [] if lora is None else [lora.project_down(x)]
    if gather is not None:
        operand, narrow = gather(operand, *narrow)
    y = _operand_product(operand, weight)
    y = y if lora is None else lora.add_up(y, narrow[0])
    y = y if bias is None else y + bias
    y = y if residual is None else residual + y
    return (swiglu(y) if gated else y).to(x.dtype)


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, upsample: bool = False) -> Tensor:
    """Convolve `x [N, C, H, W]` with stride 1, padded with zeros so that it keeps its size.

    With `upsample`, each pixel is first repeated 2 x 2 times.
    """
    return F.conv2d(F.interpolate(x, scale_factor=2) if upsample else x, weight, bias, padding=weight.shape[-1] // 2)
