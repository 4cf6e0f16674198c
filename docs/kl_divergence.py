"""Measures what each quantization does to a trained transformer, whose outliers random weights lack.

Every linear layer in SmolLM2-135M's blocks runs through the PyTorch definitions that Diptych's own layers use. The
next-token distributions are compared with those in float32. It needs no GPU, and downloads 270 MB.
"""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from diptych.kernels.linear import linear
from diptych.quant import QuantMethod, select_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("assignment", "calls", "class", "comparisons", "exceptions", "function", "naming", "types")
TOKENS = 512  # from the start of each topic of Python's language reference


class QuantizedLinear(nn.Module):
    """A linear layer without a bias, in the format of a `QuantMethod`."""

    def __init__(self, weight: Tensor, method: QuantMethod) -> None:
        super().__init__()
        method = method.for_shards(weight.shape[1])
        self.matrix = method.operand(method.quantize(weight))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x[0], self.matrix)[None]


@torch.no_grad()
def log_probabilities(quantization: str, texts: list[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the next-token distribution after every token of the texts."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    blocks, method = model.model.layers, select_config(quantization).method_for("dense_mlp")
    for name, layer in list(blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            blocks.set_submodule(name, QuantizedLinear(layer.weight, method))
    return torch.cat([model(ids).logits[0].float().log_softmax(-1) for ids in texts])


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [
        tokenizer.encode(topics[topic], return_tensors="pt", truncation=True, max_length=TOKENS) for topic in TOPICS
    ]
    exact = log_probabilities("none", texts)
    for quantization in ("int8", "fp8_weights", "fp8", "w4a8"):
        found = log_probabilities(quantization, texts)
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        agreement = (exact.argmax(-1) == found.argmax(-1)).float().mean()
        print(f"{quantization}: KL {divergence:.4f} nats, same top token for {agreement:.1%} of {len(found)} tokens")
