"""The flags of vLLM-Omni's scripts and server that are not ours by the same name."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from diptych.config.dialects import request_aliases
from diptych.config.dialects.vllm_omni_args import FOREIGN
from diptych.config.options import Options
from diptych.errors import InputError
from diptych.request import Request
from diptych.server.settings import Settings
from diptych.utils.validation import Checked

log = logging.getLogger("diptych")

_CACHE_DIT: dict[str, type] = {
    **dict.fromkeys(("Fn_compute_blocks", "Bn_compute_blocks", "max_warmup_steps", "taylorseer_order"), int),
    **dict.fromkeys(("scm_steps_mask_policy", "scm_steps_policy"), str),
    "max_continuous_cached_steps": int,
    "residual_diff_threshold": float,
    "enable_taylorseer": bool,
}
_CACHE_KEYS = {f"cache_dit_{key.lower()}": key for key in _CACHE_DIT} | {"tea_cache_rel_l1_thresh": "rel_l1_thresh"}
_SERVER_LOGS: dict[str, type] = {
    "uvicorn_log_level": str,
    **dict.fromkeys(("disable_uvicorn_access_log", "enable_log_requests", "disable_log_requests"), bool),
}


class Script(Checked):
    """Stands for the flags of `generate` that are neither a request's nor the engine's."""


NAMES: Mapping[type[BaseModel], Mapping[str, type]] = {
    Options: FOREIGN,
    Request: {
        **dict.fromkeys(("steps", "num_images_per_prompt", "num_outputs_per_prompt", "max_tokens"), int),
        **dict.fromkeys(("cfg_scale", "true_cfg_scale", "guidance_scale_2", "timesteps_shift"), float),
        **dict.fromkeys(("sys_type", "lora_path", "cfg_schedule", "color_format"), str),
        **dict.fromkeys(("layers", "resolution"), int),
        **dict.fromkeys(("extra_body", "extra_args"), dict),
        "use_norm": bool,
    },
    Script: {
        **dict.fromkeys(("model_path", "config_path", "image_path"), str),
        **dict.fromkeys(("stream", "verbose", "enable_stats"), bool),
        **{flag: _CACHE_DIT.get(key, float) for flag, key in _CACHE_KEYS.items()},
        "num_prompts": int,
    },
    Settings: {"omni": bool, **_SERVER_LOGS},
}

SHORT: Mapping[str, list[str]] = {
    "tensor_parallel_size": ["-tp"],
    "data_parallel_size": ["-dp"],
    "pipeline_parallel_size": ["-pp"],
    "quantization": ["-q"],
    "diffusion_attention_config": ["-dac"],
    "omni_master_address": ["-oma"],
    "omni_master_port": ["-omp"],
    "omni_replica_address": ["-ora"],
}


def request_fields(flags: dict[str, Any]) -> dict[str, Any]:
    """As in the scripts, the extras beat the flags."""
    flags = dict(flags)
    extras = request_aliases.flatten({name: flags.pop(name, None) for name in ("extra_body", "extra_args")})
    fields = request_aliases.flatten(flags)
    for name in extras:
        if fields.get(name, extras[name]) != extras[name]:
            log.warning("%s is %r, from the extras; the flag's %r has no effect.", name, extras[name], fields[name])
    return request_aliases.translate(fields | extras, log.warning)


def engine_options(script: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """With those that a script spells in its own way."""
    more: dict[str, Any] = {}
    if "config_path" in script:
        more["stage_configs_path"] = script["config_path"]
    if script.get("enable_stats"):
        more["log_stats"] = True
    if cache := {key: script[flag] for flag, key in _CACHE_KEYS.items() if flag in script}:
        more["cache_config"] = cache
    if twice := more.keys() & options.keys():
        raise InputError(f"--{min(twice).replace('_', '-')} is also given by a script's name for it; keep one.")
    if script.get("verbose"):
        log.warning("--verbose has no effect: --json prints all that is known of a result.")
    return options | more


def photos(script: Mapping[str, Any]) -> list[Path]:
    return [Path(path.strip()) for path in script.get("image_path", "").split(",") if path.strip()]


def server_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """--omni asks for what this server is anyway."""
    return {name: value for name, value in flags.items() if name != "omni" and name not in _SERVER_LOGS}


def warn_of_server_flags(flags: Mapping[str, Any]) -> None:
    for name in _SERVER_LOGS:
        if flags.get(name):
            log.warning("--%s has no effect: the log has a line for each request.", name.replace("_", "-"))
