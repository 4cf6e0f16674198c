"""Defaults for request fields (`default_sampling_params`): how they are read, and which of them a request takes."""

from typing import Any, TypeVar

from diptych.config.deployment import Deployment
from diptych.config.dialects import request_aliases
from diptych.config.documents import ConfigSection, WarningLog, error_at
from diptych.errors import InputError
from diptych.family import Family
from diptych.request import Request, Tag, fields_in_use, fields_tagged, request_fields
from diptych.utils.validation import InvalidFieldsError

AnyRequest = TypeVar("AnyRequest", bound=Request)

_SCHEDULE = frozenset({"num_inference_steps", "sigmas"})  # the sigmas say how many steps there are
_IGNORED = request_aliases.WITHOUT_EFFECT_IN_DEFAULTS


def accepted_keys() -> set[str]:
    """Return the keys that a section of defaults may have. A request's content cannot have a default."""
    aliases = {*request_aliases.ALIASES, *request_aliases.NESTED_KEYS, *_IGNORED, "size"}
    return {*request_fields(), *aliases} - {"output", *fields_tagged(Tag.INPUT, Tag.PRECOMPUTED)}


def read_defaults(section: ConfigSection, log: WarningLog) -> dict[str, tuple[str, Any]]:
    """Return the checked defaults in `section`: for each request field, the key that the user wrote and its value."""
    section.check_keys(accepted_keys())
    found: dict[str, tuple[str, Any]] = {}
    for key, value in section.items():
        source = section.source_of(key)
        if value is None:
            continue
        if key in _IGNORED and key not in request_fields():
            log.no_effect(key, source)
        elif key in request_aliases.NESTED_KEYS:
            found |= {name: (key, default) for name, (_, default) in read_defaults(section.section(key), log).items()}
        else:
            try:
                fields = request_aliases.translate({key: value}, log.warn)
                # A default is checked alone, so the fields that a whole request must have get placeholders.
                placeholders: dict[str, Any] = {"prompt": "-"}
                if fields.keys() & {"height", "width"}:
                    placeholders |= {"height": 1, "width": 1}
                if isinstance(scales := fields.get("lora_scale"), list | tuple):
                    placeholders["lora"] = ["-"] * len(scales)
                checked = Request.model_validate(placeholders | fields)
            except InvalidFieldsError as error:
                raise error_at(source, error.details()) from None
            except InputError as error:
                raise error_at(source, str(error)) from None
            for name in fields:
                if name == key or name not in found:
                    found[name] = key, getattr(checked, name)
    return found


def with_defaults(request: AnyRequest, deployment: Deployment, family: Family) -> AnyRequest:
    """Return `request` with the deployment's defaults for the fields that it leaves out.

    A default that would have no effect on this request is not added, so that it draws no warning.
    """
    wants_image = request.output == "image"
    defaults = {**deployment.sampling.get("ar", {})}
    if wants_image:
        defaults |= deployment.sampling.get("denoise", {})
    elif "seed" in (denoise_defaults := deployment.sampling.get("denoise", {})):
        defaults.setdefault("seed", denoise_defaults["seed"])

    given = {name for name in request.model_fields_set if getattr(request, name) is not None}
    dropped = {*given, *family.unused_defaults(request, defaults)}
    size = set(fields_tagged(Tag.SIZE))
    for group in (size, _SCHEDULE):
        if given & group:
            dropped |= group
    if "lora" in given and "lora" in defaults:
        dropped.add("lora_scale")  # that scale was meant for the default LoRA
    if any(message["role"] == "system" for message in request.messages or ()):
        dropped.update(fields_tagged(Tag.SYSTEM_PROMPT))
    if not family.has_ar_phase:
        dropped.update(fields_tagged(Tag.AR))
    if wants_image:
        dropped.add("stop")
    if request.mask is not None:
        dropped |= size  # the result has its source's size
    else:
        dropped |= {"mask_channel", "soft_mask"}
    if "sigmas" in given:
        dropped.add("scheduler")
    if "scheduler" in given:
        dropped.add("sigmas")
    if (request.sampler or defaults.get("sampler")) not in ("sde", "cps"):
        dropped |= {"noise_level", "sde_step_indices"}
    if request.control_image is None and request.mask is None:
        dropped.add("control_scale")
    if fields_in_use(request, fields_tagged(Tag.AR_TEXT, Tag.AR_TOKENS)):  # no token is sampled
        dropped.update(fields_tagged(Tag.SAMPLING))
    parts = [part for message in request.messages or () for part in message["content"]]
    if not request.images and not any(part["type"] == "image" for part in parts):
        dropped.update(fields_tagged(Tag.NEEDS_IMAGE))
    added = {name: value for name, value in defaults.items() if name not in dropped}
    return request.model_copy(update=added) if added else request
