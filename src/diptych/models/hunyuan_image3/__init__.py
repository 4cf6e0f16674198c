"""HunyuanImage-3.0: base, Instruct and Instruct-Distil. One MoE backbone both decodes text and denoises images.

`program.py` follows a request from end to end, and `networks.py` holds the forward pass of a denoising step.
"""

import re
from collections.abc import Callable, Mapping, Set
from typing import TYPE_CHECKING, Any, cast

from PIL import Image

from diptych.errors import CheckpointError
from diptych.family import ENGINE_OPTIONS, LOGPROB_FIELDS, SHARED_FIELDS, Family
from diptych.models.common.family import LazyFamily
from diptych.request import Request, Tag, fields_tagged
from diptych.utils.tensor_names import TensorNames

if TYPE_CHECKING:
    from diptych.loader.weight_file import WeightFile
    from diptych.models.common.tokenizer import Tokenizer
    from diptych.models.hunyuan_image3.model import HunyuanImage3
    from diptych.runtime.model import Model

BASE = "tencent/HunyuanImage-3.0"
INSTRUCT, DISTIL = f"{BASE}-Instruct", f"{BASE}-Instruct-Distil"

# These are looked up only while decoding. Every other special token is needed to prepare a request.
_DECODED_TAGS = ("<|endoftext|>", "<think>", "</think>", "<recaption>", "</recaption>", "<answer>", "</answer>")


class HunyuanImage3Family(LazyFamily):
    name = "HunyuanImage-3.0"
    model_type = "hunyuan_image_3_moe"
    presets = (BASE, INSTRUCT, DISTIL)
    # The vision tower's pooling head is never run, and the built-in model stores zeros for it.
    tensor_names = TensorNames(zero_layers=("out_layers", r"^vision_model\.head\."))

    fields = SHARED_FIELDS | {
        "reasoning", "bot_task", "use_system_prompt", "system_prompt", "drop_think", "infer_align_image_size",
        "resize_mode", "max_new_tokens", "stop", "temperature", "top_k", "top_p", "repetition_penalty", "min_p",
        *LOGPROB_FIELDS,
    }  # fmt: skip
    options = ENGINE_OPTIONS | {
        "ar_tensor_parallel_size", "kv_cache_memory_bytes", "num_speculative_tokens", "enable_expert_parallel",
    }  # fmt: skip
    step_caches = ("taylor", "residual")
    ar_output = "text"
    shares_weights = True
    max_images = 3
    files_module = f"{__name__}.files"
    bench_suite = f"{__name__}.bench:HunyuanSuite"

    def recognizes(self, config: Mapping[str, Any]) -> bool:
        """transformers saves these checkpoints with another `model_type`."""
        return super().recognizes(config) or config.get("architectures") == ["HunyuanImage3ForCausalMM"]

    def model_for(self, file: "WeightFile") -> str | None:
        from diptych.models.hunyuan_image3.single_files import model_for

        return model_for(file)

    def unused_defaults(self, request: Request, defaults: Mapping[str, Any]) -> Set[str]:
        unused = set()
        if request.system_prompt is not None:
            unused.add("use_system_prompt")
        if request.use_system_prompt not in (None, "custom"):
            unused.add("system_prompt")
        task = request.bot_task or defaults.get("bot_task")
        if request.output == "text" and defaults.get("bot_task") == "image":
            unused.add("bot_task")
        if request.output == "image" and task in ("image", "auto"):  # no token is sampled
            unused.update(fields_tagged(Tag.SAMPLING))
        if request.output == "text" or (request.reasoning is None and task not in (None, "think_recaption")):
            unused.add("drop_think")
        return unused

    def implies_image(self, fields: Mapping[str, Any]) -> bool:
        return fields.get("bot_task") in ("image", "vanilla")

    def translate_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("bot_task") not in ("none", "vanilla"):  # vLLM-Omni's words for no reasoning
            return fields
        if fields["bot_task"] == "vanilla" and "system_prompt" not in fields:
            fields = {"use_system_prompt": "en_vanilla"} | fields
        return fields | {"bot_task": "auto" if fields.get("output") == "text" else "image"}

    def unwrap_prompt(self, fields: dict[str, Any], model: "Model", warn: Callable[[str], None]) -> dict[str, Any]:
        from diptych.models.hunyuan_image3.wrapped_prompt_parser import unwrap

        return unwrap(fields, model, warn)

    def prompt_tokenizer(self, model: "Model") -> "Tokenizer":
        return cast("HunyuanImage3", model).template.tokenizer

    def revised_prompt(self, text: str) -> str | None:
        found = re.search("<recaption>(.*?)(</recaption>|$)", text, re.DOTALL)
        return found[1].strip() if found else None

    def check_model(self, model: "Model") -> Mapping[str, Request]:
        tokenizer = cast("HunyuanImage3", model).template.tokenizer
        if missing := [tag for tag in _DECODED_TAGS if tag not in tokenizer]:
            raise CheckpointError(f"tokenizer.json lacks {', '.join(missing)}")
        return {"an edit": Request(prompt="a fox", images=[Image.new("RGB", (256, 256))])}


FAMILY: Family = HunyuanImage3Family()
