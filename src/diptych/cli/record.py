"""The record in a PNG of how it was generated. docs/formats.md describes it, and old records must stay readable."""

import json
import os
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from diptych.cli.prompt_files import image_parts
from diptych.config.options import DEPLOYMENT_OPTIONS, Options, Topic, options_about
from diptych.errors import InputError
from diptych.request import Request
from diptych.result import Result

KEY, VERSION = "diptych", 1

# The options that can change an image. Any layout or deployment reproduces it, so those are not restored.
_RESTORED_OPTIONS = Options.model_fields.keys() - {*DEPLOYMENT_OPTIONS, *options_about(Topic.PARALLELISM)}


def make_png_info(request: Request, result: Result, number: int) -> PngImagePlugin.PngInfo:
    """Return the PNG metadata of the result's image `number`, which describes it as a request for that image alone."""
    from diptych.models import capabilities_of  # here, so that reading a record does not import torch

    seed = result.seed + number
    record: dict[str, Any] = {
        "version": VERSION,
        **({"prompt": request.prompt} if request.messages is None else {"messages": request.messages}),
        "images": request.images,
        "reasoning": result.text,
        "seed": seed,
        "settings": result.settings | {"seed": seed, "n": 1},
    }
    if capabilities_of(result.settings["family"]).ar_output == "image_tokens":
        # The shift that was asked for is recorded, not the one used, so that by default it follows a new size.
        record |= {"prior_token_ids": result.token_ids, "flow_shift": request.flow_shift}
    info = PngImagePlugin.PngInfo()
    info.add_itxt(KEY, json.dumps(record, ensure_ascii=False, default=os.fspath).encode(errors="backslashreplace"))
    return info


def read_record(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the request fields that reproduce a PNG, and its options together with "model" and "family"."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            record = json.loads(image.info[KEY])
        if record["version"] > VERSION:
            raise InputError(f"{path} has a record of version {record['version']}; upgrade Diptych to read it.")
        settings = record["settings"]
        fields = {name: value for name, value in (settings | record).items() if name in Request.model_fields}
        options = {name: settings[name] for name in ("model", *_RESTORED_OPTIONS) if name in settings}
        options["family"] = settings.get("family", "HunyuanImage-3.0")
        options["device"] = settings["device"].partition(":")[0]  # a CPU and a GPU draw different noise
        fields["images"] = [_locate(source, path) for source in fields["images"]]
        for part in image_parts(fields.get("messages")):
            part["image"] = _locate(part["image"], path)
        if "lora" in fields:
            fields["lora"] = _locate(fields["lora"], path)
        if "weights" in options:
            options["weights"] = [_locate(file, path) for file in options["weights"]]
        if settings.get("quantization_from_files"):
            del options["quantization"]
        options["model"] = _locate(options["model"], path)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} has no record of how it was made; use a PNG as Diptych wrote it.") from None
    return fields, options


def _locate(recorded: str, png: Path) -> str:
    """Return a recorded path as it was given if it exists, and otherwise relative to the PNG if it exists there."""
    beside = png.parent / recorded
    return str(beside) if not os.path.exists(recorded) and os.path.exists(beside) else recorded
