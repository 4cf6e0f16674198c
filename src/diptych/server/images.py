"""The replies of /v1/images."""

import io
import json
import zipfile
from collections.abc import Iterator

from fastapi import Response
from PIL import Image

from diptych.result import Event, Preview, Progress, Result, TextDelta, revised_prompt
from diptych.server.errors import json_response
from diptych.server.replies import Json, Reply, size_of, tokens_of


class Generation(Reply):
    NAMES_EVENTS, KIND, OBJECT = True, "image_generation", "image.generation.chunk"

    def whole(self, result: Result) -> Response:
        if self.order.delivery.response_format == "file":
            return self._file(result)
        return json_response({"created": self.created, "model": self.model, **self._pictures(result)})

    def chunks(self, event: Event) -> Iterator[Json]:
        common = {"object": self.OBJECT, "model": self.model, "created": self.created, "created_at": self.created}
        return (common | fields for fields in self._fields(event))

    def _fields(self, event: Event) -> Iterator[Json]:
        match event:
            case TextDelta(text):
                yield {"type": "ar_delta", "delta": text, "index": 0}
            case Progress(step, total):
                yield {"type": "progress", "step": step, "total": total}
            case Preview(image, picture, index):
                fields = {"type": f"{self.KIND}.partial_image", "b64_json": self.base64(image), "index": picture}
                yield fields | {"partial_image_index": index} | self._form(image)
            case Result():
                yield from self._ending(self._pictures(event))

    def _ending(self, whole: Json) -> Iterator[Json]:
        rest = {name: value for name, value in whole.items() if name != "data"}
        pictures: list[Json] = whole["data"] or [{}]  # an answer has none
        for index, picture in enumerate(pictures):
            yield {"type": f"{self.KIND}.completed", "index": index} | rest | picture

    def _form(self, image: Image.Image) -> Json:
        kind = self.order.delivery.output_format
        return {"size": size_of(image), "output_format": kind, "background": "opaque", "quality": "high"}

    def _pictures(self, result: Result) -> Json:
        revised, (read, written) = revised_prompt(result), tokens_of(result)
        data = [
            {"b64_json": self.base64(image), "url": None, "revised_prompt": revised, "seed": result.seed + number}
            for number, image in enumerate(result.images)
        ]
        usage: Json = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        usage["input_tokens_details"] = {"text_tokens": read, "image_tokens": 0}
        found = {"data": data, "usage": usage, "cot_output": result.text or None, "metrics": result.timings}
        return found | (self._form(result.images[0]) if data else {}) | self.facts(result)

    def _file(self, result: Result) -> Response:
        kind = self.order.delivery.output_format
        headers = {"X-Seed": str(result.seed), "X-Warnings": json.dumps(self.order.warnings + result.warnings)}
        if len(result.images) == 1:
            return Response(self.encode(result.images[0]), headers=headers, media_type=f"image/{kind}")
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for number, image in enumerate(result.images):
                archive.writestr(f"image_{number}.{kind}", self.encode(image))
        return Response(file.getvalue(), headers=headers, media_type="application/zip")


class Edit(Generation):
    KIND, OBJECT = "image_edit", "image.edit.chunk"

    def _ending(self, whole: Json) -> Iterator[Json]:
        if self.order.request.partial_images is None:  # else the client is surely not one of vLLM-Omni
            yield {"type": "image"} | whole
        yield from super()._ending(whole)
