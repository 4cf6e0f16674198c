"""Each tuned kernel against the plain function that defines it.

On a GPU: bfloat16 and FP8, at the real shapes and at awkward ones. Without one: the same logic at
the small shapes, in float32 under Triton's interpreter, which rounds bfloat16 and FP8 wrongly.
"""

import dataclasses
import itertools
import math
import typing
from pathlib import Path

import pytest
import torch

from diptych.kernels import autotune
from diptych.kernels.linear import LoRAWeights

pytest.importorskip("triton")

import triton
from triton.runtime import interpreter

from diptych.kernels import (
    attention,
    attention_backends,
    attention_triton,
    conv_triton,
    decode_prologue_triton,
    flash_attention,
    gemm_triton,
    gemv_triton,
    int8_wgmma_triton,
    launch_triton,
    linear,
    linear_triton,
    moe,
    moe_triton,
    norm,
    norm_triton,
    routing_triton,
    sampling,
    sampling_triton,
    single_token_triton,
    sort_triton,
    tokenwise_triton,
    w4a8,
    w4a8_triton,
)
from diptych.kernels.matrix import FP8, Matrix, quantize_fp8, quantize_int8
from diptych.quant import select_config
from support import python

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
# Relative L2 errors. One rounding to bfloat16 is 0.0017; a path and its definition round a few times each.
CLOSE = 6e-3 if GPU else 1e-5
# Two roundings to FP8 of nearly equal numbers fall a whole step (9%) apart for a few percent of them.
CLOSE_AFTER_REQUANTIZING = 2e-2
# In INT8 a step is 3% of a typical value, and inputs that differ by one rounding to bfloat16 tip a tenth of them.
CLOSE_IN_INT8 = 2e-2

gpu = pytest.mark.gpu
formats = pytest.mark.parametrize("format", ["none", pytest.param("fp8", marks=gpu), "int8", "w4a8"])


def real(*values):
    return pytest.param(*values, marks=gpu)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def lean_interpreter(monkeypatch):
    """Spare the interpreter two things that take half of its time, and that change no result.

    It computes overflow checks whose assertions are off. And it patches `triton.language` again at every call of a
    helper function. For ours the kernel's launch has done so, and for one of Triton's its first call has.
    """
    builder, call = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__
    called = set()

    def call_without_patching(function, *arguments, **keywords):
        if function.fn.__module__.startswith("diptych") or function.fn in called:
            return function.rewrite()(*arguments, **keywords)
        called.add(function.fn)
        return call(function, *arguments, **keywords)

    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_without_patching)


@pytest.fixture(autouse=True)
def fewer_programs(monkeypatch):
    """The interpreter's time goes by the number of programs, and the 4-bit kernels' are small."""
    if not GPU:
        monkeypatch.setattr(w4a8_triton, "_GEMV_TILE", (32, 2, 4))
        monkeypatch.setattr(w4a8_triton, "_UNPACK_TILE", (64, 8, 4))
        monkeypatch.setattr(decode_prologue_triton, "_MAX_ROWS", 3)  # its programs take the longest
        monkeypatch.setattr(sort_triton, "_MAX_WORK", 0)  # it would sort a chunk element by element
        monkeypatch.setattr(moe_triton, "prepare", prepare_padded_rows_at_once)


@pytest.fixture
def early_gemm(monkeypatch):
    """Let the GEMM take over from the GEMV at 17 tokens, so that small shapes test both."""
    monkeypatch.setattr(linear_triton, "GEMV_MAX_TOKENS", 16)


def prepare_padded_rows_at_once(x, weight, *arguments, **options):
    """Quantize the experts' hundreds of padded rows by the definition. The kernel would run a program for each."""
    if weight.activation_format == "int8" and len(x) >= 128 and not arguments:
        return quantize_int8(x, weight.rotation)
    return decode_prologue_triton.prepare(x, weight, *arguments, **options)


def randn(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def error(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def make_norm(width):
    return norm.Norm(1 + 0.2 * randn(width), 1e-5)


def make_modulation(style, tokens, width):
    kinds = torch.randint(2, (tokens,), device=DEVICE)
    return norm.Norm(1 + 0.2 * randn(2, width), 1e-5, style, randn(2, width) if style == "layer" else None, kinds)


def make_matrix(format, *shape):
    if format == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 arithmetic")
    if format == "w4a8" and shape[-1] % 16:
        pytest.skip("W4A8 needs whole groups")
    if format == "w4a8" and not GPU and math.prod(shape) > 20_000:
        pytest.skip("the interpreter takes minutes for W4A8 at this size")
    method = select_config(format).method_for("routed_expert").for_shards(shape[-1])
    values = randn(*shape).mul_(shape[-1] ** -0.5 * randn(*shape[:-1], 1).mul(0.5).exp())
    if values.ndim == 2:
        return method.operand(method.quantize(values))
    experts = [method.quantize(expert) for expert in values]
    return method.operand({name: torch.stack([expert[name] for expert in experts]) for name in experts[0]})


def close(format, requantizes=False):
    """Return the tolerance for a kernel that quantizes its input once, or also what it has computed from it."""
    if format in ("int8", "w4a8"):
        return CLOSE_IN_INT8 if requantizes or GPU else 1e-3
    return CLOSE_AFTER_REQUANTIZING if format == "fp8" and requantizes else CLOSE


def make_experts(format, width, inner, routed, top_k, shared):
    router = randn(routed, width, dtype=torch.float32) * width**-0.5
    count = routed + shared
    return moe.ExpertWeights(
        router, make_matrix(format, count, 2 * inner, width), make_matrix(format, count, width, inner), top_k
    )


@gpu
@pytest.mark.parametrize("width", [72, 3072, 4096, 13696])
def test_quantization_is_exact(width):
    x = randn(300, width) * randn(300, 1).mul(4).exp()
    x[7] = 0
    actual, expected = tokenwise_triton.prepare(x, make_matrix("fp8", 1, width)), quantize_fp8(x)
    assert torch.equal(actual.scale, expected.scale)
    assert torch.equal(actual.values.float(), expected.values.float())


@pytest.mark.parametrize(
    ("tokens", "width"),
    [
        *((3, width) for width in (72, 80, 192, 3072)),
        (18, 320),  # each program takes two rows
        *(real(tokens, width) for tokens in (3, 300, 301) for width in (72, 80, 192, 768, 3072, 3840, 13696)),
    ],
)
@pytest.mark.parametrize("module", [tokenwise_triton, decode_prologue_triton], ids=["tokenwise", "decode"])
def test_rotation_and_int8_quantization(tokens, width, module):
    x = randn(tokens, width) * randn(tokens, 1).mul(4).exp()
    x[1] = 0
    weight = make_matrix("int8", 1, width)
    actual, expected = module.prepare(x, weight), quantize_int8(x, weight.rotation)
    assert error(actual.scale, expected.scale) < 1e-4
    steps = (actual.values.int() - expected.values.int()).abs()
    assert steps.max() <= 1
    assert steps.float().mean() < 5e-3  # only ties may fall the other way


@pytest.mark.parametrize("group_size", [16, 64])
@pytest.mark.parametrize("shape", [(3, 5, 192), real((4, 4096, 3072))])
def test_every_4_bit_code_is_unpacked_exactly_with_each_experts_codebook(group_size, shape):
    def random_bytes(columns):
        return torch.randint(0, 256, (*shape[:2], columns), device=DEVICE, dtype=torch.uint8)

    tables = torch.stack([w4a8.make_table(codebook) for codebook in randn(shape[0], 16)])
    scale, group_scale = randn(*shape[:2], dtype=torch.float32), random_bytes(shape[2] // group_size)
    weight = Matrix(random_bytes(shape[2] // 2), scale, "w4a8", 1, group_scale, tables)
    assert torch.equal(w4a8_triton.unpack(weight).values, weight.unpack().values)
    x, choices = quantize_int8(randn(1, shape[2]), 1), torch.tensor([[2]], device=DEVICE, dtype=torch.int32)
    actual = gemv_triton.gemv(x, weight, torch.float32, choices=choices)
    assert error(actual, x.dequantize() @ weight.select(2).dequantize().T) < 1e-5


def test_experts_are_unpacked_a_few_at_a_time(monkeypatch):
    x, rms, weights = randn(40, 64), make_norm(64), make_experts("w4a8", 64, 32, 4, 2, 1)
    at_once = moe_triton.fused_moe(x, weights, rms)
    monkeypatch.setattr(w4a8, "UNPACKED_BYTES", 2 * 64 * 64)
    assert w4a8.unpacking_runs(weights.up.shape) == [range(2), range(2, 4), range(4, 5)]
    assert torch.equal(moe_triton.fused_moe(x, weights, rms), at_once)


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.usefixtures("early_gemm")
def test_weight_only_int8(tokens):
    x, weight = randn(tokens, 72), quantize_int8(randn(50, 72), 1)._replace(format="int8_weight_only")
    assert error(linear_triton.linear(x, weight), linear.linear(x, weight)) < CLOSE


@formats
@pytest.mark.parametrize(
    ("tokens", "width", "out"),
    [
        (1, 72, 50),
        (2, 80, 18),
        (16, 72, 50),
        (150, 72, 50),
        (150, 128, 256),
        real(1, 4096, 6144),
        real(8194, 4096, 6144),
    ],
)
def test_linear(format, tokens, width, out):
    x, weight, residual = randn(tokens, width), make_matrix(format, out, width), randn(tokens, out)
    modulated = make_modulation("layer", tokens, width), None, randn(out)
    for extras in [(make_norm(width), None), (None, residual), modulated, (None, residual, randn(out))]:
        assert error(linear_triton.linear(x, weight, *extras), linear.linear(x, weight, *extras)) < close(format)


@formats
@pytest.mark.parametrize(
    ("tokens", "width", "out", "rank"),
    [
        (2, 80, 18, 3),
        (20, 512, 18, 35),
        (20, 512, 128, 72),
        real(20, 512, 128, 6),
        real(20, 64, 256, 6),
        (20, 32, 128, 130),
        (20, 32, 128, None),
        real(4128, 3840, 11520, 96),
        real(4128, 3840, 3840, 4),
    ],
)
@pytest.mark.usefixtures("early_gemm")
def test_linear_with_a_lora(format, tokens, width, out, rank):
    x, weight, up = randn(tokens, width), make_matrix(format, out, width), randn(out, rank or width)
    lora = LoRAWeights(rank and randn(rank, width) * width**-0.5, up * up.shape[1] ** -0.5)
    for extras in [(make_norm(width), None, None, lora), (None, randn(tokens, out), randn(out), lora)]:
        assert error(linear_triton.linear(x, weight, *extras), linear.linear(x, weight, *extras)) < close(format)


@formats
@pytest.mark.parametrize(
    ("tokens", "width", "out"),
    [(2, 80, 18), (20, 512, 128), real(1, 4096, 27392), real(4128, 3840, 20480)],
)
@pytest.mark.usefixtures("early_gemm")
def test_gated_linear(format, tokens, width, out):
    x, weight, rms = randn(tokens, width), make_matrix(format, out, width), make_norm(width)
    lora = LoRAWeights(randn(8, width) * width**-0.5, randn(out, 8) * 8**-0.5)
    for extras in [{}, {"bias": randn(out)}, {"lora": lora}]:
        actual, expected = (each.linear(x, weight, rms, gated=True, **extras) for each in (linear_triton, linear))
        assert error(actual, expected) < close(format)


@formats
@pytest.mark.parametrize(
    ("tokens", "width", "out"),
    [(3, 2100, 50), (1, 2304, 10), (20, 72, 50), real(1, 13696, 4096), real(8194, 16384, 4096)],
)
@pytest.mark.usefixtures("early_gemm")
def test_linear_after_gelu(format, tokens, width, out):
    arguments = 2 * randn(tokens, width), make_matrix(format, out, width), "gelu"
    actual, expected = linear_triton.linear(*arguments), linear.linear(*arguments)
    assert error(actual, expected) < close(format, requantizes=True)


@formats
@pytest.mark.parametrize(("tokens", "width", "out"), [(3, 2304, 10), (20, 72, 50), real(4224, 6144, 6144)])
@pytest.mark.usefixtures("early_gemm")
def test_linear_after_a_sigmoid_gate(format, tokens, width, out):
    gate = linear.SigmoidGate(2 * randn(tokens, width))
    arguments = randn(tokens, width), make_matrix(format, out, width), gate, randn(tokens, out)
    actual, expected = linear_triton.linear(*arguments), linear.linear(*arguments)
    assert error(actual, expected) < close(format, requantizes=True)


@formats
@pytest.mark.parametrize(("tokens", "width"), [(3, 80), real(1, 4096), real(4128, 3840)])
def test_linear_after_two_norms(format, tokens, width):
    x, residual, weight = randn(tokens, width), randn(tokens, width), make_matrix(format, 128, width)
    modulated = make_modulation("gate", tokens, width), make_modulation("layer", tokens, width)
    for post, pre in [(make_norm(width), make_norm(width)), modulated]:
        ours, theirs = (norm.ResidualNorm.of(post, residual, pre) for _ in range(2))
        actual, expected = linear_triton.linear(x, weight, ours), linear.linear(x, weight, theirs)
        assert error(actual, expected) < close(format, requantizes=True)
        assert error(ours.total, theirs.total) < CLOSE


@formats
@pytest.mark.parametrize(
    ("tokens", "width", "out"),
    [
        (17, 144, 18),
        real(33, 144, 18),
        real(17, 4096, 4608),
        real(50, 13696, 4096),
        real(128, 4096, 27392),
        real(100, 2560, 1000),
    ],
)
def test_linear_for_a_large_decode_batch(format, tokens, width, out):
    x, weight = randn(tokens, width), make_matrix(format, out, width)
    for extras in [{"prologue": make_norm(width), "gated": True}, {"residual": randn(tokens, out), "bias": randn(out)}]:
        actual, expected = linear_triton.linear(x, weight, **extras), linear.linear(x, weight, **extras)
        assert error(actual, expected) < close(format)


@pytest.mark.parametrize(
    ("width", "out"),
    [
        (2560, 22),
        (4224, 30),
        *(real(4096, out) for out in (4608, 27392, 80000)),  # the last has more blocks than the resident lanes
        real(13696, 4096),
        real(6144, 1002),
    ],
)
def test_single_token_in_int8(width, out):
    """The weight is a view of half of the columns, as it is in a finer layout."""
    x, residual, whole = randn(1, width), randn(1, width), quantize_int8(randn(out, 2 * width) * width**-0.5, 1)
    weight = whole._replace(values=whole.values[:, width:], rotation=64 if width % 256 else 256)
    if not single_token_triton.supports(x, weight):
        pytest.skip("it needs Hopper")
    for extras in [(None, randn(1, out), randn(out)), (make_norm(width),)]:
        assert error(single_token_triton.linear(x, weight, *extras), linear.linear(x, weight, *extras)) < close("int8")
    norms = make_norm(width), residual, make_norm(width)
    ours, theirs = norm.ResidualNorm.of(*norms), norm.ResidualNorm.of(*norms)
    actual = single_token_triton.linear(x, weight, ours, gated=True)
    assert error(actual, linear.linear(x, weight, theirs, gated=True)) < close("int8", requantizes=True)
    assert error(ours.total, theirs.total) < CLOSE


@pytest.mark.parametrize(("width", "out"), [(2560, 10), real(3072, 4096)])
def test_a_single_tokens_experts_in_int8(width, out):
    """The stack is a view of half of each expert's rows."""
    x, whole = randn(2, width), quantize_int8(randn(3, 2 * out, width) * width**-0.5, 256)
    stack = whole._replace(values=whole.values[:, out:], scale=whole.scale[:, out:])
    if not single_token_triton.supports(x[:1], stack):
        pytest.skip("it needs Hopper")
    actual = single_token_triton.linear(x, stack, choices=torch.tensor([[2, 0]], dtype=torch.int32, device=DEVICE))
    expected = torch.cat([linear.linear(x[:1], stack.select(2)), linear.linear(x[1:], stack.select(0))])
    assert error(actual, expected) < close("int8")


@gpu
@formats
@pytest.mark.parametrize(("width", "out"), [(4096, 4608), (4096, 4096), (4096, 27392), (13696, 4096)])
def test_a_tokens_linear_does_not_depend_on_the_batch(format, width, out):
    """These are the four matmuls of a layer of GLM-Image."""
    x, weight, post, pre = randn(128, width), make_matrix(format, out, width), make_norm(width), make_norm(width)
    extras = {4608: {"bias": randn(out)}, 27392: {"gated": True}}.get(out, {})

    def first_row(tokens):
        two_norms = norm.ResidualNorm.of(post, x[:tokens], pre) if extras else None
        return linear_triton.linear(x[:tokens], weight, two_norms, **extras)[0]

    for tokens in (2, 16, 32, 128) if format == "int8" else (2, 16):
        assert torch.equal(first_row(tokens), first_row(1)), tokens


@pytest.mark.parametrize("style", ["rms", "layer", "gate"])
@pytest.mark.parametrize(("tokens", "width"), [(5, 72), real(4128, 3840), real(8194, 4096)])
def test_normalize(style, tokens, width):
    x = 3 + randn(width, tokens).T
    for extras in [(make_modulation(style, tokens, width), randn(tokens, width)), (make_norm(width),)]:
        assert error(tokenwise_triton.normalize(x, *extras), norm.normalize(x, *extras)) < CLOSE


@pytest.mark.parametrize(("tokens", "width", "out"), [(150, 72, 50), (300, 128, 512), (130, 80, 384)])
def test_dense_matmul(tokens, width, out):
    x, weight, residual = randn(tokens, width), make_matrix("none", out, width), randn(tokens, out)
    actual = gemm_triton.gemm(Matrix(x), weight, DTYPE, residual=residual, bias=residual[0]).values
    assert error(actual, linear.linear(x, weight, None, residual, residual[0])) < CLOSE


@gpu
@pytest.mark.parametrize(("tokens", "width", "out"), [(130, 64, 128), (300, 384, 384), (4100, 16384, 4096)])
def test_int8_products_that_are_compiled_as_fp8_are_exact(monkeypatch, tokens, width, out):
    """Some values, and all small negative sums, have the bits of a NaN."""

    def matrix(rows):
        values = torch.randint(-127, 128, (rows, width), device=DEVICE, dtype=torch.int8)
        values[0], values[1], values[2] = 127, -1, 0
        return Matrix(values, torch.ones(rows, device=DEVICE), "int8")

    x, weight = matrix(tokens), matrix(out)
    expected = (x.values.double() @ weight.values.double().T).float().to(DTYPE)
    assert torch.equal(gemm_triton.gemm(x, weight, DTYPE).values, expected)
    monkeypatch.setattr(int8_wgmma_triton, "enable", lambda: False)
    assert torch.equal(gemm_triton.gemm(x, weight, DTYPE).values, expected)


def test_only_marked_kernels_get_int8_products(monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    seen = []
    monkeypatch.setattr(triton.knobs.runtime, "add_stages_inspection_hook", lambda *arguments: seen.append(arguments))
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    assert int8_wgmma_triton.enable.__wrapped__()
    stages = {"ptx": lambda ptx, metadata: ptx}
    triton.knobs.runtime.add_stages_inspection_hook(None, stages, None, None, 90)
    assert len(seen) == 1  # another library's hook still runs

    product = "wgmma.mma_async.sync.aligned.m64n8k32.{} {{%r1,%r2,%r3,%r4}}, %rd1, %rd2, %p1{};\n"
    in_fp8, in_int8 = product.format("f32.e4m3.e4m3", ", 1, 1"), product.format("s32.s8.s8", "")
    assert stages["ptx"](in_fp8, {}) == in_fp8
    assert stages["ptx"](2 * in_fp8 + "diptych.integer_sums %r5, %r1;", {}) == 2 * in_int8 + "mov.b32 %r5, %r1;"


def test_a_newer_triton_gets_plain_int8_products_and_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    monkeypatch.setattr(triton, "__version__", "3.100.0+git1234")
    assert not int8_wgmma_triton.enable.__wrapped__()
    assert "not verified for Triton 3.100.0" in caplog.text


SHAPES = [
    (1, 72, 40, 6, 2, 2),
    (5, 72, 40, 6, 3, 2),
    (2, 48, 16, 3, 2, 1),
    (70, 72, 40, 6, 3, 0),
    (140, 256, 128, 3, 2, 1),
    *(real(tokens, 4096, 3072, 64, 8, 1) for tokens in (1, 8, 17, 8194)),
]
shapes = pytest.mark.parametrize(("tokens", "width", "inner", "routed", "top_k", "shared"), SHAPES)


@shapes
def test_routing(tokens, width, inner, routed, top_k, shared):
    x, weights = randn(tokens, width), make_experts("none", width, 1, routed, top_k, shared)
    actual, (choices, gates) = routing_triton.route(x, weights), moe.route(x, weights)
    same = (actual.choices == choices).all(1)
    assert same.float().mean() > 0.995  # logits within 1e-5 of each other may swap
    assert error(actual.gates, gates) < 1e-4
    if actual.groups is not None:
        rows = actual.rows.long()
        assert len(rows.unique()) == rows.numel() == (actual.groups.sources >= 0).sum()
        assert (actual.groups.sources[rows] == torch.arange(tokens, device=DEVICE)[:, None]).all()
        assert torch.equal(actual.groups.experts[rows // gemm_triton.TILE_ROWS], actual.choices)
        assert rows.max() // gemm_triton.TILE_ROWS == actual.groups.used - 1


@formats
@shapes
def test_fused_moe(format, tokens, width, inner, routed, top_k, shared):
    x, rms = randn(tokens, width), make_norm(width)
    weights = make_experts(format, width, inner, routed, top_k, shared)
    actual = moe_triton.fused_moe(x, weights, rms)
    assert error(actual, moe.fused_moe(x, weights, rms)) < close(format, requantizes=True)
    assert error(moe_triton.fused_moe(x, weights, rms, x), x + actual) < CLOSE
    assert torch.equal(moe_triton.fused_moe(x, weights, rms), actual)


@formats
@pytest.mark.parametrize(
    ("tokens", "width", "inner", "routed"),
    [(3, 72, 40, 4), (3, 48, 32, 4), (41, 128, 128, 4), *(real(tokens, 4096, 3072, 16) for tokens in (1, 4097))],
)
def test_fused_moe_on_shards(format, tokens, width, inner, routed):
    """Half of the experts, and of those a slice of the units, which is how a finer layout sees them."""
    x, rms, whole = randn(tokens, width), make_norm(width), make_experts(format, width, inner, routed, 2, 1)

    def second_half(matrix, dim):
        method, length = select_config(format).method_for("routed_expert"), matrix.shape[dim] // 2
        tensors = {name: tensor for name, tensor in matrix._asdict().items() if isinstance(tensor, torch.Tensor)}
        return matrix._replace(**method.narrow(tensors, dim, length, length))

    for ep_rank in range(2):
        held = [*range(routed)[ep_rank * routed // 2 :][: routed // 2], routed]
        up, down = second_half(whole.up.select(held), -2), second_half(whole.down.select(held), -1)
        share = whole._replace(up=up, down=down, ep_rank=ep_rank, ep_size=2)
        actual, expected = moe_triton.fused_moe(x, share, rms, x / 8), moe.fused_moe(x, share, rms, x / 8)
        assert error(actual, expected) < close(format, requantizes=True)


@pytest.mark.parametrize(
    ("tokens", "width", "inner"),
    [(3, 72, 40), (40, 72, 40), (40, 128, 64), real(1, 4096, 3072), real(999, 4096, 3072)],
)
@pytest.mark.usefixtures("early_gemm")
def test_weight_only_fp8(tokens, width, inner):
    def stored(matrix):
        return quantize_fp8(matrix.values)._replace(format="fp8_weight_only")

    x, weights, layer_norm = randn(tokens, width), make_experts("none", width, inner, 4, 2, 1), make_norm(width)
    weights = weights._replace(up=stored(weights.up), down=stored(weights.down))
    assert error(moe_triton.fused_moe(x, weights, layer_norm), moe.fused_moe(x, weights, layer_norm)) < 2 * CLOSE
    arguments = x, weights.up.select(1), layer_norm
    assert error(linear_triton.linear(*arguments), linear.linear(*arguments)) < CLOSE


@pytest.mark.parametrize("tokens", [16, 64, 129])
def test_every_fp8_value_is_dequantized_exactly(tokens):
    codes = (torch.arange(256)[:, None] + 5 * torch.arange(tokens)).to(DEVICE, torch.uint8)
    values = codes.masked_fill(codes % 128 == 127, 0).view(FP8)  # all but the NaNs
    weight = Matrix(values, torch.ones(256, device=DEVICE), "fp8_weight_only")
    actual = linear_triton.linear(torch.eye(tokens, device=DEVICE, dtype=DTYPE), weight)
    assert torch.equal(actual.float(), weight.dequantize().T)


PLAIN_ATTENTION = attention_backends.AttentionBackend()


def available(backend):
    if reason := backend.why_unavailable(torch.device(DEVICE)):
        pytest.skip(reason)
    return backend


@pytest.fixture(params=["fa3", "cudnn"])
def backend(request):
    return available(flash_attention.FlashAttention3() if request.param == "fa3" else flash_attention.CudnnAttention())


@gpu
@formats
@pytest.mark.parametrize("choice", range(5))
def test_every_way_that_other_gpus_may_choose(format, choice, monkeypatch):
    monkeypatch.setattr(launch_triton, "device_info", lambda device: launch_triton.DeviceInfo(108, False))
    monkeypatch.setattr(autotune, "fastest", lambda problem, device, ways: list(ways)[choice % len(ways)])
    test_fused_moe(format, 1000, 4096, 3072, 8, 2, 1)
    x, weight, extras = randn(999, 3840), make_matrix(format, 3840, 3840), (None, randn(999, 3840), randn(3840))
    assert error(linear_triton.linear(x, weight, *extras), linear.linear(x, weight, *extras)) < close(format)


@formats
@pytest.mark.parametrize("tokens", [4, 9, 40])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_broken_token_leaves_its_neighbors_alone(format, tokens):
    width, inner = (48, 16) if format == "w4a8" else (72, 40)
    x, rms, weights = randn(tokens, width), make_norm(width), make_experts(format, width, inner, 6, 2, 1)
    before = moe_triton.fused_moe(x, weights, rms)
    x[0] = float("nan")
    after = moe_triton.fused_moe(x, weights, rms)
    assert after[0].isnan().all()
    assert error(after[1:], before[1:]) < 1e-6


def test_the_experts_inputs_are_rounded_alike_in_every_decode_batch(monkeypatch):
    """Between their GEMVs, 16 tokens with 9 experts each must take the kernel that one token takes."""
    monkeypatch.undo()  # the fixture's lower limit
    monkeypatch.delattr(tokenwise_triton, "prepare")
    monkeypatch.setattr(decode_prologue_triton, "launch", lambda kernel, grid: lambda *arguments, **options: None)
    assert decode_prologue_triton.prepare(randn(16 * 9, 64), make_matrix("int8", 1, 64)).format == "int8"


@gpu
@formats
def test_decoding_does_not_depend_on_the_batch(format):
    x, rms, weights = randn(16, 4096), make_norm(4096), make_experts(format, 4096, 3072, 16, 8, 1)
    together = moe_triton.fused_moe(x, weights, rms, x)
    assert torch.equal(together[5:6], moe_triton.fused_moe(x[5:6], weights, rms, x[5:6]))


@pytest.mark.parametrize(("tokens", "kv_heads", "group", "dim"), [(5, 3, 5, 12), (3, 4, 2, 16), real(8194, 8, 4, 128)])
@pytest.mark.parametrize("style", typing.get_args(attention.HeadStyle))
def test_rope(tokens, kv_heads, group, dim, style):
    qkv, angles = randn(tokens, kv_heads * (group + 2) * dim), randn(tokens, dim // 2, dtype=torch.float32)
    norm = attention.HeadNorm(style, 1e-5, *(make_norm(dim).weight for _ in range(2 * ("rms" in style))))
    common = (qkv, attention.RopeAngles(angles.cos(), angles.sin()), norm)
    places, kv = torch.randperm(tokens + 4, device=DEVICE)[:tokens], randn(tokens + 4, 2, kv_heads, dim)
    written = kv.clone()
    assert (
        error(attention_triton.rope_and_cache(*common, written, places), attention.rope_and_cache(*common, kv, places))
        < CLOSE
    )
    assert error(written, kv) < CLOSE
    expected = attention.rope(*common, kv_heads)
    q, in_place = attention_triton.rope(*common, kv_heads)
    assert max(map(error, (q, in_place), expected)) < CLOSE
    assert torch.equal(in_place, written[places])


@pytest.mark.parametrize(
    ("lengths", "kv_heads", "group", "dim"), [([1, 70, 2100], 1, 3, 12), real([1600, 1, 64, 22800], 8, 4, 128)]
)
def test_paged_attention(lengths, kv_heads, group, dim):
    longest, count = max(lengths), len(lengths)
    q, kv = 2 * randn(count, kv_heads * group, dim), randn(longest + 1, 2, kv_heads, dim)
    kv[0] = float("nan")  # pages that no row holds may contain anything
    pages = torch.stack([torch.randperm(longest, device=DEVICE).int() + 1 for _ in lengths])
    tables = attention.BlockTables(pages, torch.arange(count, device=DEVICE).flip(0), pages.new_tensor(lengths).long())
    actual, expected = attention_triton.attend_paged(q, kv, tables), attention.attend_paged(q, kv, tables)
    assert max(map(error, actual, expected)) < CLOSE


@gpu
def test_a_window_attends_to_the_kv_that_its_own_step_writes():
    """Attention starts before RoPE has written that KV. The window's tokens straddle two splits."""
    tokens, stop, head_norm = 16, 1030, attention.HeadNorm("rope")
    x, weight, kv = randn(tokens, 4096), make_matrix("none", 4608, 4096), randn(stop, 2, 2, 128)
    pages, angles = torch.randperm(stop, device=DEVICE).int()[None], randn(tokens, 64, dtype=torch.float32)
    rows, lengths = pages.new_zeros(tokens).long(), torch.arange(stop - tokens + 1, stop + 1, device=DEVICE)
    tables, slots = attention.BlockTables(pages, rows, lengths), pages[0, -tokens:]
    rotation = attention.RopeAngles(angles.cos(), angles.sin())

    def step():
        kv.index_fill_(0, slots.long(), math.nan)
        q = attention_triton.rope_and_cache(linear_triton.linear(x, weight), rotation, head_norm, kv, slots)
        return q, attention_triton.attend_paged(q, kv, tables)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # only then do the kernels follow each other closely
        q, actual = step()
    graph.replay()
    assert error(actual, attention.attend_paged(q, kv, tables)) < CLOSE
    alone = attention_triton.attend_paged(q[3:4], kv, attention.BlockTables(pages, rows[3:4], lengths[3:4]))
    assert torch.equal(alone, actual[3:4])


@gpu
@pytest.mark.parametrize(
    ("prefix", "causal", "full", "dim"), [(1600, 1, 4096, 128), (0, 1250, 5121, 128), (37, 3, 255, 16), (9, 5, 33, 12)]
)
def test_segment_attention(backend, prefix, causal, full, dim):
    q, kv = 2 * randn(causal + full, 32, dim), randn(2 + prefix + causal + full, 2, 8, dim)
    segments = [
        attention.Segment(slice(0, causal), slice(2, 2 + prefix + causal), causal=True),
        attention.Segment(slice(causal, len(q)), slice(2, len(kv)), causal=False),
    ]
    actual, expected = backend.attend(q, kv, segments), PLAIN_ATTENTION.attend(q.float(), kv.float(), segments)
    assert max(error(actual[part].float(), expected[part]) for part, _, _ in segments) < CLOSE


@gpu
@pytest.mark.parametrize("causal", [True, False])
def test_segments_of_one_shape_run_as_a_batch(backend, causal):
    edges = [0, 384, 768, 1152, 1200, 1248, 1632]
    segments = [attention.Segment(slice(*run), slice(*run), causal) for run in itertools.pairwise(edges)]
    q, kv = 2 * randn(edges[-1], 8, 128), randn(edges[-1], 2, 4, 128)
    actual, expected = backend.attend(q, kv, segments), PLAIN_ATTENTION.attend(q.float(), kv.float(), segments)
    assert error(actual.float(), expected) < CLOSE


@gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["bfloat16", "fp8"])
def test_attention_reads_kv_that_is_a_view_of_the_projection(fp8):
    backend = available(flash_attention.FlashAttention3FP8() if fp8 else flash_attention.FlashAttention3())
    q, kv = 2 * randn(700, 4, 128), randn(700, 4, 3, 128)[:, :, 1:].transpose(1, 2)
    segments = [attention.Segment(slice(start, start + 350), slice(start, start + 350), False) for start in (0, 350)]
    actual, expected = (backend.attend(q, each, segments) for each in (kv, kv.contiguous()))
    assert torch.equal(actual, expected)


@gpu
@pytest.mark.parametrize(("queries", "keys"), [(1, 1601), (2049, 2048)])
def test_partial_attention(backend, queries, keys):
    q, kv = 2 * randn(queries, 16, 128), randn(keys, 2, 4, 128)
    assert max(map(error, backend.attend_with_lse(q, kv), PLAIN_ATTENTION.attend_with_lse(q, kv))) < CLOSE


@pytest.mark.parametrize(
    "shape", [(2, 96, 7, 5), (1, 32, 2, 20, 19), real((2, 4096, 64, 64)), real((1, 128, 4, 1024, 1024))]
)
def test_group_norm(shape):
    x, (gain, shift) = 3 + randn(*shape), randn(2, *shape[:2], dtype=torch.float32)
    sums = norm.moments(x)
    assert error(norm_triton.moments(x), sums) < 1e-5
    for weight, bias in [(randn(shape[1]), randn(shape[1])), (gain, shift)]:
        arguments = sums, x.shape[2:].numel(), 32, 1e-6, weight, bias
        assert error(norm_triton.group_affine(*arguments), norm.group_affine(*arguments)) < 1e-6
    assert error(norm_triton.affine_silu(x, gain, shift), norm.affine_silu(x, gain, shift)) < CLOSE


@pytest.mark.parametrize("shape", [(2, 96, 7, 5), (1, 1152, 3, 3), real((1, 144, 1024, 1024))])
def test_pixel_norm(shape):
    x, weight = randn(*shape), randn(shape[1])
    x[0, :, 0, 0] = 0
    assert error(norm_triton.pixel_norm_silu(x, weight, 1e-24), norm.pixel_norm_silu(x, weight, 1e-24)) < CLOSE


@pytest.mark.parametrize(("size", "upsample"), [(3, False), (3, True), (1, False)])
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [
        ((2, 32, 7, 11), 3),
        ((1, 48, 1, 5), 40),
        ((1, 3, 4, 4), 8),
        real((1, 512, 130, 94), 512),
        real((1, 256, 512, 512), 128),
    ],
)
def test_convolution(shape, outputs, size, upsample):
    operands = randn(*shape), randn(outputs, shape[1], size, size) * shape[1] ** -0.5, randn(outputs)
    assert error(conv_triton.conv2d(*operands, upsample), linear.conv2d(*operands, upsample)) < CLOSE


@pytest.mark.parametrize(("rows", "length"), [(2, 5), (1, 21), real(1, 16512), real(3, 16512), real(1, 32768)])
def test_sort(rows, length, monkeypatch):
    if not GPU:
        monkeypatch.setattr(sort_triton, "_MAX_WORK", math.inf)
        monkeypatch.setattr(sort_triton, "_CHUNK_BITS", 3)
        monkeypatch.setattr(sort_triton, "_BLOCK", 8)
    x = randn(rows, length, dtype=torch.float32).mul(4).round() / 4  # with many ties
    x[:, :5] = torch.tensor([-0.0, -math.inf, 0.0, math.inf, -0.0])
    expected = x.sort(dim=1, descending=True, stable=True)
    assert all(map(torch.equal, sort_triton.sort_descending(x), expected))


@pytest.mark.parametrize("vocab_size", [50, 9000, real(133120)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_sampling(vocab_size):
    settings = [
        (0, 0, 1, 1),
        (1, 0, 1, 1),
        (0.6, 1024, 0.95, 1.3),
        (0.9, 0, 0.75, 1),
        (2, 5000, 1e-9, 0.5),
        (1, 7, 1, 1),
        (0.7, 64, 0.95, 1.05, 0.05),
        (2, 0, 1, 1, 0.15),
        (1, 0, 1, 1, 1),
    ]
    params = torch.tensor([sampling.SamplingParams(*each).as_row(vocab_size) for each in settings * 3], device=DEVICE)
    logits, seeds = randn(len(params), vocab_size), torch.tensor(sampling.token_seeds(0, len(params)), device=DEVICE)
    seen, banned = torch.rand(2, *logits.shape, device=DEVICE) < 0.2
    logits[-3:, 5] = torch.tensor([math.nan, math.inf, -math.inf])
    actual, expected = (each.sample(logits, params, seeds, seen, banned) for each in (sampling_triton, sampling))
    assert actual.tolist() == expected.tolist()
    assert actual[-3:].tolist() == [sampling.NOT_FINITE] * 3


def test_the_tuned_path_does_not_import_torchs_compiler():
    run = python("-c", "import sys, diptych.kernels.tuned; print('torch._dynamo' in sys.modules)")
    assert run.stdout == "False\n", run.stderr


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("capability", "shared_kib"), [(80, 163), (86, 99), (89, 99), (90, 227), (100, 227), (120, 99)]
)
def test_kernels_compile_and_fit(capability, shared_kib):
    script = Path(__file__).parents[1] / "helpers" / "compile_kernels.py"
    env = {"TRITON_INTERPRET": "0", "DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}  # which saves time
    run = python(script, capability, "none", "fp8", "int8", "w4a8", env=env)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) <= shared_kib * 1024
