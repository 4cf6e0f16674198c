"""Turns NumPy arrays and torch tensors into PIL images, without importing torch."""

from typing import Any

from PIL import Image

_CHANNELS = (1, 3, 4)
_ROUNDING = 0.01  # how far a float may lie outside 0 to 1, as after a resize in half precision


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "ndim")


def image_from_array(array: Any, is_mask: bool = False) -> Image.Image:
    """Return a copy of an array as an 8-bit image, or raise `ValueError` with what to write instead.

    Its channels may come first or last, and a batch of one is unwrapped. A mask of integers may be 0 and 1.
    """
    import numpy as np  # here, so that the command line starts without it

    is_tensor = hasattr(array, "detach")
    if is_tensor:
        array = (array.float() if array.is_floating_point() else array).detach().cpu()
    values = np.asarray(array)
    shape = list(values.shape)
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    if values.ndim == 3:
        may_be_first, may_be_last = values.shape[0] in _CHANNELS, values.shape[2] in _CHANNELS
        if may_be_first and (is_tensor or not may_be_last):  # where both fit, each library's custom decides
            values = values.transpose(1, 2, 0)
        if values.shape[2] == 1:
            values = values[..., 0]
    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in _CHANNELS)):
        raise ValueError(
            f"its shape is {shape}, and one image is [height, width], or has 1, 3 or 4 channels before or after those"
        )
    if values.dtype.kind not in "biuf":
        raise ValueError(f"it holds {values.dtype} values, and an image has integers or floats")

    lowest, highest = float(values.min()), float(values.max())
    found = f"its values go from {lowest:g} to {highest:g}"
    if values.dtype.kind == "f":
        if not -_ROUNDING <= lowest <= highest <= 1 + _ROUNDING:
            raise ValueError(
                f"{found}, and floats should go from 0 to 1; write x / 255, (x + 1) / 2 or x.clip(0, 1), as fits"
            )
        white = 1
    elif values.dtype.kind == "b" or (is_mask and highest == 1 and lowest >= 0):
        white = 1
    else:
        white = 65535 if values.dtype == np.uint16 else 255
        if lowest < 0 or highest > white:
            raise ValueError(f"{found}, and integers should go from 0 to 255")
    if values.dtype != np.uint8 or white != 255:
        values = (values.astype(np.float32) * (255 / white)).round().clip(0, 255)
    return Image.fromarray(values.astype(np.uint8, order="C"))
