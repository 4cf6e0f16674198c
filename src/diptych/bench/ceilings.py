"""What the card can do at best, measured in the same run, and the floors that follow for a model."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from diptych.bench.figures import Figure, time_calls
from diptych.engine.hardware import has_fp8
from diptych.kernels.fp8 import FP8
from diptych.models.hunyuan_image3.config import Config, at_layer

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

    def step_ms(self, config: Config, fp8: bool, tokens: int, keys: int) -> float:
        """The layers' matmuls at the dense rate of their format, and attention at that of bfloat16."""
        attention = (
            4 * tokens * keys * config.num_attention_heads * config.attention_head_dim * config.num_hidden_layers
        )
        return 1e3 * (2 * tokens * _active_weights(config) / self.flops[fp8] + attention / self.flops[False])

    def token_ms(self, config: Config, fp8: bool) -> float:
        """Reading the weights that one token needs."""
        head = 2 * config.vocab_size * config.hidden_size
        return 1e3 * (_active_weights(config) * (1 if fp8 else 2) + head) / self.bytes_per_second


def _active_weights(config: Config) -> int:
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.attention_head_dim
    units = sum(
        at_layer(config.moe_intermediate_size, layer)
        * (at_layer(config.moe_topk, layer) + at_layer(config.num_shared_expert, layer))
        for layer in range(config.num_hidden_layers)
    )
    return config.hidden_size * (config.num_hidden_layers * attention + 3 * units)
