"""For dummy loading: the published models' dimensions and defaults, and stand-ins for their text files."""

from typing import Any

import tokenizers

from diptych.errors import InputError
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.hunyuan_image3.config import Config, GenerationConfig

_DIMENSIONS: dict[str, Any] = {
    "vocab_size": 133120,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attention_head_dim": 128,
    "num_experts": 64,
    "moe_topk": 8,
    "moe_intermediate_size": 3072,
    "num_shared_expert": 1,
    "max_position_embeddings": 22800,
    "vae": {
        "block_out_channels": [128, 256, 512, 1024, 1024],
        "latent_channels": 32,
        "layers_per_block": 2,
        "scaling_factor": 0.562679178327931,
    },
    "vit": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "num_hidden_layers": 27,
        "num_patches": 256,
    },
    "vit_processor": {"max_num_patches": 1024},
}
_BASE = GenerationConfig(max_length=12800, do_sample=True, temperature=0.6, top_k=1024, top_p=0.95)
_INSTRUCT = _BASE.model_copy(
    update={
        "sequence_template": "instruct",
        "use_system_prompt": "en_unified",
        "bot_task": "think_recaption",
        "diff_guidance_scale": 2.5,
        "max_length": 22800,
    }
)

PRESETS = {
    "tencent/HunyuanImage-3.0": (_DIMENSIONS, _BASE),
    "tencent/HunyuanImage-3.0-Instruct": (_DIMENSIONS, _INSTRUCT),
    "tencent/HunyuanImage-3.0-Instruct-Distil": (
        _DIMENSIONS | {"cfg_distilled": True, "use_meanflow": True},
        _INSTRUCT.model_copy(update={"diff_infer_steps": 8}),
    ),
}

_TAGS = (
    "<|startoftext|> <|endoftext|> <unk> <cfg> <boi> <eoi> <img> <joint_img_sep> <timestep> <timestep_r> <guidance> "
    "<think> </think> <recaption> </recaption> <answer> </answer>"
)


def special_tokens(base_size: int, ratios: int) -> list[str]:
    """Return the names of all special tokens, for a model with this base size and number of buckets."""
    return [*_TAGS.split(), f"<img_size_{base_size}>", *(f"<img_ratio_{index}>" for index in range(ratios))]


def stand_in_tokenizer(config: Config, defaults: GenerationConfig) -> Tokenizer:
    """Return a tokenizer with one token for each character, so that any ids survive decoding and encoding."""
    special = special_tokens(config.image_base_size, 37 if defaults.instruct else 33)
    if config.vocab_size < len(special) + 128:
        raise InputError(f"vocab_size is {config.vocab_size}, but the stand-in tokenizer needs {len(special) + 128}.")
    points = (point for point in range(0x110000) if not 0xD800 <= point < 0xE000)
    characters = [chr(next(points)) for _ in range(config.vocab_size - len(special))]
    vocabulary = {token: number for number, token in enumerate(characters + special)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    inner.decoder = tokenizers.decoders.Fuse()
    inner.add_special_tokens(special)
    return Tokenizer(inner, clean_up=False)


def stand_in_system_prompts() -> dict[str, str]:
    """Return filler for each system prompt, as long as the real unified one is reported to be: 1,220 tokens."""
    text = ("The quick brown fox jumps over the lazy dog. " * 28)[:1220]
    return dict.fromkeys(("en_vanilla", "en_recaption", "en_think_recaption", "en_unified"), text)
