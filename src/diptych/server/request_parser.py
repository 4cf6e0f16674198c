"""Turns an HTTP request's body into a `Request`, within the server's limits."""

import itertools
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, create_model, field_validator

from diptych.config.dialects import request_aliases
from diptych.errors import InputError
from diptych.request import Request, Tag, fields_tagged, with_images
from diptych.server.errors import HttpError
from diptych.server.media import read_image
from diptych.server.metrics import CHAT, EDITS
from diptych.server.settings import Limits, Settings
from diptych.server.state import ServerState
from diptych.utils.images import check_header
from diptych.utils.validation import Checked, suggest

IMAGE_FIELDS = ("image", "url", "reference_image", "images")

_SILENTLY_IGNORED = ("user", "safety_identifier", "metadata", "store", "return_stage_metrics", "prompt_cache_key")
_UNSUPPORTED = {
    **dict.fromkeys(("mask", "mask_image"), "these models edit without a mask; say in the prompt what to change"),
    **dict.fromkeys(("tools", "functions"), "these models call no tools"),
}
_OPENAI_ONLY = {"background", "quality", "style", "moderation", "input_fidelity", "logprobs", "top_logprobs"}
_OPENAI_ONLY |= {"logit_bias", "tool_choice", "parallel_tool_calls", "reasoning_effort", "service_tier"}
_NO_OP_VALUES = ("auto", "opaque", "lossless", "none", False)
_IMPLY_AN_IMAGE = {*fields_tagged(Tag.IMPLIES_IMAGE), "size", "num_outputs_per_prompt", "true_cfg_scale", "cfg_scale"}


class ReplyOptions(Checked):
    """The fields of a body that affect the reply's format, and not the result."""

    model: str | None = None
    """The model's id, as /v1/models lists it. It may be left out."""

    stream: bool = False
    """Reply with server-sent events."""

    stream_options: dict[str, Any] = Field(default_factory=dict)
    """For chat: {"include_usage": true} adds a last chunk with token counts."""

    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default_factory=list, max_length=4)
    """For chat: the answer ends before the first of these."""

    response_format: Literal["b64_json", "file"] = "b64_json"
    """With "file", the reply is the image itself, or a zip archive of several."""

    output_format: Literal["png", "jpeg", "webp"] = "png"

    output_compression: int = Field(default=100, ge=0, le=100)
    """The quality of a JPEG or WebP."""

    timeout: float | None = Field(default=None, gt=0)
    """A deadline in seconds. It has an effect only if it is earlier than the server's own."""

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("response_format", mode="before")
    @classmethod
    def _allow_plain_text(cls, kind: Any) -> Any:
        if isinstance(kind, dict) and kind != {"type": "text"}:
            raise ValueError("these models answer only in plain text")
        return "b64_json" if isinstance(kind, dict) else kind


# A validation error is titled with its class's name, and to the client these are fields of the request.
_ReplyFields = create_model("Request", __base__=ReplyOptions)


@dataclass(frozen=True)
class ParsedRequest:
    """A validated body: what to generate, how to reply, and the warnings that parsing it caused."""

    request: Request
    options: ReplyOptions
    warnings: list[str]


def parse_request(body: dict[str, Any], route: str, state: ServerState) -> ParsedRequest:
    """Validate a body and load its images' bytes. The cheapest checks come first, and no image is decoded here."""
    service = state.require_ready()
    answers_in_text = service.model.capabilities.answers_in_text
    warnings: list[str] = []
    fields = request_aliases.flatten(body)
    if route == CHAT and "modalities" not in fields:
        wants_image = not answers_in_text or _implies_image(body, fields)
        fields.setdefault("output", "image" if wants_image and "image" in service.outputs else "text")
    fields = request_aliases.translate(fields, warnings.append)

    options = _ReplyFields(**{name: fields.pop(name) for name in ReplyOptions.model_fields if name in fields})
    if options.model not in (None, "", state.name):
        raise HttpError(400, "model_not_found", f"This server has the model {state.name!r}, not {options.model!r}.")
    fields["images"] = [_image_source(image) for name in IMAGE_FIELDS for image in _as_list(fields.pop(name, []))]
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_normalize_message(message) for message in fields["messages"]]
    if fields.get("lora", "") != "":
        lora_fields = _resolve_lora(fields["lora"], state.settings.loras, warnings.append)
        fields = request_aliases.flatten(fields | {"lora": None, "extra_args": lora_fields})
    _drop_unknown_fields(fields, warnings.append)
    _warn_of_unused(fields, options, route, warnings.append)

    request = Request(**fields)
    if not answers_in_text and len(request.messages or ()) > 1:
        request = _as_one_turn(request, warnings.append)
    sources: list[Any] = []
    with_images(dict(request), sources.append)
    if route == EDITS and not sources:
        raise HttpError(422, "missing_image", "An edit needs an image: upload it as image, or name it as url.")
    _check_limits(request, len(sources), state.settings)
    return ParsedRequest(_with_image_bytes(request, state.settings), options, warnings)


def _implies_image(body: Mapping[str, Any], fields: Mapping[str, Any]) -> bool:
    """Return whether a chat request without `modalities` sets anything that only makes sense for an image."""
    names = {*fields, *(name for name, value in body.items() if value is not None)}
    return bool(names & _IMPLY_AN_IMAGE) or fields.get("bot_task") in ("image", "vanilla")


def _with_image_bytes(request: Request, settings: Settings) -> Request:
    """Return the request with each image's source replaced by its file's bytes, whose header has been checked."""
    numbers = itertools.count(1)

    def load(source: bytes | str) -> bytes:
        number = next(numbers)
        data = read_image(source, number, settings)
        check_header(data, number, settings.max_image_pixels)
        return data

    fields = with_images(dict(request), load)
    return request.model_copy(update={"images": fields["images"], "messages": fields["messages"]})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _image_source(image: Any) -> bytes | str:
    """Return the URL, path, base64 or bytes of an image, in any of the forms that clients send."""
    match image:
        case {"image_url": {"url": str(url)} | str(url)} | {"image": str(url)} | {"url": str(url)}:
            return url
        case str() | bytes():
            return image
    raise InputError(f"An image is {reprlib.repr(image)}, but it should be a file, base64, or a data: URL.")


def _resolve_lora(value: Any, served: Mapping[str, str], warn: Callable[[str], None]) -> dict[str, Any]:
    """Return the request fields for a `lora` that is a name, or an object in vLLM-Omni's form.

    A path is accepted only if the operator gave that very path.
    """
    entries = {key.removeprefix("lora_"): item for key, item in value.items()} if isinstance(value, dict) else {}
    name_keys = ("name", "adapter", "path", "local_path")
    candidates = [entries.get(key) for key in name_keys] if entries else [value]
    if unknown := sorted(entries.keys() - {*name_keys, "scale", "int_id"}):
        warn(f"In lora, {reprlib.repr(unknown)} will have no effect: a LoRA has a name and a scale.")
    paths = [path for candidate in candidates for name, path in served.items() if candidate in (name, path)]
    if not paths:
        choices = f"these LoRAs: {', '.join(served)}" if served else "no LoRAs; see --lora-modules"
        raise InputError(f"lora is {reprlib.repr(value)}, but this server has {choices}.")
    fields = {"lora": paths[0]}
    if "scale" in entries:
        fields["lora_scale"] = entries["scale"]
    return fields


def _normalize_message(message: Any) -> Any:
    """Return a chat message in the form that `Request` takes. What is malformed is left for `Request` to refuse."""
    if not isinstance(message, dict):
        return message
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list):
        content = [
            {"type": "image", "image": _image_source(item)}
            if isinstance(item, dict) and item.keys() & {"image", "image_url"}
            else item
            for item in content
        ]
    return {"role": "system" if role == "developer" else role, "content": content}


def _as_one_turn(request: Request, warn: Callable[[str], None]) -> Request:
    """Join the user's turns into one prompt, for a model that does not support conversations."""
    turns = [message["content"] for message in request.messages or () if message["role"] == "user"]
    if len(turns) < len(request.messages or ()):
        warn("The model does not support conversations: the user's turns are joined, and the others are left out.")
    items = [item for turn in turns for item in turn]
    prompt = " ".join(item["text"] for item in items if item["type"] == "text")
    images = [*request.images, *(item["image"] for item in items if item["type"] == "image")]
    given = {name: getattr(request, name) for name in request.model_fields_set}
    return Request.model_validate(given | {"messages": None, "prompt": prompt, "images": images})


def _drop_unknown_fields(fields: dict[str, Any], warn: Callable[[str], None]) -> None:
    """Remove the fields that `Request` lacks. Warn of those that the client may expect to have an effect."""
    unknown = []
    for name in [name for name in fields if name not in Request.model_fields]:
        value = fields.pop(name)
        if name in _UNSUPPORTED and value:
            raise InputError(f"{name} cannot be used: {_UNSUPPORTED[name]}.")
        if name in _OPENAI_ONLY and value not in _NO_OP_VALUES:
            warn(f"{name} has no effect: it is for other models.")
        elif name not in (*_UNSUPPORTED, *_OPENAI_ONLY, *_SILENTLY_IGNORED):
            unknown.append(name)
    if len(unknown) > 16:
        raise InputError(f"The request has {len(unknown)} unknown fields; /docs lists those that exist.")
    for name in unknown:
        known = [*Request.model_fields, *ReplyOptions.model_fields, "size"]
        warn(f"{reprlib.repr(name)} is unknown and has no effect; {suggest(name[:99], known)}")


def _warn_of_unused(fields: dict[str, Any], options: ReplyOptions, route: str, warn: Callable[[str], None]) -> None:
    if not options.stream and fields.pop("partial_images", 0) not in (0, "0"):
        warn("partial_images has no effect without stream.")
    if options.stop and (route != CHAT or fields.get("output") != "text"):
        warn("stop has no effect: it applies only to text answers in chat.")
    if options.response_format == "file" and (options.stream or route == CHAT or fields.get("output") == "text"):
        raise InputError("response_format 'file' is for images from /v1/images without stream; leave it out.")
    if options.output_format == "png" and options.output_compression != 100:
        warn("output_compression has no effect on a PNG.")


def _check_limits(request: Request, images: int, limits: Limits) -> None:
    items = [item.get("text") for message in request.messages or () for item in message["content"]]
    texts = [request.prompt, request.negative_prompt, request.system_prompt, request.reasoning, *items]
    characters = sum(len(text) for text in texts if isinstance(text, str)) + len(items)
    pixels = (request.width or 0) * (request.height or 0)
    for what, value, limit in (
        ("The number of images", images, limits.max_images),
        ("n", request.n, limits.max_n),
        ("num_inference_steps", request.num_inference_steps, limits.max_steps),
        ("max_new_tokens", request.max_new_tokens, limits.max_tokens),
        ("Width times height", pixels, limits.max_generated_image_size),
        ("The text's length", characters, limits.max_text_characters),
    ):
        if (value or 0) > limit:
            raise HttpError(400, "limit_exceeded", f"{what} is {value:,}, and this server's limit is {limit:,}.")
