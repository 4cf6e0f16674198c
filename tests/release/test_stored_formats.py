"""Files that release 0.1.0 wrote still open, and give what they gave then.

The README beside the files gives the reasons for the tolerances. Run as a script, this module stores the files, which
is only right with the release itself.
"""

import contextlib
import io
import json
import logging
import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from diptych import Engine, Request

STORED = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"

# The largest error of the latents, as a share of their norm, and of a pixel, in levels.
LATENTS, LATENTS_IN_FP8, LEVELS = 1e-3, 0.1, 1

COMMON = {"prompt": "a 'red' fox", "seed": 1, "num_inference_steps": 2, "guidance_scale": 2}
REQUESTS = {
    "hunyuan": COMMON | {"height": 128, "width": 384, "bot_task": "think", "max_new_tokens": 5, "temperature": 0},
    "glm_image": COMMON | {"height": 64, "width": 96},
    "z_image": COMMON | {"height": 64, "width": 96},
}

same_noise = pytest.mark.skipif(torch.__version__ < "2.13", reason="its CPU generator draws other bfloat16 noise")


def command(*arguments):
    """Run `python -m diptych` in this process, and return its standard output."""
    log = logging.getLogger("diptych")
    with contextlib.ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        stack.enter_context(mock.patch.object(sys, "argv", ["diptych", *map(str, arguments)]))
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        try:
            runpy.run_module("diptych", run_name="__main__")
        except SystemExit as ending:
            if ending.code:
                raise
    return output.getvalue()


def generate(folder, family, **options):
    with Engine(folder / f"{family}-fp8", device="cpu", **options) as engine:
        return engine.generate(Request(**REQUESTS[family], return_latents=True))


def record(path):
    with Image.open(path) as image:
        return json.loads(image.info["diptych"])


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image, int)


def error(latents, expected):
    assert latents.shape == expected.shape
    return ((latents - expected).norm() / expected.norm()).item()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The checkpoints, with the PNGs beside them."""
    folder = tmp_path_factory.mktemp("release")
    for family in REQUESTS:
        with tarfile.open(STORED / f"{family}-fp8.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        shutil.copy(STORED / f"{family}.png", folder)
    return folder


@same_noise
@pytest.mark.parametrize("family", REQUESTS)
def test_an_fp8_checkpoint_gives_the_tokens_and_latents_of_the_release(family, folder):
    expected, result = load_file(STORED / "results.safetensors"), generate(folder, family, quantization="fp8_weights")
    assert result.token_ids == expected[f"{family}.fp8_weights.token_ids"].tolist()
    assert error(result.latents, expected[f"{family}.fp8_weights.latents"]) <= LATENTS


@same_noise
@pytest.mark.parametrize("family", REQUESTS)
def test_an_fp8_checkpoint_computes_in_fp8_by_default(family, folder):
    expected, result = load_file(STORED / "results.safetensors"), generate(folder, family)
    assert result.settings["quantization"] == "fp8"
    assert result.token_ids == expected[f"{family}.fp8.token_ids"].tolist()
    assert error(result.latents, expected[f"{family}.fp8.latents"]) <= LATENTS_IN_FP8


@same_noise
@pytest.mark.parametrize("family", REQUESTS)
def test_the_record_in_a_png_gives_the_same_settings_and_image(family, folder, monkeypatch):
    monkeypatch.chdir(folder)
    line = json.loads(command("generate", "--repaint", f"{family}.png", "-o", "again.png", "--json"))
    expected = json.loads((STORED / "repainted.json").read_text(encoding="utf-8"))[family]
    assert {name: line["settings"].get(name, "missing") for name in expected} == expected
    old, new = record(f"{family}.png"), record("again.png")
    for name in old.keys() - {"version", "settings"}:
        assert new[name] == old[name], name
    assert np.abs(pixels("again.png") - pixels(f"{family}.png")).max() <= LEVELS


def store():
    import tiny_pipelines

    with tarfile.open(STORED.parent / "tiny-distil.tar.xz") as archive:
        archive.extractall(filter="data")
    Path("tiny-distil").rename("hunyuan")
    tiny_pipelines.glm_image("glm_image")
    tiny_pipelines.z_image("z_image")

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    results, repainted = {}, {}
    for family, fields in REQUESTS.items():
        for shard in Path(family).rglob("*.safetensors"):
            tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
            for tensor in tensors.values():
                if tensor.ndim > 2:  # a convolution, which is not quantized, compresses well with only two values
                    tensor.copy_(tensor.sign() * tensor.std())
            save_file(tensors, shard, {"format": "pt"})
        command("quantize", family, "-o", model := f"{family}-fp8", "--device", "cpu")
        with tarfile.open(STORED / f"{model}.tar.xz", "w:xz", preset=9) as archive:
            archive.add(model, filter=anonymous)
        for quantization in ("fp8", "fp8_weights"):
            result = generate(Path(), family, quantization=quantization)
            results[f"{family}.{quantization}.latents"] = result.latents.contiguous()
            results[f"{family}.{quantization}.token_ids"] = torch.tensor(result.token_ids, dtype=torch.int64)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]
        png = STORED / f"{family}.png"
        command("generate", *flags, "-m", model, "--device", "cpu", "--quantization", "fp8_weights", "-o", png)
        repainted[family] = json.loads(command("generate", "--repaint", png, "--json"))["settings"]
    save_file(results, STORED / "results.safetensors")
    (STORED / "repainted.json").write_text(json.dumps(repainted, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        store()
