"""The record in a PNG holds a request's controls, so that `--repaint` gives the image again."""

import json
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image

import loras
from diptych import Engine, InputError, Request
from diptych.cli.record import load_record, merge_with_record
from support import levels
from tiny_pipelines import random_image


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_image(70, 50).save("photo.png")
    random_image(64, 48, seed=1).save("edges.png")
    mask = Image.new("L", (70, 50))
    mask.paste(255, (0, 0, 24, 24))
    mask.save("mask.png")


@pytest.mark.usefixtures("inputs")
def test_every_control_is_recorded_and_repainted(diptych):
    torch.manual_seed(0)
    net = diffusers.ZImageControlNetModel([0], control_in_dim=16, dim=96, n_refiner_layers=1, n_heads=6, n_kv_heads=6)
    for weight in net.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    net.save_pretrained("union")
    for name, layer in (("a", "to_q"), ("b", "to_v")):
        Path(name).mkdir()
        pair = torch.randn(2, 96) / 10, torch.randn(96, 2) / 2
        loras.save({f"transformer.layers.0.attention.{layer}": pair}, Path(name))
    flags = "--image photo.png --mask mask.png --strength 0.7 --sampler dpmpp_2m --sigmas 1,0.8,0.5,0.1"
    flags += " --controlnet union --control-image edges.png --control-scale 0.5"
    flags += " --lora a --lora-scale 0.5 --lora b --lora-scale 2"
    run = diptych("generate", "a fox", *flags.split(), "--n", 2, "-o", "first.png", model="z_image")
    assert run.code == 0, run.err
    first = load_record(Path("first_1.png"))
    assert (first["version"], first["mask"], first["control_image"]) == (2, "mask.png", "edges.png")
    settings = {"strength": 0.7, "sampler": "dpmpp_2m", "sigmas": [1, 0.8, 0.5, 0.1], "controlnet": "union"}
    settings |= {"control_scale": 0.5, "lora": ["a", "b"], "lora_scale": [0.5, 2], "width": 70, "height": 50}
    assert {name: first["settings"].get(name) for name in settings} == settings

    Path("elsewhere").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("elsewhere")  # so all files are found next to the PNG
        again = diptych("generate", "--repaint", "../first_1.png", "-o", "again.png", model=None)
    assert (again.code, "warning" in again.err) == (0, False), again.err
    assert levels(Image.open("elsewhere/again.png"), Image.open("first_1.png")) <= 1
    assert levels(Image.open("first_0.png"), Image.open("first_1.png")) > 10

    random_image(40, 36).save("other.png")
    Image.new("L", (40, 36), 255).save("mask.png")
    flags = ["--image", "other.png", "--num-inference-steps", 3, "--lora", "b", "--json"]
    changed = diptych("generate", "--repaint", "first_1.png", *flags, model=None)
    assert "mask.png has changed since" in changed.err
    settings |= {"sigmas": None, "num_inference_steps": 3, "lora": "b", "lora_scale": 1, "width": 40, "height": 36}
    assert {name: json.loads(changed.out)["settings"].get(name) for name in settings} == settings


@pytest.mark.usefixtures("inputs")
@pytest.mark.parametrize(
    ("model", "more"),
    [("glm_image", []), ("tiny-distil", ["--bot-task", "image", "--height", 128, "--width", 384])],
    ids=["glm_image", "tiny-distil"],
)
def test_the_other_families_repaint_an_inpainting(model, more, diptych):
    flags = ["--image", "photo.png", "--mask", "mask.png", "--sampler", "unipc", "--num-inference-steps", 2, *more]
    run = diptych("generate", "a fox", *flags, "-o", "first.png", model=model)
    assert run.code == 0, run.err
    again = diptych("generate", "--repaint", "first.png", "-o", "again.png", model=None)
    assert again.code == 0, again.err
    assert levels(Image.open("again.png"), Image.open("first.png")) <= 1


@pytest.mark.usefixtures("inputs")
def test_a_record_says_what_it_cannot_hold(models):
    fields = {"prompt": "a fox", "height": 32, "width": 32, "num_inference_steps": 2}
    with Engine(models("z_image"), device="cpu") as engine:
        engine.generate(Request(**fields)).save("plain.png")
        engine.generate(Request(**fields, images=[random_image(32, 32)])).save("pixels.png")
        engine.generate(Request(**fields, latents=torch.zeros(1, 16, 4, 4))).save("latents.png")
    assert load_record(Path("plain.png"))["version"] == 1  # so that the first release can still read it
    with pytest.raises(InputError, match="made from latents"):
        merge_with_record(Path("latents.png"), {}, {}, None)
    with pytest.raises(InputError, match="Pass them with --image"):
        merge_with_record(Path("pixels.png"), {}, {}, None)
    merged, _, _ = merge_with_record(Path("pixels.png"), {"images": ["photo.png"]}, {}, None)
    assert (merged["images"], merged["strength"]) == (["photo.png"], 0.6)
