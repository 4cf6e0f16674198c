"""LightX2V's JSON for HunyuanImage. It describes one process group that both writes and paints."""

import re
from typing import Any

from diptych.config.dialects.vllm_omni_args import KEYS
from diptych.config.documents import ConfigSection, error_at
from diptych.config.layer import ConfigEntry, ConfigLayer, ConfigSources, count
from diptych.config.notes import Notes
from diptych.config.options import Options
from diptych.config.precedence import AR_TENSOR
from diptych.config.step_cache import TaylorConfig

_SAMPLING = {
    **dict.fromkeys(("infer_steps", "diff_infer_steps"), "num_inference_steps"),
    **dict.fromkeys(("sample_guide_scale", "diff_guidance_scale"), "guidance_scale"),
    **dict.fromkeys(("sample_shift", "flow_shift"), "flow_shift"),
    **dict.fromkeys(("infer_align_image_size", "align_image_size"), "infer_align_image_size"),
    **{name: name for name in ("bot_task", "use_system_prompt", "system_prompt", "max_new_tokens")},
    **dict.fromkeys(("text_seed", "seed"), "seed"),
    "target_height": "height",
    "target_width": "width",
    "text_top_k": "top_k",
    "text_top_p": "top_p",
    "text_temperature": "temperature",
}
_SIZES = ("hunyuan_image_size", "image_size", "size")
_OTHERS = [*_SIZES, "enable_cfg", "text_do_sample", "parallel", "pipeline_parallel", "enable_ar_cuda_graph"]
_OTHERS += ["dit_quantized", "dit_quant_scheme", "use_taylor_cache", "cpu_offload"]


def _family(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


_TAYLOR = [f"taylor_cache_{name}" for name in TaylorConfig.model_fields]
_IDLE = [
    *_family("", "attn_impl denoise_attn_impl moe_impl text_stream_output text_sampling_impl hunyuan_cfg_mode"),
    *_family("", "offload_granularity guidance_rescale use_meanflow reproduce rewrite sys_deepseek_prompt"),
    *_family("enable_", "kv_cache text_kv_cache ar_custom_all_reduce auto_image_size"),
    *_family("flashinfer_", "tune_max_num_tokens tuning_buckets multi_micro multi_micro_backend"),
    *_family("flashinfer_autotune_", "mode cache cache_by_phase round_up"),
    *_family("hunyuan_image3_", "pipeline_layout repo_path pipeline_devices vae_device vision_device vision_dtype"),
    *_family("ar_", "kv_page_size flash_attn_max_num_splits decode_attn_impl decode_overlap_shared_expert"),
    *_family("ar_decode_use_", "triton_rms_norm fused_qk_rms_norm compact_moe_router"),
    *_family("ar_cuda_graph_", "kv_bucket_size capture_q_lens mode required"),
    *_family("ar_custom_all_reduce_", "max_size_bytes skip_p2p_check graph_mode backend required"),
    *_family("shared_cpu_weight_", "scope backend strict_numa register_chunk_mb"),
]
_OWN = {*_SAMPLING, *_OTHERS, *_IDLE, *_TAYLOR}
_DEGREES = ("tensor_p_size", "seq_p_size")
_IDLE_PARALLEL = ("cfg_mode", "storage_tensor_p_size")
_SEQUENCE = {"ulysses": "ulysses_degree", "kv_all_gather": "ring_degree", "ring": "ring_degree"}


def recognises(document: ConfigSection) -> bool:
    return bool(document.keys() & (_OWN - KEYS.keys() - Options.model_fields.keys()))


def read(document: ConfigSection, strength: float, notes: Notes) -> ConfigSources:
    layer = ConfigLayer(None, strength, notes).read(document, _OWN)
    for key in document:
        if key in _IDLE:
            notes.idle(key, document.where(key))
    _read_sampling(document, layer)
    _read_parallel(document.section("parallel"), layer)
    for section in (document, document.section("parallel")):
        if _switch(section, "pipeline_parallel"):
            notes.warn(
                f"pipeline_parallel ({section.where('pipeline_parallel')}) has no effect: layers are not dealt out to "
                "the visible GPUs. Pass --gpus N to split the weights, which also keeps every GPU busy."
            )
    if (graphs := _switch(document, "enable_ar_cuda_graph")) is not None:
        layer.set("enforce_eager", "enforce_eager", not graphs, document.where("enable_ar_cuda_graph"))
    if _switch(document, "dit_quantized"):
        scheme = str(document.get("dit_quant_scheme") or "fp8")
        layer.set("quantization", "dit_quant_scheme", scheme.partition("-")[0], document.where("dit_quantized"))
    elif document.get("dit_quant_scheme"):
        notes.idle("dit_quant_scheme", document.source)
    if _switch(document, "cpu_offload"):
        layer.set("enable_layerwise_offload", "cpu_offload", True, document.where("cpu_offload"))
    taylor = {key: document[key] for key in _TAYLOR if key in document}
    if _switch(document, "use_taylor_cache"):
        for name, value in (("cache_backend", "taylor"), ("cache_config", taylor)):
            layer.set(name, "use_taylor_cache", value, document.where("use_taylor_cache"))
    else:
        for key in taylor:
            layer.notes.idle(key, document.where(key))
    return ConfigSources([layer], {"0": None})


def _switch(section: ConfigSection, key: str) -> bool | None:
    value = section.get(key)
    if value is not None and str(value).lower() not in ("true", "false", "0", "1"):
        raise error_at(section.where(key), f"{key} is {value!r}, but it should be true or false.")
    return None if value is None else str(value).lower() in ("true", "1")


def _read_sampling(document: ConfigSection, layer: ConfigLayer) -> None:
    def default(name: str, key: str, value: Any) -> None:
        earlier = layer.sampling.get(name)
        layer.read_sampling(ConfigSection({name: value}, document.where(key)))
        if earlier and earlier.value != layer.sampling[name].value:
            layer.notes.warn(f"{earlier} has no effect: {key} ({document.where(key)}) takes its place.")

    for key, name in _SAMPLING.items():
        if document.get(key) is not None:
            default(name, key, document[key])
    for key in _SIZES:
        if (size := document.get(key)) == "auto":
            for side in [layer.sampling.pop(name) for name in ("height", "width") if name in layer.sampling]:
                layer.notes.warn(f"{side} has no effect: {key} ({document.where(key)}) is 'auto'.")
        if size in (None, "", "auto"):
            continue
        if not (sides := re.fullmatch(r"\[?'?(\d+)'?\s*([x:,])\s*'?(\d+)'?\]?", str(size))):
            raise error_at(document.where(key), f"{key} is {size!r}, but it should be 'auto' or [height, width].")
        if sides[2] == ":":
            default("aspect_ratio", key, f"{sides[3]}:{sides[1]}")
        else:
            default("height", key, sides[1])
            default("width", key, sides[3])
    if _switch(document, "enable_cfg") is False:
        default("guidance_scale", "enable_cfg", 1)
    if _switch(document, "text_do_sample") is False:
        default("temperature", "text_do_sample", 0)


def _read_parallel(parallel: ConfigSection, layer: ConfigLayer) -> None:
    def degree(section: ConfigSection, key: str) -> int:
        return 1 if section.get(key) is None else count(ConfigEntry(key, section[key], section.where(key), 0))

    known = (*_DEGREES, *_IDLE_PARALLEL, "cfg_p_size", "seq_p_attn_type", "pipeline_parallel", "phase_aware")
    parallel.allow((*known, "ar", "denoise"))
    for key in parallel:
        if key in _IDLE_PARALLEL:
            layer.notes.idle(key, parallel.source)
    if (kind := str(parallel.get("seq_p_attn_type") or "ulysses")) not in _SEQUENCE:
        raise error_at(parallel.where("seq_p_attn_type"), f"seq_p_attn_type is {kind!r}; use {' or '.join(_SEQUENCE)}.")
    ar, denoise = parallel.section("ar"), parallel.section("denoise")
    for phase in (ar, denoise):
        phase.allow(_DEGREES)
    phased = _switch(parallel, "phase_aware") is not False
    if (ar or denoise) and not phased:
        layer.notes.warn(f"ar and denoise have no effect: phase_aware ({parallel.where('phase_aware')}) is false.")

    names = {"tensor_p_size": "tensor_parallel_size", "seq_p_size": _SEQUENCE[kind], "cfg_p_size": "cfg_parallel_size"}
    for section in (parallel, denoise) if phased else (parallel,):
        for key, name in names.items():
            layer.set(name, key, section.get(key), section.where(key))
    if kind == "kv_all_gather" and (ring := layer.options.get("ring_degree")) and count(ring) > 1:
        layer.notes.warn(f"{ring} with kv_all_gather is run as ring_degree, which gives the same picture.")
    if phased:
        layer.set(AR_TENSOR, AR_TENSOR, ar.get("tensor_p_size"), ar.where("tensor_p_size"))
        if degree(ar, "seq_p_size") > 1:
            raise error_at(ar.where("seq_p_size"), "writing cannot split its one token; use ar.tensor_p_size alone.")
