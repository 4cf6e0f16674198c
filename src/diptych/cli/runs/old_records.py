"""Migrates records of versions 1 and 2. This is history, so it names the families and the fields of that time."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diptych.config import Deployment, ModelTraits, resolve, with_defaults
from diptych.config.options import RESULT_OPTIONS, Options
from diptych.family import families
from diptych.request import (
    Request,
    Tag,
    fields_in_use,
    fields_tagged,
    loras_of,
    parse_aspect_ratio,
    with_images,
    with_message_images,
)
from diptych.utils.checksums import checksum
from diptych.utils.images import open_mask
from diptych.utils.records import files_in

log = logging.getLogger("diptych")

Json = dict[str, Any]

_HUNYUAN, _GLM, _Z_IMAGE = "HunyuanImage-3.0", "GLM-Image", "Z-Image"
_PROMPT_TOKENS = {_Z_IMAGE: 512, _GLM: 2048}  # where prompts were cut
_SIDE_MULTIPLES = {_Z_IMAGE: 16, _GLM: 32}
_UNION_2_1 = "alibaba-pai/Z-Image-Turbo-Fun-Controlnet-Union-2.1"  # it now stands for another of its files
_SINGLE_FILES = ("mask", "control_image", "latents", "prompt_embeds", "negative_prompt_embeds")
# Settings that were recorded only if they were asked for, and the value that each had otherwise.
_WHEN_NOT_ASKED: Json = {
    **dict.fromkeys(("sigmas", "generator_device", "max_sequence_length", "system_prompt", "revision")),
    **dict.fromkeys(("scheduler", "soft_mask", "noise_level", "sde_step_indices")),
    **{"sampler": "euler", "load_format": "auto", "hf_overrides": {}, "ignored_layers": []},
    **{"cache_backend": "none", "cache_config": {}, "diffusion_kv_cache_dtype": "auto"},
}


def migrate(old: Json) -> Json:
    """Return a record in the current form. Its identity is only what the old one tells, and its files keep a `path`."""
    checksums, unrecorded = old.get("sha256", {}), old.get("unrecorded", ())
    settings = {"family": _HUNYUAN} | old["settings"]

    def file(path: str | None) -> Json:
        name = None if path is None else Path(path).name
        return {"name": name, "sha256": checksums.get(path), "path": path}

    identity: Json = {"images": [*map(file, old["images"])], "model": file(settings["model"])}
    if "messages" in old:
        identity["messages"] = with_message_images(old["messages"], file)
    for name in _SINGLE_FILES:
        if name in old or name in unrecorded:
            identity[name] = file(old.get(name))
    if "latents_index" in old:
        identity["latents_index"] = old["latents_index"]
    for name in ("lora", "weights"):
        if paths := settings.get(name):
            identity[name] = [*map(file, paths if isinstance(paths, list) else [paths])]
    if controlnet := settings.get("controlnet"):
        identity["controlnet"] = file(controlnet)
    if "flow_shift" in old:
        identity["flow_shift"] = old["flow_shift"]
    return old | {"settings": settings, "identity": identity}


def locate_by_path(png: Path, recorded: str) -> str:
    """Return a path of which a record has no checksum. The PNG's folder comes before the working folder."""
    given = os.path.expanduser(recorded)
    if recorded == "builtin" or not Path(recorded).name:
        return recorded
    beside = png.parent / given
    if not os.path.exists(beside):
        moved = png.parent / Path(given).name
        return str(moved) if os.path.isabs(given) and os.path.exists(moved) else recorded
    if os.path.exists(given) and not os.path.samefile(given, beside):
        log.warning("%s is used, and not %s. The record in %s is too old to tell them apart.", beside, given, png)
    return str(beside)


def earlier_defaults(record: Json, fields: Json, flags: Mapping[str, Any]) -> Json:
    """Return the request fields that bring back the defaults of the time. `fields` repeat the record, with `flags`."""
    family, defaults = record["settings"]["family"], Json()
    if family in _PROMPT_TOKENS and "prompt_embeds" not in fields:
        defaults["max_sequence_length"] = _PROMPT_TOKENS[family]
    if flags.keys() & {"images", "messages", "mask", "strength"}:  # a new edit gets today's defaults
        return defaults
    if fields.get("mask"):
        defaults["alpha_mode"] = "white"
        defaults["mask_channel"] = "alpha" if "A" in open_mask(fields["mask"]).getbands() else "luminance"
    has_images = files_in([record["identity"]["images"], record["identity"].get("messages")])
    if family == _HUNYUAN and has_images and not fields.get("infer_align_image_size"):
        defaults["resize_mode"] = "crop"
    return defaults


def with_earlier_controlnet(path: Path, fields: Json, options: Json, model: str | None) -> None:
    """Change the fields and options to run the recorded ControlNet as it ran then, or say that it cannot."""
    from diptych.models.registry import open_family
    from diptych.runtime.model import build_on_meta

    if options["controlnet"] == _UNION_2_1:
        options["controlnet"] = f"{_UNION_2_1}/{_UNION_2_1.partition('/')[2]}.safetensors"
    _, build = open_family(model, Options(**{name: options[name] for name in options.keys() & RESULT_OPTIONS}))
    networks: Any = build_on_meta(build).networks
    if networks.controlnet.config.add_control_noise_refiner is None:  # version 1
        return
    if fields.get("control_image"):
        log.warning(
            "%s was made by a release that computed ControlNets of version 2 wrongly. The new image is that of the "
            "publisher's network, so it will differ.",
            path,
        )
    elif fields.get("mask"):  # the ControlNet took no part in an inpainting
        fields.setdefault("control_scale", 0)


def deployment_of(family: str, options: Mapping[str, Any]) -> Deployment:
    """Return what options mean for the family of an old record, without opening a model."""
    return resolve(options, ModelTraits(families().get(family)))


def differences(record: Json, request: Request, seed: int, model: str | None, deployment: Deployment) -> list[str]:
    """Return the names of what is asked for now, and plainly not what a migrated record was made with.

    Such a record has the values that were used, and does not say which of them were defaults. `seed` is that of
    its request.
    """
    settings, identity, options = record["settings"], record["identity"], deployment.stages[-1].options
    request = with_defaults(request, deployment, families()[settings["family"]])
    fields = with_images(dict(request), lambda image: image)
    files = {name: fields[name] for name in ("images", "messages", *_SINGLE_FILES)}
    files |= {"lora": [source for source, _ in loras_of(request)], "model": model or "builtin"}
    files |= {"weights": options.weights, "controlnet": options.controlnet}
    names = [name for name, given in files.items() if not _are_same_files(given or None, identity.get(name) or None)]

    used = _WHEN_NOT_ASKED | settings | {"prompt": record.get("prompt"), "reasoning": record.get("reasoning")}
    compared_elsewhere = {*files, *fields_tagged(Tag.SIZE, Tag.TENSOR), "lora_scale", "n", "seed", "device"}
    asked = request.model_dump(mode="json", exclude=compared_elsewhere)
    asked |= options.model_dump(mode="json", include=set(RESULT_OPTIONS) - compared_elsewhere)
    for name, value in asked.items():
        value = _WHEN_NOT_ASKED.get(name) if value is None else value
        is_known = value is not None or name in _WHEN_NOT_ASKED or name == "prompt"
        if is_known and name in used and used[name] != value:
            names.append(name)
    if settings.get("negative_prompt") and request.negative_prompt is None:
        names.append("negative_prompt")
    if options.device and options.device.partition(":")[0] != settings.get("device", options.device).partition(":")[0]:
        names.append("device")
    scales = settings.get("lora_scale", [])
    if "lora" not in names and [scale for _, scale in loras_of(request)] not in (scales, [scales]):
        names.append("lora_scale")
    if not _may_be_same_size(request, settings):
        names.append("size")
    if request.seed not in (None, seed):
        names.append("seed")
    return names


def _are_same_files(given: Any, recorded: Any) -> bool:
    """Compare a value that holds paths with its entry in a migrated identity."""
    if isinstance(recorded, dict) and "sha256" in recorded:
        if not isinstance(given, str | os.PathLike) or recorded["path"] is None:
            return False
        if recorded["sha256"]:
            return bool(checksum(given) == recorded["sha256"])
        now, then = (os.path.realpath(os.path.expanduser(path)) for path in (given, recorded["path"]))
        has_moved = os.path.exists(now) and not os.path.exists(then) and Path(given).name == recorded["name"]
        return now == then or has_moved
    if isinstance(recorded, dict) and isinstance(given, dict) and given.keys() == recorded.keys():
        return all(_are_same_files(given[key], recorded[key]) for key in given)
    if isinstance(recorded, list) and isinstance(given, list | tuple) and len(given) == len(recorded):
        return all(map(_are_same_files, given, recorded))
    return bool(given == recorded)


def _may_be_same_size(request: Request, settings: Json) -> bool:
    """The recorded size is the rounded one, or for HunyuanImage that of the nearest resolution bucket."""
    if settings.get("width") is None or settings.get("height") is None:
        return True
    recorded, multiple = (settings["width"], settings["height"]), _SIDE_MULTIPLES.get(settings["family"])
    if request.width is not None and request.height is not None:
        if multiple:
            rounded = [multiple * max(int(side / multiple + 0.5), 1) for side in (request.width, request.height)]
            return recorded in ((request.width, request.height), tuple(rounded))
        across, down = float(request.width), float(request.height)
    elif request.aspect_ratio is not None:
        across, down = parse_aspect_ratio(request.aspect_ratio)
    else:
        follows_input = fields_in_use(request, ["images", "messages", "control_image"])
        return not multiple or bool(follows_input) or recorded == (1024, 1024)
    asked, used = (min(max(ratio, 1 / 4), 4) for ratio in (across / down, recorded[0] / recorded[1]))
    return abs(math.log(asked / used)) < 0.1
