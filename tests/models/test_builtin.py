"""The trained model shows meaning, which random weights cannot: pictures follow prompts and inputs."""

from pathlib import Path

import pytest

import checkpoint
import diptych
from diptych import Engine, Request
from diptych.bench import eval
from diptych.bench.quality import measure_quality
from diptych.bench.shapes import Shape, draw, read

FOLDER = Path(diptych.__file__).parent / "models" / "builtin"
SCENE = [Shape("circle", "red", 70, 80, 35), Shape("triangle", "blue", 180, 170, 42)]


@pytest.fixture(scope="module")
def builtin():
    with Engine(device="cpu") as engine:
        yield engine


def looks(result):
    return [(shape.color, shape.kind) for shape in read(result.images[0])]


def test_it_is_small():
    assert sum(path.stat().st_size for path in FOLDER.glob("*.*")) <= 10**7


def test_it_thinks_recaptions_and_draws(builtin):
    result = builtin.generate(Request(prompt="A small blue square left of a green triangle.", seed=0))
    assert looks(result) == [("blue", "square"), ("green", "triangle")]
    assert result.text.startswith("<think>two shapes")
    assert "</think><recaption>a small blue square" in result.text
    assert (result.warnings, result.settings["model"], result.images[0].size) == ([], "builtin", (256, 256))


def test_batched_requests_each_get_their_own_picture(builtin):
    wishes = [("red", "circle"), ("yellow", "square"), ("purple", "triangle")]
    results = builtin.generate([Request(prompt=f"a {color} {kind}", seed=1) for color, kind in wishes])
    assert [looks(result) for result in results] == [[wish] for wish in wishes]


def test_an_edit_depends_on_its_input_image(builtin):
    """The same words and seed, in one batch, on two pictures."""
    scenes = [[Shape("square", "red", 64, 180, 40)], [Shape("circle", "blue", 190, 70, 30)]]
    results = builtin.generate([Request(prompt="make it green", images=[draw(scene)], seed=2) for scene in scenes])
    for (shape,), result in zip(scenes, results, strict=True):
        assert eval.matches(read(result.images[0]), [shape._replace(color="green")])


def test_removing_a_shape_keeps_the_rest_in_place(builtin):
    result = builtin.generate(Request(prompt="remove the triangle", images=[draw(SCENE)], seed=3))
    assert eval.matches(read(result.images[0]), SCENE[:1])


@pytest.mark.parametrize(
    ("prompt", "images", "answer"),
    [
        ("describe the picture", [draw(SCENE)], "a red circle and a blue triangle."),
        ("What colour is the triangle?", [draw(SCENE)], "blue."),
        ("How many shapes are there?", [draw(SCENE)], "two."),
        ("How many sides does a square have?", [], "four."),
    ],
)
def test_it_answers(prompt, images, answer, builtin):
    result = builtin.generate(Request(prompt=prompt, images=images, output="text", seed=4))
    assert (result.text, result.warnings) == (answer, [])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": "A red fox, asleep"}, "does not know 'fox', 'asleep'."),
        ({"prompt": "红圆 🎨"}, "does not know '红圆', '🎨'."),
        ({"prompt": "what is 2+2?"}, "does not know '+'."),
        ({"prompt": "describe", "images": [draw(SCENE)] * 2}, "2 images, and the model was taught with at most 1."),
        ({"messages": [{"role": role, "content": "hi"} for role in ("user", "assistant", "user")]}, "2 user turns"),
    ],
)
def test_what_it_was_not_taught_gets_a_warning(fields, cause, builtin):
    warning = builtin.generate(Request(**fields, output="text", max_new_tokens=1)).warnings[0]
    assert cause in warning
    assert "circles, squares and triangles" in warning
    assert "--model tencent/HunyuanImage-3.0-Instruct" in warning


def test_it_keeps_to_the_one_size_that_it_knows(builtin):
    result = builtin.generate(Request(prompt="a red circle", aspect_ratio="16:9", num_inference_steps=1, seed=5))
    assert result.images[0].size == (256, 256)
    assert "16:9 is 256 x 256" in result.warnings[0]


def test_quality_scores_the_built_in_model(monkeypatch):
    monkeypatch.setattr(eval, "TASKS", {task: eval.TASKS[task] for task in ("one shape", "description")})
    report, _, sheet = measure_quality(None, {"device": "cpu"}, samples=1)
    rows = report["settings"]
    assert list(rows) == ["float32", "bfloat16", "fp8"]
    assert rows["float32"] == dict.fromkeys(eval.TASKS, 100)
    assert 99 > rows["bfloat16"]["PSNR"] > rows["fp8"]["PSNR"] > 20
    assert sheet.height > 3 * 256


def test_its_files_are_those_that_the_training_script_writes(builtin, tmp_path):
    model = builtin._loaded.model
    checkpoint.write_text_files(tmp_path)
    checkpoint.write_weights(tmp_path, model.networks, model.config)
    for path in tmp_path.iterdir():
        assert path.read_bytes() == (FOLDER / path.name).read_bytes(), path.name
