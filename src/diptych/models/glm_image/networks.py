"""All of GLM-Image's networks, and the checkpoint's names for their weights."""

from dataclasses import replace

import torch
from torch import Tensor

from diptych.config.options import Phase
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import LoRA
from diptych.layers.weight_loader import LoadableModule, WeightLoader, child_weight_loaders, unused
from diptych.models.common.vae import Autoencoder
from diptych.models.glm_image.ar_model import GlmARModel
from diptych.models.glm_image.code_encoder import CodeEncoder
from diptych.models.glm_image.config import Config
from diptych.models.glm_image.dit import GlmDiT
from diptych.models.glm_image.glyph_encoder import GlyphEncoder
from diptych.utils.tensor_names import rename

# These turn our parameter names into the checkpoint's. They are applied in order.
_RENAMES = (
    (r"^ar_model\.lm_head", "vision_language_encoder.lm_head"),
    (r"^ar_model", "vision_language_encoder.model.language_model"),
    (r"^code_encoder\.projection", "code_encoder.vqmodel.quant_conv"),
    (r"^code_encoder\.codebook", "code_encoder.vqmodel.quantize.embedding"),
    (r"^code_encoder", "vision_language_encoder.model"),
    (r"^glyph_encoder\.relative_attention_bias", "glyph_encoder.block.0.attention.relative_attention_bias"),
    (r"^(glyph_encoder\.block\.\d+)\.attention_norm", r"\1.layer.0.layer_norm"),
    (r"^(glyph_encoder\.block\.\d+)\.attention", r"\1.layer.0.SelfAttention"),
    (r"^(glyph_encoder\.block\.\d+)\.mlp_norm", r"\1.layer.1.layer_norm"),
    (r"^(glyph_encoder\.block\.\d+)\.mlp", r"\1.layer.1.DenseReluDense"),
    (r"^glyph_encoder", "text_encoder.encoder"),
    (r"^dit\.image_projector", r"\g<0>.proj"),
    (r"^(dit\.\w+_projector)\.0", r"\1.net.0.proj"),
    (r"^(dit\.\w+_projector)\.2", r"\1.net.2"),
    (r"^dit\.(\w+_embedder)\.0", r"dit.time_condition_embed.\1.linear_1"),
    (r"^dit\.(\w+_embedder)\.2", r"dit.time_condition_embed.\1.linear_2"),
    (r"^(dit\.transformer_blocks\.\d+)\.modulation", r"\1.norm1.linear"),
    (r"^(dit\.transformer_blocks\.\d+)\.up", r"\1.ff.net.0.proj"),
    (r"^(dit\.transformer_blocks\.\d+)\.down", r"\1.ff.net.2"),
    (r"^dit\.final_modulation", "dit.norm_out.linear"),
    (r"^dit", "transformer"),
)
_AR_PHASE_NETWORKS = ("ar_model", "code_encoder")


class Networks(LoadableModule):
    """The module that owns all weights."""

    def __init__(self, config: Config, build_config: BuildConfig) -> None:
        super().__init__()
        ar_build_config = replace(build_config, layout=build_config.ar_layout)
        self.ar_model = GlmARModel(config.vision_language_encoder.text_config, ar_build_config)
        self.code_encoder = CodeEncoder(config.vision_language_encoder, build_config.dtype)
        self.glyph_encoder = GlyphEncoder(config.text_encoder, build_config.dtype)
        self.dit = GlmDiT(config.transformer, build_config)
        self.vae = Autoencoder(config.vae, build_config)
        self._unused_loaders: dict[str, WeightLoader] = {}

    def keep_only_phase(self, phase: Phase | None) -> None:
        """Drop the networks of the other phase, whose tensors are then checked but not loaded. None keeps all."""
        for name, network in list(self.named_children()):
            used_in = "ar" if name in _AR_PHASE_NETWORKS else "denoise"
            if phase is not None and phase != used_in:
                self._unused_loaders |= unused({name: network})
                delattr(self, name)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        loaders = self._unused_loaders | child_weight_loaders(self)
        return {rename(ours, _RENAMES): weight_loader for ours, weight_loader in loaders.items()}

    def encode_pixels(self, pixels: Tensor, lora: LoRA) -> Tensor:
        """Encode pixels with the VAE, and normalize the latents for the DiT."""
        mean, std = self._latent_statistics()
        return (self.vae.encode(pixels.to(mean.device), lora)[0] - mean) / std

    def decode_latents(self, latents: Tensor, lora: LoRA) -> Tensor:
        """Undo the latents' normalization, and decode them with the VAE."""
        mean, std = self._latent_statistics()
        return self.vae.decode(latents * std + mean, lora)

    def _latent_statistics(self) -> Tensor:
        """Return each channel's mean and standard deviation, as `[2, channels, 1, 1]`."""
        config = self.vae.config
        return torch.tensor([config.latents_mean, config.latents_std], device=self.dit.device).float()[..., None, None]
