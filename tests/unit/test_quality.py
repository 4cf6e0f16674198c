"""The measures of quality: they must fail wrong images as surely as they pass right ones."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

from diptych.bench import eval
from diptych.bench.quality import psnr, ssim
from diptych.bench.shapes import COLORS, KINDS, Shape, detect_shapes, draw_shapes, held_out, scatter_shapes
from diptych.cli import app
from diptych.config.options import Options
from diptych.errors import OutOfMemoryError
from diptych.models.hunyuan_image3.backbone import DecoderLayer
from diptych.models.hunyuan_image3.bench.check import check_layers

kinds_and_colors = st.tuples(st.sampled_from(KINDS), st.sampled_from(list(COLORS)))


@settings(max_examples=40)
@given(st.lists(kinds_and_colors, max_size=3), st.integers(0, 999), st.sampled_from([0, 1]))
def test_what_is_drawn_is_detected(kinds_and_colors, seed, blur):
    shapes = scatter_shapes(kinds_and_colors, random.Random(seed), (18, 48))
    assert eval.matches(detect_shapes(draw_shapes(shapes).filter(ImageFilter.GaussianBlur(blur))), shapes)


def test_other_outlines_are_blots():
    image = draw_shapes([])
    pen = ImageDraw.Draw(image)
    pen.rectangle((10, 10, 110, 50), "red")
    pen.polygon([(130, 20), (210, 20), (170, 100)], "red")
    pen.ellipse((20, 140, 100, 220), outline="red", width=12)
    pen.polygon([(180, 140), (220, 180), (180, 220), (140, 180)], "red")
    assert [shape.kind for shape in detect_shapes(image)] == ["blot"] * 4


def test_the_questions_are_fixed_and_unseen_and_fail_a_model_that_does_nothing():
    for task in eval.TASKS:
        questions = eval.questions(task, 30)
        assert [q.request.prompt for q in questions[:5]] == [q.request.prompt for q in eval.questions(task, 5)]
        for request, judge in questions:
            assert request.output == "text" or held_out(request.prompt)
            assert not judge(SimpleNamespace(images=request.images or [draw_shapes([])], text=""))


def test_a_relation_is_judged_by_its_direction():
    asked = [q for q in eval.questions("two with a relation", 1000) if " above " in q.request.prompt]
    request, judge = next(q for q in asked if len(q.request.prompt.split()) == 7)
    _, color, kind, _, _, other_color, other_kind = request.prompt.split()

    def passes(x, y):
        shapes = [Shape(kind, color, 128 + x, 128 + y, 30), Shape(other_kind, other_color, 128 - x, 128 - y, 30)]
        return judge(SimpleNamespace(images=[draw_shapes(shapes)]))

    assert [passes(0, -60), passes(0, 60), passes(60, -5)] == [True, False, False]


def test_psnr_and_ssim():
    dark, light = Image.new("RGB", (32, 32), (100,) * 3), Image.new("RGB", (32, 32), (110,) * 3)
    a, b = (Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)) for seed in (0, 1))
    assert psnr(dark, light) == pytest.approx(20 * np.log10(25.5))
    assert ssim(dark, light) == pytest.approx((2 * 100 * 110 + 6.5025) / (100**2 + 110**2 + 6.5025))
    assert (psnr(a, a), ssim(a, a)) == (99, pytest.approx(1))
    assert abs(ssim(a, b)) < 0.05


@pytest.mark.usefixtures("linear_vae")
def test_quality_gives_drift_alone_for_another_model(checkpoints, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quality.png").write_text("an earlier sheet")
    flags = ["--model", checkpoints / "tiny-base", "--samples", 1, "--device", "cpu"]
    app(["bench", "--quality", *map(str, flags)], standalone_mode=False)
    report = json.loads(capsys.readouterr().out)
    assert (report["exact"], report["settings"]["float32"]) == ("float32", {})
    assert 1 > report["settings"]["bfloat16"]["SSIM"] > report["settings"]["fp8"]["SSIM"] > 0.5
    assert 1 > report["settings"]["int8"]["SSIM"] > 0.5
    assert (tmp_path / "quality-2.png").exists()
    assert (tmp_path / "quality.png").read_text() == "an earlier sheet"


@pytest.mark.parametrize("only", [[], ["--only", "float32"], ["--only", "fp8,int8"]])
def test_quality_says_so_if_no_reference_fits(only, tmp_path, monkeypatch):
    def too_large(*arguments, **options):
        raise OutOfMemoryError("The weights do not fit.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("diptych.bench.quality.Engine", too_large)
    with pytest.raises(OutOfMemoryError, match="No exact run fits"):
        app(["bench", "--quality", "--device", "cpu", *only], standalone_mode=False)


@pytest.mark.parametrize("name", ["tiny-instruct", "tiny-distil", "tiny-base"])
def test_check_holds_one_layer_at_a_time(name, checkpoints, monkeypatch):
    layers, resident, forward = [], [], DecoderLayer.forward

    def counting(self, *arguments):
        layers.append(self)
        resident.append(len({layer for layer in layers if not layer.mlp.router.is_meta}))
        return forward(self, *arguments)

    monkeypatch.setattr(DecoderLayer, "forward", counting)
    report, _ = check_layers(str(checkpoints / name), Options(device="cpu"), "a red fox")
    assert set(resident) == {1}
    assert len(report["layers"]) == len(set(layers)) // 3
    assert all(0.02 < row["fp8 own"] < 0.2 for row in report["layers"])
    assert all(0 < row["int8 own"] < row["fp8 own"] for row in report["layers"])
