"""Formats the replies of /v1/chat/completions."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from fastapi import Response

from diptych.request import image_seed
from diptych.result import Event, Preview, Progress, Result, TextDelta, TokenLogprob, token_logprobs_of
from diptych.server.replies.errors import json_response
from diptych.server.replies.reply import Json, Reply, to_base64, token_counts


@dataclass
class ChatReply(Reply):
    """A chat completion, with an answer in text or with images."""

    HAS_EVENT_NAMES = False

    _opened: bool = False  # whether the first chunk, with the role, has been sent
    _unsent: list[TokenLogprob] = field(default_factory=list)  # they go with the next chunk, which has their text

    def response(self, result: Result) -> Response:
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if result.images:
            message |= self._image_fields(result) | {"reasoning_content": result.text or None}
        logprobs = self._logprobs(token_logprobs_of(result))
        choice = {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": self._finish_reason(result)}
        return json_response(
            self._envelope("chat.completion", [choice]) | self._usage(result) | self.extra_fields(result)
        )

    def chunks(self, event: Event) -> Iterator[Json]:
        if not self._opened:
            self._opened = True
            yield self._chunk({"role": "assistant"})
        match event:
            case TokenLogprob():
                self._unsent.append(event)
            case TextDelta(text) if self.parsed.request.output == "image":
                yield self._chunk({"reasoning_content": text})
            case TextDelta(text):
                yield self._chunk({"content": text})
            case Progress(step, total):
                yield self._chunk({}) | {"progress": {"step": step, "total": total}}
            case Preview(image, image_index, index):
                url = self._data_url(self.encode(image))
                preview = {"index": image_index, "partial_image_index": index, "url": url}
                yield self._chunk({}) | {"partial_image": preview}
            case Result():
                if event.images:
                    yield self._chunk(self._image_fields(event))
                yield self._chunk({}, self._finish_reason(event)) | self.extra_fields(event)
                if self.parsed.options.stream_options.get("include_usage"):
                    yield self._envelope("chat.completion.chunk", []) | self._usage(event)

    def _finish_reason(self, result: Result) -> str:
        at_limit = len(result.token_ids) == result.settings.get("max_new_tokens")
        return "length" if at_limit and not result.images and not result.timings.get("stopped") else "stop"

    def _data_url(self, file: bytes) -> str:
        return f"data:image/{self.parsed.options.output_format};base64,{to_base64(file)}"

    def _image_fields(self, result: Result) -> Json:
        """Return the fields of a message or a delta that hold the images."""
        options, files = self.parsed.options, self.files(result)
        urls = self.stored_urls(files) if options.response_format == "url" else map(self._data_url, files)
        parts = [
            {"type": "image_url", "image_url": {"url": url}, "index": number, "seed": image_seed(result.seed, number)}
            for number, url in enumerate(urls)
        ]
        if options.chat_image_format == "images":
            return {"content": "", "images": parts}
        return {"content": [part | {"stage_durations": result.timings} for part in parts]}

    def _usage(self, result: Result) -> Json:
        prompt, output = token_counts(result)
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice: Json = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        if self._unsent:
            choice["logprobs"], self._unsent = self._logprobs(self._unsent), []
        return self._envelope("chat.completion.chunk", [choice])

    def _logprobs(self, tokens: list[TokenLogprob]) -> Json | None:
        """Return OpenAI's `logprobs` of a choice, with `forced` added to each token."""
        content = []
        for token in tokens:
            top = [self._describe_token(*pair) for pair in token.top_logprobs.items()]
            entry = self._describe_token(token.token_id, token.logprob)
            content.append(entry | {"top_logprobs": top, "forced": token.forced})
        return {"content": content, "refusal": None} if content else None

    def _describe_token(self, token_id: int, logprob: float) -> Json:
        if self.tokenizer is None:  # an image token is named as vLLM names a token by its id
            return {"token": f"token_id:{token_id}", "logprob": logprob, "bytes": None}
        data = self.tokenizer.token_bytes(token_id)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        envelope = {"id": f"chatcmpl-{self.id}", "object": kind, "created": self.created}
        return envelope | {"model": self.parsed.model, "choices": choices}
