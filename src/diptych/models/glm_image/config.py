"""The configs of GLM-Image's components, and their published values for dummy loading."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from diptych.models.common.config import ConfigFile, ConfigModel
from diptych.models.common.diffusion import SchedulerConfig
from diptych.models.common.vae import AutoencoderConfig


class RopeConfig(ConfigModel):
    """Multimodal RoPE. `mrope_section` is the number of channel pairs for time, row and column."""

    rope_theta: PositiveFloat = 10000.0
    rope_type: Literal["default"] = "default"
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (8, 12, 12)
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)


class ARConfig(ConfigModel):
    """The AR model. It embeds `vocab_size` tokens, but has logits only for the first `vision_vocab_size`."""

    vocab_size: PositiveInt
    vision_vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_parameters: RopeConfig
    attention_bias: bool = True
    hidden_act: Literal["silu"] = "silu"

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def model_post_init(self, context: Any) -> None:
        rope = self.rope_parameters
        if 2 * sum(rope.mrope_section) != int(self.head_dim * rope.partial_rotary_factor):
            raise ValueError("mrope_section should add up to half of a head's rotary channels")


class VQConfig(ConfigModel):
    """The vector quantizer that turns an input image's features into codes."""

    num_embeddings: PositiveInt
    embed_dim: PositiveInt
    latent_channels: PositiveInt


class VisionConfig(ConfigModel):
    """The vision tower that reads input images."""

    depth: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt
    image_size: int = Field(ge=16)  # the side for which it has learned position embeddings
    layer_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = True
    hidden_act: Literal["gelu"] = "gelu"
    patch_size: Literal[16] = 16
    in_channels: Literal[3] = 3
    spatial_merge_size: Literal[1] = 1

    def model_post_init(self, context: Any) -> None:
        if self.hidden_size % self.num_heads:
            raise ValueError("the vision tower's hidden_size should be a multiple of num_heads")


class T5Config(ConfigModel):
    """The contents of `text_encoder/config.json`."""

    vocab_size: PositiveInt
    d_model: PositiveInt
    d_ff: PositiveInt
    d_kv: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    feed_forward_proj: Literal["gated-gelu", "relu"] = "relu"
    layer_norm_epsilon: PositiveFloat = 1e-6
    relative_attention_num_buckets: int = Field(32, ge=4)
    relative_attention_max_distance: PositiveInt = 128

    def model_post_init(self, context: Any) -> None:
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 4:
            raise ValueError("relative_attention_max_distance should exceed a quarter of the number of buckets")


class VisionLanguageConfig(ConfigModel):
    """The contents of `vision_language_encoder/config.json`."""

    image_start_token_id: NonNegativeInt
    image_end_token_id: NonNegativeInt
    text_config: ARConfig
    vision_config: VisionConfig
    vq_config: VQConfig


class DiTConfig(ConfigModel):
    """The contents of `transformer/config.json`."""

    num_layers: PositiveInt
    num_attention_heads: PositiveInt
    attention_head_dim: PositiveInt = Field(multiple_of=4)
    in_channels: PositiveInt
    text_embed_dim: PositiveInt
    time_embed_dim: PositiveInt = Field(multiple_of=2)
    condition_dim: PositiveInt = Field(multiple_of=2)
    prior_vq_quantizer_codebook_size: PositiveInt
    patch_size: Literal[2] = 2


class ProcessorConfig(ConfigModel):
    """How input images are prepared for the vision tower."""

    min_pixels: PositiveInt
    max_pixels: PositiveInt = Field(ge=32 * 32)
    image_mean: tuple[float, float, float]
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    patch_size: Literal[16] = 16
    merge_size: Literal[1] = 1
    temporal_patch_size: Literal[1] = 1
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True

    @property
    def side_range(self) -> tuple[int, int]:
        """The shortest and the longest side of an input image. The publisher's config stores their squares."""
        return round(self.min_pixels**0.5), round(self.max_pixels**0.5)


class GenerationConfig(ConfigModel):
    """The AR model's sampling defaults, which fall back to those of transformers.

    `do_sample` is ignored, because the reference implementation samples whatever it says.
    """

    temperature: float = Field(default=1.0, ge=0)
    top_k: int = 50
    top_p: float = Field(default=1.0, ge=0, le=1)
    repetition_penalty: PositiveFloat = 1.0
    min_p: float = Field(default=0.0, ge=0, le=1)


class Config(ConfigFile):
    """The configs of all components, by the names of their folders."""

    NAME = "A component's config.json"

    vision_language_encoder: VisionLanguageConfig
    text_encoder: T5Config
    transformer: DiTConfig
    vae: AutoencoderConfig
    scheduler: SchedulerConfig
    processor: ProcessorConfig
    generation: GenerationConfig

    def model_post_init(self, context: Any) -> None:
        if self.vae.latents_mean is None or self.vae.latents_std is None:
            raise ValueError("the VAE should have latents_mean and latents_std")


_AR_MODEL = {"vocab_size": 168064, "vision_vocab_size": 16512, "hidden_size": 4096, "intermediate_size": 13696}
_AR_MODEL |= {"num_hidden_layers": 40, "num_attention_heads": 32, "num_key_value_heads": 2}
_DIT = {"num_layers": 30, "num_attention_heads": 32, "attention_head_dim": 128, "in_channels": 16}
_DIT |= {"text_embed_dim": 1472, "time_embed_dim": 512, "condition_dim": 256, "prior_vq_quantizer_codebook_size": 16384}
_T5 = {"vocab_size": 384, "d_model": 1472, "d_ff": 3584, "d_kv": 64, "num_heads": 6, "num_layers": 12}
_VISION = {"depth": 40, "hidden_size": 1536, "intermediate_size": 6144, "num_heads": 16, "patch_size": 16}
_VAE = {"block_out_channels": [128, 512, 1024, 1024], "latent_channels": 16, "layers_per_block": 3}
_VAE |= dict.fromkeys(("mid_block_add_attention", "use_quant_conv", "use_post_quant_conv"), False)

PRESETS: dict[str, dict[str, Any]] = {
    "zai-org/GLM-Image": {
        "vision_language_encoder": {
            "image_start_token_id": 16384,
            "image_end_token_id": 16385,
            "text_config": _AR_MODEL | {"rope_parameters": {"partial_rotary_factor": 0.5}},
            "vision_config": _VISION | {"image_size": 2048},
            "vq_config": {"num_embeddings": 16384, "embed_dim": 2048, "latent_channels": 1536},
        },
        "text_encoder": _T5 | {"feed_forward_proj": "gated-gelu"},
        "transformer": _DIT,
        "vae": _VAE | {"latents_mean": [0] * 16, "latents_std": [1] * 16},  # random weights have no statistics
        "scheduler": {"use_dynamic_shifting": True, "time_shift_type": "linear", "base_shift": 0.25, "max_shift": 0.75},
        "processor": {"min_pixels": 512**2, "max_pixels": 2048**2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
        "generation": {"temperature": 0.9, "top_p": 0.75, "top_k": 16512},
    }
}
