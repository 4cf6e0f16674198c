"""Speculative decoding in CUDA graphs, with two layers of GLM-Image's AR model at the real width."""

import pytest

from diptych import Engine, Request
from diptych.engine.api import core_of
from support import pages_in_use

pytestmark = pytest.mark.gpu

LAYERS = {
    "vision_language_encoder": {"text_config": {"num_hidden_layers": 2}, "vision_config": {"depth": 1}},
    "transformer": {"num_layers": 1},
}
# A high temperature makes a token depend little on those before it, so that random weights accept guesses.
FIELDS = {"height": 128, "width": 128, "num_inference_steps": 1, "temperature": 3, "repetition_penalty": 1.2}


def start(**options):
    options |= {"enable_prefix_caching": False, "kv_cache_memory_bytes": 2**24}
    return Engine("zai-org/GLM-Image", load_format="dummy", hf_overrides=LAYERS, **options)


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_a_window_changes_no_token(quantization):
    requests = [Request(prompt="a fox " * (seed + 1), seed=seed, top_logprobs=seed, **FIELDS) for seed in range(3)]
    with start(quantization=quantization, num_speculative_tokens=0) as engine:
        plain = [engine.generate(request) for request in requests]
    for options in ({"num_speculative_tokens": 4}, {"num_speculative_tokens": 4, "enforce_eager": True}):
        with start(quantization=quantization, **options) as engine:
            for results in (map(engine.generate, requests), engine.generate(requests)):
                for result, expected in zip(results, plain, strict=True):
                    assert result.token_ids == expected.token_ids
                    assert (result.token_logprobs or []) == pytest.approx(expected.token_logprobs or [], abs=1e-4)
                    assert result.timings["tokens_per_pass"] > 1.1
            assert pages_in_use(core_of(engine).loaded.loop) == 0
