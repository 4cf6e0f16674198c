"""Defaults for requests: which phase each belongs to, and which of them a request takes."""

from collections.abc import Collection
from typing import Any, TypeVar

from diptych.config.deployment import Deployment
from diptych.config.dialects import request_aliases
from diptych.config.documents import ConfigSection, error_at
from diptych.config.notes import Notes
from diptych.errors import InputError
from diptych.request import Request, Tag, fields_tagged

AnyRequest = TypeVar("AnyRequest", bound=Request)

AR_FIELDS = frozenset(fields_tagged(Tag.AR))
_SAMPLING, _SYSTEM, _SIZE = (frozenset(fields_tagged(tag)) for tag in (Tag.SAMPLING, Tag.SYSTEM_PROMPT, Tag.SIZE))
_CONTENT = {"output", *fields_tagged(Tag.INPUT, Tag.PRECOMPUTED)}  # these cannot have defaults
_IDLE = {*request_aliases.WITHOUT_EFFECT, *request_aliases.WITHOUT_EFFECT_IN_STAGES}
_IDLE |= {"guidance_scale_provided", "output_type", "output_kind", "spaces_between_special_tokens"}
NAMES = {*Request.model_fields, *request_aliases.ALIASES, *_IDLE, *request_aliases.NESTS, "size"} - _CONTENT


def translate(section: ConfigSection, notes: Notes) -> dict[str, tuple[str, Any]]:
    """Checked request fields, each with the key that it was written as."""
    section.allow(NAMES)
    found: dict[str, tuple[str, Any]] = {}
    for key, value in section.items():
        source = section.where(key)
        if value is None:
            continue
        if key in _IDLE:
            notes.idle(key, source)
        elif key in request_aliases.NESTS:
            found |= {name: (key, own) for name, (_, own) in translate(section.section(key), notes).items()}
        else:
            try:
                fields = request_aliases.translate({key: value}, notes.warn)
                sides = {"height": 1, "width": 1} if fields.keys() & {"height", "width"} else {}
                checked = Request.model_validate({"prompt": "-", **sides, **fields})
            except InputError as error:
                raise error_at(source, str(error).removeprefix("Invalid request: ")) from None
            for name in fields:
                if name == key or name not in found:
                    found[name] = key, getattr(checked, name)
    return found


def with_defaults(
    request: AnyRequest, deployment: Deployment, writes: bool, unused: Collection[str] = ()
) -> AnyRequest:
    """`request` with the stages' defaults for what it leaves out, as far as they bear on it.

    `writes` is whether the model has an AR phase, and `unused` names further fields that it has no use for.
    """
    paints = request.output == "image"
    defaults = {**deployment.sampling.get("ar", {})}
    if paints:
        defaults |= deployment.sampling.get("denoise", {})
    elif "seed" in (painting := deployment.sampling.get("denoise", {})):
        defaults.setdefault("seed", painting["seed"])

    given = {name for name in request.model_fields_set if getattr(request, name) is not None}
    dropped = {*given, *unused}
    for group in (_SIZE, _SYSTEM):
        if given & group:
            dropped |= group
    if "lora" in given and "lora" in defaults:
        dropped.add("lora_scale")  # it is the other adapter's
    if request.use_system_prompt == "custom" and request.system_prompt is None:
        dropped.remove("system_prompt")
    if any(message["role"] == "system" for message in request.messages or ()):
        dropped |= _SYSTEM
    if not writes:
        dropped |= AR_FIELDS
    if not paints:
        dropped |= {"drop_think", "bot_task"} if defaults.get("bot_task") == "image" else {"drop_think"}
    task = request.bot_task or defaults.get("bot_task")
    if request.reasoning is not None or request.prior_token_ids is not None or (paints and task in ("image", "auto")):
        dropped |= _SAMPLING
    if request.reasoning is None and task not in (None, "think_recaption"):
        dropped.add("drop_think")
    parts = [part for message in request.messages or () for part in message["content"]]
    if not request.images and not any(part["type"] == "image" for part in parts):
        dropped.add("infer_align_image_size")
    added = {name: value for name, value in defaults.items() if name not in dropped}
    return request.model_copy(update=added) if added else request
