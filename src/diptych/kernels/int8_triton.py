"""The pieces of `int8.quantize` that Triton kernels fuse with their own work."""

import triton
import triton.language as tl

ROTATION_TILE = 256  # `rotate` takes whole tiles of 16 x 16 columns


@triton.jit
def _hadamard_signs(SIZE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return the 16 x 16 block-diagonal matrix whose blocks are the signs of the Hadamard matrix of `SIZE` <= 16."""
    differing = tl.arange(0, 16)[:, None] ^ tl.arange(0, 16)[None, :]
    negative = ((differing & 3) == 3) ^ ((differing >> 2) == 3)
    return tl.where(differing < SIZE, tl.where(negative, -1.0, 1.0), 0.0).to(dtype)


@triton.jit
def rotate(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return `hadamard.rotate` of a run of columns, times the square root of `SIZE`, as float32 `[tiles, 16, 16]`.

    The matrix for 256 columns is the Kronecker square of that for 16. So the tensor cores can apply it to a tile as
    one small product from the left and one from the right.
    """
    TILES: tl.constexpr = x.shape[0] // 256
    tiles = x.reshape(TILES, 16, 16)
    right = _hadamard_signs(min(SIZE, 16), x.dtype)[None].broadcast_to(TILES, 16, 16)
    if SIZE <= 16:
        rotated = tl.dot(tiles, right)
    else:
        halfway = tl.dot(_hadamard_signs(SIZE // 16, x.dtype)[None].broadcast_to(TILES, 16, 16), tiles)
        high = halfway.to(x.dtype)  # two 16-bit halves carry the float32 sums through the second product
        rotated = tl.dot((halfway - high.to(tl.float32)).to(x.dtype), right, tl.dot(high, right))
    return rotated


@triton.jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    """Round floats in INT8's range half to even. Adding 1.5 * 2^23 does that faster than the conversion unit."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
