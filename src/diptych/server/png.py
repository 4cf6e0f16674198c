"""A PNG encoder that compresses strips on several cores. Pillow uses one, which would dominate the server's latency."""

import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

_STRIPS = 8
_UP = 2  # the filter that subtracts the row above
_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"


def encode_png(image: Image.Image) -> bytes:
    """Return an image as an 8-bit RGB PNG file."""
    pixels = np.asarray(image.convert("RGB")).reshape(image.height, -1)
    rows = np.full((image.height, 1 + pixels.shape[1]), _UP, np.uint8)
    rows[:, 1:] = pixels
    rows[1:, 1:] -= pixels[:-1]
    with ThreadPoolExecutor(_STRIPS) as pool:
        strips = list(pool.map(_deflate, [strip.tobytes() for strip in np.array_split(rows, _STRIPS)]))
    data = b"".join([_ZLIB_HEADER, *strips, _LAST_BLOCK, zlib.adler32(rows.data).to_bytes(4)])
    header = struct.pack(">IIBBBBB", image.width, image.height, 8, 2, 0, 0, 0)  # 8-bit RGB
    return b"".join([b"\x89PNG\r\n\x1a\n", _chunk(b"IHDR", header), _chunk(b"IDAT", data), _chunk(b"IEND", b"")])


def _deflate(strip: bytes) -> bytes:
    """Compress one strip. A full flush ends on a byte boundary with no back references, so strips can be joined."""
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return compressor.compress(strip) + compressor.flush(zlib.Z_FULL_FLUSH)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return b"".join([len(data).to_bytes(4), kind, data, zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)])
