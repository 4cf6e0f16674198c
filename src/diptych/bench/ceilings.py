"""What the card can do at best, measured in the same run, and the floors that follow."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from diptych.bench.figures import Figure, time_calls
from diptych.engine.hardware import has_fp8
from diptych.kernels.fp8 import FP8

_SIDE, _CALLS = 8192, 50


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: dict[bool, float]  # by whether the operands are FP8

    @classmethod
    def measure(cls, device: torch.device) -> "Ceilings":
        def seconds(call: Callable[[], object]) -> float:
            return statistics.median(time_calls(lambda: [call() is None for _ in range(_CALLS)], 5, device)) / _CALLS

        x, w = torch.randn(2, _SIDE, _SIDE, dtype=torch.bfloat16, device=device)
        flops = {False: 2 * _SIDE**3 / seconds(lambda: x @ w.T)}
        if has_fp8(device):
            x8, w8, one = x.to(FP8), w.to(FP8).T, torch.ones((), device=device)
            flops[True] = (
                2
                * _SIDE**3
                / seconds(lambda: torch._scaled_mm(x8, w8, one, one, out_dtype=torch.bfloat16, use_fast_accum=True))
            )
        source, target = torch.randn(2, 2**28, device=device)
        return cls(2 * source.nbytes / seconds(lambda: target.copy_(source)), flops)

    def figures(self) -> list[Figure]:
        rates = [
            Figure(f"ceiling: dense {'FP8' if fp8 else 'bfloat16'} matmul", "TFLOP/s", [rate / 1e12])
            for fp8, rate in self.flops.items()
        ]
        return [Figure("ceiling: device copy", "GB/s", [self.bytes_per_second / 1e9]), *rates]

    def pass_ms(self, weights: int, fp8: bool, tokens: int, keys: int, attention_width: int) -> float:
        """Matmuls at the dense rate of their format, and attention at that of bfloat16. Sizes add up over layers."""
        return 1e3 * tokens * (2 * weights / self.flops[fp8] + 4 * keys * attention_width / self.flops[False])

    def read_ms(self, bytes: int) -> float:
        return 1e3 * bytes / self.bytes_per_second
