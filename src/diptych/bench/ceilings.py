"""The GPU's peak matmul rate and memory bandwidth, measured in the same run, and the roofline times that follow."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.bench.figures import Figure, time_calls
from diptych.engine.planning.hardware import capability_of
from diptych.kernels.matrix import FP8
from diptych.quant import QuantMethod, fallback_configs, has_native_kernels

_SIDE, _CALLS = 8192, 50
_LABELS = {torch.bfloat16: "bfloat16", FP8: "FP8", torch.int8: "INT8"}


def has_fp8(device: torch.device) -> bool:
    """Return whether the device has FP8 tensor cores, and so whether FP8 is worth timing on it."""
    return has_native_kernels("fp8", capability_of(device))


def default_eight_bits(device: torch.device) -> dict[str, str]:
    """Return the option for the 8-bit format that the engine falls back to on this device. A CPU has none."""
    fallbacks = fallback_configs(capability_of(device))
    return {"quantization": fallbacks[0].name} if fallbacks else {}


@dataclass(frozen=True)
class Ceilings:
    """The best rates that the device reached."""

    bytes_per_second: float
    flops: dict[torch.dtype, float]  # by the dtype of a matmul's operands

    @classmethod
    def measure(cls, device: torch.device) -> "Ceilings":
        """Time cuBLAS's large square matmuls and a large copy."""

        def seconds(call: Callable[[], object]) -> float:
            def repeat() -> None:
                for _ in range(_CALLS):
                    call()

            return statistics.median(time_calls(repeat, 5, device)) / _CALLS

        def rate(matmul: Callable[[], Tensor]) -> float:
            return 2 * _SIDE**3 / seconds(matmul)

        x, w = torch.randn(2, _SIDE, _SIDE, dtype=torch.bfloat16, device=device)
        flops = {torch.bfloat16: rate(lambda: x @ w.T)}
        if has_fp8(device):
            x_fp8, w_fp8 = x.to(FP8), w.to(FP8)
            scale = torch.ones((), device=device), F.ScalingType.TensorWise
            flops[FP8] = rate(
                lambda: F.scaled_mm(x_fp8, w_fp8.T, *scale, *scale, output_dtype=torch.bfloat16, use_fast_accum=True)
            )
        if has_native_kernels("int8", capability_of(device)):
            x_int8, w_int8 = ((32 * each).clamp(-127, 127).to(torch.int8) for each in (x, w))  # fills INT8's range
            flops[torch.int8] = rate(lambda: torch._int_mm(x_int8, w_int8.T))
        if FP8 in flops and default_eight_bits(device) == {"quantization": "int8"}:
            # These GPUs are specified to be at least as fast in INT8 as in FP8, whatever cuBLAS's INT8 kernel reaches.
            flops[torch.int8] = max(flops[torch.int8], flops[FP8])
        source, target = torch.randn(2, 2**28, device=device)
        return cls(2 * source.nbytes / seconds(lambda: target.copy_(source)), flops)

    def figures(self) -> list[Figure]:
        """Return the rates as rows of the report."""
        figures = [Figure("ceiling: device copy", "GB/s", [self.bytes_per_second / 1e9])]
        for dtype, rate in self.flops.items():
            unit = "TFLOP/s" if dtype.is_floating_point else "TOP/s"
            figures.append(Figure(f"ceiling: dense {_LABELS[dtype]} matmul", unit, [rate / 1e12]))
        return figures

    def pass_ms(
        self, weights: int, method: QuantMethod, tokens: int, keys: int, attention_width: int, fp8_attention: bool
    ) -> float:
        """Return the least time of a compute-bound pass. `weights` and `attention_width` are sums over the layers.

        Matmuls count at the dense rate of their method's arithmetic, and attention at that of bfloat16 or of FP8.
        """
        bfloat16 = self.flops[torch.bfloat16]
        matmuls = 2 * weights / self.flops.get(method.activation_dtype or torch.bfloat16, bfloat16)
        attention = 4 * keys * attention_width / (self.flops.get(FP8, bfloat16) if fp8_attention else bfloat16)
        return 1e3 * tokens * (matmuls + attention)

    def read_ms(self, bytes: int) -> float:
        """Return the least time of a memory-bound pass that reads so many bytes."""
        return 1e3 * bytes / self.bytes_per_second
