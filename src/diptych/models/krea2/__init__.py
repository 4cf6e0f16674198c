"""Krea 2, Turbo and Raw: a text encoder reads the prompt, and a DiT denoises.

The same encoder can first rewrite the prompt, which is the AR phase. `program.py` follows a request from end to end.
"""

from collections.abc import Mapping, Set
from typing import TYPE_CHECKING, Annotated, Any, cast

from diptych.family import ENGINE_OPTIONS, LOGPROB_FIELDS, SHARED_FIELDS, Family
from diptych.models.common.family import LazyFamily
from diptych.request import FamilyFields, Request, Tag
from diptych.utils.tensor_names import TensorNames

if TYPE_CHECKING:
    from diptych.loader.weight_file import WeightFile
    from diptych.models.common.tokenizer import Tokenizer
    from diptych.models.krea2.model import Krea2
    from diptych.runtime.model import Model

TURBO, RAW = "krea/Krea-2-Turbo", "krea/Krea-2-Raw"
REWRITING_FIELDS = ("system_prompt", "max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Krea2Fields(FamilyFields):
    rewrite_prompt: Annotated[bool | None, Tag.AR, Tag.AR_TASK, Tag.IMAGE_ONLY] = None
    """Have Krea 2's text encoder write a detailed prompt from yours, and draw that. By default it does not."""


class Krea2Family(LazyFamily):
    name = "Krea 2"
    model_type = "Krea2Pipeline"
    presets = (TURBO, RAW)
    tensor_names = TensorNames(
        renames=(  # from the publisher's names, which ComfyUI keeps
            (r"^blocks\.", "transformer_blocks."),
            (r"^txtfusion\.", "text_fusion."),
            (r"^first\.", "img_in."),
            (r"^tmlp\.0\.", "time_embed.linear_1."),
            (r"^tmlp\.2\.", "time_embed.linear_2."),
            (r"^tproj\.1\.", "time_mod_proj."),
            (r"^txtmlp\.0\.", "txt_in.norm."),
            (r"^txtmlp\.1\.", "txt_in.linear_1."),
            (r"^txtmlp\.3\.", "txt_in.linear_2."),
            (r"^last\.", "final_layer."),
            (r"\.attn\.w([qkv])\.", r".attn.to_\1."),
            (r"\.attn\.wo\.", ".attn.to_out.0."),
            (r"\.attn\.gate\.", ".attn.to_gate."),
            (r"\.qknorm\.([qk])norm\.", r".norm_\1."),
            (r"\.prenorm\.", ".norm1."),
            (r"\.postnorm\.", ".norm2."),
            (r"\.mlp\.(gate|up|down)\.", r".ff.\1."),
            (r"\.(mod|modulation)\.lin$", ".scale_shift_table"),
            (r"\.scale$", ".weight"),
            (r"\.scale\.$", "."),  # in a LoRA's key, which adds its own suffix
        ),
        comfy_text_encoder="qwen3vl_4b",
        unread=(r"(^|[._])last[._](up|down)\.",),
        zero_layers=(r"\.ff\.down\.", r"(^|\.)norm(1|2|_q|_k)?\.weight"),  # the DiT's norms store their scale minus one
    )

    fields = SHARED_FIELDS | {
        "prompt_embeds", "negative_prompt", "negative_prompt_embeds", "max_sequence_length",
        "reasoning", *REWRITING_FIELDS, *LOGPROB_FIELDS,
    }  # fmt: skip
    own_fields = Krea2Fields
    options = ENGINE_OPTIONS | {"ar_tensor_parallel_size", "kv_cache_memory_bytes", "num_speculative_tokens"}
    step_caches = ("residual",)
    ar_output = "prompt"
    max_images = 1
    guidance_offset = 1
    default_strength = 0.6
    files_module = f"{__name__}.files"
    bench_suite = f"{__name__}.bench:Krea2Suite"

    def model_for(self, file: "WeightFile") -> str | None:
        from diptych.models.krea2.single_files import model_for

        return model_for(file)

    def unused_defaults(self, request: Request, defaults: Mapping[str, Any]) -> Set[str]:
        rewrites = Krea2Fields.of(request).rewrite_prompt
        if rewrites is None:
            rewrites = defaults.get("rewrite_prompt")
        if request.prompt_embeds is not None:
            return {"rewrite_prompt", *REWRITING_FIELDS}
        return set() if rewrites and request.reasoning is None else set(REWRITING_FIELDS)

    def ar_tokenizer(self, model: "Model") -> "Tokenizer":
        return cast("Krea2", model).tokenizer

    def revised_prompt(self, text: str) -> str | None:
        return text.strip() or None

    def check_model(self, model: "Model") -> Mapping[str, Request]:
        return {"a rewritten prompt": Request.model_validate({"prompt": "a fox", "rewrite_prompt": True})}


FAMILY: Family = Krea2Family()
