"""Each `QuantMethod` keeps the contract of its interface, and each layer gets the method of its role and name."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from diptych import InputError
from diptych.config.options import Options
from diptych.layers.build_config import BuildConfig
from diptych.layers.moe import MoE
from diptych.layers.norm import RMSNorm
from diptych.models import open_family
from diptych.quant import QuantConfig, UnquantizedMethod, fallback_configs, select_config, slow_path_warning
from diptych.quant.fp8 import Fp8Method, Fp8WeightOnlyMethod
from diptych.runtime.model import build_on_meta
from support import relative_error

UNQUANTIZED, FP8, WEIGHT_ONLY = UnquantizedMethod(), Fp8Method(), Fp8WeightOnlyMethod()
METHODS = [UNQUANTIZED, FP8, WEIGHT_ONLY]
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


def quantized_layers(name, quant):
    overrides = {"num_hidden_layers": 1} if "Hunyuan" in name else {}
    _, build = open_family(name, Options(load_format="dummy", hf_overrides=overrides))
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


def test_layers_that_are_fused_must_have_one_method():
    quant = dataclasses.replace(select_config("fp8"), by_name={"transformer.layers.3.attention.to_k": UNQUANTIZED})
    with pytest.raises(InputError, match=r"to_v is FP8, and transformer\.layers\.3\.attention\.to_k is unquantized"):
        quantized_layers("Tongyi-MAI/Z-Image-Turbo", quant)


@pytest.mark.parametrize("routed", [UNQUANTIZED, WEIGHT_ONLY], ids=lambda method: method.label)
@pytest.mark.parametrize("shared", [UNQUANTIZED, WEIGHT_ONLY], ids=lambda method: method.label)
def test_the_shared_expert_may_have_a_method_of_its_own(routed, shared):
    torch.manual_seed(0)
    quant = QuantConfig(by_role={"routed_expert": routed, "shared_expert": shared})
    moe = MoE(16, 8, routed=2, top_k=1, shared=3, build_config=BuildConfig(quant=quant), prefix="mlp")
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
    assert relative_error(moe(x, RMSNorm(16, 1e-5, BuildConfig())), expected) < 1e-5


def test_a_gpu_without_fp8_arithmetic_gets_weight_only_fp8_and_is_told():
    assert select_config("fp8", (8, 6)).name == fallback_configs((8, 6))[0].name == "fp8_weights"
    assert "no FP8 arithmetic" in slow_path_warning("fp8", (8, 6))
    assert select_config("fp8", (8, 9)).name == select_config("fp8", None).name == "fp8"
    assert slow_path_warning("fp8", (8, 9)) is slow_path_warning("fp8_weights", (8, 6)) is None
