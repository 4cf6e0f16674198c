"""What a PNG says of how it was made. docs/formats.md describes the record; it must stay readable."""

import json
import os
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from diptych.cli.prompt_files import image_parts
from diptych.config.options import DEGREES, Options
from diptych.errors import InputError
from diptych.request import Request
from diptych.result import Result

KEY, VERSION = "diptych", 1

OF_THE_DEPLOYMENT = (
    "devices", "gpu_memory_utilization", "data_parallel_size", "distributed_executor_backend", "ray_address", "mode",
    "stage_configs_path", "deploy_config", "stage_overrides", "default_sampling_params", "connector",
    "connector_config", "max_inflight", "transfer_timeout",
)  # fmt: skip
_OF_THE_LAYOUT = (*DEGREES, "gpus", "enable_expert_parallel", "rank_timeout")
_OF_THE_PICTURE = Options.model_fields.keys() - {*OF_THE_DEPLOYMENT, *_OF_THE_LAYOUT}  # any of those paints it again


def describe(request: Request, result: Result, number: int) -> PngImagePlugin.PngInfo:
    """The record of picture `number`, as a request of its own."""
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
        record |= {"prior_token_ids": result.token_ids, "flow_shift": request.flow_shift}  # else it follows the size
    info = PngImagePlugin.PngInfo()
    info.add_itxt(KEY, json.dumps(record, ensure_ascii=False, default=os.fspath).encode(errors="backslashreplace"))
    return info


def recall(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The request fields that paint a picture again, and the model with its family and options."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            record = json.loads(image.info[KEY])
        if record["version"] > VERSION:
            raise InputError(f"{path} has a record of version {record['version']}; upgrade Diptych to read it.")
        settings = record["settings"]
        fields = {name: value for name, value in (settings | record).items() if name in Request.model_fields}
        engine = {name: settings[name] for name in ("model", *_OF_THE_PICTURE) if name in settings}
        engine["family"] = settings.get("family", "HunyuanImage-3.0")
        engine["device"] = settings["device"].partition(":")[0]  # a CPU and a GPU draw different noise
        fields["images"] = [_find(source, path) for source in fields["images"]]
        for part in image_parts(fields.get("messages")):
            part["image"] = _find(part["image"], path)
        fields |= {"lora": _find(fields["lora"], path)} if "lora" in fields else {}
        engine["model"] = _find(engine["model"], path)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} has no record of how it was made; use a PNG as Diptych wrote it.") from None
    return fields, engine


def _find(recorded: str, picture: Path) -> str:
    """A path is recorded as it was given: from here if that exists, else from beside the picture."""
    beside = picture.parent / recorded
    return str(beside) if not os.path.exists(recorded) and os.path.exists(beside) else recorded
