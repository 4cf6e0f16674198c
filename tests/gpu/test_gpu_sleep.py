"""Sleeping and waking on a GPU, with CUDA graphs and pinned memory. Run it with either of torch's allocators."""

import gc
from unittest import mock

import pytest
import torch

import loras
from diptych import Engine, OutOfMemoryError, Request
from support import quick

pytestmark = pytest.mark.gpu

Z_IMAGE = {"transformer": {"n_layers": 2}, "text_encoder": {"num_hidden_layers": 2}}
HUNYUAN = {"hf_overrides": {"num_hidden_layers": 1}, "kv_cache_memory_bytes": 2**28, "max_num_seqs": 1}
SMALL = {"height": 512, "width": 512, "num_inference_steps": 2, "seed": 1, "return_latents": True}


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def check_both_levels(engine, request, at_first):
    expected = engine.generate(request)
    for level in (1, 2, 1):
        with torch.inference_mode():
            engine.sleep(level)
            assert torch.cuda.memory_reserved() - at_first < 2**28
            torch.full([2**28], torch.nan, device="cuda")  # the allocator hands this memory to the engine next
            engine.wake_up()
        result = engine.generate(request)
        assert result.token_ids == expected.token_ids
        assert request.output == "text" or torch.equal(result.latents, expected.latents)


def test_z_image_with_a_lora(tmp_path):
    model, at_first = "Tongyi-MAI/Z-Image-Turbo", reserved()
    lora = loras.save(loras.for_every_layer(model, "transformer.layers.0.attention", load_format="dummy"), tmp_path)
    with Engine(model, load_format="dummy", quantization="int8", hf_overrides=Z_IMAGE) as engine:
        check_both_levels(engine, Request(prompt="a red fox", lora=lora, **SMALL), at_first)


def test_hunyuan_decodes_in_new_graphs():
    request, at_first = Request(prompt="a red fox", output="text", max_new_tokens=8, seed=1), reserved()
    options = HUNYUAN | {"load_format": "dummy", "quantization": "int8", "enable_prefix_caching": False}
    with Engine("tencent/HunyuanImage-3.0-Instruct", **options) as engine:
        check_both_levels(engine, request, at_first)


def test_offloaded_weights(checkpoints):
    request, at_first = quick(bot_task="think", max_new_tokens=4), reserved()
    options = {"dtype": "float32", "enable_prefix_caching": False, "kv_cache_memory_bytes": 2**26}
    with Engine(checkpoints / "tiny-instruct", enable_layerwise_offload=True, **options) as engine:
        check_both_levels(engine, request, at_first)


def test_a_full_card_leaves_the_engine_asleep_and_whole(checkpoints):
    options = {"dtype": "float32", "enable_prefix_caching": False, "kv_cache_memory_bytes": 2**29}
    with Engine(checkpoints / "tiny-instruct", **options) as engine:
        expected = engine.generate(quick())
        engine.sleep()
        asleep, total = reserved(), torch.cuda.mem_get_info()[1]
        with (
            mock.patch.object(torch.cuda, "mem_get_info", return_value=(2**20, total)),
            pytest.raises(OutOfMemoryError, match="still asleep"),
        ):
            engine.wake_up()
        torch.cuda.set_per_process_memory_fraction((asleep + 2**27) / total)  # the weights fit, and the pool does not
        try:
            with pytest.raises(OutOfMemoryError, match="still asleep"):
                engine.wake_up()
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert engine.is_sleeping()
        assert torch.cuda.memory_reserved() <= asleep
        engine.wake_up()
        assert torch.equal(engine.generate(quick()).latents, expected.latents)
