"""Keeps float32 convolutions exact on a GPU, without touching torch's process-wide settings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ExactConvolutions(TorchFunctionMode):
    """Within this context, the current thread's float32 convolutions do not use TF32.

    By default cuDNN rounds their operands to a ten-bit mantissa, which `dtype="float32"` must not do. The flag
    `torch.backends.cudnn.allow_tf32` would also change the results of the caller's other threads.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.conv2d, torch.conv3d) and args[0].is_cuda and args[0].dtype == torch.float32:
            func = _convolve_without_tf32
        return func(*args, **kwargs or {})


def _convolve_without_tf32(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    if x.ndim < weight.ndim:  # one sample without a batch axis, which cuDNN needs
        return _convolve_without_tf32(x[None], weight, bias, stride, padding, dilation, groups)[0]
    axes = weight.ndim - 2

    def for_each_axis(size: int | Sequence[int]) -> Sequence[int]:
        return [size] * axes if isinstance(size, int) else size

    sizes = for_each_axis(padding), for_each_axis(stride), for_each_axis(dilation)
    y = torch.cudnn_convolution(x, weight, *sizes, groups, benchmark=False, deterministic=False, allow_tf32=False)
    return y if bias is None else y + bias.view(-1, *[1] * axes)
