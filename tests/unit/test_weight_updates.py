"""`update_weights` in one process. The oracle is a fresh engine, loaded from a folder with the same weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from diptych import Engine
from support import skip_vae_decoding, small_request


def retrained(folder, copy):
    """Copy a model with noise on every weight. Return the new weights by their names."""
    generator, changed = torch.Generator().manual_seed(0), {}
    for path in sorted(shutil.copytree(folder, copy).rglob("*.safetensors")):
        tensors = {
            name: tensor * (1 + 0.2 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)
            for name, tensor in load_file(path).items()
        }
        save_file(tensors, path, {"format": "pt"})
        component = "" if path.parent == copy else f"{path.parent.name}."
        changed |= {component + name: tensor for name, tensor in tensors.items()}
    return changed


def same(result, expected):
    return torch.equal(result.latents, expected.latents) and result.images[0] == expected.images[0]


@pytest.mark.parametrize(
    ("name", "from_files", "options"),
    [
        ("tiny-distil", False, {"quantization": "int8", "enable_layerwise_offload": True}),
        ("z_image", True, {"quantization": "w4a8"}),
        ("glm_image", False, {"enable_cpu_offload": True}),
        ("qwen_image21", True, {"quantization": "fp8"}),
        ("krea2", False, {}),
    ],
)
def test_an_updated_engine_equals_a_fresh_one(name, from_files, options, models, tmp_path, monkeypatch):
    tensors = retrained(models(name), tmp_path / "new")
    request = small_request(name, num_inference_steps=1)
    with (
        Engine(tmp_path / "new", device="cpu", **options) as fresh,
        Engine(models(name), device="cpu", **options) as engine,
    ):
        if name.startswith("tiny"):
            skip_vae_decoding(fresh, monkeypatch)
            skip_vae_decoding(engine, monkeypatch)
        expected, before = fresh.generate(request), engine.generate(request)  # which fills the caches
        assert engine.update_weights(tmp_path / "new" if from_files else tensors) == 1
        for tensor in tensors.values():
            tensor.zero_()
        engine.sleep(2)
        engine.wake_up()
        after = engine.generate(request)
    assert same(after, expected)
    assert not same(before, expected)
    assert (before.weight_version, after.weight_version) == (0, 1)
