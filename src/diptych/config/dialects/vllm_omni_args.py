"""vLLM-Omni's engine names, and what each is here. The same names serve as options, in stages and in overrides.

A field of `Options` needs no entry, and an entry of its name is never consulted.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from diptych.config.options import Options


class Key(NamedTuple):
    """Without `means` and `refusal`, it has no effect."""

    kind: type
    means: str | None = None  # the name that its value is read under
    refusal: str | None = None  # why only neutral values pass, and what would work
    neutral: tuple[Any, ...] = ()  # values that ask for nothing

    def is_neutral(self, value: Any) -> bool:
        if isinstance(value, Mapping | list | tuple):
            return not value
        return str(value).lower() in {str(neutral).lower() for neutral in self.neutral}


def _idle(kind: type, names: str, *neutral: Any) -> dict[str, Key]:
    return dict.fromkeys(names.split(), Key(kind, neutral=neutral))


def _refused(kind: type, names: str, refusal: str, *neutral: Any) -> dict[str, Key]:
    return dict.fromkeys(names.split(), Key(kind, refusal=refusal, neutral=(False, 0, "", "none", *neutral)))


NESTS = ("parallel_config", "engine_args", "engine_extras", "runtime")

_TRANSLATED = {
    **{name: Key(dict, name) for name in NESTS},
    "num_gpus": Key(int, "gpus"),
    "usp": Key(int, "ulysses_degree"),
    "ring": Key(int, "ring_degree"),
    "sequence_parallel_size": Key(int, "sequence_parallel_size"),
    "allgather_degree": Key(int, "allgather_degree"),
    "num_replicas": Key(int, "data_parallel_size"),
    "omni_dp_size_local": Key(int, "data_parallel_size"),
    "max_batch_size": Key(int, "max_num_seqs"),
    "diffusion_batch_size": Key(int, "max_num_seqs"),
    "quantization_config": Key(dict, "quantization_config"),
    "diffusion_quantization_config": Key(dict, "quantization_config"),
    "diffusion_load_format": Key(str, "load_format"),
    "worker_backend": Key(str, "distributed_executor_backend"),
    "flow_shift": Key(float, "flow_shift"),
    "lora_path": Key(str, "lora_path"),
    "lora_scale": Key(float, "lora_scale"),
    "enable_distributed_layerwise_offload": Key(bool, "enable_layerwise_offload"),
    "diffusion_offload_config": Key(dict, "diffusion_offload_config"),
}

# Their words for our values, in lower case.
VALUES: Mapping[str, Mapping[str, str]] = {
    "load_format": {"default": "auto", "safetensors": "auto", "diffusers": "auto"},
    "distributed_executor_backend": {"multi_process": "mp", "uni": "mp"},
    "quantization": {"none": "none"},
    "cache_backend": {"none": "none", "taylor_cache": "taylor"},
    "diffusion_kv_cache_dtype": {"fp8_e4m3": "fp8"},
}
RESIDUAL_CACHES = ("tea_cache", "cache_dit")

_NEVER = {
    **_refused(int, "pipeline_parallel_size", "layers are not split among devices; use tensor_parallel_size", 1),
    **_refused(str, "lora_backend", "only PEFT's kind of adapter is loaded; leave it out", "peft"),
    **_refused(str, "feature_caching", "use use_taylor_cache, or cache_backend='residual'", "NoCaching"),
    **_refused(bool, "use_hsdp", "weights are split only by tensor_parallel_size; use that"),
    **_refused(str, "ignored_layers", "each model fixes which layers are quantized; leave it out"),
    **_refused(str, "kv_cache_dtype", "keys and values are kept in dtype; leave it out", "auto"),
    **_refused(str, "auxiliary_text_encoder", "these models have none; leave it out"),
    **_refused(str, "strategy_config", "such files are not read; give the degrees as options or in deploy_config"),
    **_refused(str, "stage_configs", "stages are read from a file; give its path as stage_configs_path"),
    "stage_id": Key(int, refusal="one command starts all stages; for several machines use the backend 'ray'"),
}

_WITHOUT_EFFECT = {
    **_idle(bool, "trust_remote_code allow_tokenizer_fallback async_chunk async_scheduling step_execution"),
    **_idle(bool, "enable_chunked_prefill ulysses_a2a_permute mask_sp_padding vae_use_slicing force_cutlass_fp8"),
    **_idle(bool, "fa_deterministic diffusion_compile_dynamic enable_cache_dit_summary enable_sleep_mode"),
    **_idle(bool, "dlo_use_allgather dlo_no_use_allgather disable_multithread_weight_load"),
    **_idle(bool, "enable_multithread_weight_load enable_broadcast_weight_load disable_custom_all_reduce"),
    **_idle(bool, "log_stats log_requests disable_log_stats enable_diffusion_pipeline_profiler enable_ar_profiler"),
    **_idle(bool, "lazy_load shared_cpu_weights enable_orch_monitor skip_mm_profiling"),
    **_idle(bool, "process requires_multimodal_data is_comprehension final_output"),
    **_idle(int, "init_timeout stage_init_timeout batch_timeout num_weight_load_threads dlo_resident_layers"),
    **_idle(int, "max_num_batched_tokens max_model_len max_generated_image_size shm_threshold_bytes omni_master_port"),
    **_idle(int, "hsdp_shard_size hsdp_replicate_size text_encoder_tp_size", -1, 1),
    **_idle(float, "request_batch_max_wait_ms omni_heartbeat_timeout mm_processor_cache_gb"),
    **_idle(str, "ulysses_mode", "strict"),
    **_idle(str, "vae_parallel_mode", "tile"),
    **_idle(str, "linear_backend moe_backend attention_backend diffusion_attention_backend"),
    **_idle(str, "diffusion_compile_granularity diffusion_kv_mode"),
    **_idle(str, "diffusion_kv_cache_skip_steps diffusion_kv_cache_skip_layers"),
    **_idle(str, "model_class_name task_type model_runner model_arch model_subdir tokenizer_subdir"),
    **_idle(str, "worker_cls worker_type scheduler_cls custom_process_input_func"),
    **_idle(str, "engine_output_type engine_input_source final_output_type output_modalities"),
    **_idle(str, "omni_master_address omni_replica_address log_file"),
    **_idle(str, "omni_lb_policy", "least-queue-length"),
    **_idle(dict, "profiler_config additional_config diffusion_attention_config compilation_config"),
    **_idle(dict, "omni_kv_config env limit_mm_per_prompt"),
}

KEYS: Mapping[str, Key] = {
    name: key for name, key in (_TRANSLATED | _NEVER | _WITHOUT_EFFECT).items() if name not in Options.model_fields
}

FOREIGN: Mapping[str, type] = {name: key.kind for name, key in KEYS.items()}
"""Every accepted name that is no field of `Options`, but for stage_<id>_<key>. bool is a switch, and dict is JSON."""
