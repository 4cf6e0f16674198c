"""Prompts as DPG-Bench and ImgEdit publish them: a file for each, and one object of rows that are keyed by id."""

import json
from pathlib import Path

import pytest
from PIL import Image

from diptych.cli.prompts.prompt_files import read_prompts
from diptych.cli.runs.record import load_record

SMALL = ["--height", 32, "--width", 32, "--num-inference-steps", 1]


def test_each_file_of_a_folder_is_one_prompt_that_names_its_image(diptych):
    Path("prompts").mkdir()
    for name, text in {"b.1.txt": "a fox\r\nin snow\r\n", "a.TXT": '"Open", a sign', "._a.txt": "\0"}.items():
        Path("prompts", name).write_bytes(text.encode("utf-8-sig"))
    Path("prompts/empty.txt").touch()
    run = diptych("generate", "-f", "prompts", "-o", "out/{stem}.png", "--keep-going", *SMALL, model="z_image")
    assert run.out.split() == ["out/a.png", "out/b.1.png"]
    assert [load_record(Path(name))["prompt"] for name in run.out.split()] == ['"Open", a sign', "a fox\nin snow"]
    assert "empty.txt: Invalid request: the prompt is empty" in run.err
    assert "has no .txt files" in diptych("generate", "-f", "out", model=None).err


def test_keyed_rows_are_edits_that_their_keys_name(diptych):
    Path("images/animal").mkdir(parents=True)
    Image.new("RGB", (32, 32), "red").save("images/animal/1.jpg")
    Path("edit.json").write_text(json.dumps({"1082": {"id": "animal/1.jpg", "prompt": "darker"}}, indent=4))
    command = ["generate", "edit.json", "-o", "out/{key}.png", *SMALL]
    run = diptych(*command, "--image-column", "id", "--image-root", "images", model="z_image")
    assert run.out == "out/1082.png\n", run.err
    assert load_record(Path("out/1082.png"))["images"] == ["1.jpg"]
    assert "no image in 'source'" in diptych(*command, "--image-column", "source", model=None).err
    assert "pass --image-column 'id'" in diptych(*command, "--shard", "1/2", model=None).err


@pytest.mark.parametrize(
    ("value", "prompts"),
    [
        ({"seed": {"prompt": "a"}, "prompt": {"prompt": "b"}}, ["a", "b"]),
        ({"1": {"prompt": "a"}, "2": None, "3": {"prompt": "c"}}, ["a", None, "c"]),
        ({"prompt": "a", "meta": {"prompt": "b"}, "more": {}}, ["a"]),
        ({"extra_body": {"prompt": "a"}}, ["a"]),
        ({}, [None]),
    ],
)
def test_a_row_is_told_from_an_object_of_rows(tmp_path, value, prompts):
    (path := tmp_path / "rows.json").write_text(json.dumps(value))
    assert [None if entry.error else entry.fields["prompt"] for entry in read_prompts(path)] == prompts
