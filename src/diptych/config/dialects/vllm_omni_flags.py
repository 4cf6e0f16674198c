"""The flags of vLLM-Omni's example scripts and server that have no option or request field of the same name.

Those that are not refused are hidden flags. A table gives a flag's type: bool is a switch, and dict is JSON.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diptych.config.dialects import request_aliases
from diptych.config.dialects.vllm_omni_args import KeyRule
from diptych.errors import InputError
from diptych.family import no_effect

log = logging.getLogger("diptych")

_CACHE_DIT: dict[str, type] = {
    **dict.fromkeys(("Fn_compute_blocks", "Bn_compute_blocks", "max_warmup_steps", "taylorseer_order"), int),
    **dict.fromkeys(("scm_steps_mask_policy", "scm_steps_policy"), str),
    "max_continuous_cached_steps": int,
    "residual_diff_threshold": float,
    "enable_taylorseer": bool,
}
_CACHE_KEYS = {f"cache_dit_{key.lower()}": key for key in _CACHE_DIT} | {"tea_cache_rel_l1_thresh": "rel_l1_thresh"}


REQUEST_FLAGS: Mapping[str, type] = {
    **dict.fromkeys(("steps", "num_images_per_prompt", "num_outputs_per_prompt", "max_tokens"), int),
    **dict.fromkeys(("cfg_scale", "guidance_scale_2", "timesteps_shift"), float),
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

_ANY_LORA = "any LoRA in --lora-modules or --lora-dir can be used, whatever its rank"
_CORS = "pages from --allowed-origins may use every method and header, without cookies"
_LOG = "the log has a line for each request"
# Flags of the server that a user may count on, each with its type and with why it has no effect.
_WITHOUT_EFFECT: Mapping[str, tuple[type, str]] = {
    "enable_lora": (bool, _ANY_LORA),
    **dict.fromkeys(("max_loras", "max_lora_rank", "max_cpu_loras"), (str, _ANY_LORA)),
    "seed": (str, "each request has its own seed; --default-sampling-params can give it a default"),
    "scheduling_policy": (str, "a request's priority always counts"),
    "allow_credentials": (bool, _CORS),
    **dict.fromkeys(("allowed_methods", "allowed_headers"), (str, _CORS)),
    "enable_ssl_refresh": (bool, "restart the server to load a new certificate"),
    "uvicorn_log_level": (str, _LOG),
    **dict.fromkeys(("disable_uvicorn_access_log", "enable_log_requests", "disable_log_requests"), (bool, _LOG)),
}
SERVER_FLAGS: dict[str, type] = {"omni": bool, "config": str}
SERVER_FLAGS |= {name: kind for name, (kind, _) in _WITHOUT_EFFECT.items()}
# Each of these takes several values, whose metavar is given.
LIST_FLAGS = {
    "served_model_name": "NAME",
    "lora_modules": "NAME=PATH",
    "api_key": "KEY",
    "named_api_key": "NAME=KEY",
    "allowed_media_domains": "HOST",
}


def _refused(spellings: str, advice: str, *neutral: str) -> dict[str, KeyRule]:
    return dict.fromkeys(spellings.split(), KeyRule(str, unsupported=advice, neutral=neutral))


_ONE_COMMAND = "one command starts all ranks; for several machines use --distributed-executor-backend ray"
# Flags of the server that would change its results, its security or where it runs, and so cannot be ignored.
REFUSED_FLAGS: Mapping[str, KeyRule] = {
    **_refused("--download-dir", "set the environment variable HF_HUB_CACHE to that folder instead"),
    **_refused("--hf-token", "set the environment variable HF_TOKEN, or run `hf auth login`"),
    **_refused("--uds --grpc --grpc-port", "this server speaks HTTP over TCP; use --host and --port"),
    **_refused("--middleware", "no code is imported; put a proxy in front of the server"),
    **_refused("--logits-processors", "no code is imported; leave it out"),
    **_refused("--headless", _ONE_COMMAND),
    **_refused("--nnodes -n", _ONE_COMMAND, "1"),
    **_refused("--node-rank -r --data-parallel-rank -dpn --replica-id", _ONE_COMMAND, "0"),
    **_refused("--chat-template", "the checkpoint's own is always used; leave it out"),
    **_refused("--hf-config-path", "use --hf-overrides"),
    **_refused("--override-generation-config", "use --default-sampling-params", "{}"),
    **_refused("--cpu-offload-gb --offload-group-size", "use --enable-layerwise-offload", "0"),
    **_refused("--decode-context-parallel-size -dcp", "use --ar-tensor-parallel-size", "1"),
    **_refused("--prefill-context-parallel-size -pcp", "use --ar-tensor-parallel-size", "1"),
    **_refused("--kv-transfer-config", "use --connector"),
    **_refused("--max-num-queued-reqs", "use --max-queue, which counts only the requests that wait"),
    **_refused("--default-mm-loras", "use --lora-path"),
    **_refused("--watermark-config", "text is not watermarked, and images always carry the IPTC mark"),
}

OTHER_SPELLINGS: Mapping[str, list[str]] = {
    "tensor_parallel_size": ["-tp"],
    "data_parallel_size": ["-dp"],
    "pipeline_parallel_size": ["-pp"],
    "quantization": ["-q"],
    "enable_expert_parallel": ["-ep"],
    "devices": ["--device-ids"],
    "gpu_memory_utilization": ["--device-memory-utilization"],
    "distributed_executor_backend": ["--data-parallel-backend", "-dpb"],
    "drain_timeout": ["--shutdown-timeout"],
    "compilation_config": ["-cc"],
    "attention_config": ["-ac"],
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


def server_warnings(flags: Mapping[str, Any]) -> list[str]:
    """Return a warning for each flag of vLLM's server that is declared only to say why it has no effect."""
    given = [name for name in _WITHOUT_EFFECT if flags.get(name)]
    return [no_effect([f"--{name.replace('_', '-')}"], _WITHOUT_EFFECT[name][1]) for name in given]
