"""Each `QuantMethod` keeps the contract of its interface, and each layer gets the method of its role and name."""

import pytest
import torch
import torch.nn.functional as F

from diptych import InputError
from diptych.config.options import Options
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import NO_LORA
from diptych.layers.moe import MoE
from diptych.layers.norm import RMSNorm
from diptych.layers.sequence_parallel import SequenceShard
from diptych.models.hunyuan_image3.backbone import MOE_NAMES
from diptych.models.registry import open_family
from diptych.quant import QuantConfig, UnquantizedMethod, fallback_configs, select_config, slow_path_warning
from diptych.quant.config import match_layers
from diptych.quant.fp8 import Fp8Method, Fp8WeightOnlyMethod
from diptych.quant.int8 import Int8Method
from diptych.quant.w4a8 import W4A8Method
from diptych.runtime.model import build_on_meta
from diptych.utils.tensor_names import TensorNames
from support import relative_error

UNQUANTIZED, FP8, WEIGHT_ONLY = UnquantizedMethod(), Fp8Method(), Fp8WeightOnlyMethod()
INT8, W4A8 = Int8Method(256), W4A8Method(256)
METHODS = [UNQUANTIZED, FP8, WEIGHT_ONLY, INT8, W4A8]
PUBLISHED = ["tencent/HunyuanImage-3.0-Instruct", "zai-org/GLM-Image", "Tongyi-MAI/Z-Image-Turbo"]


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.label)
@pytest.mark.parametrize("dim", [-2, -1])
def test_a_shard_is_the_same_whether_it_is_quantized_alone_or_sliced_from_the_whole(method, dim):
    source = torch.randn(3, 16, 512, generator=torch.Generator().manual_seed(0))
    whole, empty = method.quantize(source), method.create_weights(source.shape, source.dtype)
    assert {name: (x.shape, x.dtype) for name, x in whole.items()} == {
        name: (x.shape, x.dtype) for name, x in empty.items()
    }
    assert method.nbytes(source.shape, source.dtype) == sum(x.nbytes for x in whole.values())

    maxima, half = [], source.shape[dim] // 2
    for part in source.chunk(2, dim):
        method.quantize(part, lambda amax: maxima.append(amax) or amax)
    alone = method.quantize(source.narrow(dim, half, half), (lambda _: torch.maximum(*maxima)) if dim == -1 else None)
    sliced = method.narrow(whole, dim, half, half)
    assert torch.equal(method.operand(alone).dequantize(), method.operand(sliced).dequantize())
    assert all(sliced[name].untyped_storage().data_ptr() == x.untyped_storage().data_ptr() for name, x in whole.items())


@pytest.mark.parametrize(("method", "bound"), [(INT8, 0.01), (W4A8, 0.075)], ids=["INT8", "W4A8"])
@pytest.mark.parametrize(
    "tails", [torch.distributions.Normal(0, 1), torch.distributions.StudentT(5)], ids=["normal", "t"]
)
def test_the_weight_error_is_bounded_even_with_heavy_tails(method, bound, tails):
    torch.manual_seed(0)
    source = tails.sample((128, 4096))
    assert relative_error(method.operand(method.quantize(source)).dequantize(), source) <= bound


def test_the_rotation_shrinks_to_fit_a_shard_but_a_stored_one_cannot():
    assert [Int8Method().for_shards(columns).rotation for columns in (3840, 1920, 480, 8, 6)] == [256, 64, 16, 4, 1]
    with pytest.raises(InputError, match="rotated in blocks of 256 columns, which shards of 1920"):
        INT8.for_shards(1920)
    with pytest.raises(InputError, match="groups of 16 columns, which shards of 24"):
        W4A8Method().for_shards(24)


def quantized_layers(name, quant, **options):
    overrides = {"num_hidden_layers": 1} if "Hunyuan" in name else {}
    _, build = open_family(name, Options(load_format="dummy", hf_overrides=overrides, **options))
    loaders = build_on_meta(build, BuildConfig(quant=quant)).weight_loaders()
    return {key.removesuffix(".weight"): each.quant_method for key, each in loaders.items() if each.load}


@pytest.mark.parametrize("name", PUBLISHED)
def test_layers_are_chosen_by_their_names_in_the_checkpoint(name):
    by_role = quantized_layers(name, select_config("fp8"))
    assert {method for layer, method in by_role.items() if "lm_head" in layer or "text_enc" in layer} == {UNQUANTIZED}
    names = [layer for layer, method in by_role.items() if method == FP8]
    names += [layer for layer in by_role if layer.endswith("lm_head") or layer.endswith("layers.0.mlp.down_proj")]
    by_name = quantized_layers(name, QuantConfig(by_name=dict.fromkeys(names, FP8)))
    assert {layer for layer, method in by_name.items() if method == FP8} == set(names)


def test_in_an_moe_model_only_the_routed_experts_get_4_bits():
    methods = quantized_layers(PUBLISHED[0], select_config("w4a8"))
    labels = {name: method.label for name, method in methods.items() if "model.layers" in name and "proj" in name}
    assert {label for name, label in labels.items() if ".experts." in name} == {"W4A8"}
    assert {label for name, label in labels.items() if ".experts." not in name and "vision" not in name} == {"INT8"}


@pytest.mark.parametrize("quantization", ["fp8", "int8", "w4a8"])
def test_ignored_layers_stay_unquantized_with_those_that_they_are_fused_with(quantization):
    quant = select_config(quantization)
    everything = quantized_layers(PUBLISHED[2], quant)
    some = quantized_layers(PUBLISHED[2], quant, ignored_layers="layers.3.attention.to_k, layers.29.*.w2")
    assert {name.removeprefix("transformer.layers.") for name in some if some[name] != everything[name]} == {
        "3.attention.to_q", "3.attention.to_k", "3.attention.to_v", "29.feed_forward.w2"
    }  # fmt: skip


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("layers.1", [0, 1]),
        ("to_out", [1, 2]),
        ("a.layers.1.to_q.weight", [0]),
        ("layers.1*", [0, 1, 2]),
        ("to_qkv", [0]),
        (r"re:.*\.\d{2,3}\.", [2]),
    ],
)
def test_patterns_match_whole_parts_of_a_name(pattern, expected):
    layers = ["a.layers.1.to_q", "a.layers.1.to_out.0", "a.layers.10.to_out.0"]
    patterns = Options(ignored_layers=pattern).ignored_layers
    assert match_layers(patterns, layers, TensorNames()) == [layers[n] for n in expected]


@pytest.mark.parametrize(
    ("pattern", "message"), [("to_ot", "matches no layer.* 'to_out'"), ("re:(", "not a valid regular")]
)
def test_a_pattern_that_matches_nothing_is_refused(pattern, message):
    with pytest.raises(InputError, match=message):
        match_layers([pattern], ["layers.0.to_out"], TensorNames())


def test_layers_that_are_fused_must_have_one_method():
    names = {"transformer.layers.3.attention.to_k": UNQUANTIZED, "transformer.layers.3.attention.to_v": FP8}
    with pytest.raises(InputError, match=r"to_k is unquantized, and transformer\.layers\.3\.attention\.to_v is FP8"):
        quantized_layers("Tongyi-MAI/Z-Image-Turbo", QuantConfig(by_name=names))


@pytest.mark.parametrize("routed", [UNQUANTIZED, WEIGHT_ONLY], ids=lambda method: method.label)
@pytest.mark.parametrize("shared", [UNQUANTIZED, WEIGHT_ONLY], ids=lambda method: method.label)
def test_the_shared_expert_may_have_a_method_of_its_own(routed, shared):
    torch.manual_seed(0)
    quant = QuantConfig(by_role={"routed_expert": routed, "shared_expert": shared})
    moe = MoE(16, 8, routed=2, top_k=1, shared=3, names=MOE_NAMES, build_config=BuildConfig(quant=quant), prefix="mlp")
    assert (moe.shared_mlp is None) == (routed == shared)  # one grouped GEMM, unless the methods differ
    held = {}
    for name, loader in moe.requires_grad_(False).weight_loaders().items():
        loader.load(source := torch.randn(loader.shape))
        method = UNQUANTIZED if "gate.wg" in name else shared if "shared" in name else routed
        held[name] = method.operand(method.quantize(source)).dequantize()

    def expert(name, x):
        up, gate = (x @ held[f"{name}.gate_and_up_proj.weight"].T).chunk(2, -1)
        return (up * F.silu(gate)) @ held[f"{name}.down_proj.weight"].T

    x = torch.randn(5, 16)
    normed = F.rms_norm(x, [16], eps=1e-5)
    choices = (normed @ held["gate.wg.weight"].T).argmax(1).tolist()
    expected = x + expert("shared_mlp", normed)
    expected += torch.stack([expert(f"experts.{n}", row) for n, row in zip(choices, normed, strict=True)])
    norm = RMSNorm(16, 1e-5, BuildConfig()).fused(NO_LORA)
    assert relative_error(moe(x, norm, NO_LORA, SequenceShard(len(x))), expected) < 1e-5


def test_a_gpu_without_fp8_arithmetic_gets_weight_only_fp8_and_is_told():
    assert select_config("fp8", (8, 6)).name == "fp8_weights"
    assert "no FP8 arithmetic" in slow_path_warning("fp8", (8, 6))
    assert select_config("fp8", (8, 9)).name == select_config("fp8", None).name == "fp8"
    assert slow_path_warning("fp8", (8, 9)) is slow_path_warning("fp8_weights", (8, 6)) is None


def test_the_fallbacks_are_int8_unless_it_is_slow_and_then_4_bits():
    names = {card: [config.name for config in fallback_configs(card)] for card in [(8, 6), (9, 0), (10, 3), None]}
    assert names == {(8, 6): ["int8", "w4a8"], (9, 0): ["int8", "w4a8"], (10, 3): ["fp8", "w4a8"], None: []}
    assert "very slow" in slow_path_warning("int8", (10, 3))
