"""FP8 attention: its accuracy on inputs with outliers, its kernels, and its independence of a pass's other rows."""

import typing

import pytest
import torch

pytest.importorskip("triton")

from diptych.kernels import attention, attention_backends, fp8_attention_triton
from diptych.kernels.attention import HeadNorm, HeadStyle, RopeAngles, Segment
from diptych.kernels.attention_backends import AttentionBackend, FP8Attention, round_operands
from diptych.kernels.flash_attention import FlashAttention3FP8
from diptych.kernels.matrix import FP8, quantize_fp8
from support import relative_error

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def flash():
    backend = FlashAttention3FP8()
    if reason := backend.why_unavailable(torch.device("cuda")):
        pytest.skip(reason)
    return backend


def randn(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def rows(*lengths):
    """Return the segments of rows that each attend to all of themselves."""
    spans = [slice(sum(lengths[:number]), sum(lengths[: number + 1])) for number in range(len(lengths))]
    return [Segment(span, span, False) for span in spans]


def with_outliers(kind, tokens=256, heads=2):
    """Return queries and KV in float32. Four of a head's 128 channels are special in the way that `kind` names."""
    q, kv, special = randn(tokens, heads, 128).float(), randn(tokens, 2, heads, 128).float(), [3, 40, 77, 100]
    if kind == "offset keys":
        kv[:, 0, :, special] += 20
    elif kind == "large in both":
        q[..., special] *= 4
        kv[:, 0, :, special] *= 4
    elif kind == "large in keys, small in queries":
        q[..., special] /= 30
        kv[:, 0, :, special] *= 30
    return q, kv


def only_rounded(x):
    """Round to FP8 and back, with one scale for each head and nothing else."""
    by_head = x.movedim(0, -2)
    return quantize_fp8(by_head.flatten(-2)).dequantize().view_as(by_head).movedim(-2, 0)


@pytest.mark.parametrize(
    ("kind", "harms_plain_rounding"),
    [("none", False), ("offset keys", True), ("large in both", True), ("large in keys, small in queries", False)],
)
def test_outliers_cost_little_accuracy(kind, harms_plain_rounding):
    (q, kv), segments = with_outliers(kind), rows(256)
    exact = AttentionBackend().attend(q, kv, segments)
    plain_error = relative_error(AttentionBackend().attend(only_rounded(q), only_rounded(kv), segments), exact)
    error = relative_error(FP8Attention().attend(q, kv, segments), exact)
    print(f"{kind}: plain rounding {plain_error:.3f}, ours {error:.3f}")
    assert error < 0.06  # rounding three Gaussian operands gives 0.047
    assert (plain_error > 2 * error) == harms_plain_rounding


@pytest.mark.parametrize("backend", ["plain", pytest.param("flash", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fill", [0.0, 1.0, 6e4])
def test_operands_that_are_all_equal_stay_finite(backend, fill, request):
    backend = FP8Attention() if backend == "plain" else request.getfixturevalue("flash")
    q, kv = randn(5, 2, 32).fill_(min(fill, 1)), randn(5, 2, 2, 32).fill_(fill)
    assert torch.allclose(backend.attend(q, kv, rows(1, 4)), kv[:, 1], rtol=0.07)


def test_a_huge_token_that_the_sample_misses_is_not_clipped():
    q, kv = randn(4096, 1, 128).float(), randn(4096, 2, 1, 128).float()
    assert attention_backends.sample_step(len(kv)) > 1
    kv[1, 0] *= 100
    kv[1, 1] *= 10000
    _, rounded = round_operands(q, kv)
    assert torch.allclose(rounded[1].norm(dim=-1), kv[1].norm(dim=-1), rtol=0.05)


def rope_inputs(tokens, kv_heads, group, head_dim, style):
    angles = 6 * torch.rand(tokens, head_dim // 2, device=DEVICE)
    weights = [randn(head_dim).mul(0.5).exp() for _ in range(2) if "rms" in style]
    qkv = randn(tokens, kv_heads * (group + 2) * head_dim) + randn(kv_heads * (group + 2) * head_dim)
    return qkv, RopeAngles(angles.cos(), angles.sin()), HeadNorm(style, 1e-5, *weights)


@pytest.mark.parametrize("style", [*typing.get_args(HeadStyle), None])
def test_the_kernels_round_as_their_definition_does(style, monkeypatch):
    tokens, kv_heads, group, head_dim = (4099, 4, 2, 128) if GPU else (35, 1, 2, 32)
    if not GPU:  # Triton's interpreter is slow, and rounds to FP8 wrongly
        monkeypatch.setattr(fp8_attention_triton, "_SPLITS", 2)
        monkeypatch.setattr(attention_backends, "_SAMPLED_TOKENS", 10)
        monkeypatch.setattr(fp8_attention_triton, "FP8", torch.float32)
    qkv, rotation, norm = rope_inputs(2 * tokens, kv_heads, group, head_dim, style or "rope")
    q, kv = (x.unflatten(0, (2, -1)) for x in attention.rope(qkv.float() if style else qkv, rotation, norm, kv_heads))
    if style:
        heads = qkv.view(2, tokens, kv_heads, -1, head_dim)
        rope = RopeAngles(*(x.unflatten(0, (2, -1)) for x in rotation)), norm
        found = fp8_attention_triton.quantize_operands(heads[..., :-2, :], *heads[..., -2:, :].unbind(3), rope)
    else:  # as after a cached prefix: RoPE is done, and there are fewer queries than keys
        q = q[:, 17:].contiguous()
        found = fp8_attention_triton.quantize_operands(q.unflatten(2, (kv_heads, group)), *kv.unbind(2))
    # The kernel rotates in float16, which tips about one value in a hundred to the next step of FP8.
    q8, k8, v8 = (x.to(FP8).float() for x in found[:3])
    for row in range(2):
        expected_q, expected_kv = round_operands(q[row], kv[row])
        qk_scale, v_scale = found.qk_scale[row, :, None], found.v_scale[row, :, None]
        scaled = q8[row] * qk_scale.repeat_interleave(group, 0), k8[row] * qk_scale, v8[row] * v_scale
        for actual, expected in zip(scaled, (expected_q, *expected_kv.unbind(1)), strict=True):
            assert torch.isclose(actual, expected, rtol=1e-3).float().mean() > 0.97
            assert relative_error(actual, expected) < 0.02


@pytest.mark.parametrize("backend", ["plain", pytest.param("flash", marks=pytest.mark.gpu)])
def test_a_result_depends_neither_on_other_rows_nor_on_other_heads(backend, request):
    """Rows share a pass, and Ulysses gives each rank some of the heads."""
    backend, tokens = (FP8Attention(), 40) if backend == "plain" else (request.getfixturevalue("flash"), 4224)
    qkv, rotation, norm = rope_inputs(2 * tokens + 9, 8, 1, 128, "rms_rope")
    qkv[:tokens] *= 100
    together = backend.rope_and_attend(qkv, rotation, norm, 8, rows(tokens, tokens, 9))
    own = slice(tokens, 2 * tokens)
    own_rotation = RopeAngles(rotation.cos[own], rotation.sin[own])
    assert torch.equal(backend.rope_and_attend(qkv[own], own_rotation, norm, 8, rows(tokens)), together[own])
    last_heads = qkv[own].chunk(2, 1)[1].contiguous()
    assert torch.equal(backend.rope_and_attend(last_heads, own_rotation, norm, 4, rows(tokens)), together[own, 4:])


@pytest.mark.gpu
def test_flash_attention_agrees_with_the_definition_with_and_without_a_prefix(flash):
    # The kernel also rounds the probabilities, and one rounding to FP8 is 0.027.
    q, kv = randn(4097, 32, 128), randn(5697, 2, 8, 128) * randn(2, 8, 1).mul(0.5).exp()
    segments = [Segment(slice(1), slice(1601), True), Segment(slice(1, 4097), slice(5697), False)]
    assert relative_error(flash.attend(q, kv, segments), FP8Attention().attend(q, kv, segments)) < 0.04
    arguments = *rope_inputs(2100, 30, 1, 128, "rms_rope"), 30, rows(1000, 1000, 100)
    assert flash.fuses_rope(128, arguments[-1])
    assert relative_error(flash.rope_and_attend(*arguments), FP8Attention().rope_and_attend(*arguments)) < 0.04
