"""What the replies of all routes have in common."""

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
from diptych.server.request_parser import ParsedRequest

Json = dict[str, Any]


@dataclass
class Reply:
    """Formats one request's reply. Its methods encode images, so call them outside the event loop."""

    parsed: ParsedRequest
    id: str
    model: str
    created: int = field(default_factory=lambda: int(time.time()))

    HAS_EVENT_NAMES: ClassVar[bool]  # whether its server-sent events have an `event:` line

    def response(self, result: Result) -> Response:
        """Return the whole reply, for a request that does not stream."""
        raise NotImplementedError

    def chunks(self, event: Event) -> Iterator[Json]:
        """Yield the chunks that a stream sends for an event."""
        raise NotImplementedError

    def encode(self, image: Image.Image) -> bytes:
        """Return an image as a file in the requested format."""
        options, file = self.parsed.options, io.BytesIO()
        if options.output_format == "png":
            return encode_png(image)
        image.save(file, options.output_format, quality=options.output_compression)
        return file.getvalue()

    def base64(self, image: Image.Image) -> str:
        return base64.b64encode(self.encode(image)).decode()

    def extra_fields(self, result: Result) -> Json:
        """Return the fields that Diptych adds to OpenAI's."""
        fields: Json = {name: getattr(result, name) for name in ("seed", "settings", "timings", "text", "token_ids")}
        fields |= {"revised_prompt": revised_prompt(result), "warnings": self.parsed.warnings + result.warnings}
        if result.latents is not None:
            values = base64.b64encode(result.latents.numpy().tobytes()).decode()
            fields["latents"] = {"shape": list(result.latents.shape), "dtype": "float32", "b64": values}
        return fields


def size_of(image: Image.Image) -> str:
    return f"{image.width}x{image.height}"


def token_counts(result: Result) -> tuple[int, int]:
    """Return the number of prompt tokens, over all phases and CFG branches, and the number of decoded tokens."""
    return int(result.timings["prefill_tokens"] + result.timings["reused_tokens"]), len(result.token_ids)
