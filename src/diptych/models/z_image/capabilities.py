"""What Z-Image supports."""

from diptych.runtime.capabilities import ENGINE_OPTIONS, Capabilities

CAPABILITIES = Capabilities(
    family="Z-Image",
    request_fields={
        "prompt", "messages", "output", "prompt_embeds",
        "height", "width", "aspect_ratio", "num_inference_steps", "guidance_scale", "flow_shift", "seed", "n",
        "lora", "lora_scale", "return_latents", "partial_images",
        "negative_prompt", "cfg_normalization", "cfg_truncation",
    },
    options=ENGINE_OPTIONS,
    step_caches=("residual",),
    ar_output=None,
)  # fmt: skip
