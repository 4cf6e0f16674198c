"""The table of vLLM-Omni's engine arguments, and what each means here. `engine_args` applies it.

The same names serve as options, in a file's stages and in overrides. A field of `Options` needs no row, and a row of
its name is never consulted.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from diptych.config.options import Options
from diptych.errors import InputError


class KeyRule(NamedTuple):
    """How one of vLLM-Omni's keys is treated. With neither `means` nor `unsupported`, it is ignored with a warning."""

    kind: type
    means: str | None = None  # the name that its value is read under
    unsupported: str | None = None  # why only neutral values pass, and what would work
    neutral: tuple[Any, ...] = ()  # values that ask for nothing

    def is_neutral(self, value: Any) -> bool:
        """Return whether `value` asks for nothing, so that it needs neither a warning nor an error."""
        if isinstance(value, Mapping | list | tuple):
            return not value
        return str(value).lower() in {str(neutral).lower() for neutral in self.neutral}


def _ignored(kind: type, names: str, *neutral: Any) -> dict[str, KeyRule]:
    return dict.fromkeys(names.split(), KeyRule(kind, neutral=neutral))


def _unsupported(kind: type, names: str, unsupported: str, *neutral: Any) -> dict[str, KeyRule]:
    rule = KeyRule(kind, unsupported=unsupported, neutral=(False, 0, "", "none", *neutral))
    return dict.fromkeys(names.split(), rule)


NESTED_KEYS = ("parallel_config", "engine_args", "engine_extras", "runtime")
STAGE_KEYWORD = re.compile(r"stage_(?P<stage>\d+|ar|denoise)_(?P<key>\w+)")  # as in stage_0_devices

_TRANSLATED = {
    **{name: KeyRule(dict, name) for name in NESTED_KEYS},
    "num_gpus": KeyRule(int, "gpus"),
    "usp": KeyRule(int, "ulysses_degree"),
    "ring": KeyRule(int, "ring_degree"),
    "sequence_parallel_size": KeyRule(int, "sequence_parallel_size"),
    "allgather_degree": KeyRule(int, "allgather_degree"),
    "num_replicas": KeyRule(int, "data_parallel_size"),
    "omni_dp_size_local": KeyRule(int, "data_parallel_size"),
    "max_batch_size": KeyRule(int, "max_num_seqs"),
    "diffusion_batch_size": KeyRule(int, "max_num_seqs"),
    "quantization_config": KeyRule(dict, "quantization_config"),
    "diffusion_quantization_config": KeyRule(dict, "quantization_config"),
    "diffusion_load_format": KeyRule(str, "load_format"),
    "diffusion_attention_backend": KeyRule(str, "attention_backend"),
    **dict.fromkeys(("attention_config", "diffusion_attention_config"), KeyRule(dict, "attention_config")),
    "worker_backend": KeyRule(str, "distributed_executor_backend"),
    "flow_shift": KeyRule(float, "flow_shift"),
    "lora_path": KeyRule(str, "lora_path"),
    "lora_scale": KeyRule(float, "lora_scale"),
    "enable_distributed_layerwise_offload": KeyRule(bool, "enable_layerwise_offload"),
    "diffusion_offload_config": KeyRule(dict, "diffusion_offload_config"),
}

# For each option: vLLM-Omni's words for our values, in lower case.
VALUE_ALIASES: Mapping[str, Mapping[str, str]] = {
    "load_format": {"default": "auto", "safetensors": "auto", "diffusers": "auto"},
    "distributed_executor_backend": {"multi_process": "mp", "uni": "mp"},
    "quantization": {"none": "none"},
    "cache_backend": {"none": "none", "taylor_cache": "taylor"},
    "diffusion_kv_cache_dtype": {"fp8_e4m3": "fp8"},
}
RESIDUAL_CACHES = ("tea_cache", "cache_dit")

_UNSUPPORTED = {
    **_unsupported(str, "lora_backend", "only PEFT-style LoRAs are supported; leave it out", "peft"),
    **_unsupported(str, "feature_caching", "use use_taylor_cache, or cache_backend='residual'", "NoCaching"),
    **_unsupported(bool, "use_hsdp", "weights are split only by tensor_parallel_size; use that"),
    **_unsupported(str, "kv_cache_dtype", "the KV cache is kept in dtype; leave it out", "auto"),
    **_unsupported(str, "auxiliary_text_encoder", "these models have none; leave it out"),
    **_unsupported(str, "strategy_config", "such files are not read; give the degrees as options or in deploy_config"),
    **_unsupported(str, "stage_configs", "stages are read from a file; give its path as stage_configs_path"),
    "stage_id": KeyRule(int, unsupported="one command starts all stages; for several machines use the backend 'ray'"),
}

_WITHOUT_EFFECT = {
    **_ignored(bool, "trust_remote_code allow_tokenizer_fallback async_chunk async_scheduling step_execution"),
    **_ignored(bool, "enable_chunked_prefill ulysses_a2a_permute mask_sp_padding vae_use_slicing force_cutlass_fp8"),
    **_ignored(bool, "fa_deterministic diffusion_compile_dynamic enable_cache_dit_summary enable_sleep_mode"),
    **_ignored(bool, "dlo_use_allgather dlo_no_use_allgather disable_multithread_weight_load"),
    **_ignored(bool, "enable_multithread_weight_load enable_broadcast_weight_load"),
    **_ignored(bool, "log_stats log_requests disable_log_stats enable_diffusion_pipeline_profiler enable_ar_profiler"),
    **_ignored(bool, "lazy_load shared_cpu_weights enable_orch_monitor skip_mm_profiling"),
    **_ignored(bool, "process requires_multimodal_data is_comprehension final_output"),
    **_ignored(int, "init_timeout stage_init_timeout batch_timeout num_weight_load_threads dlo_resident_layers"),
    **_ignored(int, "max_num_batched_tokens max_model_len max_generated_image_size"),
    **_ignored(int, "shm_threshold_bytes omni_master_port"),
    **_ignored(int, "hsdp_shard_size hsdp_replicate_size text_encoder_tp_size", -1, 1),
    **_ignored(float, "request_batch_max_wait_ms omni_heartbeat_timeout mm_processor_cache_gb"),
    **_ignored(str, "ulysses_mode", "strict"),
    **_ignored(str, "vae_parallel_mode", "tile"),
    **_ignored(str, "linear_backend moe_backend"),
    **_ignored(str, "diffusion_compile_granularity diffusion_kv_mode"),
    **_ignored(str, "diffusion_kv_cache_skip_steps diffusion_kv_cache_skip_layers"),
    **_ignored(str, "model_class_name task_type model_runner model_arch model_subdir tokenizer_subdir"),
    **_ignored(str, "hf_config_name"),
    **_ignored(str, "worker_cls worker_type scheduler_cls custom_process_input_func"),
    **_ignored(str, "engine_output_type engine_input_source final_output_type output_modalities"),
    **_ignored(str, "omni_master_address omni_replica_address log_file"),
    **_ignored(str, "omni_lb_policy", "least-queue-length"),
    **_ignored(dict, "profiler_config additional_config compilation_config"),
    **_ignored(dict, "omni_kv_config env limit_mm_per_prompt"),
}

KEYS: Mapping[str, KeyRule] = {
    name: key
    for name, key in (_TRANSLATED | _UNSUPPORTED | _WITHOUT_EFFECT).items()
    if name not in Options.model_fields
}

VLLM_OMNI_ARGS: Mapping[str, type] = {name: key.kind for name, key in KEYS.items()}
"""The type of each accepted name besides `Options` and stage_<id>_<key>. As a flag, bool is a switch and dict JSON."""


def stored_backend(name: Any, origin: str, warn: Callable[[str], None]) -> str:
    """Return the attention backend for a file's `name`. It is a preference, since a file must open on any device."""
    try:
        backend = Options(attention_backend=name).attention_backend
    except InputError:
        warn(f"{origin} has no effect: there is no such backend here (only fa3, cudnn and torch), so the fastest runs.")
        return "auto"
    return {"fa3": "auto", "cudnn": "prefer_cudnn"}.get(backend, backend)  # "auto" prefers FlashAttention 3
