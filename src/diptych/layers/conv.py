"""The convolution of the 2D VAEs."""

from torch import Tensor, nn

from diptych.layers.build_config import BuildConfig


class Conv2d(nn.Conv2d):
    """A convolution that keeps the image's size. With `upsample`, it first doubles the size by repeating pixels."""

    def __init__(
        self, inputs: int, outputs: int, build_config: BuildConfig, size: int = 3, upsample: bool = False
    ) -> None:
        super().__init__(inputs, outputs, size, padding=size // 2)
        self.kernels, self.upsample = build_config.kernels, upsample

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        return self.kernels.conv2d(x, self.weight, self.bias, self.upsample)
