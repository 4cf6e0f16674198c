"""What reads the input: ByT5 for quoted text, and the vision tower with its quantiser for sources.

Neither is on the hot path, so both networks are transformers' own.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.layers.embedding import Embedding
from diptych.layers.weight_loader import LoadableModule, WeightLoader, find_weight_loaders, nest
from diptych.models.glm_image.config import VisionLanguageConfig


class GlyphEncoder(nn.Module):
    def __init__(self, config: Mapping[str, Any], dtype: torch.dtype) -> None:
        import transformers  # takes seconds, which the other families should not pay

        super().__init__()
        self.encoder = transformers.T5EncoderModel(transformers.T5Config(**config)).encoder.to(dtype).eval()

    def forward(self, spans: Sequence[Sequence[int]]) -> Tensor:
        """Each span by itself, joined to `[tokens, width]`."""
        device = self.encoder.embed_tokens.weight.device
        return torch.cat([self.encoder(torch.tensor([ids], device=device)).last_hidden_state[0] for ids in spans])


class CodeEncoder(LoadableModule):
    def __init__(self, config: VisionLanguageConfig, dtype: torch.dtype) -> None:
        import transformers

        super().__init__()
        vision = transformers.GlmImageVisionConfig(**config.vision_config, attn_implementation="sdpa")
        self.quantizer = quantizer = config.vq_config
        self.visual = transformers.GlmImageVisionModel(vision).to(dtype).eval()
        self.projection = nn.Conv2d(quantizer.latent_channels, quantizer.embed_dim, 1, dtype=dtype)
        self.codebook = Embedding(quantizer.num_embeddings, quantizer.embed_dim, dtype)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        channels, width = self.quantizer.latent_channels, self.quantizer.embed_dim
        parts = {
            "visual": self.visual,
            "vqmodel.quant_conv": self.projection,
            "vqmodel.quantize.embedding": self.codebook,
        }
        way_back = {"weight": WeightLoader((channels, width, 1, 1), None), "bias": WeightLoader((channels,), None)}
        return nest(
            {name: find_weight_loaders(part) for name, part in parts.items()} | {"vqmodel.post_quant_conv": way_back}
        )

    def forward(self, view: Tensor) -> Tensor:
        """From a normalised `[3, 16 * rows, 16 * columns]` to codes, `[rows, columns]`: the nearest in direction."""
        book = self.codebook.weight
        patches = F.pixel_unshuffle(view.to(book), 16)
        grid = torch.tensor([[1, *patches.shape[1:]]], device=book.device)
        features = self.visual(patches.flatten(1).T.contiguous(), grid_thw=grid).last_hidden_state
        queries = F.linear(features, self.projection.weight.flatten(1), self.projection.bias)
        return F.linear(queries.float(), F.normalize(book.float())).argmax(1).view(patches.shape[1:])
