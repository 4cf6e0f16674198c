"""`update_weights` on a GPU, with CUDA graphs and pinned memory. The oracle is an engine with other dummy weights."""

import zlib
from unittest import mock

import pytest
import torch

from diptych import Engine, InputError, Request
from diptych.engine import startup
from diptych.engine.api import core_of
from support import quick

pytestmark = pytest.mark.gpu

Z_IMAGE = {"transformer": {"n_layers": 2}, "text_encoder": {"num_hidden_layers": 2, "vocab_size": 512}}
SMALL = {"height": 512, "width": 512, "num_inference_steps": 2, "seed": 1, "return_latents": True}


def other_weights(engine):
    """Return weights that differ from the engine's dummy ones."""
    model, tensors = core_of(engine).model, {}
    for name, loader in model.weight_loaders().items():
        generator = torch.Generator("cuda").manual_seed(zlib.crc32(name.encode()) + 1)
        noise = torch.randn(loader.shape, generator=generator, device="cuda", dtype=torch.bfloat16)
        tensors[name] = model.random_weight(name, noise)
    return tensors


def check_update(model, request, on_host=False, **options):
    """Compare an updated engine with a fresh one. Return how many graphs it captured again."""

    def load(loaders, draw, device):
        for name, loader in loaders.items():
            if loader.load:
                loader.load(loader.shard.of(tensors[name]) if loader.shard else tensors[name])

    with Engine(model, load_format="dummy", **options) as engine:
        before, tensors = engine.generate(request), other_weights(engine)
        with (
            mock.patch.object(startup, "load_dummy_weights", load),
            Engine(model, load_format="dummy", **options) as fresh,
        ):
            expected = fresh.generate(request)
        with pytest.raises(InputError, match="NaN"):
            engine.update_weights({name: tensor * torch.nan for name, tensor in tensors.items() if tensor.ndim == 1})
        assert engine.generate(request).token_ids == before.token_ids
        with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
            engine.update_weights(
                {name: tensor.cpu() if on_host else tensor.clone() for name, tensor in tensors.items()}
            )
        with mock.patch.object(torch.cuda, "CUDAGraph", wraps=torch.cuda.CUDAGraph) as new_graph:
            after = engine.generate(request)
    assert after.token_ids == expected.token_ids
    if request.output == "image":
        assert torch.equal(after.latents, expected.latents)
        assert after.images[0] == expected.images[0] != before.images[0]
    else:
        assert after.token_ids != before.token_ids
    return new_graph.call_count


def test_z_image_keeps_its_graphs():
    request = Request(prompt="a red fox", **SMALL)
    assert check_update("Tongyi-MAI/Z-Image-Turbo", request, quantization="int8", hf_overrides=Z_IMAGE) == 0


def test_hunyuan_keeps_its_decoding_graphs():
    request = Request(prompt="a red fox", output="text", max_new_tokens=8, seed=1)
    options = {"kv_cache_memory_bytes": 2**26, "max_num_seqs": 1}
    assert check_update(None, request, **options) == 0


def test_offloaded_weights_from_the_host(checkpoints):
    options = {"dtype": "float32", "enable_layerwise_offload": True, "kv_cache_memory_bytes": 2**26}
    check_update(checkpoints / "tiny-instruct", quick(bot_task="think", max_new_tokens=4), on_host=True, **options)
