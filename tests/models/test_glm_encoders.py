"""GLM-Image's glyph encoder and vision tower against those of transformers."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from diptych.layers.lora import NO_LORA
from diptych.models.glm_image.code_encoder import VisionTower
from diptych.models.glm_image.config import T5Config, VisionConfig
from diptych.models.glm_image.glyph_encoder import GlyphEncoder
from diptych.models.glm_image.networks import _RENAMES
from diptych.utils.tensor_names import rename
from support import relative_error


def randomized(network):
    torch.manual_seed(0)
    for weight in network.eval().requires_grad_(False).parameters():
        weight.normal_(std=0.3)
    return network


@pytest.mark.parametrize("mlp", ["gated-gelu", "relu"])
def test_the_glyph_encoder_agrees_beyond_the_longest_relative_distance(mlp):
    sizes = {"vocab_size": 384, "d_model": 24, "d_ff": 40, "d_kv": 8, "num_heads": 2, "num_layers": 2}
    reference = randomized(transformers.T5EncoderModel(transformers.T5Config(**sizes, feed_forward_proj=mlp)))
    ours, theirs = GlyphEncoder(T5Config(**sizes, feed_forward_proj=mlp), torch.float32), reference.state_dict()
    names = {name: rename(f"glyph_encoder.{name}", _RENAMES) for name in ours.state_dict()}
    ours.load_state_dict({name: theirs[stored.removeprefix("text_encoder.")] for name, stored in names.items()})
    texts = [torch.randint(384, (length,)).tolist() for length in (300, 1)]
    expected = torch.cat([reference(torch.tensor([ids])).last_hidden_state[0] for ids in texts])
    assert relative_error(ours(texts, NO_LORA), expected) < 1e-5


@pytest.mark.parametrize("grid", [(2, 3), (9, 5)])
def test_the_vision_tower_agrees_on_grids_smaller_and_larger_than_its_own(grid):
    sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "image_size": 64}
    reference = randomized(transformers.GlmImageVisionModel(transformers.GlmImageVisionConfig(**sizes)))
    ours = VisionTower(VisionConfig(**sizes))
    ours.load_state_dict(reference.state_dict())
    pixels = torch.randn(3, 16 * grid[0], 16 * grid[1]) / 8
    patches = F.pixel_unshuffle(pixels, 16).flatten(1).T.contiguous()
    expected = reference(patches, grid_thw=torch.tensor([[1, *grid]])).last_hidden_state
    assert relative_error(ours(pixels, NO_LORA), expected.unflatten(0, grid)) < 1e-5
