"""GLM-Image and Z-Image at their real dimensions, without storage, and as the GPU runs them."""

import copy
import math

import diffusers
import pytest
import torch
import transformers

import tiny_pipelines
from diptych import Engine, InputError, Request
from diptych.bench.blueprint import hunyuan_blueprint
from diptych.engine.hardware import has_fp8
from diptych.layers.loading import check_tensors
from diptych.models import glm_image, open_family, z_image
from diptych.options import Options
from diptych.runtime.model import blueprint

GLM, TURBO = "zai-org/GLM-Image", "Tongyi-MAI/Z-Image-Turbo"


def builder(name):
    return open_family(name, Options(load_format="dummy"))[1]


def vae(settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(**blocks, **settings)


def z_image_parts(config):
    return {
        "transformer": diffusers.ZImageTransformer2DModel(**config["transformer"]),
        "text_encoder": transformers.Qwen3Model(transformers.Qwen3Config(**config["text_encoder"])),
        "vae": vae(config["vae"]),
    }


def glm_image_parts(config):
    writer = transformers.GlmImageConfig(**config["vision_language_encoder"])
    return {
        "transformer": diffusers.GlmImageTransformer2DModel(**config["transformer"]),
        "text_encoder": transformers.T5EncoderModel(transformers.T5Config(**config["text_encoder"])),
        "vision_language_encoder": transformers.GlmImageForConditionalGeneration(writer),
        "vae": vae(config["vae"]),
    }


@pytest.mark.parametrize(
    ("name", "family", "parts", "published"),
    [(TURBO, z_image, z_image_parts, 10_261_196_515), (GLM, glm_image, glm_image_parts, 17_664_886_627)],
)
def test_a_preset_has_the_libraries_tensors_and_the_published_size(name, family, parts, published):
    ours = blueprint(builder(name)).destinations()
    with torch.device("meta"):
        theirs = torch.nn.ModuleDict(parts(copy.deepcopy(family.PRESETS[name])))
    check_tensors(ours, {family._usual_name(name): tuple(value.shape) for name, value in theirs.named_parameters()})
    assert sum(math.prod(shape) for shape, _ in ours.values()) == published


def test_a_measurement_for_another_family_is_refused():
    with pytest.raises(InputError, match="--quality works for any model"):
        hunyuan_blueprint(builder(TURBO))


def test_a_preset_paints_without_files():
    small = {"dim": 32, "n_heads": 2, "n_layers": 1, "cap_feat_dim": 16, "axes_dims": [4, 6, 6]}
    overrides = {"transformer": small, "vae": {"block_out_channels": [32] * 4, "layers_per_block": 1}}
    overrides["text_encoder"] = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    with Engine(TURBO, device="cpu", load_format="dummy", hf_overrides=overrides) as engine:
        result = engine.generate(Request(prompt="a fox", height=32, width=48, return_latents=True))
    assert (result.images[0].size, result.settings["num_inference_steps"]) == ((48, 32), 8)
    assert 0.3 < result.latents.std() < 3


@pytest.mark.gpu
@pytest.mark.parametrize(("quantization", "bound"), [("none", 0.03), ("fp8", 0.1)])
@pytest.mark.parametrize("family", ["z_image", "glm_image"])
def test_the_tuned_path_stays_near_the_plain_one(family, quantization, bound, tmp_path, monkeypatch):
    if quantization == "fp8" and not has_fp8(torch.device("cuda")):
        pytest.skip("needs FP8 arithmetic")
    getattr(tiny_pipelines, family)(tmp_path)
    noise = torch.randn(1, 16, 12, 20, generator=torch.manual_seed(0)).cuda()
    monkeypatch.setattr(f"diptych.models.{family}.program.draw_noise", lambda *arguments: noise)
    request = Request(prompt="'Hi'", height=96, width=160, num_inference_steps=3, guidance_scale=2, return_latents=True)
    with Engine(tmp_path, quantization=quantization) as tuned, Engine(tmp_path, dtype="float32") as plain:
        near = tuned.generate(request)
        exact = plain.generate(request.model_copy(update={"prior_token_ids": near.token_ids or None}))
    assert (near.latents - exact.latents).norm() / exact.latents.norm() < bound
