"""Compile, without a GPU, every kernel that a real-size layer launches. Prints the most shared memory used.

Usage: python compile_kernels.py CAPABILITY QUANTIZATION.... It needs a process of its own, because it replaces
Triton's driver.
"""

import sys
import typing
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from diptych.kernels import autotune, launch_triton
from diptych.kernels.attention import BlockTables, HeadNorm, HeadStyle, RopeAngles
from diptych.kernels.fp8_attention_triton import quantize_operands
from diptych.kernels.linear import LoRAWeights, SigmoidGate
from diptych.kernels.matrix import FP8, Matrix
from diptych.kernels.moe import ExpertWeights
from diptych.kernels.norm import Norm, ResidualNorm
from diptych.kernels.tuned import TunedKernels
from diptych.quant import select_config

capability, compiled, launch = int(sys.argv[1]), [], triton.JITFunction.run
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)


def compile_only(self, *args, **kwargs):
    assert "enable_fp_fusion" in kwargs, f"{self} leaves floating-point fusion to Triton's default, which changes"
    compiled.append(launch(self, *args, **kwargs | {"warmup": True}))


triton.JITFunction.run = compile_only
launch_triton.device_info = lambda device: launch_triton.DeviceInfo(108, capability == 90)
autotune.fastest = lambda problem, device, ways: next(iter(ways))  # the others are skipped where they do not fit


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def matrix(quantization, *shape):
    method = select_config(quantization, divmod(capability, 10)).method_for("routed_expert").for_shards(shape[-1])
    return method.operand({name: x.data for name, x in method.create_weights(shape, torch.bfloat16).items()})


kernels, norm = TunedKernels(), Norm(empty(4096), 1e-5)
for name in sys.argv[2:]:
    experts = ExpertWeights(torch.empty(64, 4096), matrix(name, 65, 6144, 4096), matrix(name, 65, 4096, 3072), 8)
    for x in (empty(1, 4096), empty(129, 4096)):
        kernels.linear(x, matrix(name, 6144, 4096), norm)
        kernels.linear(x, matrix(name, 4096, 4096), None, x)
        kernels.fused_moe(x, experts, norm, x)
        kernels.linear(x, matrix(name, 4096, 4096), "gelu", None, x[0])
        kernels.linear(x, matrix(name, 4096, 4096), SigmoidGate(x))
        kernels.linear(x, matrix(name, 27392, 4096), ResidualNorm.of(norm, x, norm), gated=True)
    for tokens in (16, 32, 128):  # the GEMV's tiles
        for outputs in (2560, 6144, 27392):
            kernels.linear(empty(tokens, 4096), matrix(name, outputs, 4096))
    kernels.fused_moe(empty(16, 4096), experts, norm)
    kernels.linear(empty(1, 13696), matrix(name, 4096, 13696))
for inputs in (128, 512):  # a LoRA needs the most shared memory beside a short main loop
    lora = LoRAWeights(empty(128, inputs), empty(4096, 128))
    for residual in (None, x):
        kernels.linear(empty(129, inputs), matrix("fp8", 4096, inputs), None, residual, None, lora)
kernels.linear(empty(129, 512), matrix("int8", 4096, 512), None, x, None, lora)
stored = Matrix(empty(4096, 4096, dtype=FP8), torch.empty(4096), "fp8_weight_only")
for tokens in (32, 129):
    kernels.linear(x[:tokens], stored)
    kernels.linear(x[:tokens], Matrix(empty(4096, 4096, dtype=torch.int8), torch.empty(4096), "int8_weight_only"))
kernels.normalize(x, Norm(empty(2, 4096), 1e-5, "layer", empty(2, 4096), empty(129, dtype=torch.int64)), x)
kv, index, angles = empty(9, 2, 8, 128), empty(1, dtype=torch.int64), torch.empty(1, 64)
for style in typing.get_args(HeadStyle):
    head_norm = HeadNorm(style, 1e-5, *[empty(128)] * 2 * ("rms" in style))
    kernels.rope(empty(1, 6144), RopeAngles(angles, angles), head_norm, 8)
    q = kernels.rope_and_cache(empty(1, 6144), RopeAngles(angles, angles), head_norm, kv, index)
kernels.attend_paged(q, kv, BlockTables(empty(1, 9, dtype=torch.int32), index, index))
if capability == 90:
    quantize_operands(empty(1, 1, 8, 4, 128), *kv[None].unbind(2))
    quantize_operands(empty(1, 9, 8, 1, 128), *kv[None].unbind(2), (RopeAngles(angles, angles), head_norm))
    for outputs in (3, 512):
        kernels.conv2d(empty(1, 512, 8, 8), empty(outputs, 512, 3, 3), empty(outputs))
mask = empty(1, 9, dtype=torch.bool)
kernels.sample(empty(1, 9), torch.empty(1, 4), empty(1, dtype=torch.int64), mask, mask)
sums = kernels.moments(video := empty(1, 128, 4, 8, 8))
kernels.group_affine(sums, 256, 32, 1e-6, empty(128), empty(128))
kernels.affine_silu(video, *torch.empty(2, 1, 128))
for channels in (96, 1152):
    kernels.pixel_norm_silu(empty(1, channels, 8, 8), empty(channels), 1e-24)
if capability == 90 and "int8" in sys.argv:
    int8_gemms = [kernel for kernel in compiled if "s32.s8.s8" in kernel.asm["ptx"] and "f8E4M3" in kernel.asm["ttgir"]]
    assert int8_gemms, "no GEMM multiplies INT8 as if it were FP8"
    for kernel in int8_gemms:  # Triton leaves a product in flight only if nothing else in the loop touches its sums
        assert "pendings = 1" in kernel.asm["ttgir"], "the main loop waits for each product"
print(max(kernel.metadata.shared for kernel in compiled))
