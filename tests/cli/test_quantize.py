"""`diptych quantize`, the format that it writes, and the refusal of other formats."""

import contextlib
import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from diptych import CheckpointError, DiptychError, Engine, InputError
from diptych.cli import app
from diptych.engine.api import core_of
from diptych.loader import export
from support import FAMILIES, skip_vae_decoding, small_request


def quantize(model, target, *flags):
    app(["quantize", "--model", str(model), "-o", str(target), "--device", "cpu", *flags], standalone_mode=False)
    return target


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("quantization", ["fp8", "int8", "w4a8"])
@pytest.mark.usefixtures("short_previews")
def test_loading_it_equals_quantizing_on_load(family, quantization, models, tmp_path, monkeypatch):
    options, flags = {"quantization": quantization}, []
    if quantization != "int8":  # which is the default
        options["ignored_layers"] = "layers.0"
        flags = ["--quantization", quantization, "--ignored-layers", "layers.0"]
    stored = quantize(models(family), tmp_path / "new" / "copy", *flags)
    assert size(stored) < size(models(family))
    with Engine(stored, device="cpu") as ours, Engine(models(family), device="cpu", **options) as other:
        skip_vae_decoding(ours, monkeypatch)
        skip_vae_decoding(other, monkeypatch)
        result, expected = (engine.generate(small_request(family)) for engine in (ours, other))
    assert (result.token_ids, result.settings["quantization"]) == (expected.token_ids, quantization)
    assert torch.equal(result.latents, expected.latents)


def test_version_1_as_its_page_describes_it(copy):
    """Written here without the command, so that a change to both its writer and its reader cannot pass."""
    index, config = (json.loads((copy / name).read_text()) for name in ("model.safetensors.index.json", "config.json"))
    tensors = load_file(shard := copy / index["weight_map"][name := "model.layers.0.self_attn.o_proj.weight"])
    scale = 2 ** (tensors[name].float().abs().amax(1) / 448).log2().ceil()
    tensors |= {name: (tensors[name] / scale[:, None]).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}

    def mark(version, of_the_shard):
        save_file(tensors, shard, {"quant_method": "diptych_fp8", "version": of_the_shard})
        marked = config | {"quantization_config": {"quant_method": "diptych_fp8", "version": version}}
        (copy / "config.json").write_text(json.dumps(marked))

    mark(1, "1")
    with Engine(copy, device="cpu") as engine:
        matrix = core_of(engine).model.ar_model.layers[0].self_attn.o_proj.weight.matrix
        assert torch.equal(matrix.dequantize(), tensors[name].float() * scale[:, None])
    with pytest.raises(InputError, match="stored in FP8"):
        Engine(copy, device="cpu", quantization="none")
    for versions in ((2, "1"), (1, "2")):
        mark(*versions)
        with pytest.raises(CheckpointError, match=r"version 2 .* upgrade"):
            Engine(copy, device="cpu")


def test_what_else_lies_in_a_models_folder_does_not_count(copy, checkpoints, caplog):
    (copy / "extra.gguf").touch()
    (copy / ".first-1234.partial").mkdir()
    quantize(copy, copy / "first")
    assert "unfinished copy" in caplog.text
    (copy / "fox.png").touch()
    names = {path.name for path in quantize(copy, copy / "second").rglob("*")}
    assert names == {path.name for path in (checkpoints / "tiny-instruct").iterdir()}
    with Engine(copy, device="cpu") as engine:
        assert core_of(engine).loaded.settings["quantization"] == "none"


def test_a_failure_leaves_nothing_and_nothing_is_replaced(checkpoints, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="exists already"):
        quantize(checkpoints / "tiny-base", checkpoints / "tiny-distil")
    monkeypatch.setattr(export, "_describe", lambda *_: open("/dev/full", "wb", 0).write(b"."))  # noqa: SIM115
    with pytest.raises(DiptychError, match="No space"):
        quantize(checkpoints / "tiny-base", tmp_path / "fp8")
    monkeypatch.setattr(export, "_describe", lambda *_: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    quantize(checkpoints / "tiny-base", tmp_path / "fp8")
    signal.signal(signal.SIGHUP, before)
    with contextlib.chdir(tmp_path), pytest.raises(InputError, match="current folder"):
        quantize(checkpoints / "tiny-base", ".")
    assert list(tmp_path.iterdir()) == []


def test_other_formats_are_refused_by_name(models, tmp_path):
    folder = shutil.copytree(models("z_image"), tmp_path / "model")
    save_file({"a.qweight": torch.zeros(1, dtype=torch.int32)}, next(folder.glob("transformer/*.safetensors")))
    with pytest.raises(CheckpointError, match="GPTQ or AWQ"):
        Engine(folder, device="cpu")
    config = json.loads((path := folder / "transformer" / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "sdnq"}}))
    with pytest.raises(CheckpointError, match="as SDNQ"):
        Engine(folder, device="cpu")
    path.write_text(json.dumps(config))
    next(folder.glob("transformer/*.safetensors")).rename(folder / "transformer" / "z.gguf")
    (tmp_path / "z.gguf").touch()
    for name in (tmp_path, folder):
        with pytest.raises(CheckpointError, match=r"GGUF .* --weights"):
            Engine(name, device="cpu")
