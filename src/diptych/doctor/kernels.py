"""Compares each optimized kernel with the plain PyTorch function that defines it, on this GPU."""

import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from diptych.config.options import Options
from diptych.doctor.checks import REPORT_IT, Check, Outcome, Target
from diptych.engine.planning.hardware import capability_of, choose_build_config, choose_device
from diptych.kernels import Kernels
from diptych.kernels.attention import BlockTables, HeadNorm, HeadStyle, RopeAngles, Segment
from diptych.kernels.attention_backends import FP8Attention
from diptych.kernels.linear import SigmoidGate
from diptych.kernels.matrix import Matrix
from diptych.kernels.moe import ExpertWeights
from diptych.kernels.norm import Norm, ResidualNorm, moments, normalize
from diptych.kernels.sampling import SamplingParams
from diptych.quant import has_native_kernels, select_config

# The largest relative L2 errors. One rounding to bfloat16 is 0.0017, and a wrong kernel's error is near 1.
_IN_BFLOAT16 = 0.01
_IN_8_BITS = 0.04  # where values are quantized, those that differ by a rounding may fall a whole step apart
_IN_FP8_ATTENTION = 0.06  # the kernel also rounds the probabilities

_UNOPTIMIZED = f"Pass --dtype float32, which runs plain PyTorch. {REPORT_IT}"

Call = Callable[[Kernels], Tensor | tuple[Tensor, ...]]
"""Calls one kernel of a set on fixed inputs."""


def checks(target: Target) -> Iterator[Check]:
    kernels, device = select_kernels(target)
    if kernels.tuned:
        yield from Comparisons(kernels, device).checks(target.quantization)


def select_kernels(target: Target) -> tuple[Kernels, torch.device]:
    """Return the kernels and the device that an engine would use."""
    options = Options(device=target.device)
    if (device := choose_device(options)).type == "cuda":
        torch.cuda.set_device(device)
    return choose_build_config(options, device).kernels, device


class Comparisons:
    """Runs `kernels` and their definitions on random inputs, of `width` channels and 2 or `tokens` tokens."""

    def __init__(
        self,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype = torch.bfloat16,
        width: int = 1024,
        tokens: int = 300,
    ) -> None:
        self._kernels, self._device, self._dtype = kernels, device, dtype
        self._width, self._tokens, self._head_dim = width, tokens, width // 8
        self._generator = torch.Generator(device).manual_seed(0)

    def checks(self, quantization: str | None) -> Iterator[Check]:
        """Yield the checks of one weight format's matmuls, or for None those of all other kernels."""
        if quantization is None:
            for name, make_calls in {
                "normalize": self._normalize,
                "group norm": self._group_norm,
                "convolution": self._conv2d,
                "sampling": self._sample,
                "RoPE and KV write": self._rope,
                "attention": self._attend,
                "ring attention": self._attend_with_lse,
                "paged attention": self._attend_paged,
            }.items():
                yield Check(name, functools.partial(self._compare, make_calls, _IN_BFLOAT16), _UNOPTIMIZED)
            advice = f"Leave out --diffusion-kv-cache-dtype. {REPORT_IT}"
            yield Check("attention, fp8", self._compare_fp8_attention, advice)
            return
        plain = quantization == "none"
        advice = _UNOPTIMIZED if plain else f"Use another --quantization than {quantization}. {REPORT_IT}"
        for name, matmuls in {"linear": self._linear, "MoE": self._fused_moe}.items():
            for kind, tokens in {"GEMV": 2, "GEMM": self._tokens}.items():
                run = functools.partial(self._compare_matmuls, matmuls, quantization, tokens)
                yield Check(f"{name} {kind}, {'unquantized' if plain else quantization}", run, advice)

    def _compare_matmuls(self, matmuls: Callable[[str, int], list[Call]], quantization: str, tokens: int) -> Outcome:
        if self._device.type == "cuda" and not has_native_kernels(quantization, capability_of(self._device)):
            return Outcome("skipped", "this GPU lacks the arithmetic")
        limit = _IN_BFLOAT16 if quantization == "none" else _IN_8_BITS
        return self._compare(lambda: matmuls(quantization, tokens), limit)

    def _compare_fp8_attention(self) -> Outcome:
        backend = self._kernels.attention_backend.in_fp8()
        if backend is None:
            return Outcome("skipped", "it needs FlashAttention 3")
        if reason := backend.why_unavailable(self._device):
            return Outcome("skipped", reason)
        return self._compare(self._attend, _IN_FP8_ATTENTION, (Kernels(backend), Kernels(FP8Attention())))

    @torch.no_grad()
    def _compare(self, make_calls: Callable[[], list[Call]], limit: float, pair: Sequence[Kernels] = ()) -> Outcome:
        """Compare a `pair` of kernel sets: by default ours, and their definitions."""
        pair = pair or (self._kernels, Kernels())
        errors = []
        for call in make_calls():
            outputs = [each if isinstance(each, tuple) else (each,) for each in map(call, pair)]
            errors += [
                (got.float() - due.float()).norm() / due.float().norm() for got, due in zip(*outputs, strict=True)
            ]
        worst = torch.stack(errors).max().item()  # NaN if any is
        if worst <= limit:
            return Outcome("ok", f"relative error {worst:.1e}")
        return Outcome("failed", f"relative error {worst:.1e}, where rounding explains at most {limit}")

    def _randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=dtype or self._dtype)

    def _permutation(self, count: int) -> Tensor:
        return self._randn(count, dtype=torch.float32).argsort()

    def _norm(self, width: int) -> Norm:
        return Norm(1 + 0.2 * self._randn(width), 1e-5)

    def _matrix(self, quantization: str, *shape: int) -> Matrix:
        method = select_config(quantization).method_for("routed_expert").for_shards(shape[-1])
        values = self._randn(*shape) * shape[-1] ** -0.5
        if values.ndim == 2:
            return method.operand(method.quantize(values))
        experts = [method.quantize(expert) for expert in values]
        return method.operand({name: torch.stack([expert[name] for expert in experts]) for name in experts[0]})

    def _linear(self, quantization: str, tokens: int) -> list[Call]:
        width = self._width
        x = self._randn(tokens, width)
        weight = self._matrix(quantization, width, width)
        residual = self._randn(tokens, width)
        norm = self._norm(width)
        return [
            _call("linear", x, weight, norm, gated=True),
            _call("linear", x, weight, ResidualNorm.of(norm, residual, norm)),
            _call("linear", 2 * x, weight, "gelu", residual, self._randn(width)),
            _call("linear", x, weight, SigmoidGate(2 * residual)),
        ]

    def _fused_moe(self, quantization: str, tokens: int) -> list[Call]:
        width, inner, routed, top_k = self._width, self._width // 2, 4, 2
        router, norm = self._randn(routed, width, dtype=torch.float32) * width**-0.5, self._norm(width)
        up = self._matrix(quantization, routed + 1, 2 * inner, width)
        down = self._matrix(quantization, routed + 1, width, inner)
        # Only tokens whose choice of experts is clear are kept, since rounding may decide a near tie either way.
        x = self._randn(2 * tokens, width)
        logits = (normalize(x, norm).float() @ router.T).topk(top_k + 1).values
        x = x[(logits[:, -2] - logits[:, -1]).topk(tokens).indices]
        return [_call("fused_moe", x, ExpertWeights(router, up, down, top_k), norm)]

    def _normalize(self) -> list[Call]:
        x, residual = 3 + self._randn(self._tokens, self._width), self._randn(self._tokens, self._width)
        weights, types = 1 + 0.2 * self._randn(2, self._width), self._permutation(self._tokens) % 2
        modulated = Norm(weights, 1e-5, "layer", self._randn(2, self._width), types)
        return [_call("normalize", x, self._norm(self._width)), _call("normalize", x, modulated, residual)]

    def _group_norm(self) -> list[Call]:
        x, (gain, shift) = 3 + self._randn(2, 96, 7, 5), self._randn(2, 2, 96, dtype=torch.float32)
        affine = _call("group_affine", moments(x), 7 * 5, 32, 1e-6, gain, shift)
        pixel_norm = _call("pixel_norm_silu", x, self._randn(96), 1e-6)
        return [_call("moments", x), affine, _call("affine_silu", x, gain, shift), pixel_norm]

    def _conv2d(self) -> list[Call]:
        operands = self._randn(1, 64, 9, 20), self._randn(32, 64, 3, 3) / 24, self._randn(32)
        return [_call("conv2d", *operands), _call("conv2d", *operands, upsample=True)]

    def _sample(self) -> list[Call]:
        logits, seeds = 3 * self._randn(4, 500), torch.arange(4, device=self._device)
        params = torch.tensor([SamplingParams(0.8, 50, 0.9, 1.2, 0.05).as_row(500)] * 4, device=self._device)
        seen, banned = self._randn(2, 4, 500) > 1
        return [_call("sample", logits, params, seeds, seen, banned)]

    def _rope(self) -> list[Call]:
        tokens, dim = self._tokens, self._head_dim
        qkv, angles = self._randn(tokens, 2 * (4 + 2) * dim), self._randn(tokens, dim // 2, dtype=torch.float32)
        pool, slots = self._randn(tokens + 4, 2, 2, dim), self._permutation(tokens + 4)[:tokens]

        def call(norm: HeadNorm, kernels: Kernels) -> tuple[Tensor, ...]:
            rotation, written = RopeAngles(angles.cos(), angles.sin()), pool.clone()
            q = kernels.rope_and_cache(qkv, rotation, norm, written, slots)
            return q, written, *kernels.rope(qkv.clone(), rotation, norm, 2)

        weights = self._norm(dim).weight, self._norm(dim).weight
        norms = [HeadNorm(style, 1e-5, *(weights if "rms" in style else ())) for style in typing.get_args(HeadStyle)]
        return [functools.partial(call, norm) for norm in norms]

    def _queries_and_kv(self, queries: int, keys: int) -> tuple[Tensor, Tensor]:
        return self._randn(queries, 8, self._head_dim), self._randn(keys, 2, 2, self._head_dim)

    def _attend(self) -> list[Call]:
        q, kv = self._queries_and_kv(self._tokens, 2 * self._tokens)
        segments = [
            Segment(slice(0, 9), slice(0, self._tokens + 9), True),
            Segment(slice(9, len(q)), slice(0, len(kv)), False),
        ]
        return [lambda kernels: kernels.attention_backend.attend(q, kv, segments)]

    def _attend_with_lse(self) -> list[Call]:
        q, kv = self._queries_and_kv(self._tokens, self._tokens + 1)
        return [lambda kernels: kernels.attention_backend.attend_with_lse(q, kv)]

    def _attend_paged(self) -> list[Call]:
        q, kv = self._queries_and_kv(3, longest := 7 * self._tokens)
        pages, rows = torch.stack([self._permutation(longest).int() for _ in q]), self._permutation(len(q))
        return [_call("attend_paged", q, kv, BlockTables(pages, rows, rows.new_tensor([1, self._tokens, longest])))]


def _call(name: str, *arguments: Any, **keywords: Any) -> Call:
    return lambda kernels: getattr(kernels, name)(*arguments, **keywords)
