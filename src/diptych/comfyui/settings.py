"""Turns settings with ComfyUI's meanings into request fields and engine options."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from diptych.config.options import Topic, options_about
from diptych.errors import DiptychError, InputError
from diptych.family import Family
from diptych.request import Tag, fields_tagged, request_fields
from diptych.utils.records import FILE_SETTINGS
from diptych.utils.validation import suggest

_PLACES_OF_FLAGS = {
    "--model": "the loader's model or hub_id",
    "--weights": "the loader's files",
    "--tokenizer": "the loader's tokenizer",
    "--quantization": "the loader's quantization",
    "--controlnet": "the ControlNet node's file",
    "--lora": "the LoRA node's file",
}


@contextlib.contextmanager
def flags_explained() -> Iterator[None]:
    """Where an error of the engine advises a flag of the command line, add which input that is in ComfyUI."""
    try:
        yield
    except DiptychError as error:
        flags = re.findall(r"--[a-z-]+", str(error))
        if places := [f"{flag} is {place}" for flag, place in _PLACES_OF_FLAGS.items() if flag in flags]:
            error.args = (f"{error} In ComfyUI, {', and '.join(places)}.",)
        raise


def guidance_fields(cfg: float, negative_prompt: str, family: Family) -> dict[str, Any]:
    """Return the fields for ComfyUI's `cfg`, at which 1 is no guidance. 0 leaves the model's default."""
    if 0 < cfg < 1:
        raise InputError(f"cfg is {cfg:g}. Use 1 for no guidance, more for guidance, or 0 for the model's default.")
    fields: dict[str, Any] = {"guidance_scale": cfg - family.guidance_offset if cfg else None}
    if negative_prompt or (cfg > 1 and "negative_prompt" in family.request_fields):  # some guide only if there is one
        fields["negative_prompt"] = negative_prompt
    return fields


def schedule_fields(steps: int, denoise: float) -> dict[str, Any]:
    """Return the fields for ComfyUI's `steps` and `denoise`: the last `steps` of a schedule of `steps / denoise`.

    The engine's `num_inference_steps` counts the whole schedule, of which `strength` is the share that runs.
    """
    if not steps or denoise == 1:
        return {"num_inference_steps": steps or None, "strength": denoise}
    total = int(steps / denoise)
    # The engine rounds the number of steps up, so half a step less is safe from the errors of floats.
    return {"num_inference_steps": total, "strength": 1.0 if total == steps else (steps - 0.5) / total}


def extra_fields(text: str, with_widgets: Collection[str]) -> dict[str, Any]:
    """Return the request fields in a node's JSON. Those that name files must come through sockets instead."""
    reserved = {*fields_tagged(Tag.INPUT), *FILE_SETTINGS, "lora_scale", "output", *with_widgets}
    return _read_object("extra_fields", text, request_fields().keys() - reserved)


def extra_options(text: str) -> dict[str, Any]:
    """Return the options in the loader's JSON. A workflow may be a stranger's, so none names a file or a host."""
    local = options_about(Topic.MODEL, Topic.MEMORY, Topic.APPROXIMATION, Topic.SCHEDULING, Topic.PARALLELISM)
    allowed = {*local, "devices", "gpu_memory_utilization"} - {*FILE_SETTINGS, "quantization"}
    return _read_object("extra_options", text, allowed)


def _read_object(name: str, text: str, allowed: Collection[str]) -> dict[str, Any]:
    try:
        values = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}). Write an object, or leave it empty.") from None
    if not isinstance(values, dict):
        raise InputError(f'{name} should be a JSON object, as in {{"name": 1}}, or empty.')
    for key in values:
        if key not in allowed:
            raise InputError(
                f"{name} cannot set {key!r}. Use the node's own input if it has one; {suggest(key, allowed)}"
            )
    return values
