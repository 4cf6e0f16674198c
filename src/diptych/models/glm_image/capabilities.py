"""What GLM-Image supports."""

from diptych.runtime.capabilities import ENGINE_OPTIONS, Capabilities

CAPABILITIES = Capabilities(
    family="GLM-Image",
    request_fields={
        "prompt", "messages", "images", "output", "prior_token_ids", "prompt_embeds",
        "height", "width", "aspect_ratio", "num_inference_steps", "guidance_scale", "flow_shift", "seed", "n",
        "lora", "lora_scale", "return_latents", "partial_images",
        "temperature", "top_k", "top_p", "repetition_penalty",
    },
    options=ENGINE_OPTIONS | {"ar_tensor_parallel_size", "kv_cache_memory_bytes"},
    step_caches=("residual",),
    ar_output="image_tokens",
)  # fmt: skip
