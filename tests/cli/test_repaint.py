"""The record in a PNG holds a request's controls, so that `--repaint` gives the image again."""

import csv
import json
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import loras
from diptych import Engine, InputError, Request
from diptych.cli.runs.record import load_record, merge_with_record
from support import levels
from tiny_pipelines import random_image


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_image(70, 50).save("photo.png")
    random_image(70, 50, seed=1).save("edges.png")
    mask = Image.new("L", (70, 50))
    mask.paste(255, (0, 0, 24, 24))
    mask.save("mask.png")


@pytest.fixture
def controls(inputs):
    """Write a ControlNet, two LoRAs, two images' latents and embeddings, all for the tiny Z-Image."""
    torch.manual_seed(0)
    net = diffusers.ZImageControlNetModel([0], control_in_dim=16, dim=96, n_refiner_layers=1, n_heads=6, n_kv_heads=6)
    for weight in net.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    net.save_pretrained("union")
    for name, layer in (("a", "to_q"), ("b", "to_v")):
        Path(name).mkdir()
        pair = torch.randn(2, 96) / 10, torch.randn(96, 2) / 2
        loras.save({f"transformer.layers.0.attention.{layer}": pair}, Path(name))
    tensors = {"latents": torch.randn(2, 16, 4, 4), "prompt_embeds": torch.randn(5, 32)}
    save_file(tensors, "tensors.safetensors")
    save_file({"any name": (negative := torch.randn(3, 32).bfloat16())}, "negative.safetensors")
    return tensors | {"negative_prompt_embeds": negative}


@pytest.mark.usefixtures("controls")
def test_every_control_is_recorded_and_repainted(diptych):
    flags = "--image photo.png --mask mask.png --strength 0.7 --sampler dpmpp_2m --sigmas 1,0.8,0.5,0.1"
    flags += " --controlnet union --control-image edges.png --control-scale 0.5"
    flags += " --lora a --lora-scale 0.5 --lora b --lora-scale 2"
    run = diptych("generate", "a fox", *flags.split(), "--n", 2, "-o", "first.png", model="z_image")
    assert run.code == 0, run.err
    first = load_record(Path("first_1.png"))
    assert (first["version"], first["mask"], first["control_image"]) == (3, "mask.png", "edges.png")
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
    refused = diptych("generate", "--repaint", "first_1.png", *flags, model=None)
    assert (refused.code, "mask.png has changed since" in refused.err) == (1, True)
    changed = diptych("generate", "--repaint", "first_1.png", *flags, "--mask", "mask.png", model=None)
    settings |= {"sigmas": None, "num_inference_steps": 3, "lora": "b", "lora_scale": 1, "width": 40, "height": 36}
    assert {name: json.loads(changed.out)["settings"].get(name) for name in settings} == settings


def test_a_table_gives_the_images_of_python_and_each_is_repainted(controls, diptych, models, monkeypatch):
    common = {"seed": 3, "num_inference_steps": 4, "guidance_scale": 3}
    small = {"height": 32, "width": 32}
    files = dict.fromkeys(controls, "tensors.safetensors") | {"negative_prompt_embeds": "negative.safetensors"}
    rows = [
        {"prompt": "a fox", "images": "photo.png", "mask": "mask.png", "strength": 0.5, "sampler": "unipc"},
        {"prompt": "a fox", "control_image": "edges.png", "control_scale": 0.3, "sigmas": [1, 0.7, 0.4, 0.2]},
        {"prompt": "a red fox", "max_sequence_length": 9, "cfg_truncation": 0.1, "generator_device": "cpu", **small},
        {"prompt": "a fox", "lora": ["a", "b"], "lora_scale": [0.5, 2], "priority": -1, **small},
        {"n": 2, **files, **small},
    ]
    with Engine(models("z_image"), device="cpu", controlnet="union") as engine:
        requests = [Request(**common, **row | (controls if "latents" in row else {})) for row in rows]
        expected = [image for result in engine.generate(requests) for image in result.images]
    with open("rows.csv", "w", newline="") as file:
        table = csv.DictWriter(file, sorted({key for row in rows for key in row}))
        table.writeheader()
        table.writerows({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows)

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")  # the paths in a table are relative to it
    flags = [f"--{name}={value}" for name, value in common.items()]
    run = diptych("generate", "../rows.csv", *flags, "--controlnet", "../union", "-o", "out/", model="z_image")
    assert run.code == 0, run.err
    for path, image in zip(run.out.split(), expected, strict=True):
        again = diptych("generate", "--repaint", path, "-o", "again.png", model=None)
        assert again.code == 0, again.err
        assert levels(Image.open(path), image) <= 1, path
        assert levels(Image.open("again.png"), image) <= 1, path
    assert levels(expected[-2], expected[-1]) > 10


@pytest.mark.usefixtures("controls")
def test_flags_take_tensors_from_files_and_a_repaint_can_replace_them(diptych):
    flags = "--latents tensors.safetensors --negative-prompt-embeds negative.safetensors --return-latents --n 2"
    flags += " --height 32 --width 32 --num-inference-steps 2 --guidance-scale 3 -o fox.png"
    run = diptych("generate", "--prompt-embeds", "tensors.safetensors", *flags.split(), model="z_image")
    assert run.code == 0, run.err
    assert Path("fox_1.latents.safetensors").exists()
    stored = load_record(Path("fox_1.png"))
    assert (stored["version"], stored["latents"], stored["identity"]["sample"]) == (3, "tensors.safetensors", 1)

    save_file({"prompt_embeds": torch.zeros(5, 32)}, "tensors.safetensors")
    flags = ["--seed", 5, "--negative-prompt", "blur", "-o", "again.png"]
    assert "tensors.safetensors has changed since" in diptych("generate", "--repaint", "fox_1.png", model=None).err
    again = diptych("generate", "--repaint", "fox_1.png", *flags, "--prompt-embeds", "tensors.safetensors", model=None)
    assert again.code == 0, again.err
    assert "The recorded latents are not used" in again.err
    assert not load_record(Path("again.png")).keys() & {"latents", "negative_prompt_embeds"}

    merged, _, _ = merge_with_record(Path("again.png"), {}, {"device": "cuda"}, None)
    assert merged["generator_device"] == "cpu"


@pytest.mark.usefixtures("inputs")
def test_bad_controls_in_a_table_are_all_reported_before_the_model_loads(diptych):
    save_file({"x": torch.zeros(1), "y": torch.zeros(1)}, "two.safetensors")
    rows = {
        "noise.safetensors;;;": "there is no such file",
        "photo.png;;;": "not a safetensors file",
        "two.safetensors;;;": "has 2 tensors",
        ";0,9 0,5;;": "they should fall",
        ';;["a", "b"];1,2': "may be one scale or several",
    }
    lines = ["prompt;latents;sigmas;lora;lora_scale", *(f"a fox;{row}" for row in rows), "a fox;;1, 0.5;a;0,5"]
    Path("rows.csv").write_text("\n".join(lines))
    run = diptych("generate", "rows.csv", model="no such model")
    *errors, summary = run.err.splitlines()
    assert (run.code, "5 of 6 rows cannot be used" in summary) == (1, True), run.err
    for number, (error, cause) in enumerate(zip(errors, rows.values(), strict=True), 2):
        assert f"line {number}: " in error
        assert cause in error


@pytest.mark.usefixtures("inputs")
@pytest.mark.parametrize(
    ("model", "more"),
    [("glm_image", []), ("tiny-distil", ["--bot-task", "image", "--height", 128, "--width", 384])],
    ids=["glm_image", "tiny-distil"],
)
@pytest.mark.usefixtures("linear_vae")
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
    assert load_record(Path("plain.png"))["version"] == 3
    with pytest.raises(InputError, match="Pass them with --latents"):
        merge_with_record(Path("latents.png"), {}, {}, None)
    with pytest.raises(InputError, match="Pass them with --image"):
        merge_with_record(Path("pixels.png"), {}, {}, None)
    merged, _, _ = merge_with_record(Path("pixels.png"), {"images": ["photo.png"]}, {}, None)
    assert (merged["images"], merged["strength"]) == (["photo.png"], 0.6)
