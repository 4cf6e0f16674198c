"""GLM-Image's vision tower and vector quantizer, which turn an input image into codes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.layers.embedding import Embedding
from diptych.layers.lora import Linear, LoRA
from diptych.layers.weight_loader import LoadableModule, WeightLoader, child_weight_loaders, unused
from diptych.models.glm_image.config import VisionConfig, VisionLanguageConfig


class VisionBlock(nn.Module):
    """A pre-norm transformer encoder layer."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width, inner, bias = config.hidden_size, config.intermediate_size, config.attention_bias
        self.heads = config.num_heads
        self.norm1, self.norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.attn = nn.ModuleDict({"qkv": Linear(width, 3 * width, bias), "proj": Linear(width, width, bias)})
        self.mlp = nn.ModuleDict({"fc1": Linear(width, inner), "fc2": Linear(inner, width)})

    def forward(self, x: Tensor, lora: LoRA) -> Tensor:
        qkv = self.attn["qkv"](self.norm1(x), lora).unflatten(1, (3, self.heads, -1)).permute(1, 2, 0, 3)
        attended = F.scaled_dot_product_attention(*qkv.split(1))[0]
        x = x + self.attn["proj"](attended.transpose(0, 1).flatten(1), lora)
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x), lora)), lora)


class VisionTower(nn.Module):
    """A vision transformer whose learned position embeddings are resized to each image."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width, patch = config.hidden_size, config.patch_size
        positions = Embedding((config.image_size // patch) ** 2, width, torch.float32)
        self.embeddings = nn.ModuleDict({"position_embedding": positions})
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(config.in_channels, width, patch, patch)})
        self.blocks = nn.ModuleList(VisionBlock(config) for _ in range(config.depth))

    def forward(self, pixels: Tensor, lora: LoRA) -> Tensor:
        """Return the features of an image's patches, as `[rows, columns, width]`."""
        table = self.get_parameter("embeddings.position_embedding.weight")
        patches = self.patch_embed["proj"](pixels.to(table))
        square = table.float().T.unflatten(1, (math.isqrt(len(table)), -1))[None]
        positions = F.interpolate(square, patches.shape[1:], mode="bilinear")[0]
        x = (patches + positions.to(table.dtype)).flatten(1).T.contiguous()
        for block in self.blocks:
            x = block(x, lora)
        return x.unflatten(0, patches.shape[1:])


class CodeEncoder(LoadableModule):
    """Turns an input image into the VQ codes that the AR model and the DiT read."""

    def __init__(self, config: VisionLanguageConfig, dtype: torch.dtype) -> None:
        super().__init__()
        vq_config = config.vq_config
        self.visual = VisionTower(config.vision_config).to(dtype)
        self.projection = nn.Conv2d(vq_config.latent_channels, vq_config.embed_dim, 1, dtype=dtype)
        self.codebook = Embedding(vq_config.num_embeddings, vq_config.embed_dim, dtype)
        code_decoder = nn.Conv2d(vq_config.embed_dim, vq_config.latent_channels, 1)  # no code is ever decoded
        self._unused_loaders = unused({"vqmodel.post_quant_conv": code_decoder})

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return child_weight_loaders(self) | self._unused_loaders

    def forward(self, pixels: Tensor, lora: LoRA) -> Tensor:
        """Return the codes, `[rows, columns]`, of normalized pixels `[3, 16 * rows, 16 * columns]`.

        A patch's code is the codebook entry with the highest cosine similarity.
        """
        queries = F.linear(self.visual(pixels, lora), self.projection.weight.flatten(1), self.projection.bias)
        return F.linear(queries.float(), F.normalize(self.codebook.weight.float())).argmax(-1)
