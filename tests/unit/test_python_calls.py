"""The Python API as people type it: prompts and keywords, arrays, diffusers' names, notebooks and conversations."""

import ast
import asyncio
import base64
import dataclasses
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import diptych
from diptych import Engine, InputError, Request
from diptych.engine.api import core_of
from diptych.engine.executor.inputs import parse_request
from diptych.engine.planning.placement import place_stages
from diptych.request import input_images, with_newest_images

SMALL = {"height": 32, "width": 32, "num_inference_steps": 1}
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 6, 3), np.uint8)
MARKED = PIXELS[..., 0] > 127


@pytest.fixture(scope="module")
def z_image(pipelines):
    with Engine(pipelines("z_image")[0], device=torch.device("cpu"), torch_dtype=torch.float32) as engine:
        yield engine


@pytest.fixture(scope="module")
def fox(z_image):
    return z_image.generate(Request(prompt="a fox", seed=7, **SMALL))


def test_every_way_to_ask_gives_the_same_image(z_image, fox):
    results = [
        z_image.generate("a fox", seed=7, **SMALL),
        z_image.generate(prompt="a fox", generator=torch.Generator().manual_seed(7), output_type="pil", **SMALL),
        z_image.generate(Request(prompt="a fox", seed=1, **SMALL), seed=7),
        list(z_image.stream("a fox", seed=7, **SMALL))[-1],
        *asyncio.run(z_image.agenerate(prompt=["a fox"], seed=7, **SMALL)),
    ]
    assert [result.images for result in results] == [fox.images] * 5


def test_a_shared_generator_gives_each_prompt_another_seed_and_the_same_in_each_run(z_image):
    def seeds():
        results = z_image.generate(["a", "b", "c"], generator=torch.Generator().manual_seed(7), **SMALL)
        return [result.seed for result in results]

    first = seeds()
    assert (first[0], len(set(first))) == (7, 3)
    assert seeds() == first


@pytest.mark.parametrize(
    ("given", "fields", "message"),
    [
        (["a", " "], {}, r"requests\[1\]: .*the prompt is empty"),
        (["a", "b"], {"image": [PIXELS, PIXELS]}, r"write \[Request\(prompt=prompt, image=each\)"),
        (["a", "b"], {"image": np.stack([PIXELS, PIXELS])}, "image is a batch"),
        (["a", "b"], {"seed": [1, 2]}, r"write \[Request\(prompt=prompt, seed=each\)"),
        ({"prompt": "a"}, {}, "as keyword arguments"),
        ("a", {"prompt": "b"}, "given twice"),
        ("a", {"n": 1, "num_images_per_prompt": 2}, "diffusers' name for n"),
        ("a", {"generator": 7}, "write seed=7"),
        ("a", {"output_type": "latent"}, "return_latents=True"),
        ("a", {"callback_on_step_end": print}, r"engine\.stream"),
        ("a", {"zzz": 1}, "the choices are .*guidance_scale"),
        ("a", {"image": PIXELS / 127.5 - 1}, r"\(x \+ 1\) / 2"),
        ("a", {"image": np.full((8, 8), np.nan)}, "from 0 to 1"),
        ("a", {"image": PIXELS.astype(int) * 2}, "from 0 to 255"),
        ("a", {"mask_image": torch.zeros(2, 1, 8, 8)}, r"its shape is \[2, 1, 8, 8\]"),
    ],
)
def test_a_bad_call_says_what_to_write(z_image, given, fields, message):
    with pytest.raises(InputError, match=message):
        z_image.generate(given, **fields)


def test_an_argument_of_from_pretrained_says_what_to_write():
    with pytest.raises(InputError, match="HF_HUB_CACHE"):
        Engine(cache_dir="models")


@pytest.mark.parametrize(
    "array",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS.astype(np.uint16) * 257,
        PIXELS.astype(int).transpose(2, 0, 1),
        PIXELS[..., ::-1].copy()[..., ::-1],
        (torch.tensor(PIXELS).permute(2, 0, 1)[None] / 255).half().requires_grad_(),
        torch.tensor(PIXELS)[None] / 255,
    ],
)
def test_an_array_is_the_image_with_its_pixels(array):
    turn = {"role": "user", "content": [{"type": "image", "image": array}]}
    request = Request(messages=[turn], image=array, control_image=array)
    assert [*input_images(request), request.control_image] == [Image.fromarray(PIXELS)] * 3


@pytest.mark.parametrize(
    "mask", [MARKED, MARKED.astype(np.uint8), MARKED * 255, torch.tensor(MARKED)[None, None].bfloat16()]
)
def test_a_mask_may_be_of_any_type(mask):
    request = Request(prompt="a", image=np.stack([PIXELS, PIXELS]), mask_image=mask, num_images_per_prompt=2)
    assert np.array_equal(request.mask, MARKED * 255)
    assert (len(request.images), request.n) == (2, 2)


def test_a_notebook_shows_the_images_and_keeps_text_as_text(fox):
    page = dataclasses.replace(fox, text="<think>a & b</think>", warnings=["</pre><script>"])._repr_html_()
    (data,) = re.findall(r'base64,([^"]+)', page)
    assert Image.open(io.BytesIO(base64.b64decode(data))).tobytes() == fox.images[0].tobytes()
    assert "Seed 7, 32 x 32" in page
    assert "&lt;think&gt;a &amp; b" in page
    assert "<script" not in page


def conversation(images):
    """Return the turns of a user who asks for an edit of each of these replies."""
    turns = [{"role": "user", "content": "draw"}]
    for image in images:
        turns += [{"role": "assistant", "content": [{"type": "image", "image": image}]}]
        turns += [{"role": "user", "content": "again"}]
    return turns


@pytest.mark.parametrize(
    ("fields", "count", "kept"),
    [
        ({}, 4, "abcd"),
        ({}, 3, "bcd"),
        ({"images": ["e", "f"]}, 3, "def"),
        ({"images": ["e", "f"]}, 1, "abcdef"),
        ({"mask": "m"}, 3, "acd"),
        ({"strength": 0.5}, 1, "d"),
        ({}, 0, "abcd"),
    ],
)
def test_which_images_a_conversation_keeps(fields, count, kept):
    request = Request(messages=conversation("abcd"), **fields)
    shortened, warnings = with_newest_images(request, count)
    assert "".join(input_images(shortened)) == kept
    assert len(shortened.messages) == len(request.messages)
    assert bool(warnings) == (len(kept) < len(input_images(request)))


def test_a_fifth_turn_leaves_out_the_oldest_image(engine):
    replies = [Image.new("RGB", (64, 64), color) for color in ("red", "green", "blue", "white")]
    parsed = parse_request(core_of(engine).model, Request(messages=conversation(replies), max_new_tokens=1))
    assert "has 4 images and there is room for 3, so the oldest are left out" in " ".join(parsed.warnings)
    kept = [image.open(print).getpixel((0, 0)) for image in input_images(parsed.request)]
    assert kept == [image.getpixel((0, 0)) for image in replies[1:]]


@pytest.mark.parametrize("family", ["glm_image", "qwen_image21"])
def test_a_conversation_loses_images_until_it_fits_the_context(pipelines, family):
    turns = [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (256, 256))}]}] * 6
    request = Request(messages=turns, **SMALL, **{"output_resolution": 128} if family == "qwen_image21" else {})
    model = place_stages(pipelines(family)[0], {"device": "cpu"}).model
    model.max_length = 300
    parsed = parse_request(model, request)
    kept = len(input_images(parsed.request))
    assert 1 <= kept < 6
    assert f"has 6 images and there is room for {kept}" in " ".join(parsed.warnings)


def test_no_message_points_into_the_docs():
    for path in Path(diptych.__file__).parent.rglob("*.py"):
        if "docs/" in (source := path.read_text()):
            nodes = list(ast.walk(ast.parse(source)))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
            assert not [text for text in texts if re.search(r"(?<![\w/])docs/[\w-]+\.md", text)], path
