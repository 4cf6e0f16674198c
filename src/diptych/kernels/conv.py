"""The 2D VAEs' convolution, in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, upsample: bool = False) -> Tensor:
    """Convolve `x [N, C, H, W]` with stride 1, padded with zeros so that it keeps its size.

    With `upsample`, each pixel is first repeated 2 x 2 times.
    """
    return F.conv2d(F.interpolate(x, scale_factor=2) if upsample else x, weight, bias, padding=weight.shape[-1] // 2)
