"""Formats the replies of /v1/images/generations and /v1/images/edits."""

import io
import json
import zipfile
from collections.abc import Iterator

from fastapi import Response
from PIL import Image

from diptych.request import image_seed
from diptych.result import Event, Preview, Progress, Result, TextDelta
from diptych.server.replies.errors import json_response
from diptych.server.replies.reply import Json, Reply, to_base64, token_counts


class GenerationReply(Reply):
    """The reply of /v1/images/generations."""

    HAS_EVENT_NAMES = True
    KIND = "image_generation"
    OBJECT = "image.generation.chunk"

    def response(self, result: Result) -> Response:
        if self.parsed.options.response_format == "file":
            return self._file(result)
        return json_response({"created": self.created, "model": self.parsed.model, **self._body(result)})

    def chunks(self, event: Event) -> Iterator[Json]:
        common = {
            "object": self.OBJECT,
            "model": self.parsed.model,
            "created": self.created,
            "created_at": self.created,
        }
        return (common | fields for fields in self._fields(event))

    def _fields(self, event: Event) -> Iterator[Json]:
        match event:
            case TextDelta(text):
                yield {"type": "ar_delta", "delta": text, "index": 0}
            case Progress(step, total):
                yield {"type": "progress", "step": step, "total": total}
            case Preview(image, image_index, index):
                fields = {"type": f"{self.KIND}.partial_image", "b64_json": to_base64(self.encode(image))}
                yield fields | {"index": image_index, "partial_image_index": index} | self._image_format(image)
            case Result():
                yield from self._final_events(self._body(event))

    def _final_events(self, body: Json) -> Iterator[Json]:
        """Yield the events that end a stream: one for each image."""
        shared = {name: value for name, value in body.items() if name != "data"}
        items: list[Json] = body["data"] or [{}]  # a text answer has no image, but still needs its last event
        for index, item in enumerate(items):
            yield {"type": f"{self.KIND}.completed", "index": index} | shared | item
            # The trajectory of all images is large, so only the first event has it.
            shared = {name: value for name, value in shared.items() if not name.startswith("trajectory_")}

    def _image_format(self, image: Image.Image) -> Json:
        return {
            "size": f"{image.width}x{image.height}",
            "output_format": self.parsed.options.output_format,
            "background": "transparent" if self.is_transparent(image) else "opaque",
            "quality": "high",
        }

    def _items(self, result: Result) -> list[Json]:
        """Return the entries of `data`. OpenAI's schema lets their fields be absent, but not null."""
        options, files = self.parsed.options, list(self.files(result))
        urls = self.stored_urls(files) if options.response_format == "url" else None
        items = []
        for number, file in enumerate(files):
            item: Json = {"seed": image_seed(result.seed, number)}
            if urls:
                item["url"] = urls[number]
            if not urls or options.stream:  # a stream's last events must hold the image itself
                item["b64_json"] = to_base64(file)
            if (revised := self.revised_prompt(result)) is not None:
                item["revised_prompt"] = revised
            items.append(item)
        return items

    def _body(self, result: Result) -> Json:
        prompt, output = token_counts(result)
        usage: Json = {"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output}
        from_images = int(result.timings.get("input_image_tokens", 0))
        usage["input_tokens_details"] = {"text_tokens": prompt - from_images, "image_tokens": from_images}
        body = {
            "data": self._items(result),
            "usage": usage,
            "cot_output": result.text or None,
            "metrics": result.timings,
        }
        if result.images:
            body |= self._image_format(result.images[0])
        return body | self.extra_fields(result)

    def _file(self, result: Result) -> Response:
        """Return the image itself, or a zip archive of several."""
        kind = self.parsed.options.output_format
        headers = {"X-Seed": str(result.seed), "X-Warnings": json.dumps(self.warnings(result))}
        suffix = kind if len(result.images) == 1 else "zip"
        headers["Content-Disposition"] = f'attachment; filename="diptych-{result.seed}.{suffix}"'
        if len(result.images) == 1:
            return Response(next(self.files(result)), headers=headers, media_type=f"image/{kind}")
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for number, file in enumerate(self.files(result)):
                archive.writestr(f"image_{number}.{kind}", file)
        return Response(buffer.getvalue(), headers=headers, media_type="application/zip")


class EditReply(GenerationReply):
    """The reply of /v1/images/edits."""

    KIND = "image_edit"
    OBJECT = "image.edit.chunk"

    def _final_events(self, body: Json) -> Iterator[Json]:
        # vLLM-Omni's clients wait for this event. OpenAI's do not know it, and only they set partial_images.
        if self.parsed.request.partial_images is None:
            yield {"type": "image"} | body
        yield from super()._final_events(body)
