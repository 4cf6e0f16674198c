"""What the replies of all routes share. Pictures are encoded here, so call these outside the event loop."""

import base64
import io
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fastapi import Response
from PIL import Image

from diptych.result import Event, Result, revised_prompt
from diptych.server.png import encode_png
from diptych.server.request_parser import Order

Json = dict[str, Any]


@dataclass
class Reply:
    order: Order
    id: str
    model: str
    created: int = field(default_factory=lambda: int(time.time()))

    NAMES_EVENTS: ClassVar[bool]

    def whole(self, result: Result) -> Response:
        raise NotImplementedError

    def chunks(self, event: Event) -> Iterator[Json]:
        """What a stream says of an event."""
        raise NotImplementedError

    def encode(self, image: Image.Image) -> bytes:
        delivery, file = self.order.delivery, io.BytesIO()
        if delivery.output_format == "png":
            return encode_png(image)
        image.save(file, delivery.output_format, quality=delivery.output_compression)
        return file.getvalue()

    def base64(self, image: Image.Image) -> str:
        return base64.b64encode(self.encode(image)).decode()

    def facts(self, result: Result) -> Json:
        """What we add to OpenAI's fields."""
        found: Json = {name: getattr(result, name) for name in ("seed", "settings", "timings", "text", "token_ids")}
        found |= {"revised_prompt": revised_prompt(result), "warnings": self.order.warnings + result.warnings}
        if result.latents is not None:
            values = base64.b64encode(result.latents.numpy().tobytes()).decode()
            found["latents"] = {"shape": list(result.latents.shape), "dtype": "float32", "b64": values}
        return found


def size_of(image: Image.Image) -> str:
    return f"{image.width}x{image.height}"


def tokens_of(result: Result) -> tuple[int, int]:
    """Read, in all phases and branches, and written."""
    return int(result.timings["prefill_tokens"] + result.timings["reused_tokens"]), len(result.token_ids)
