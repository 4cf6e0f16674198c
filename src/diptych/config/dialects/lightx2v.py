"""Reads LightX2V's JSON configs for HunyuanImage and Z-Image. Each describes one process group with the whole model."""

import re
from typing import Any

from diptych.config.deployment import ModelTraits
from diptych.config.dialects.engine_args import read_engine_args, set_translated
from diptych.config.dialects.vllm_omni_args import KEYS
from diptych.config.documents import ConfigSection, WarningLog, error_at
from diptych.config.layer import ConfigEntry, ConfigLayer, LayerStack, positive_int
from diptych.config.options import Options
from diptych.config.precedence import AR_TP_SIZE
from diptych.config.step_cache import TaylorConfig

# Of two keys for one field, the later one wins. That is the one that LightX2V prefers.
_SAMPLING = {
    **dict.fromkeys(("diff_infer_steps", "infer_steps"), "num_inference_steps"),
    **dict.fromkeys(("diff_guidance_scale", "sample_guide_scale"), "guidance_scale"),
    **dict.fromkeys(("flow_shift", "sample_shift"), "flow_shift"),
    **dict.fromkeys(("align_image_size", "infer_align_image_size"), "infer_align_image_size"),
    **{name: name for name in ("bot_task", "use_system_prompt", "system_prompt", "max_new_tokens")},
    **dict.fromkeys(("text_seed", "seed"), "seed"),
    **dict.fromkeys(("strength", "i2i_denoise_strength"), "strength"),
    **{name: name for name in ("aspect_ratio", "negative_prompt")},
    "target_height": "height",
    "target_width": "width",
    "text_top_k": "top_k",
    "text_top_p": "top_p",
    "text_temperature": "temperature",
}
_SIZES = ("hunyuan_image_size", "image_size", "size")
_OTHERS = [*_SIZES, "enable_cfg", "text_do_sample", "parallel", "pipeline_parallel", "enable_ar_cuda_graph"]
_OTHERS += ["dit_quantized", "dit_quant_scheme", "dit_quantized_ckpt", "use_taylor_cache", "cpu_offload"]
_OTHERS += ["request_defaults", "lora_configs", "offload_granularity"]
_PIPELINE_DEVICES = ("pipeline_parallel_devices", "hunyuan_image3_pipeline_devices")


def _prefixed(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


_TAYLOR = [f"taylor_cache_{name}" for name in TaylorConfig.model_fields]
_IGNORED = [
    *_prefixed("", "attn_impl denoise_attn_impl moe_impl text_stream_output text_sampling_impl hunyuan_cfg_mode"),
    *_prefixed("", "guidance_rescale use_meanflow reproduce rewrite sys_deepseek_prompt"),
    *_prefixed("", "attn_type rope_type resize_mode batchsize patch_size num_channels_latents vae_scale_factor"),
    *_prefixed("", "num_layers n_refiner_layers attention_out_dim attention_dim_head transformer_in_channels"),
    *_prefixed("", "modulate_type layer_norm_type rms_norm_type lora_dynamic_apply unload_modules"),
    *_prefixed("", "aspect_ratios max_custom_size min_custom_size vae_cpu_offload"),
    *_prefixed("qwen3_", "cpu_offload quantized quant_scheme quantized_ckpt"),
    *_prefixed("enable_", "kv_cache text_kv_cache ar_custom_all_reduce auto_image_size"),
    *_prefixed("flashinfer_", "tune_max_num_tokens tuning_buckets multi_micro multi_micro_backend"),
    *_prefixed("flashinfer_autotune_", "mode cache cache_by_phase round_up"),
    *_prefixed("hunyuan_image3_", "pipeline_layout repo_path vae_device vision_device vision_dtype"),
    *_prefixed("ar_", "kv_page_size flash_attn_max_num_splits decode_attn_impl decode_overlap_shared_expert"),
    *_prefixed("ar_decode_use_", "triton_rms_norm fused_qk_rms_norm compact_moe_router"),
    *_prefixed("ar_cuda_graph_", "kv_bucket_size capture_q_lens mode required"),
    *_prefixed("ar_custom_all_reduce_", "max_size_bytes skip_p2p_check graph_mode backend required"),
    *_prefixed("shared_cpu_weight_", "scope backend strict_numa register_chunk_mb"),
]
_LIGHTX2V_KEYS = {*_SAMPLING, *_OTHERS, *_PIPELINE_DEVICES, *_IGNORED, *_TAYLOR}
_DEGREES = ("tensor_p_size", "seq_p_size")
_IGNORED_IN_PARALLEL = ("cfg_mode", "storage_tensor_p_size", "pipeline_layout")
_SEQUENCE_PARALLEL = {"ulysses": "ulysses_degree", "kv_all_gather": "ring_degree", "ring": "ring_degree"}


def recognizes(document: ConfigSection) -> bool:
    """Return whether the document has a key that only LightX2V uses."""
    return bool(document.keys() & (_LIGHTX2V_KEYS - KEYS.keys() - Options.model_fields.keys()))


def read(document: ConfigSection, priority: float, traits: ModelTraits, log: WarningLog) -> LayerStack:
    """Return the document as one layer, for a single stage."""
    if document.get("parallel") is False:
        del document["parallel"]
    layer = read_engine_args(ConfigLayer(None, priority, log), document, skip=_LIGHTX2V_KEYS)
    log.ignore(document, _IGNORED)
    document.section("request_defaults").check_keys({*_SAMPLING, *_SIZES})
    for section in (document, document.section("request_defaults")):
        _read_sampling(section, layer)
    _translate_guidance(document, layer, traits)
    _read_loras(document, layer)
    _read_parallel(document.section("parallel"), layer)
    _read_pipeline(document, layer, traits)
    if (graphs := _boolean(document, "enable_ar_cuda_graph")) is not None:
        layer.set("enforce_eager", "enforce_eager", not graphs, document.source_of("enable_ar_cuda_graph"))
    if _boolean(document, "dit_quantized"):
        method = str(document.get("dit_quant_scheme") or "fp8").partition("-")[0]
        set_translated(layer, "quantization", "dit_quant_scheme", method, document.source_of("dit_quantized"))
        layer.set("weights", "dit_quantized_ckpt", document.get("dit_quantized_ckpt") or None, document.source)
    else:
        log.ignore(document, [key for key in ("dit_quant_scheme", "dit_quantized_ckpt") if document.get(key)])
    if _boolean(document, "cpu_offload"):
        whole_networks = document.get("offload_granularity") == "model"
        option = "enable_cpu_offload" if whole_networks else "enable_layerwise_offload"
        layer.set(option, "cpu_offload", True, document.source_of("cpu_offload"))
    if _boolean(document, "use_taylor_cache"):
        taylor = {key: document[key] for key in _TAYLOR if key in document}
        for name, value in (("cache_backend", "taylor"), ("cache_config", taylor)):
            layer.set(name, "use_taylor_cache", value, document.source_of("use_taylor_cache"))
    else:
        log.ignore(document, _TAYLOR)
    return LayerStack([layer], {"0": None})


def _boolean(section: ConfigSection, key: str) -> bool | None:
    """Return the value of a true-or-false key, or None if it is left out."""
    value = section.get(key)
    if value is not None and str(value).lower() not in ("true", "false", "0", "1"):
        raise error_at(section.source_of(key), f"{key} is {value!r}, but it should be true or false.")
    return None if value is None else str(value).lower() in ("true", "1")


def _read_loras(document: ConfigSection, layer: ConfigLayer) -> None:
    """Read `lora_configs`, a list of paths with their strengths, as the default LoRAs."""
    if loras := document.sections("lora_configs"):
        for lora in loras:
            lora.check_keys(("path", "strength"))
        fields = {
            "lora": [lora.get("path") for lora in loras],
            "lora_scale": [lora.get("strength", 1) for lora in loras],
        }
        layer.read_sampling(ConfigSection(fields, document.source_of("lora_configs")))


def _read_sampling(document: ConfigSection, layer: ConfigLayer) -> None:
    """Read the keys that are defaults for request fields. LightX2V gives a size with the height first."""

    def set_default(name: str, key: str, value: Any) -> None:
        earlier = layer.sampling.get(name)
        layer.read_sampling(ConfigSection({name: value}, document.source_of(key)))
        if earlier and earlier.value != layer.sampling[name].value:
            layer.log.warn(f"{earlier} has no effect: {key} ({document.source_of(key)}) overrides it.")

    for key, name in _SAMPLING.items():
        if document.get(key) is not None:
            set_default(name, key, document[key])
    for key in _SIZES:
        if (size := document.get(key)) == "auto":
            for side in [layer.sampling.pop(name) for name in ("height", "width") if name in layer.sampling]:
                layer.log.warn(f"{side} has no effect: {key} ({document.source_of(key)}) is 'auto'.")
        if size in (None, "", "auto"):
            continue
        if not (sides := re.fullmatch(r"\[?'?(\d+)'?\s*([x:,])\s*'?(\d+)'?\]?", str(size))):
            raise error_at(document.source_of(key), f"{key} is {size!r}, but it should be 'auto' or [height, width].")
        if sides[2] == ":":
            set_default("aspect_ratio", key, f"{sides[3]}:{sides[1]}")
        else:
            set_default("height", key, sides[1])
            set_default("width", key, sides[3])
    if _boolean(document, "text_do_sample") is False:
        set_default("temperature", "text_do_sample", 0)


def _translate_guidance(document: ConfigSection, layer: ConfigLayer, traits: ModelTraits) -> None:
    """Turn `enable_cfg` and LightX2V's scale, at which 1 is no guidance for every model, into `guidance_scale`."""
    enabled, source = _boolean(document, "enable_cfg"), document.source_of("enable_cfg")
    scale = layer.sampling.get("guidance_scale")
    unguided_scale = 1 - traits.family.guidance_offset if traits.family else 1
    if traits.embeds_guidance:
        return  # LightX2V too gives a distilled model its scale, whatever enable_cfg says
    if enabled is False:
        if scale and scale.value > 1:
            layer.log.warn(f"{scale} has no effect: enable_cfg ({source}) is false.")
        layer.read_sampling(ConfigSection({"guidance_scale": unguided_scale}, source))
    elif scale and unguided_scale != 1:
        translated = max(scale.value - 1, 0) + unguided_scale
        layer.sampling["guidance_scale"] = scale._replace(value=translated)
        if scale.value > 1:
            layer.log.warn(
                f"LightX2V's {scale} is {traits.name}'s guidance_scale={translated:g}. LightX2V also rescales each "
                "token's guided prediction, which the publisher's code and Diptych do not."
            )
    elif enabled and not scale and not traits.guides_by_default:
        raise error_at(source, "enable_cfg is true, but the model has no default scale; add sample_guide_scale.")


def _read_pipeline(document: ConfigSection, layer: ConfigLayer, traits: ModelTraits) -> None:
    """Read `pipeline_parallel`, with which LightX2V spreads each rank's layers over all the GPUs that are left.

    A list of devices for the pipeline turns it on too.
    """
    parallel = document.section("parallel")
    lists = [(parallel, "pipeline_devices"), *((document, key) for key in _PIPELINE_DEVICES)]
    section, key = next(((section, key) for section, key in lists if section.get(key)), (None, "pipeline_parallel"))
    if section is not None:
        listed = section[key] if isinstance(section[key], list) else str(section[key]).replace(",", " ").split()
        numbers = [str(device).strip().removeprefix("cuda:") for device in listed]
        layer.set("devices", key, numbers, section.source_of(key))
    else:
        section = document if parallel.get(key) is None else parallel
        if (is_on := _boolean(section, key)) is None:
            return
        if not is_on:
            layer.set("pipeline_parallel_size", "pipeline_parallel_size", 1, section.source_of(key))
            return
    if traits.devices_per_rank > 1:
        layer.set("pipeline_parallel_size", "pipeline_parallel_size", traits.devices_per_rank, section.source_of(key))
    else:
        layer.log.warn(
            f"{key} ({section.source_of(key)}) has no effect: the other degrees leave no device to spread the layers "
            "over. If there are more, pass --gpus."
        )


def _read_parallel(parallel: ConfigSection, layer: ConfigLayer) -> None:
    """Read the parallel degrees, both those for the whole model and those for each phase."""
    known = (*_DEGREES, *_IGNORED_IN_PARALLEL, "cfg_p_size", "seq_p_attn_type", "pipeline_parallel", "phase_aware")
    parallel.check_keys((*known, "pipeline_devices", "ar", "denoise"))
    layer.log.ignore(parallel, _IGNORED_IN_PARALLEL)
    if (kind := str(parallel.get("seq_p_attn_type") or "ulysses")) not in _SEQUENCE_PARALLEL:
        choices = " or ".join(_SEQUENCE_PARALLEL)
        raise error_at(parallel.source_of("seq_p_attn_type"), f"seq_p_attn_type is {kind!r}; use {choices}.")
    ar, denoise = parallel.section("ar"), parallel.section("denoise")
    for phase in (ar, denoise):
        phase.check_keys(_DEGREES)
    phase_aware = _boolean(parallel, "phase_aware") is not False
    if (ar or denoise) and not phase_aware:
        layer.log.warn(f"ar and denoise have no effect: phase_aware ({parallel.source_of('phase_aware')}) is false.")

    names = {
        "tensor_p_size": "tensor_parallel_size",
        "seq_p_size": _SEQUENCE_PARALLEL[kind],
        "cfg_p_size": "cfg_parallel_size",
    }
    for section in (parallel, denoise) if phase_aware else (parallel,):
        for key, name in names.items():
            layer.set(name, key, section.get(key), section.source_of(key))
    if kind == "kv_all_gather" and (ring := layer.options.get("ring_degree")) and positive_int(ring) > 1:
        layer.log.warn(f"{ring} with kv_all_gather is run as ring_degree, which gives the same image.")
    if phase_aware:
        layer.set(AR_TP_SIZE, AR_TP_SIZE, ar.get("tensor_p_size"), ar.source_of("tensor_p_size"))
        entry = ConfigEntry("seq_p_size", ar.get("seq_p_size"), ar.source_of("seq_p_size"), layer.priority)
        if entry.value is not None and positive_int(entry) > 1:
            raise error_at(entry.source, "the AR phase has no sequence parallelism; use ar.tensor_p_size.")
