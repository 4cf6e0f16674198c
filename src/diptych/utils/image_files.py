"""Encodes generated images as PNG, JPEG or WebP, for the command line, `Result.save` and the server."""

import io
import json
import re
import struct
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any, Literal

from PIL import Image, PngImagePlugin

from diptych.utils.colors import on_white

ImageFormat = Literal["png", "jpeg", "webp"]

IMAGE_FORMATS: Mapping[str, ImageFormat] = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
RECORD_KEY = "diptych"

# IPTC's mark for media that a generative model has made.
GENERATED_MARK = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"
_XMP = (
    '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/">'
    f"<Iptc4xmpExt:DigitalSourceType>{GENERATED_MARK}"
    '</Iptc4xmpExt:DigitalSourceType></rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
).encode()
_AUTOMATIC1111_SAMPLERS = {"euler": "Euler", "euler_ancestral": "Euler a", "dpmpp_2m": "DPM++ 2M", "unipc": "UniPC"}

_STRIPS = 8
_RGB, _RGBA = 2, 6  # PNG's color types
_UP = 2  # the PNG filter that subtracts the row above
_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"


def encode_image(
    image: Image.Image, image_format: ImageFormat = "png", *, quality: int = 95, record: Mapping[str, Any] | None = None
) -> bytes:
    """Return an image as an 8-bit file that is marked as generated. `quality` is for JPEG and WebP.

    `record` is what `diptych.result.record_of` returns. Only a PNG holds it, both as it is and in Automatic1111's form.
    """
    if image_format == "jpeg":
        image = on_white(image)
    has_alpha = image.mode == "RGBA"
    image = image.convert("RGBA" if has_alpha else "RGB")
    image.info = {}  # Pillow would write a source image's comment or color profile
    if image_format != "png":
        image.save(file := io.BytesIO(), image_format, quality=quality, xmp=_XMP)
        return file.getvalue()
    info = PngImagePlugin.PngInfo()
    if record is not None:
        info.add_text("parameters", _automatic1111_parameters(record, image.size))
        info.add_itxt(RECORD_KEY, json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace"))
    info.add_itxt("XML:com.adobe.xmp", _XMP)
    header = struct.pack(">IIBBBBB", image.width, image.height, 8, _RGBA if has_alpha else _RGB, 0, 0, 0)
    chunks = [(b"IHDR", header), *(chunk[:2] for chunk in info.chunks), (b"IDAT", _compress(image)), (b"IEND", b"")]
    return b"".join([b"\x89PNG\r\n\x1a\n", *(_chunk(kind, data) for kind, data in chunks)])


def _automatic1111_parameters(record: Mapping[str, Any], size: tuple[int, int]) -> str:
    """Return the prompt, the negative prompt, and a last line of `Name: value` pairs."""
    settings = record["settings"]
    if "messages" in record:
        prompt = "".join(part.get("text", "") for part in record["messages"][-1]["content"])
    else:
        prompt = record.get("prompt") or ""
    sampler = settings.get("sampler", "euler")
    guidance = settings.get("guidance_scale")
    model = _stem(record["denoiser"]) if "denoiser" in record else PurePath(settings.get("model", "")).name
    values = {
        "Steps": settings.get("num_inference_steps"),
        "Sampler": _AUTOMATIC1111_SAMPLERS.get(sampler, sampler),
        "Schedule type": settings["scheduler"].capitalize() if "scheduler" in settings else None,
        "CFG scale": None if guidance is None else round(guidance + record.get("guidance_offset", 0), 10),
        "Seed": record["seed"],
        "Size": f"{size[0]}x{size[1]}",
        "Model": model or None,
        "Denoising strength": settings.get("strength"),
    }

    def quote(value: object) -> str:
        return json.dumps(value, ensure_ascii=False) if re.search('[,:"\n]', str(value)) else str(value)

    def literal(text: str) -> str:  # the format has no escapes, and readers split the text at these labels
        return re.sub(r"(Negative prompt|Steps):", r"\1 :", text)

    loras, scales = settings.get("lora", []), settings.get("lora_scale", [])
    if isinstance(loras, str):
        loras, scales = [loras], [scales]
    for name, scale in zip(loras, scales, strict=True):
        prompt += f" <lora:{re.sub(r'[:<>]', '_', _stem(name))}:{scale:g}>"

    lines = [literal(prompt)]
    if negative := settings.get("negative_prompt"):
        lines.append(f"Negative prompt: {literal(negative)}")
    lines.append(", ".join(f"{name}: {quote(value)}" for name, value in values.items() if value is not None))
    return "\n".join(lines).replace("\0", " ").encode(errors="backslashreplace").decode()


def _stem(name: str) -> str:
    """Return the name by which Automatic1111 knows a file or a folder of weights."""
    return re.sub(r"\.(safetensors|sft|gguf)$", "", PurePath(name).name, flags=re.IGNORECASE)


def _compress(image: Image.Image) -> bytes:
    """Return a PNG's pixel data, compressed in strips on several cores, since a reply waits for it.

    At 1024 x 1024 the strips share 45 ms of CPU time. Pillow takes 80 ms on one core with the same zlib settings.
    """
    import numpy as np  # here, so that the command line starts without it

    pixels = np.asarray(image).reshape(image.height, -1)
    rows = np.full((image.height, 1 + pixels.shape[1]), _UP, np.uint8)
    rows[:, 1:] = pixels
    rows[1:, 1:] -= pixels[:-1]
    with ThreadPoolExecutor(_STRIPS) as pool:
        strips = list(pool.map(_deflate, [strip.tobytes() for strip in np.array_split(rows, _STRIPS)]))
    return b"".join([_ZLIB_HEADER, *strips, _LAST_BLOCK, zlib.adler32(rows.data).to_bytes(4)])


def _deflate(strip: bytes) -> bytes:
    """Compress one strip. A full flush ends on a byte boundary with no back references, so strips can be joined."""
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return compressor.compress(strip) + compressor.flush(zlib.Z_FULL_FLUSH)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return b"".join([len(data).to_bytes(4), kind, data, zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)])
