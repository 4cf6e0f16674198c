"""Sleeping and waking in one process. A CPU is made to move its weights at level 1, as a GPU does."""

import os
from unittest import mock

import pytest
import torch

import loras
import tiny_pipelines
from diptych import CheckpointError, Engine, InputError, OutOfMemoryError
from diptych.engine.api import core_of
from diptych.errors import UnavailableError
from diptych.result import Result
from diptych.runtime.offload import storages
from support import quick, skip_vae_decoding, small_request


def open_engine(folder, **options):
    engine = Engine(folder, device="cpu", **options)
    core_of(engine).loaded.sleeper._moves_weights = True
    return engine


def held_bytes(engine):
    loaded = core_of(engine).loaded
    tensors = [*loaded.model.networks.state_dict(keep_vars=True).values(), loaded.loop.pool.storage]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors if not tensor.is_meta)


@pytest.fixture
def dirty_memory(monkeypatch):
    """Fills new storage with NaN. The allocator would often return the old block, with the weights still in it."""
    resize = torch.UntypedStorage.resize_

    def resize_and_fill(storage, size):
        resize(storage, size)
        storage.fill_(255)

    monkeypatch.setattr(torch.UntypedStorage, "resize_", resize_and_fill)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tiny-distil", {"quantization": "int8", "enable_layerwise_offload": True}),
        ("z_image", {"controlnet": True}),
        ("glm_image", {"enable_cpu_offload": True}),
        ("qwen_image21", {"quantization": "fp8"}),
        ("krea2", {"load_format": "dummy"}),
    ],
)
@pytest.mark.usefixtures("short_previews")
def test_a_woken_engine_gives_the_same_result(name, options, models, tmp_path, dirty_memory, monkeypatch):
    folder, fields = models(name), {"num_inference_steps": 1}
    if "controlnet" in options:
        tiny_pipelines.z_image_controlnet(tmp_path / "union")
        options = {"controlnet": tmp_path / "union"}
        fields["control_image"] = tiny_pipelines.random_image(96, 64, 1)
    if not name.startswith("tiny"):
        fields["lora"] = loras.save(
            loras.for_every_layer(folder, "attention" if name == "z_image" else "to_q"), tmp_path
        )
    request = small_request(name, **fields)
    with open_engine(folder, **options) as engine:
        if name.startswith("tiny"):
            skip_vae_decoding(engine, monkeypatch)
        expected = engine.generate(request)
        for levels in ([1], [1, 2, 1]):
            for level in levels:
                engine.sleep(level)
            assert engine.is_sleeping()
            assert held_bytes(engine) == 0 or (levels == [1] and "offload" in str(options))
            core_of(engine).loaded.lora_manager.clear()
            with pytest.raises(UnavailableError, match="asleep"):
                engine.generate(request)
            with torch.inference_mode():
                engine.wake_up()
            result = engine.generate(request)
            assert not engine.is_sleeping()
            assert torch.equal(result.latents, expected.latents)
            assert (result.token_ids, result.images) == (expected.token_ids, expected.images)


def test_a_failure_leaves_the_engine_as_it_was(copy, dirty_memory):
    request = quick(output="text", bot_task=None, max_new_tokens=4, return_latents=None, temperature=0)

    def answer():
        return engine.generate(request).token_ids

    def fail(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with open_engine(copy) as engine:
        sleeper = core_of(engine).loaded.sleeper
        with pytest.raises(InputError, match="should be 1"):
            engine.sleep(3)
        with (
            mock.patch.object(storages, "available_host_bytes", return_value=2**16),
            pytest.raises(OutOfMemoryError, match="sleep at level 2"),
        ):
            engine.sleep()
        running = engine.stream(request)
        engine.sleep()
        (expected,) = [event.token_ids for event in running if isinstance(event, Result)]

        with mock.patch.object(sleeper._pool, "restore", fail), pytest.raises(OutOfMemoryError, match="waking up"):
            engine.wake_up()
        assert (engine.is_sleeping(), held_bytes(engine)) == (True, 0)
        engine.wake_up()
        assert answer() == expected

        engine.sleep(2)
        os.utime(file := next(copy.glob("*.safetensors")))
        with pytest.raises(CheckpointError, match=f"{file.name} has been changed"):
            engine.wake_up()
        assert engine.is_sleeping()


def test_level_2_keeps_weights_that_it_could_not_read_again(copy, dirty_memory):
    with open_engine(copy) as engine:
        loaded = core_of(engine).loaded
        next(copy.glob("*.safetensors")).unlink()
        with pytest.raises(CheckpointError, match="Sleep at level 1"):
            engine.sleep(2)
        weight = next(loaded.model.networks.parameters()).fill_(3)
        loaded.sleeper.differs_from_files = True
        engine.sleep(2)
        engine.wake_up()
        assert weight.eq(3).all()
