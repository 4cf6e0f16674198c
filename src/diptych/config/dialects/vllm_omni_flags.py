"""The flags of vLLM-Omni's example scripts and server that have no option or request field of the same name.

The command line accepts them as hidden flags. Each table gives a flag's type: bool is a switch, and dict is JSON.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diptych.config.dialects import request_aliases
from diptych.errors import InputError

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


REQUEST_FLAGS: Mapping[str, type] = {
    **dict.fromkeys(("steps", "num_images_per_prompt", "num_outputs_per_prompt", "max_tokens"), int),
    **dict.fromkeys(("cfg_scale", "true_cfg_scale", "guidance_scale_2", "timesteps_shift"), float),
    **dict.fromkeys(("sys_type", "lora_path", "mask_image", "cfg_schedule", "color_format"), str),
    **dict.fromkeys(("layers", "resolution"), int),
    "controlnet_conditioning_scale": float,
    **dict.fromkeys(("extra_body", "extra_args"), dict),
    "use_norm": bool,
}
# Flags of the scripts that belong neither to a request nor to the engine.
SCRIPT_FLAGS: Mapping[str, type] = {
    **dict.fromkeys(("model_path", "config_path", "image_path"), str),
    **dict.fromkeys(("stream", "verbose", "enable_stats"), bool),
    **{flag: _CACHE_DIT.get(key, float) for flag, key in _CACHE_KEYS.items()},
    "num_prompts": int,
}
SERVER_FLAGS: Mapping[str, type] = {"omni": bool, **_SERVER_LOGS}

SHORT_FLAGS: Mapping[str, list[str]] = {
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
    """Return the flags as fields of `Request`. As in the scripts, `--extra-body` and `--extra-args` win."""
    flags = dict(flags)
    extras = request_aliases.flatten({name: flags.pop(name, None) for name in ("extra_body", "extra_args")})
    fields = request_aliases.flatten(flags)
    for name in extras:
        if fields.get(name, extras[name]) != extras[name]:
            log.warning("%s is %r, from the extras; the flag's %r has no effect.", name, extras[name], fields[name])
    return request_aliases.translate(fields | extras, log.warning)


def engine_options(script: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` together with those that the script flags give under other names."""
    translated: dict[str, Any] = {}
    if "config_path" in script:
        translated["stage_configs_path"] = script["config_path"]
    if script.get("enable_stats"):
        translated["log_stats"] = True
    if cache := {key: script[flag] for flag, key in _CACHE_KEYS.items() if flag in script}:
        translated["cache_config"] = cache
    if twice := translated.keys() & options.keys():
        raise InputError(f"--{min(twice).replace('_', '-')} is also given under vLLM-Omni's name for it; keep one.")
    if script.get("verbose"):
        log.warning("--verbose has no effect: --json prints every detail of a result.")
    return options | translated


def image_paths(script: Mapping[str, Any]) -> list[Path]:
    """Return the input images that `--image-path` lists with commas."""
    return [Path(path.strip()) for path in script.get("image_path", "").split(",") if path.strip()]


def server_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that are server settings. `--omni` is dropped, because this server has no other mode."""
    return {name: value for name, value in flags.items() if name != "omni" and name not in _SERVER_LOGS}


def warn_of_server_flags(flags: Mapping[str, Any]) -> None:
    """Warn of vLLM's logging flags, which are accepted but ignored."""
    for name in _SERVER_LOGS:
        if flags.get(name):
            log.warning("--%s has no effect: the log has a line for each request.", name.replace("_", "-"))
