"""The replies of /v1/chat/completions."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import Response
from PIL import Image

from diptych.result import Event, Preview, Progress, Result, TextDelta
from diptych.server.errors import json_response
from diptych.server.replies import Json, Reply, tokens_of


@dataclass
class Chat(Reply):
    NAMES_EVENTS = False

    _text: str = ""
    _sent: int = 0
    _opened: bool = False

    def whole(self, result: Result) -> Response:
        message: Json = {"role": "assistant", "content": self._cut(result.text)}
        if result.images:
            message |= {"content": self._parts(result), "reasoning_content": result.text or None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish_reason(result)}
        return json_response(self._frame("chat.completion", [choice]) | self._usage(result) | self.facts(result))

    def chunks(self, event: Event) -> Iterator[Json]:
        if not self._opened:
            self._opened = True
            yield self._chunk({"role": "assistant"})
        match event:
            case TextDelta(text) if self.order.request.output == "image":
                yield self._chunk({"reasoning_content": text})
            case TextDelta(text):
                self._text += text
                unsure = max(map(len, self.order.delivery.stop), default=1) - 1  # may yet become a stop string
                yield from self._answer(len(self._text) - unsure)
            case Progress(step, total):
                yield self._chunk({}) | {"progress": {"step": step, "total": total}}
            case Preview(image, picture, index):
                preview = {"index": picture, "partial_image_index": index, "url": self._url(image)}
                yield self._chunk({}) | {"partial_image": preview}
            case Result():
                yield from [self._chunk({"content": self._parts(event)})] if event.images else self._answer(None)
                yield self._chunk({}, self._finish_reason(event)) | self.facts(event)
                if self.order.delivery.stream_options.get("include_usage"):
                    yield self._frame("chat.completion.chunk", []) | self._usage(event)

    def _answer(self, end: int | None) -> Iterator[Json]:
        if new := self._cut(self._text)[self._sent : end and max(end, 0)]:
            self._sent += len(new)
            yield self._chunk({"content": new})

    def _cut(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self.order.delivery.stop if stop in text), default=None)]

    def _finish_reason(self, result: Result) -> str:
        spent = len(result.token_ids) == result.settings.get("max_new_tokens")
        return "length" if spent and not result.images and self._cut(result.text) == result.text else "stop"

    def _url(self, image: Image.Image) -> str:
        return f"data:image/{self.order.delivery.output_format};base64,{self.base64(image)}"

    def _parts(self, result: Result) -> list[Json]:
        return [
            {"type": "image_url", "image_url": {"url": self._url(image)}, "index": number, "seed": result.seed + number}
            | {"stage_durations": result.timings}
            for number, image in enumerate(result.images)
        ]

    def _usage(self, result: Result) -> Json:
        read, written = tokens_of(result)
        return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        return self._frame("chat.completion.chunk", [{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _frame(self, kind: str, choices: list[Json]) -> Json:
        frame = {"id": f"chatcmpl-{self.id}", "object": kind, "created": self.created, "model": self.model}
        return frame | {"choices": choices}
