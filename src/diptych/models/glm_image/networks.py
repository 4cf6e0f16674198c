"""All the model's weights, and the checkpoint's names for them."""

import torch
from torch import Tensor, nn

from diptych.layers.backend import Backend
from diptych.layers.loading import Destination, find_destinations, nest, rename, unused
from diptych.layers.parts import DECODE, DECODE_IMAGE, DENOISE, ENCODE, PREFILL, Part
from diptych.models.autoencoder import Autoencoder
from diptych.models.glm_image.config import Config
from diptych.models.glm_image.dit import Dit
from diptych.models.glm_image.encoders import CodeEncoder, GlyphEncoder
from diptych.models.glm_image.writer import Writer
from diptych.options import Phase

# Ours to theirs, applied in order.
_RENAMES = (
    (r"^writer\.lm_head", "vision_language_encoder.lm_head"),
    (r"^writer", "vision_language_encoder.model.language_model"),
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
    def __init__(self, config: Config, backend: Backend) -> None:
        super().__init__()
        self.writer = Writer(config.vision_language_encoder.text_config, backend.for_decoding())
        self.code_encoder = CodeEncoder(config.vision_language_encoder, backend.dtype)
        self.glyph_encoder = GlyphEncoder(config.text_encoder, backend.dtype)
        self.dit = Dit(config.transformer, backend)
        self.vae = Autoencoder(config.vae, backend, encodes=True)
        self._left_out: dict[str, Destination] = {}

    def keep_for(self, phase: Phase | None) -> None:
        """Drop the networks of the other phase."""
        for name, child in list(self.named_children()):
            if phase not in (None, "ar" if name in ("writer", "code_encoder") else "denoise"):
                self._left_out |= unused(nest({name: find_destinations(child)}))
                delattr(self, name)

    def parts(self) -> list[Part]:
        """The writer does not stream: each token would fetch all of it."""
        found = []
        if hasattr(self, "dit"):
            found += [Part(block, (ENCODE, DENOISE), streams=True) for block in self.dit.transformer_blocks]
            found += [Part(self.glyph_encoder, (ENCODE,)), Part(self.vae.encoder, (ENCODE,))]
            found += [Part(self.vae.decoder, (DECODE_IMAGE,))]
        if hasattr(self, "writer"):
            found += [Part(self.writer.layers, (PREFILL, DECODE)), Part(self.code_encoder, (ENCODE,))]
            found += [Part(self.writer.embed_tokens, ())]  # only a few rows are read
        return found

    def by_checkpoint_name(self) -> dict[str, Destination]:
        found = self._left_out | find_destinations(self)
        return {rename(ours, _RENAMES): destination for ours, destination in found.items()}

    def encode(self, pixels: Tensor) -> Tensor:
        mean, deviation = self._statistics()
        return (self.vae.encode(pixels.to(mean.device)) - mean) / deviation

    def decode(self, latents: Tensor) -> Tensor:
        mean, deviation = self._statistics()
        return self.vae.decode(latents * deviation + mean)

    def _statistics(self) -> Tensor:
        config = self.vae.config
        return torch.tensor([config.latents_mean, config.latents_std], device=self.dit.device).float()[..., None, None]
