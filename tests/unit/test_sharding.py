"""How weights, tokens and pictures are split, and how a layout is chosen. No process is started."""

import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diptych import Engine, InputError, Request
from diptych.bench.suite import open_suite
from diptych.config.options import Options
from diptych.engine.api import core_of
from diptych.engine.executor import serialization
from diptych.engine.planning.placement import place_stages
from diptych.engine.startup import start
from diptych.layers import spatial_shards
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import NO_LORA
from diptych.layers.weight import Weight
from diptych.loader import weights as loading
from diptych.models.common.vae import Autoencoder, AutoencoderConfig
from diptych.models.hunyuan_image3.config import at_layer
from diptych.models.hunyuan_image3.vae import Vae
from diptych.models.registry import open_family
from diptych.parallel import Degrees, Group
from diptych.parallel.world import World
from diptych.quant.fp8 import Fp8Method
from support import TALL, WIDE, difference

INSTRUCT, GLM, TURBO = "tencent/HunyuanImage-3.0-Instruct", "zai-org/GLM-Image", "Tongyi-MAI/Z-Image-Turbo"
HYBRID = Degrees(tensor_parallel_size=2, ulysses_degree=2, ar_tensor_parallel_size=4)


def one_rank(folder, degrees, rank, **options):
    options = Options(device="cpu", **options)
    return start(*open_family(folder, options), options, World(degrees, rank)).model.networks


@given(count=st.integers(1, 99), coarse=st.integers(1, 4), finer=st.integers(1, 4))
def test_spans_cover_all_and_nest(count, coarse, finer):
    spans = [Group(rank, coarse * finer, finer=finer).span(count) for rank in range(coarse * finer)]
    assert [number for span in spans for number in span] == list(range(count))
    assert all(set(span) <= set(Group(rank // finer, coarse).span(count)) for rank, span in enumerate(spans))
    assert all(spans) == (count >= coarse * finer)


@pytest.mark.parametrize(("rank", "quarter"), [(0, 0), (1, 2), (2, 1), (3, 3)])
def test_both_layouts_share_storage_and_scales_are_cut_with_their_weights(rank, quarter, checkpoints):
    networks = one_rank(checkpoints / "tiny-instruct", HYBRID, rank, quantization="fp8")
    whole = one_rank(checkpoints / "tiny-instruct", Degrees(), 0).backbone
    owned = networks.backbone.state_dict()
    for name, view in networks.ar_model.state_dict().items():
        assert view.untyped_storage().data_ptr() == owned[name].untyped_storage().data_ptr()
    weights = [(name, module) for name, module in networks.ar_model.named_modules() if isinstance(module, Weight)]
    assert sum(weight.method == Fp8Method() for _, weight in weights) == 3 * 4
    for name, weight in weights:
        exact = whole.get_submodule(name).values.chunk(4, weight.dim)[quarter]
        assert 2 * weight.values.numel() == owned[f"{name}.values"].numel()
        assert ((weight.matrix.dequantize() - exact).abs() <= exact.abs() / 16 + 1e-5).all()


@pytest.mark.parametrize("experts", [False, True])
def test_a_rank_reads_only_its_shard(experts, checkpoints, monkeypatch):
    read, original = {}, loading.read_weights

    def record(entries, device):
        for (weight, _), tensors in zip(entries, original(entries, device), strict=True):
            read[weight.name] = tensors["values"].nbytes / weight.bytes
            yield tensors

    monkeypatch.setattr(loading, "read_weights", record)
    one_rank(checkpoints / "tiny-instruct", Degrees(4, 1, 1, 1, 4, 1, experts), 1)
    routed = {name: share for name, share in read.items() if ".layers.0.mlp.experts." in name}
    assert (len(routed), set(routed.values())) == ((4, {1}) if experts else (16, {0.25}))
    assert {read[name] for name in read if name.endswith(("qkv_proj.weight", "o_proj.weight", "lm_head.weight"))} == {
        0.25
    }


@pytest.mark.parametrize("kind", ["2D", "3D"])
@pytest.mark.parametrize(("rows", "pixels"), [(1, 1), (7, 1), (13, 4000), (23, 9000)])
def test_tiling_is_exact(kind, rows, pixels, engines, monkeypatch):
    monkeypatch.setattr(spatial_shards, "TILE_PIXELS", pixels)
    monkeypatch.setattr(spatial_shards, "_SHORT_STRIP", 0)  # so that these small strips take both ways
    flat = AutoencoderConfig(
        block_out_channels=[8, 8, 16, 16], latent_channels=8, layers_per_block=1, norm_num_groups=4
    )
    deep = core_of(engines("tiny-instruct")).model.config.vae
    outputs, size = [], 8 if kind == "2D" else 16
    for build_config in (BuildConfig(), BuildConfig(vae_tiling=True)):
        torch.manual_seed(0)
        vae = (Autoencoder(flat, build_config) if kind == "2D" else Vae(deep, build_config)).requires_grad_(False)
        lora = (NO_LORA,) if kind == "2D" else ()  # the 3D one has no linear layer
        latents, image = torch.randn(1, 8, rows, 3), torch.randn(1, 3, rows * size, 3 * size)
        outputs.append([vae.decode(latents, *lora), vae.encode(image, *lora)[0]])
    assert max(map(difference, *outputs)) < 3e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, r"32 inner units .* 3 ways.* \[1, 2, 4, 8\]"),
        ({"tensor_parallel_size": 2, "ulysses_degree": 5}, r"8 attention heads .* may be \[1, 2, 3, 4\]"),
        ({"tensor_parallel_size": 2, "ar_tensor_parallel_size": 1}, r"one copy .* ar_tensor_parallel_size \[2\]"),
        ({"tensor_parallel_size": 2, "ar_tensor_parallel_size": 4}, r"\[1, 2\], or add ranks with gpus=4"),
        ({"ring_degree": 4, "vae_patch_parallel_size": 3}, r"\[1, 2, 4\]"),
        ({"gpus": 4, "ulysses_degree": 3}, "must multiply to it"),
        ({"gpus": 1, "ring_degree": 2}, "must multiply to it"),
        ({"cfg_parallel_size": 3}, "less than or equal to 2"),
    ],
)
def test_an_impossible_layout_is_refused_before_loading(options, message, copy):
    for shard in copy.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises(InputError, match=message):
        Engine(copy, device="cpu", **options)


def test_a_parallel_option_without_effect_is_named(caplog):
    options = {"load_format": "dummy", "device": "cpu", "gpus": 2}
    with caplog.at_level(logging.WARNING):
        place_stages(TURBO, options | {"ar_tensor_parallel_size": 2, "enable_expert_parallel": True})
    assert "Z-Image has no AR phase" in caplog.text
    assert "Z-Image has no experts" in caplog.text


def test_a_request_crosses_the_wire_whole():
    turns = [{"role": "user", "content": [{"type": "image", "image": WIDE}]}, {"role": "assistant", "content": "é"}]
    request = Request(
        messages=[*turns, {"role": "user", "content": "山"}],
        images=[TALL.read_bytes()],
        prompt_embeds=[torch.randn(3, 5).bfloat16().T],
        prior_token_ids=[1, 2],
        lora=WIDE,
        temperature=0,
    )
    settled = serialization.read_inputs(request)
    arrived = serialization.unpack_request(packed := serialization.pack_request(settled))
    assert packed == serialization.pack_request(serialization.read_inputs(request))  # so the fingerprints agree
    assert torch.equal(arrived.prompt_embeds, request.prompt_embeds[0])
    assert (arrived.prior_token_ids.tolist(), arrived.temperature, arrived.lora) == ([1, 2], 0, str(WIDE))
    assert arrived.images[0].tobytes() == settled.images[0].tobytes()
    assert arrived.messages[0]["content"][0]["image"].tobytes() == settled.messages[0]["content"][0]["image"].tobytes()
    assert arrived.messages[1:] == request.messages[1:]


def test_a_ranks_share_is_timed_and_its_bytes_are_counted(checkpoints):
    options = {"device": "cpu", "tensor_parallel_size": 2, "vae_patch_parallel_size": 2, "interconnect": "pcie4"}
    suite = open_suite(str(checkpoints / "tiny-distil"), options, {"prompt": 100, "reasoning": 20}, 1)
    figures = {figure.name.partition(": ")[2]: figure.samples for figure in suite.shares()}
    layers, tokens, width = 2, 3 + 256, 64
    config = suite.meta_model.config
    normed = 2 * width + 3 * config.patch_embed_hidden_dim  # channels of five norms, each before a convolution
    strips = normed * (2 * 8 + 16 * 4) + 128 * (width + config.vae.latent_channels) * 4  # moments, halos, gathers
    padded, top_k = tokens + 1, at_layer(config.moe_topk, 0)  # two halves of the tokens, each split between two ranks
    # Two reduce-scatters and two all-gathers in each layer, with the routing, and a last all-gather.
    sent = padded // 2 * 4 * (layers * (4 * width + 2 * top_k) + width) + strips
    assert figures[f"sent in a step, in {2 * (4 * layers + 1) + 12} calls"] == [sent / 1e6]
    assert figures.keys() >= {"a rank's step without a link", "simulated step", "simulated token", "simulated request"}
