"""Turns an HTTP request's body into a `Request`, within the server's limits."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, create_model, field_validator

from diptych.config.dialects import request_aliases
from diptych.errors import InputError
from diptych.family import LOGPROB_FIELDS, Family
from diptych.request import Request, Tag, fields_in_use, fields_tagged, input_images, request_fields, with_newest_images
from diptych.server.metrics import CHAT, EDITS
from diptych.server.parsing import limits
from diptych.server.parsing.inputs import normalize_inputs, user_turns_only, with_image_bytes, with_openai_mask
from diptych.server.replies.errors import HttpError
from diptych.server.settings import ChatImageFormat
from diptych.server.state import ServerState
from diptych.utils.image_files import ImageFormat
from diptych.utils.validation import Checked, suggest

Warn = Callable[[str], None]

_SILENTLY_IGNORED = ("user", "safety_identifier", "metadata", "store", "return_stage_metrics", "prompt_cache_key")
_UNSUPPORTED = {
    **dict.fromkeys(("tools", "functions"), "these models call no tools"),
    "timesteps": "set the schedule with sigmas, or num_inference_steps and flow_shift",
}
_OPENAI_MODELS = re.compile(r"(dall-e|gpt-image|chatgpt-image)-[\w.-]{1,40}")  # the defaults of chat front ends
_OPENAI_ONLY = {"quality", "style", "moderation", "input_fidelity"}
_OPENAI_ONLY |= {"logit_bias", "tool_choice", "parallel_tool_calls", "reasoning_effort", "service_tier"}
_NO_OP_VALUES = ("auto", "lossless", "none", False)
# These make a chat request without `modalities` one for an image.
_IMPLY_AN_IMAGE = {*fields_tagged(Tag.IMPLIES_IMAGE), "size", "num_outputs_per_prompt", "cfg_scale"}


class ReplyOptions(Checked):
    """The fields of a body that affect the reply's format, and not the result."""

    model: str | None = None
    """The id of the model or of a LoRA, as /v1/models lists it. It may be left out."""

    stream: bool = False
    """Reply with server-sent events."""

    stream_options: dict[str, Any] = Field(default_factory=dict)
    """For chat: {"include_usage": true} adds a last chunk with token counts."""

    response_format: Literal["b64_json", "url", "file"] = "b64_json"
    """With "url", images are links that expire. With "file", the reply is the image, or a zip file of several."""

    chat_image_format: ChatImageFormat | None = None
    """For chat: whether images are parts of content, or a list beside it. By default --chat-image-format."""

    embed_record: bool = False
    """Write the prompt and the settings into each PNG."""

    return_provenance: bool = False
    """Add `provenance` to the reply, from which `diptych generate --url` writes its records."""

    dry_run: bool = False
    """Only check the request, and reply with its `provenance`."""

    output_format: ImageFormat = "png"

    output_compression: int = Field(default=100, ge=0, le=100)
    """The quality of a JPEG or WebP."""

    background: Literal["auto", "opaque", "transparent"] = "auto"
    """With "opaque", transparent parts are put on white. With "transparent", an opaque image draws a warning."""

    timeout: float | None = Field(default=None, gt=0)
    """A deadline in seconds. It has an effect only if it is earlier than the server's own."""

    @field_validator("output_format", mode="before")
    @classmethod
    def _spell_format(cls, name: Any) -> Any:
        return {"jpg": "jpeg"}.get(name.lower(), name.lower()) if isinstance(name, str) else name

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
    model: str  # the name that the reply states
    loras: dict[str, str]  # the path or hub id of each that it asks for, by its name


def parse_request(body: dict[str, Any], route: str, state: ServerState, claim: Callable[[int], None]) -> ParsedRequest:
    """Validate a body and load its images' bytes. The cheapest checks come first, and only a mask is ever decoded here.

    `claim` is told of the memory that the request will hold, and raises if there is no room for it.
    """
    core = state.require_ready()
    family = core.family
    warnings: list[str] = []
    fields = _with_stage_params(request_aliases.flatten(body), warnings.append)
    limits.check_lists(fields)
    if route == CHAT and "modalities" not in fields:
        wants_image = not family.answers_in_text or core.deployment.for_images
        given = {*fields, *(name for name, value in body.items() if value is not None)}
        wants_image = wants_image or bool(given & _IMPLY_AN_IMAGE) or family.implies_image(fields)
        fields.setdefault("output", "image" if wants_image and core.denoises else "text")
    fields = request_aliases.translate(fields, warnings.append)

    reply_fields = {name: fields.pop(name) for name in ReplyOptions.model_fields if name in fields}
    reply_fields.setdefault("chat_image_format", state.settings.chat_image_format)
    options = _ReplyFields(**reply_fields)
    model = _choose_model(options.model, state, warnings.append)
    loras = _resolve_loras(fields, model, state, warnings.append)
    normalize_inputs(fields)
    _drop_unknown_fields(fields, family, warnings.append)
    _warn_of_unused(fields, options, route, warnings.append)

    request = Request(**fields)
    if not family.answers_in_text and len(request.messages or ()) > 1:
        request = user_turns_only(request, warnings.append)
    most_images = min(limit for limit in (family.max_images, state.settings.max_images) if limit is not None)
    request, left_out = with_newest_images(request, most_images)
    warnings += left_out
    sources = input_images(request)
    if route == EDITS and not sources:
        raise HttpError(422, "missing_image", "An edit needs an image: upload it as image, or name it as url.")
    limits.check_request(request, len(sources), state.settings)
    family.check_request(request)  # so that nothing is read or fetched for a request that the model refuses
    if family.has_ar_phase and fields_in_use(request, LOGPROB_FIELDS):
        claim(limits.logprob_bytes(request, state.settings))
    request = with_image_bytes(request, state, claim)
    if route == EDITS and "mask_image" not in body:  # that name is vLLM-Omni's, whose masks are white
        request = with_openai_mask(request)
    return ParsedRequest(request, options, warnings, model, loras)


def _with_stage_params(fields: dict[str, Any], warn: Warn) -> dict[str, Any]:
    """Merge vLLM-Omni's `sampling_params_list` into the fields, by the same rule as `compat.Omni`."""
    stages = fields.pop("sampling_params_list", None)
    if stages is None:
        return fields
    if not isinstance(stages, list) or len(stages) > 2 or not all(isinstance(stage, dict | None) for stage in stages):
        raise InputError(
            f"sampling_params_list is {reprlib.repr(stages)}, but it should hold an object for each stage."
        )
    layers = [(f"sampling_params_list[{number}]", dict(stage or {})) for number, stage in enumerate(stages)]
    for _, values in layers:
        if values.get("n") == 1:  # the default, which asks for nothing
            del values["n"]
    if fields.get("modalities") == ["text"] or fields.get("output") == "text":
        layers.reverse()  # the stage that produces the output wins
    return request_aliases.merge_stages([*layers, ("the request", fields)], warn)


def _choose_model(asked: str | None, state: ServerState, warn: Warn) -> str:
    """Return the served name or the LoRA's name that a request's `model` stands for."""
    if asked and (name := state.public_name(asked)):
        return name
    if asked and not _OPENAI_MODELS.fullmatch(asked):
        raise state.model_not_found(asked, 400)
    if asked:
        warn(f"model is {asked!r}, which is OpenAI's; this server uses {state.name!r}.")
    return state.name


def _resolve_loras(fields: dict[str, Any], model: str, state: ServerState, warn: Warn) -> dict[str, str]:
    """Replace the names in `lora` by the paths or hub ids behind them, and return those by name."""
    if "lora_request" in fields:  # its name in a stage's sampling parameters
        request_aliases.put(fields, "lora", fields.pop("lora_request"))
    is_adapter = model not in state.names
    if "lora" not in fields and not is_adapter:
        return {}
    sources, resolved = state.adapters.resolve(fields.pop("lora", model), warn)
    if is_adapter and model not in sources:
        raise InputError(f"model is the LoRA {model!r}, but lora leaves it out. List it there, or use {state.name!r}.")
    for name, value in resolved.items():
        request_aliases.put(fields, name, value)
    return sources


def _drop_unknown_fields(fields: dict[str, Any], family: Family, warn: Warn) -> None:
    """Remove the fields that `Request` lacks. Warn of those that the client may expect to have an effect."""
    unknown = []
    # OpenAI's clients send names such as style with OpenAI's meaning, even if another installed family declares one.
    declared = (request_fields().keys() - {*_OPENAI_ONLY, *_SILENTLY_IGNORED, *_UNSUPPORTED}) | family.request_fields
    for name in [name for name in fields if name not in declared]:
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
        known = [*declared, *ReplyOptions.model_fields, "size"]
        warn(f"{reprlib.repr(name)} is unknown and has no effect; {suggest(name[:99], known, '/docs')}")


def _warn_of_unused(fields: dict[str, Any], options: ReplyOptions, route: str, warn: Warn) -> None:
    if not options.stream and fields.pop("partial_images", 0) not in (0, "0"):
        warn("partial_images has no effect without stream.")
    if options.response_format == "file" and (options.stream or route == CHAT or fields.get("output") == "text"):
        raise InputError("response_format 'file' is for images from /v1/images without stream; leave it out.")
    if options.response_format == "file" and any(map(fields.get, LOGPROB_FIELDS)):
        warn("logprobs has no effect with response_format 'file'.")
    if options.response_format == "file" and fields.pop("return_trajectory", False):
        warn("return_trajectory has no effect with response_format 'file'.")
    if options.output_format == "png" and options.output_compression != 100:
        warn("output_compression has no effect on a PNG.")
    if options.embed_record and options.output_format != "png":
        warn("embed_record has no effect: only a PNG holds the record.")
