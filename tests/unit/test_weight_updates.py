"""`update_weights` in one process. The oracle is a fresh engine, loaded from a folder with the same weights."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import loras
from diptych import CheckpointError, Engine, InputError, OutOfMemoryError
from diptych.cli.runs.record import read_record
from diptych.engine.api import core_of
from diptych.errors import UnavailableError
from diptych.loader import updates
from diptych.quant import UnquantizedMethod
from diptych.result import identity_of
from diptych.utils.checksums import checksum
from support import skip_vae_decoding, small_request
from weight_files import comfy, quantize_layers, save

REQUEST = small_request("z_image", num_inference_steps=1, height=32, width=32)
Q, K = (f"transformer.layers.0.attention.to_{letter}.weight" for letter in "qk")
DIT_FILE = "transformer/diffusion_pytorch_model.safetensors"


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
@pytest.mark.usefixtures("short_previews")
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


@pytest.fixture(scope="module")
def new(models, tmp_path_factory):
    """The folder of a retrained Z-Image, and its DiT's tensors."""
    tensors = retrained(models("z_image"), folder := tmp_path_factory.mktemp("updates") / "new")
    return folder, {name: tensor for name, tensor in tensors.items() if name.startswith("transformer.")}


@pytest.fixture
def z_image(models):
    with Engine(models("z_image"), device="cpu") as engine:
        yield engine


def test_each_kind_of_source_gives_the_same_image(z_image, new, models, tmp_path):
    folder, tensors = new
    unprefixed = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    comfy_names = {f"model.diffusion_model.{name}": tensor for name, tensor in unprefixed.items()}
    shutil.copytree(folder / "transformer", tmp_path / "partial" / "transformer")
    before = z_image.generate(REQUEST)
    z_image.update_weights((name, torch.nn.Parameter(tensor.double())) for name, tensor in tensors.items())
    expected = z_image.generate(REQUEST)
    for source in (
        folder / "transformer",
        tmp_path / "partial",
        str(folder / DIT_FILE),
        save(tensors, tmp_path / "prefixed.safetensors"),
        save(comfy_names, tmp_path / "comfy.safetensors"),
    ):
        z_image.update_weights(models("z_image"))
        z_image.update_weights(source)
        assert same(z_image.generate(REQUEST), expected), source
    z_image.update_weights(models("z_image"))
    assert same(z_image.generate(REQUEST), before)
    core_of(z_image).update_weights(folder, ["transformer"])
    assert same(z_image.generate(REQUEST), expected)


def test_a_bad_update_changes_nothing(z_image, new, tmp_path):
    folder, tensors = new
    data = (folder / DIT_FILE).read_bytes()
    (tmp_path / "short.safetensors").write_bytes(data[:-100])
    (tmp_path / "gap.safetensors").write_bytes(data[: len(data) // 2] + bytes(2**17) + data[len(data) // 2 + 2**17 :])
    (tmp_path / "empty").mkdir()
    not_finite = tensors | {K: tensors[K].index_fill(0, torch.tensor(5), torch.inf)}

    def through_one_buffer():
        buffer = torch.empty_like(tensors[Q])
        yield from ((name, buffer.copy_(tensors[name])) for name in (Q, K))

    before = z_image.generate(REQUEST)
    for source, kind, message in [
        (tensors | {Q.removeprefix("transformer."): tensors[Q]}, InputError, f"lacks 1 .* such as {Q}"),
        (tensors | {K: tensors[K][:-1]}, InputError, f"wrong shape: {K}"),
        (not_finite, InputError, f"infinity .* {K}"),
        (save(not_finite, tmp_path / "inf.safetensors"), InputError, f"infinity .* {K}"),
        ({Q: tensors[Q].to(torch.int8)}, InputError, "torch.int8"),
        ({Q: tensors[Q].to("meta")}, InputError, "no plain tensor"),
        (through_one_buffer(), InputError, "overwritten"),
        ({}, InputError, "no tensor"),
        (torch.nn.Linear(1, 1), InputError, "not Linear"),
        (tmp_path / "short.safetensors", CheckpointError, "truncated"),
        (tmp_path / "gap.safetensors", CheckpointError, "damaged"),
        (tmp_path / "absent.safetensors", CheckpointError, "does not exist"),
        (save({"layers.0.to_q.lora_A.weight": tensors[Q]}, tmp_path / "ink.sft"), InputError, "ink.sft is a LoRA"),
        (save({"control_layers.0.weight": tensors[Q]}, tmp_path / "cn.sft"), InputError, "cn.sft is a ControlNet"),
        (tmp_path / "empty", CheckpointError, "holds no weights"),
    ]:
        with pytest.raises(kind, match=message):
            z_image.update_weights(source)
    full = torch.OutOfMemoryError("CUDA out of memory.")
    with mock.patch.object(UnquantizedMethod, "quantize", side_effect=full), pytest.raises(OutOfMemoryError):
        z_image.update_weights(tensors)
    z_image.sleep(2)
    with pytest.raises(UnavailableError, match="asleep"):
        z_image.update_weights(tensors)
    z_image.wake_up()
    after = z_image.generate(REQUEST)
    assert (same(after, before), after.weight_version) == (True, 0)
    assert z_image.update_weights(tensors) == 1


def test_a_file_may_vanish_once_it_is_checked_and_must_be_unchanged_to_be_repeated(z_image, new, tmp_path):
    path, apply = save({Q: new[1][Q]}, tmp_path / "q.safetensors"), updates.apply
    with (
        mock.patch.object(updates, "apply", lambda *arguments: (path.unlink(), apply(*arguments))),
        mock.patch.object(core_of(z_image), "command", wraps=core_of(z_image).command) as run,
    ):
        z_image.update_weights(path)
    (command,), expected = run.call_args.args, z_image.generate(REQUEST)
    save({Q: -new[1][Q]}, path)
    with pytest.raises(CheckpointError, match="has been changed"):
        core_of(z_image).command(command).result()
    save({Q: new[1][Q]}, path)
    with mock.patch.object(updates, "available_host_bytes", return_value=0):  # so it is read twice
        core_of(z_image).command(command).result()
    assert same(z_image.generate(REQUEST), expected)


def test_results_and_records_name_the_weights_that_made_them(z_image, new, tmp_path):
    path = save({Q: new[1][Q]}, tmp_path / "q.safetensors")
    running = z_image.stream(REQUEST)
    z_image.update_weights(path)
    *_, first = running
    z_image.update_weights({K: new[1][K]})
    second = z_image.generate(REQUEST)
    z_image.update_weights(new[1])
    third = z_image.generate(REQUEST)

    of_file, of_tensors = {"name": path.name, "sha256": checksum(path)}, {"name": None, "sha256": None}
    found = [(each.weight_version, identity_of(each, 0).get("weight_updates")) for each in (first, second, third)]
    assert found == [(0, None), (2, [of_file, of_tensors]), (3, [of_tensors])]
    assert read_record(*first.save(tmp_path / "first.png"))[0]["prompt"] == REQUEST.prompt
    with pytest.raises(InputError, match=r"after update_weights .* --model"):
        read_record(*second.save(tmp_path / "second.png"))
    assert read_record(tmp_path / "second.png", skip=["model"])[0]["prompt"] == REQUEST.prompt


def test_a_lora_follows_an_update_and_a_dora_is_refused(z_image, new, models, tmp_path):
    layer = Q.removesuffix(".weight")
    pair = loras.for_every_layer(models("z_image"), layer)
    with_lora = REQUEST.model_copy(update={"lora": str(loras.save(pair, tmp_path))})
    (tmp_path / "dora").mkdir()
    magnitude = {f"base_model.model.{layer}.lora_magnitude_vector": torch.ones(96)}
    with_dora = REQUEST.model_copy(update={"lora": str(loras.save(pair, tmp_path / "dora", more=magnitude))})
    z_image.generate([with_lora, with_dora])
    z_image.update_weights(new[0])
    with Engine(new[0], device="cpu") as fresh:
        assert same(z_image.generate(with_lora), fresh.generate(with_lora))
    with pytest.raises(InputError, match=f"update_weights has replaced {Q}"):
        z_image.generate(with_dora)


def test_another_config_is_not_dropped_in_silence(z_image, new, tmp_path, caplog):
    config = shutil.copytree(new[0] / "transformer", tmp_path / "dit") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 7.0, "_diffusers_version": "9"}))
    z_image.update_weights(config.parent)
    assert "differs in rope_theta, but" in caplog.text


def test_rows_that_share_a_files_codebook_change_together(models, new, tmp_path):
    fused = {name.removeprefix("transformer."): tensor for name, tensor in new[1].items()}
    thirds = [fused.pop(f"layers.0.attention.to_{letter}.weight") for letter in "qkv"]
    fused["layers.0.attention.qkv.weight"] = torch.cat(thirds)
    stored, _ = quantize_layers(fused, r"\.qkv\.", comfy("asym_w4a8_int8"))
    stored["layers.0.attention.qkv.weight_codebook"] = torch.linspace(-1, 1, 16)
    with Engine(models("z_image"), device="cpu", weights=save(stored, tmp_path / "w4a8.safetensors")) as engine:
        before = engine.generate(REQUEST)
        with pytest.raises(InputError, match="share a codebook"):
            engine.update_weights({Q: new[1][Q]})
        engine.update_weights(new[1])
        assert not same(engine.generate(REQUEST), before)
        engine.update_weights(tmp_path / "w4a8.safetensors")
        assert same(engine.generate(REQUEST), before)
