"""What HunyuanImage-3.0 supports."""

from diptych.runtime.capabilities import ENGINE_OPTIONS, Capabilities

CAPABILITIES = Capabilities(
    family="HunyuanImage-3.0",
    request_fields={
        "prompt", "messages", "images", "output", "reasoning",
        "height", "width", "aspect_ratio", "num_inference_steps", "guidance_scale", "flow_shift", "seed", "n",
        "lora", "lora_scale", "return_latents", "partial_images",
        "bot_task", "use_system_prompt", "system_prompt", "drop_think", "infer_align_image_size", "max_new_tokens",
        "temperature", "top_k", "top_p", "repetition_penalty",
    },
    options=ENGINE_OPTIONS | {"ar_tensor_parallel_size", "kv_cache_memory_bytes", "enable_expert_parallel"},
    step_caches=("taylor", "residual"),
    ar_output="text",
    shares_weights=True,
)  # fmt: skip
