"""Measures the error of FP8 attention on inputs with outliers, beside that of plain rounding to FP8.

The last row has the queries, keys and values of SmolLM2-135M. It needs no GPU, and downloads 270 MB.
"""

import statistics
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModel, AutoTokenizer

from diptych.kernels.attention import Segment
from diptych.kernels.attention_backends import AttentionBackend, round_operands
from diptych.kernels.matrix import quantize_fp8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTLIERS = [3, 40, 77, 100]
# What is done to those channels: the queries' factor, the keys' factor, and the keys' offset.
CASES = {
    "Gaussian, without outliers": (1, 1, 0),
    "Keys with an offset of 20": (1, 1, 20),
    "Queries and keys 4 times as large": (4, 4, 0),
    "Both of these": (4, 4, 20),
    "Keys 30 times as large, and queries as much smaller": (1 / 30, 30, 0),
}


def plainly_rounded(x: Tensor) -> Tensor:
    """Round `[tokens, ..., head_dim]` to FP8 and back, with one scale for each head."""
    by_head = x.movedim(0, -2)
    return quantize_fp8(by_head.flatten(-2)).dequantize().view_as(by_head).movedim(-2, 0)


def attend(q: Tensor, kv: Tensor, causal: bool) -> Tensor:
    return AttentionBackend().attend(q, kv, [Segment(slice(None), slice(None), causal)])


def errors(q: Tensor, kv: Tensor, causal: bool) -> list[float]:
    """Return the relative errors of plain rounding and of Diptych's."""
    exact, ways = attend(q, kv, causal), [(plainly_rounded(q), plainly_rounded(kv)), round_operands(q, kv)]
    return [float((attend(*operands, causal) - exact).norm() / exact.norm()) for operands in ways]


def errors_of_trained_model() -> list[float]:
    by_layer = []

    def measure(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        q, kv = query[0].transpose(0, 1), torch.cat([key, value]).permute(2, 0, 1, 3)
        by_layer.append(errors(q, kv, causal=True))
        return attend(q, kv, causal=True)[None], None

    AttentionInterface.register("measured", measure)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="measured")
    model(AutoTokenizer.from_pretrained(MODEL)(topics["class"], return_tensors="pt").input_ids[:, :512])
    return [statistics.fmean(column) for column in zip(*by_layer, strict=True)]


@torch.no_grad()
def main() -> None:
    rows = {}
    for name, (q_factor, k_factor, k_offset) in CASES.items():
        torch.manual_seed(0)
        q, kv = torch.randn(1024, 4, 128), torch.randn(1024, 2, 4, 128)
        q[..., OUTLIERS] *= q_factor
        kv[:, 0, :, OUTLIERS] = k_factor * kv[:, 0, :, OUTLIERS] + k_offset
        rows[name] = errors(q, kv, causal=False)
    rows["SmolLM2-135M"] = errors_of_trained_model()
    print("| Inputs | Plain rounding | Diptych |\n|---|---|---|")
    for name, (plain, ours) in rows.items():
        print(f"| {name} | {plain:.1%} | {ours:.1%} |")


if __name__ == "__main__":
    main()
