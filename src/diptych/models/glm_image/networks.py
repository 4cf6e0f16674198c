"""All the model's weights, and the checkpoint's names for them."""

import torch
from torch import Tensor, nn

from diptych.config.options import Phase
from diptych.layers.build_config import BuildConfig
from diptych.layers.weight_loader import WeightLoader, find_weight_loaders, nest, unused
from diptych.loader.weights import rename
from diptych.models.common.vae import Autoencoder
from diptych.models.glm_image.ar_model import ARModel
from diptych.models.glm_image.config import Config
from diptych.models.glm_image.dit import Dit
from diptych.models.glm_image.encoders import CodeEncoder, GlyphEncoder
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import DECODE, DECODE_IMAGE, DENOISE, ENCODE, PREFILL

# Ours to theirs, applied in order.
_RENAMES = (
    (r"^ar_model\.lm_head", "vision_language_encoder.lm_head"),
    (r"^ar_model", "vision_language_encoder.model.language_model"),
    (r"^code_encoder", "vision_language_encoder.model"),
    (r"^glyph_encoder", "text_encoder"),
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


class Networks(nn.Module):
    def __init__(self, config: Config, build_config: BuildConfig) -> None:
        super().__init__()
        self.ar_model = ARModel(config.vision_language_encoder.text_config, build_config.for_ar_phase())
        self.code_encoder = CodeEncoder(config.vision_language_encoder, build_config.dtype)
        self.glyph_encoder = GlyphEncoder(config.text_encoder, build_config.dtype)
        self.dit = Dit(config.transformer, build_config)
        self.vae = Autoencoder(config.vae, build_config, encodes=True)
        self._left_out: dict[str, WeightLoader] = {}

    def keep_for(self, phase: Phase | None) -> None:
        """Drop the networks of the other phase."""
        for name, child in list(self.named_children()):
            if phase not in (None, "ar" if name in ("ar_model", "code_encoder") else "denoise"):
                self._left_out |= unused(nest({name: find_weight_loaders(child)}))
                delattr(self, name)

    def offload_units(self) -> list[OffloadUnit]:
        """The writer does not stream: each token would fetch all of it."""
        found = []
        if hasattr(self, "dit"):
            found += [OffloadUnit(block, (ENCODE, DENOISE), streams=True) for block in self.dit.transformer_blocks]
            found += [OffloadUnit(self.glyph_encoder, (ENCODE,)), OffloadUnit(self.vae.encoder, (ENCODE,))]
            found += [OffloadUnit(self.vae.decoder, (DECODE_IMAGE,))]
        if hasattr(self, "ar_model"):
            found += [OffloadUnit(self.ar_model.layers, (PREFILL, DECODE)), OffloadUnit(self.code_encoder, (ENCODE,))]
            found += [OffloadUnit(self.ar_model.embed_tokens, ())]  # only a few rows are read
        return found

    def by_checkpoint_name(self) -> dict[str, WeightLoader]:
        found = self._left_out | find_weight_loaders(self)
        return {rename(ours, _RENAMES): weight_loader for ours, weight_loader in found.items()}

    def encode(self, pixels: Tensor) -> Tensor:
        mean, deviation = self._statistics()
        return (self.vae.encode(pixels.to(mean.device)) - mean) / deviation

    def decode(self, latents: Tensor) -> Tensor:
        mean, deviation = self._statistics()
        return self.vae.decode(latents * deviation + mean)

    def _statistics(self) -> Tensor:
        config = self.vae.config
        return torch.tensor([config.latents_mean, config.latents_std], device=self.dit.device).float()[..., None, None]
