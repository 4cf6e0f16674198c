"""Translates request fields from vLLM-Omni's and OpenAI's names."""

import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from diptych.errors import InputError
from diptych.family import families
from diptych.request import request_fields

ALIASES = {
    "sys_type": "use_system_prompt",
    "num_outputs_per_prompt": "n",
    "num_images_per_prompt": "n",
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "cfg_normalize": "cfg_normalization",
    "steps": "num_inference_steps",
    "sampler_name": "sampler",
    "lora_path": "lora",
    "mask_image": "mask",
    "controlnet_conditioning_scale": "control_scale",
    "target_h": "height",
    "target_w": "width",
}

NESTED_KEYS = ("extra_body", "extra_args", "extra_params")
_SCALAR = str | int | float
_FOR_OTHER_MODELS = "it is for other models"

WITHOUT_EFFECT = {
    "cfg_scale": "vLLM-Omni ignores it too for these models; use guidance_scale",
    **dict.fromkeys(("guidance_scale_2", "guidance_rescale", "layers", "resolution"), _FOR_OTHER_MODELS),
    **dict.fromkeys(("cfg_text_scale", "cfg_schedule", "use_norm", "color_format"), _FOR_OTHER_MODELS),
    **dict.fromkeys(("timestep_shift", "timesteps_shift"), f"{_FOR_OTHER_MODELS}; use flow_shift"),
    **dict.fromkeys(("vae_use_slicing", "vae_use_tiling"), "the VAE is set up with the engine"),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), "use repetition_penalty"),
    **dict.fromkeys(("stop_token_ids", "include_stop_str_in_output"), "the task decides where decoding ends"),
    **dict.fromkeys(("detokenize", "skip_special_tokens"), "a result has both the text and its ids"),
}
# These are ignored only in a stage's sampling parameters. The server has its own rules for them.
WITHOUT_EFFECT_IN_STAGES = {
    **dict.fromkeys(("min_tokens", "ignore_eos"), "the task decides where decoding ends"),
    "quality": _FOR_OTHER_MODELS,
}
# All keys that `default_sampling_params` accepts and ignores.
WITHOUT_EFFECT_IN_DEFAULTS = {
    *WITHOUT_EFFECT,
    *WITHOUT_EFFECT_IN_STAGES,
    *("guidance_scale_provided", "output_type", "output_kind", "spaces_between_special_tokens"),
}
# Values that ask for nothing, and so draw no warning.
_NEUTRAL = {"timestep_shift": 1, "timesteps_shift": 1, "cfg_schedule": "constant", "color_format": "RGB"}


def flatten(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields under our names, with those of `extra_body` and its like at the top level, and without None."""
    found: dict[str, Any] = {}
    pending = list(given.items())
    for name, value in pending:  # nested fields are appended while the loop runs
        if value is None:
            continue
        if name not in NESTED_KEYS:
            put(found, ALIASES.get(name, name), value)
        elif isinstance(value, Mapping):
            pending += value.items()
        else:
            raise InputError(f"{name} is {reprlib.repr(value)}, but it should be an object of request fields.")
    return found


def translate(given: Mapping[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """Return `given` as fields of `Request`. Unknown names are kept, for the caller to refuse or to warn of."""
    fields = flatten(given)
    for name in [name for name in fields if name in WITHOUT_EFFECT and name not in request_fields()]:
        if (value := fields.pop(name)) and value != _NEUTRAL.get(name):
            warn(f"{name} has no effect: {WITHOUT_EFFECT[name]}.")
    if (size := fields.pop("size", "auto")) != "auto":
        if not (sides := re.fullmatch(r"\s*(\d{1,9})\s*[xX]\s*(\d{1,9})\s*", str(size))):
            raise InputError(f"size is {reprlib.repr(size)}, but it should be 'auto' or width x height, as '1024x768'.")
        for name, side in zip(("width", "height"), sides.groups(), strict=True):
            if str(fields.setdefault(name, side)) != side:
                warn(f"{name} overrides the {side} in size.")
    if (modalities := fields.pop("modalities", None)) is not None:
        if not modalities or not isinstance(modalities, list) or any(m not in ("image", "text") for m in modalities):
            raise InputError(f"modalities is {reprlib.repr(modalities)}, but it should list 'image' or 'text'.")
        put(fields, "output", "image" if "image" in modalities else "text")
    if isinstance(seed := fields.get("seed"), int | str) and seed in (-1, "-1"):  # many front ends' word for random
        del fields["seed"]
    if type(count := fields.get("logprobs")) is int:  # vLLM's SamplingParams count the likeliest tokens with it
        fields["logprobs"] = True
        fields.setdefault("top_logprobs", count)
    for family in families().values():
        fields = family.translate_fields(fields)
    return fields


def merge_stages(
    layers: Iterable[tuple[str, Mapping[str, Any]]],
    warn: Callable[[str], None],
    convert: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> dict[str, Any]:
    """Merge the sampling parameters of several stages, each given with its name. A later one wins, with a warning.

    A stage's `extra_args` win over its other fields. `convert` is applied to each group of fields before it is merged.
    """
    merged: dict[str, Any] = {}
    for origin, values in layers:
        own = {name: value for name, value in values.items() if name != "extra_args"}
        extras = {"extra_args": values.get("extra_args")}
        for where, group in ((origin, own), (f"the extra_args of {origin}", extras)):
            fields = flatten(group)
            for name in ("output_kind", "guidance_scale_provided"):  # neither says anything about the result
                fields.pop(name, None)
            for name, reason in WITHOUT_EFFECT_IN_STAGES.items():
                if name not in request_fields() and fields.pop(name, None):
                    warn(f"{name} has no effect: {reason}.")
            for name, value in convert(fields).items():
                if isinstance(value, _SCALAR) and isinstance(merged.get(name), _SCALAR) and merged[name] != value:
                    new, old = reprlib.repr(value), reprlib.repr(merged[name])
                    warn(f"{name} is {new}, from {where}; the {old} given elsewhere has no effect.")
                merged[name] = value
    return merged


def put(fields: dict[str, Any], name: str, value: Any) -> None:
    """Set a field, or raise `InputError` if it already has another value."""
    if fields.setdefault(name, value) is not value and fields[name] != value:
        raise InputError(f"{name} is given twice, as {reprlib.repr(fields[name])} and {reprlib.repr(value)}; keep one.")
