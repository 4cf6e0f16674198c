"""From a body to the engine's request, within the server's limits."""

import itertools
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from diptych.config.dialects import request_aliases
from diptych.errors import InputError
from diptych.request import Request, Tag, fields_tagged, with_images
from diptych.server.errors import HttpError
from diptych.server.media import read_image
from diptych.server.metrics import CHAT, EDITS
from diptych.server.settings import Limits
from diptych.server.state import State
from diptych.utils.images import check_header
from diptych.utils.validation import Checked, suggest

IMAGE_FIELDS = ("image", "url", "reference_image", "images")

_BOOKKEEPING = ("user", "safety_identifier", "metadata", "store", "return_stage_metrics", "prompt_cache_key")
_IMPOSSIBLE = {
    **dict.fromkeys(("mask", "mask_image"), "these models edit without a mask; say in the prompt what to change"),
    **dict.fromkeys(("tools", "functions"), "these models call no tools"),
}
_OPENAI_ONLY = {"background", "quality", "style", "moderation", "input_fidelity", "logprobs", "top_logprobs"}
_OPENAI_ONLY |= {"logit_bias", "tool_choice", "parallel_tool_calls", "reasoning_effort", "service_tier"}
_NEUTRAL = ("auto", "opaque", "lossless", "none", False)
_IMPLY_AN_IMAGE = {*fields_tagged(Tag.IMPLIES_IMAGE), "size", "num_outputs_per_prompt", "true_cfg_scale", "cfg_scale"}


class Delivery(Checked):
    """The fields that shape the reply, and not the result."""

    model: str | None = None
    """If given, the id that /v1/models lists."""

    stream: bool = False
    """Reply with server-sent events."""

    stream_options: dict[str, Any] = Field(default_factory=dict)
    """For chat: include_usage."""

    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default_factory=list, max_length=4)
    """For chat: the answer ends before the first of these."""

    response_format: Literal["b64_json", "file"] = "b64_json"
    """file gives the picture itself, or a zip of several."""

    output_format: Literal["png", "jpeg", "webp"] = "png"

    output_compression: int = Field(default=100, ge=0, le=100)
    """The quality of a JPEG or WebP."""

    timeout: float | None = Field(default=None, gt=0)
    """Seconds, for a deadline before the server's own."""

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


@dataclass(frozen=True)
class Order:
    request: Request
    delivery: Delivery
    warnings: list[str]


def read_order(body: dict[str, Any], route: str, state: State) -> Order:
    """The cheapest checks come first. No image is decoded here."""
    fields, warnings, answers = (
        request_aliases.flatten(body),
        list[str](),
        state.ready().model.capabilities.answers_in_text,
    )
    if route == CHAT and "modalities" not in fields:
        paints = (
            not answers
            or _IMPLY_AN_IMAGE & {*fields, *(name for name, value in body.items() if value is not None)}
            or fields.get("bot_task") in ("image", "vanilla")
        )
        fields.setdefault("output", "image" if paints and "image" in state.ready().outputs else "text")
    fields = request_aliases.translate(fields, warnings.append)
    try:
        delivery = Delivery(**{name: fields.pop(name) for name in Delivery.model_fields if name in fields})
    except InputError as error:
        raise InputError(str(error).replace("delivery", "request", 1)) from None
    if delivery.model not in (None, "", state.name):
        raise HttpError(400, "model_not_found", f"This server has the model {state.name!r}, not {delivery.model!r}.")
    fields["images"] = [_source(image) for name in IMAGE_FIELDS for image in _as_list(fields.pop(name, []))]
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_message(message) for message in fields["messages"]]
    if fields.get("lora", "") != "":
        fields = request_aliases.flatten(
            fields | {"lora": None, "extra_args": _adapter(fields["lora"], state.settings.adapters, warnings.append)}
        )
    _drop_foreign(fields, warnings.append)
    _warn_of_unused(fields, delivery, route, warnings.append)

    request = Request(**fields)
    if not answers and len(request.messages or ()) > 1:
        request = _as_one_turn(request, warnings.append)
    sources: list[Any] = []
    with_images(dict(request), sources.append)
    if route == EDITS and not sources:
        raise HttpError(422, "missing_image", "An edit needs an image: upload it as image, or name it as url.")
    _check_limits(request, len(sources), state.settings)
    numbers = itertools.count(1)

    def load(source: bytes | str) -> bytes:
        data = read_image(source, number := next(numbers), state.settings)
        check_header(data, number, state.settings.max_image_pixels)
        return data

    loaded = with_images(dict(request), load)
    return Order(request.model_copy(update={name: loaded[name] for name in ("images", "messages")}), delivery, warnings)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _source(image: Any) -> bytes | str:
    match image:
        case {"image_url": {"url": str(url)} | str(url)} | {"image": str(url)} | {"url": str(url)}:
            return url
        case str() | bytes():
            return image
    raise InputError(f"An image is {reprlib.repr(image)}, but it should be a file, base64, or a data: URL.")


def _adapter(asked: Any, offered: Mapping[str, str], warn: Callable[[str], None]) -> dict[str, Any]:
    """By its name, or in vLLM-Omni's form. A path counts only if the operator gave that very one."""
    keys = {key.removeprefix("lora_"): value for key, value in asked.items()} if isinstance(asked, dict) else {}
    naming = ("name", "adapter", "path", "local_path")
    named = [keys.get(key) for key in naming] if keys else [asked]
    if unknown := sorted(keys.keys() - {*naming, "scale", "int_id"}):
        warn(f"In lora, {reprlib.repr(unknown)} will have no effect: an adapter has a name and a scale.")
    path = next((path for wish in named for name, path in offered.items() if wish in (name, path)), None)
    if path is None:
        choices = f"the adapters {', '.join(offered)}" if offered else "no adapters; see --lora-modules"
        raise InputError(f"lora is {reprlib.repr(asked)}, but this server offers {choices}.")
    return {"lora": path} | ({"lora_scale": keys["scale"]} if "scale" in keys else {})


def _message(message: Any) -> Any:
    """In the engine's form. What is malformed is left for it to refuse."""
    if not isinstance(message, dict):
        return message
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list):
        content = [
            {"type": "image", "image": _source(part)}
            if isinstance(part, dict) and part.keys() & {"image", "image_url"}
            else part
            for part in content
        ]
    return {"role": "system" if role == "developer" else role, "content": content}


def _as_one_turn(request: Request, warn: Callable[[str], None]) -> Request:
    turns = [message["content"] for message in request.messages or () if message["role"] == "user"]
    if len(turns) < len(request.messages or ()):
        warn("The model reads no conversation: the user's turns are joined, and the others left out.")
    parts = [part for turn in turns for part in turn]
    prompt = " ".join(part["text"] for part in parts if part["type"] == "text")
    images = [*request.images, *(part["image"] for part in parts if part["type"] == "image")]
    given = {name: getattr(request, name) for name in request.model_fields_set}
    return Request.model_validate(given | {"messages": None, "prompt": prompt, "images": images})


def _drop_foreign(fields: dict[str, Any], warn: Callable[[str], None]) -> None:
    unknown = []
    for name in [name for name in fields if name not in Request.model_fields]:
        value = fields.pop(name)
        if name in _IMPOSSIBLE and value:
            raise InputError(f"{name} cannot be used: {_IMPOSSIBLE[name]}.")
        if name in _OPENAI_ONLY and value not in _NEUTRAL:
            warn(f"{name} has no effect: it is for other models.")
        elif name not in (*_IMPOSSIBLE, *_OPENAI_ONLY, *_BOOKKEEPING):
            unknown.append(name)
    if len(unknown) > 16:
        raise InputError(f"The request has {len(unknown)} unknown fields; /docs lists those that exist.")
    for name in unknown:
        known = [*Request.model_fields, *Delivery.model_fields, "size"]
        warn(f"{reprlib.repr(name)} is unknown and has no effect; {suggest(name[:99], known)}")


def _warn_of_unused(fields: dict[str, Any], delivery: Delivery, route: str, warn: Callable[[str], None]) -> None:
    if not delivery.stream and fields.pop("partial_images", 0) not in (0, "0"):
        warn("partial_images has no effect without stream.")
    if delivery.stop and (route != CHAT or fields.get("output") != "text"):
        warn("stop has no effect: it is for answers in chat.")
    if delivery.response_format == "file" and (delivery.stream or route == CHAT or fields.get("output") == "text"):
        raise InputError("response_format 'file' is for pictures from /v1/images without stream; leave it out.")
    if delivery.output_format == "png" and delivery.output_compression != 100:
        warn("output_compression has no effect on a PNG.")


def _check_limits(request: Request, images: int, limits: Limits) -> None:
    parts = [part.get("text") for message in request.messages or () for part in message["content"]]
    texts = [request.prompt, request.negative_prompt, request.system_prompt, request.reasoning, *parts]
    characters = sum(len(text) for text in texts if isinstance(text, str)) + len(parts)
    pixels = (request.width or 0) * (request.height or 0)
    for what, value, most in (
        ("The number of images", images, limits.max_images),
        ("n", request.n, limits.max_n),
        ("num_inference_steps", request.num_inference_steps, limits.max_steps),
        ("max_new_tokens", request.max_new_tokens, limits.max_tokens),
        ("Width times height", pixels, limits.max_generated_image_size),
        ("The text's length", characters, limits.max_text_characters),
    ):
        if (value or 0) > most:
            raise HttpError(400, "limit_exceeded", f"{what} is {value:,}, and this server's limit is {most:,}.")
