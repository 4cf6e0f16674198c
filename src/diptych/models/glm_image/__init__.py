"""GLM-Image: an AR model generates a grid of VQ codes, and a DiT denoises an image from them.

The codes are what diffusers calls prior tokens. The DiT also reads the prompt's quoted text, through a glyph
encoder. `program.py` follows a request from end to end.
"""

from collections.abc import Mapping, Set
from typing import Any

from diptych.family import ENGINE_OPTIONS, LOGPROB_FIELDS, SHARED_FIELDS, Family
from diptych.models.common.family import LazyFamily
from diptych.request import Request


class GlmImageFamily(LazyFamily):
    name = "GLM-Image"
    model_type = "GlmImagePipeline"
    presets = ("zai-org/GLM-Image",)

    fields = SHARED_FIELDS | {
        "prior_token_ids", "prompt_embeds", "negative_prompt_embeds", "max_sequence_length",
        "temperature", "top_k", "top_p", "repetition_penalty", "min_p", *LOGPROB_FIELDS,
    }  # fmt: skip
    options = ENGINE_OPTIONS | {"ar_tensor_parallel_size", "kv_cache_memory_bytes", "num_speculative_tokens"}
    step_caches = ("residual",)
    ar_output = "image_tokens"
    files_module = f"{__name__}.files"
    bench_suite = f"{__name__}.bench:GlmImageSuite"

    def unused_defaults(self, request: Request, defaults: Mapping[str, Any]) -> Set[str]:
        return {"max_new_tokens"}  # vLLM-Omni's stage files give one, but the image's size fixes the number of tokens


FAMILY: Family = GlmImageFamily()
