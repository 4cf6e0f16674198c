"""Measures how far log-probabilities in bfloat16 and INT8 are from those that a trainer recomputes in float32.

python docs/logprob_gap.py builtin    # the engine, on the GPU if there is one
python docs/logprob_gap.py smollm2    # a larger trained model, through the PyTorch definitions on a CPU
"""

import sys
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

from diptych import Engine, Request
from diptych.engine.api import core_of
from diptych.layers.batch import Row, SpanBatch
from diptych.layers.lora import NO_LORA

PRECISIONS = {"bfloat16": ("bfloat16", "none"), "int8": ("bfloat16", "int8")}
PROMPTS = ("a red circle", "a blue square left of a green triangle", "two small circles", "a sun above the sea")
SEEDS = 16


def builtin() -> Iterator[tuple[str, Tensor]]:
    """Yield the gap of each token that the built-in model samples in its reasoning, at a temperature of 1."""
    fields = {"temperature": 1, "top_k": 0, "top_p": 1, "num_inference_steps": 1, "logprobs": True}
    requests = [Request(prompt=prompt, seed=seed, **fields) for prompt in PROMPTS for seed in range(SEEDS)]
    with Engine(device="cpu") as plain:
        model = core_of(plain).model
        backbone, think = model.ar_model, model.template.tags("<think>")
        for name, (dtype, quantization) in {"float32": ("float32", "none"), **PRECISIONS}.items():
            with Engine(dtype=dtype, quantization=quantization) as engine:
                results = engine.generate(requests)
            gaps = []
            for request, result in zip(requests, results, strict=True):
                ids = torch.tensor([*(model.request_parser.parse(request).prompt + think).ids, *result.token_ids])
                batch = SpanBatch.pack([Row(np.arange(len(ids) - 1)[:, None])], ids.device)
                logits = backbone.logits(backbone(backbone.embed(ids[:-1]), batch, NO_LORA), NO_LORA)
                exact = logits.log_softmax(1).gather(1, ids[1:, None])[-len(result.token_ids) :, 0]
                gaps.append((torch.tensor(result.token_logprobs) - exact)[~torch.tensor(result.token_forced)])
            yield name, torch.cat(gaps)


def smollm2() -> Iterator[tuple[str, Tensor]]:
    """Yield the gap of a token that is sampled after each token of a text."""
    from kl_divergence import MODEL, TOKENS, TOPICS, log_probabilities
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [tokenizer.encode(topics[topic], return_tensors="pt")[:, :TOKENS] for topic in TOPICS[:2]]
    exact = log_probabilities("none", texts)
    for name, (dtype, quantization) in PRECISIONS.items():
        found = log_probabilities(quantization, texts, getattr(torch, dtype))
        yield name, (found - exact).gather(1, found.exp().multinomial(1))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name, gaps in {"builtin": builtin, "smollm2": smollm2}[sys.argv[1]]():
        sizes = gaps.abs()
        figures = f"mean {sizes.mean():.2g}, 99th percentile {sizes.quantile(0.99):.2g}, largest {sizes.max():.2g}"
        print(f"{name}: {figures} nats, over {len(gaps)} tokens")
