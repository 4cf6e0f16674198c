"""What the replies of all routes have in common."""

import base64
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fastapi import Response
from PIL import Image

from diptych.family import families
from diptych.models.common.tokenizer import Tokenizer
from diptych.result import Event, Provenance, Result, logprob_fields, record_of, tensors_of
from diptych.server.parsing.request_parser import ParsedRequest
from diptych.server.replies.image_store import FILES, ImageStore
from diptych.utils.colors import on_white
from diptych.utils.image_files import encode_image

Json = dict[str, Any]


@dataclass
class Reply:
    """Formats one request's reply. Its methods encode images, so call them outside the event loop."""

    parsed: ParsedRequest
    id: str
    store: ImageStore
    tenant: str  # who owns its stored images
    base_url: str
    tokenizer: Tokenizer | None = None  # of the AR phase's tokens, if they are text
    created: int = field(default_factory=lambda: int(time.time()))

    HAS_EVENT_NAMES: ClassVar[bool]  # whether its server-sent events have an `event:` line

    def response(self, result: Result) -> Response:
        """Return the whole reply, for a request that does not stream."""
        raise NotImplementedError

    def chunks(self, event: Event) -> Iterator[Json]:
        """Yield the chunks that a stream sends for an event."""
        raise NotImplementedError

    def encode(self, image: Image.Image, record: Json | None = None) -> bytes:
        """Return an image as a file in the requested format."""
        options = self.parsed.options
        image = on_white(image) if options.background == "opaque" else image
        return encode_image(image, options.output_format, quality=options.output_compression, record=record)

    def is_transparent(self, image: Image.Image) -> bool:
        """Return whether an image's file has a transparent part. A model's alpha is not quite 255 even without one."""
        options = self.parsed.options
        if image.mode != "RGBA" or options.output_format == "jpeg" or options.background == "opaque":
            return False
        return any(image.getchannel("A").histogram()[:128])

    def warnings(self, result: Result) -> list[str]:
        """Return those of the request and of its result, and one if a transparent background did not come about."""
        options, family = self.parsed.options, families()[result.settings["family"]]
        warnings = self.parsed.warnings + result.warnings
        if options.background != "transparent" or all(map(self.is_transparent, result.images)):
            return warnings
        if not family.has_alpha:
            reason = f"{family.name} generates no transparency"
        elif options.output_format == "jpeg":
            reason = "a JPEG has no alpha channel; set output_format to png or webp"
        else:
            reason = (
                f"{family.name} goes by the prompt alone, so ask there for an RGBA image with a transparent background"
            )
        return [*warnings, f"background is 'transparent', but an image is opaque: {reason}."]

    def files(self, result: Result) -> Iterator[bytes]:
        """Yield the files of a result's images, with their records if the request asks for them."""
        for number, image in enumerate(result.images):
            yield self.encode(image, record_of(result, number) if self.parsed.options.embed_record else None)

    def stored_urls(self, files: Iterable[bytes]) -> list[str]:
        """Put a result's files into the store, and return their URLs."""
        names = self.store.add(list(files), self.parsed.options.output_format, self.tenant)
        return [f"{self.base_url}{FILES}/{name}" for name in names]

    def revised_prompt(self, result: Result) -> str | None:
        return families()[result.settings["family"]].revised_prompt(result.text)

    def extra_fields(self, result: Result) -> Json:
        """Return the fields that Diptych adds to OpenAI's."""
        fields: Json = {name: getattr(result, name) for name in ("seed", "settings", "timings", "text", "token_ids")}
        fields |= {"revised_prompt": self.revised_prompt(result), "warnings": self.warnings(result)}
        fields["weight_version"] = result.weight_version
        if self.parsed.options.return_provenance:
            fields["provenance"] = provenance_json(result._provenance)
        for name, tensor in tensors_of(result).items():
            fields[name] = {"shape": list(tensor.shape), "dtype": "float32", "b64": to_base64(tensor.numpy().tobytes())}
        return fields | logprob_fields(result)


def provenance_json(provenance: Provenance) -> Json:
    """Return a provenance without the paths of its files. This may wait for the checksums of the weights."""
    return {name: value for name, value in vars(provenance).items() if name != "files"} | {
        "engine": provenance.engine()
    }


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def token_counts(result: Result) -> tuple[int, int]:
    """Return the number of tokens that were read, and the number of text and image tokens that were generated."""
    timings = result.timings
    prompt = timings.get("prompt_tokens", timings["prefill_tokens"] + timings["reused_tokens"])
    return int(prompt), len(result.token_ids) + int(timings.get("image_tokens", 0))
