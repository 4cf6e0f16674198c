"""The command line, as a user meets it."""

import json
import re
from pathlib import Path

import pytest
import torch
from PIL import Image, PngImagePlugin

from diptych import Request
from diptych.bench import timing
from diptych.cli.runs import record
from diptych.config.options import Options
from diptych.models.hunyuan_image3.vae import Vae
from support import CASES, LEVELS, TALL, Case, levels, python

FAST = ["--bot-task", "image", "--aspect-ratio", "3:1", "--num-inference-steps", "1"]


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def test_help_and_bad_input_answer_without_torch(tmp_path):
    for arguments in (
        ["--help"],
        ["--version"],
        ["generate", "--help"],
        ["bench", "-h"],
        ["generate", "a", "--image", "none.png"],
    ):
        run = python("-X", "importtime", "-m", "diptych", *arguments, cwd=tmp_path)
        assert "typer" in run.stderr
        assert not re.search(r" torch$", run.stderr, re.MULTILINE)


def test_version(diptych):
    run = diptych("--version", model=None)
    assert (run.code, run.out.split()[0], run.out.count("\n")) == (0, "diptych", 1)


@pytest.mark.parametrize(
    ("command", "common", "heading", "flag"),
    [
        ("generate", "--seed", "AR phase", "--temperature"),
        ("serve", "--port", "Limits on a request", "--max-steps"),
        ("plan", "--gpu-memory", "Parallelism", "--ring-degree"),
        ("bench", "--only", "Quality", "--sheet"),
        ("quantize", "--output", "Model and precision", "--revision"),
    ],
)
def test_help_groups_flags_by_topic_with_the_common_ones_first(command, common, heading, flag, diptych):
    sections = diptych(command, "--help", model=None).out.split("\n\n")
    first, *others = (section for section in sections if re.match(r"\S.*:\n  -", section))
    assert first.startswith("Common options:")
    assert {"--model", common} <= set(first.split())
    assert flag in next(section for section in others if section.startswith(heading)).split()


def test_every_field_is_a_flag(diptych):
    text = diptych("generate", "--help", model=None).out
    missing = {
        name for name in [*Request.model_fields, *Options.model_fields] if f"--{name.replace('_', '-')}" not in text
    }
    assert missing == {"images", "partial_images", "prior_token_ids"}


@pytest.mark.usefixtures("each_image_encoded_once")
def test_an_edit_matches_its_case_and_is_reproduced_from_its_record(diptych):
    case = Case("edit_think_auto")
    flags = ["--image", CASES / "inputs/wide.png", "--seed", 9848, "--temperature", 0, "--max-new-tokens", 48]
    run = diptych("generate", case.spec["request"]["prompt"], *flags, "-o", "new/图.png")
    assert (run.code, run.out, files()) == (0, "new/图.png\n", ["new/图.png"])
    assert case.image["cot_text"] in run.err
    assert "4/4" in run.err
    image = Image.open("new/图.png")
    assert levels(image, Image.open(CASES / "edit_think_auto.png")) <= LEVELS
    stored = json.loads(image.info["diptych"])
    assert (stored["prompt"], stored["reasoning"]) == (case.spec["request"]["prompt"], case.image["cot_text"])

    again = diptych("generate", "--repaint", "new/图.png", "-o", "again.png", "--json", model=None)
    assert json.loads(again.out)["warnings"] == []
    assert levels(Image.open("again.png"), image) <= LEVELS


def test_a_record_of_version_1_stays_readable(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(
        "diptych",
        '{"version": 1, "prompt": "雪", "images": ["a.jpg"], "reasoning": "<think>b</think>", "seed": 8, "settings": '
        '{"seed": 8, "n": 1, "height": 64, "width": 32, "temperature": 0.6, "model": "m", "device": "cuda:1"}}',
    )
    Image.new("RGB", (1, 1)).save(tmp_path / "a.png", pnginfo=info)
    fields = {"prompt": "雪", "images": ["a.jpg"], "reasoning": "<think>b</think>", "seed": 8, "n": 1}
    fields["temperature"] = 0.6
    engine = {"model": "m", "device": "cuda", "family": "HunyuanImage-3.0"}
    assert record.read_record(tmp_path / "a.png") == (fields | {"height": 64, "width": 32}, engine)


@pytest.mark.usefixtures("each_image_encoded_once")
def test_an_answer_goes_to_standard_output_or_a_text_file(diptych):
    case = Case("i2t")
    flags = [
        case.spec["request"]["prompt"],
        "--image",
        TALL,
        "--seed",
        8019,
        "--temperature",
        0,
        "--max-new-tokens",
        10,
    ]
    assert diptych("generate", *flags, "--modality", "img2text").out == case.text["generated_text"] + "\n"
    assert files() == []
    diptych("generate", *flags, "-o", "answer.txt")
    assert Path("answer.txt").read_text() == case.text["generated_text"] + "\n"


@pytest.mark.usefixtures("linear_vae")
def test_zero_flags_are_values_and_each_image_records_its_seed(diptych):
    run = diptych("generate", "a", *FAST, "--seed", 0, "--guidance-scale", 0, "--n", 2, "--json", model="tiny-distil")
    line = json.loads(run.out)
    assert (line["seed"], line["settings"]["guidance_scale"]) == (0, 0)
    assert [record.read_record(Path(name))[0]["seed"] for name in line["files"]] == [0, 1]


@pytest.mark.usefixtures("linear_vae")
def test_one_failure_harms_neither_the_other_prompts_nor_an_earlier_image(diptych):
    Path("output.png").write_text("earlier")
    lines = [{"prompt": "a", "seed": 5}, {"prompt": "fox " * 5000}, {"prompt": "c", "height": 128, "width": 512}]
    Path("list.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run = diptych("generate", "list.jsonl", *FAST, "--seed", 1, "--json", model="tiny-distil")
    first, second, third = map(json.loads, run.out.splitlines())
    assert run.code == 1
    assert "list.jsonl, line 2: The input is too long" in run.err
    assert (first["seed"], third["seed"], "error" in second) == (5, 1, True)
    assert Image.open(third["files"][0]).size == (512, 128)
    assert Path("output.png").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a prompt"),
        (["a", "-o", "file/a.png"], "cannot be written"),
        (["a", "-o", "/proc/a.png"], "cannot be written"),
        (["a", "-o", "x" * 300 + ".png"], "cannot be written"),
        (["a", "-o", "a.gif"], "should end in .png"),
        (["a", "--modality", "text2text", "-o", "a.png"], "should end in .txt"),
        (["a", "--modality", "img2img"], "needs an --image"),
        (["a", "--modality", "text2img", "--image", TALL], "takes no image"),
        (["a", TALL], "Pass an image with --image"),
        (["promts.jsonl"], "promts.jsonl cannot be read"),
        (["promts.csv"], "promts.csv cannot be read"),
        (["my promts.csv"], "my promts.csv cannot be read"),
        ([CASES], "names a folder"),
        (["a", "--shard", "2/2"], "i from 0 to n - 1"),
        (["a", "--image", TALL, "--mask", "none.png"], "The mask (none.png) does not exist"),
        (["a", "--control-image", "file"], "The control image (file) is damaged or not an image"),
        (["a", "--sigmas", "0.5,1"], "should fall"),
        (["a", "--sampler", "ddim"], "'dpmpp_2m'"),
        (["a", "--lora", "b", "--lora-scale", 1, "--lora-scale", 2], "2 values for 1 LoRAs"),
        (["a", "--image", "~cat.jpg"], "does not exist"),
        (["a", "--image", "file"], "not an image"),
        (["a", "--guidance-scale", "nan"], "finite"),
        (["a", "--hf-overrides", "{"], "--hf-overrides should be JSON"),
        (["a", "--quantization", "int4"], "'w4a8' or 'none'"),
        (["--repaint", TALL], "no record"),
        (["-f", "none.txt"], "none.txt cannot be read"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_looked_for(arguments, message, diptych):
    Path("file").write_text("text")
    run = diptych("generate", *arguments, model="no such model")
    assert (run.code, run.out, files()) == (1, "", ["file"])
    assert message in run.err


@pytest.mark.usefixtures("linear_vae")
def test_flags_change_a_repaint(diptych):
    diptych("generate", "a", *FAST, "--load-format", "dummy", "-o", "a.png", model="tiny-distil")
    flags = ["--repaint", "a.png", "--bot-task", "think", "--max-new-tokens", 3, "--json"]
    line = json.loads(diptych("generate", *flags, model="tiny-distil").out)
    assert 1 <= len(line["token_ids"]) <= 3
    assert "load_format" not in line["settings"]


def test_bench_runs_every_benchmark_on_the_lengths_asked_for(diptych, monkeypatch):
    # No figure depends on pixels, and the VAE is most of a tiny model's time. The start-up benchmark still runs it.
    monkeypatch.setattr(Vae, "decode", lambda self, latents: torch.zeros(1, 3, *latents.shape[2:]))
    # A CPU has no kernel caches, so the warm start would only repeat the cold one.
    once = "import os, sys\nif os.path.exists('started'): sys.exit(print())\nos.mkdir('started')\n"
    monkeypatch.setattr(timing, "_FIRST_IMAGE", once + timing._FIRST_IMAGE)
    lengths = ["--prompt-tokens", 100, "--reasoning-tokens", 20, "--context-tokens", 120]
    run = diptych("bench", "--repeats", 1, *lengths, model="tiny-distil")
    figures = {figure["name"]: figure["median"] for figure in json.loads(run.out)["figures"]}
    assert run.code == 0
    assert "whole request (float32, 20 tokens, 4 steps)" in figures
    assert figures["whole request: reused"] == 100 + 20 - 1
    for part in ("denoising step", "batch 8", "edit with", "bfloat16", "transformers", "cold", "warm", "from disk"):
        assert any(part in name for name in figures)
        assert part.split()[0] in run.err
