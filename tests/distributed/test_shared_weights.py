"""Quantized weights and a LoRA's passes do not depend on what one rank holds."""

import pytest
import torch

import loras
from diptych import Engine
from diptych.cli import app
from diptych.config.options import Options
from diptych.engine.startup import start
from diptych.layers.build_config import BuildConfig
from diptych.layers.moe import MoE
from diptych.layers.weight import Weight
from diptych.loader.conversions import layout_warnings
from diptych.models.hunyuan_image3.backbone import MOE_NAMES
from diptych.models.registry import open_family
from diptych.parallel import Degrees, Group, Layout
from diptych.parallel.world import World
from diptych.quant import select_config
from ranks import run_on_ranks
from support import FINAL_LATENTS, difference, quick, relative_error, small_request


@pytest.mark.parametrize("quantization", ["int8", "w4a8"])
def test_a_rank_holds_a_slice_of_one_devices_weights(quantization, models, tmp_path):
    """The feed-forward network has 256 inner units, so two ranks cut its one block."""

    def weights(folder, degrees, rank, **more):
        options = Options(device="cpu", **more)
        networks = start(*open_family(folder, options), options, World(degrees, rank)).model.networks
        return {name: module for name, module in networks.named_modules() if isinstance(module, Weight)}

    flags = ["-o", str(stored := tmp_path / "stored"), "--quantization", quantization, "--device", "cpu"]
    app(["quantize", str(models("z_image")), *flags], standalone_mode=False)
    whole = weights(models("z_image"), Degrees(), 0, quantization=quantization)
    assert any(getattr(weight.method, "rotation", None) == 256 for weight in whole.values())
    for rank in range(2):
        for name, shard in weights(stored, Degrees(2), rank).items():
            expected = whole[name].matrix.dequantize().narrow(shard.dim, shard.held.start, len(shard.held))
            assert torch.equal(shard.matrix.dequantize(), expected)


@pytest.mark.parametrize(("ranks", "warned"), [(1, False), (4, False), (8, True)])
def test_experts_whose_rotation_must_shrink_are_warned_of(ranks, warned):
    config = BuildConfig(quant=select_config("int8"), layout=Layout(tensor=Group(0, ranks)))
    with torch.device("meta"):
        assert bool(layout_warnings(MoE(4096, 3072, 8, 2, 1, MOE_NAMES, config, "mlp"))) == warned


@pytest.mark.usefixtures("linear_vae")
def test_two_ranks_give_one_ranks_results(models, tmp_path_factory):
    hunyuan, z_image = models("tiny-instruct"), models("z_image")
    one_expert = loras.save(loras.for_every_layer(hunyuan, "layers.1.mlp.experts.0."), tmp_path_factory.mktemp("a"))
    thinks = quick(bot_task="think", max_new_tokens=4, temperature=0, seed=1, return_latents=True)
    everywhere = loras.save(loras.for_every_layer(z_image), tmp_path_factory.mktemp("b"))
    jobs = {
        "experts": (
            hunyuan,
            {"enable_expert_parallel": True},
            [thinks.model_copy(update={"lora": str(one_expert)}), thinks],
        ),
        "w4a8": (
            z_image,
            {"quantization": "w4a8"},
            [small_request("z_image"), small_request("z_image", lora=everywhere)],
        ),
    }
    both = {"device": "cpu", "tensor_parallel_size": 2}
    found = run_on_ranks(
        2,
        {name: ("generate_latents", model, own | both, requests) for name, (model, own, requests) in jobs.items()},
        tmp_path_factory.mktemp("ranks"),
    )
    with Engine(hunyuan, device="cpu") as engine:
        for result, expected in zip(found["experts"][0], engine.generate(jobs["experts"][2]), strict=True):
            assert result.token_ids == expected.token_ids
            assert difference(result.latents, expected.latents) <= FINAL_LATENTS
    with Engine(z_image, device="cpu", quantization="w4a8") as engine:
        for result, expected in zip(found["w4a8"][0], engine.generate(jobs["w4a8"][2]), strict=True):
            assert relative_error(result.latents, expected.latents) < 0.02  # each rank rounds its own activations
