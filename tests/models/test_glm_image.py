"""GLM-Image against diffusers, on a tiny checkpoint whose AR model decodes greedily."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tiny_pipelines
from diptych import CheckpointError, Engine, InputError, Request
from diptych.cli import app
from diptych.config.options import Options
from diptych.engine.api import core_of
from diptych.engine.step_loop import StepLoop, Submission
from diptych.models.glm_image.config import PRESETS, Config
from diptych.models.glm_image.preprocess import fitted_size
from tiny_pipelines import CODES, levels_apart, random_image

SMALL = {"height": 96, "width": 160, "num_inference_steps": 3}
INPUT_IMAGES = [random_image(96, 64, 1), random_image(32, 128, 2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("glm-image")


@pytest.fixture(scope="module")
def reference(folder):
    pipeline = tiny_pipelines.glm_image(folder)

    def run(seed=1, images=None, **fields):
        return pipeline(**SMALL | fields, image=images, generator=torch.Generator().manual_seed(seed)).images[0]

    run.pipeline = pipeline
    return run


@pytest.fixture(scope="module")
def engine(folder, reference):
    with Engine(folder, device="cpu") as engine:
        yield engine


def request(**fields):
    return Request(**{"prompt": "a fox", "seed": 1, **SMALL, **fields})


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a fox"},
        {"prompt": "a fox", "height": 128, "width": 32, "num_inference_steps": 7, "guidance_scale": 1.0},
        {"prompt": "「营业」 \"Open\" “日本” and 'all night'", "guidance_scale": 4.0},
        {"prompt": "make it say 'Hi'", "images": INPUT_IMAGES[:1]},
        {"prompt": "join them", "images": INPUT_IMAGES},
        {"prompt": "join them", "images": INPUT_IMAGES[::-1], "guidance_scale": 1.0},
    ],
    ids=range(6),
)
def test_images_match_diffusers(fields, engine, reference):
    result = engine.generate(request(**fields))
    assert levels_apart(result.images[0], reference(**fields)) <= 1
    assert len(set(result.token_ids)) > 3
    assert result.warnings == []


@pytest.mark.parametrize("prompt", ["'a'", "“é”", '"Open" ""', "「山」「水」「火」", "it's the fox's den", '6" tall'])
def test_quoted_text_in_each_style(prompt, engine, reference):
    codes = torch.arange(15).view(3, 5)
    enlarged = codes.repeat_interleave(2, 0).repeat_interleave(2, 1).view(1, -1)
    result = engine.generate(request(prompt=prompt, prior_token_ids=codes))
    assert levels_apart(result.images[0], reference(prompt=prompt, prior_token_ids=enlarged)) <= 1


@pytest.mark.usefixtures("short_previews")
def test_a_batch_changes_no_result(engine):
    requests = [request(prompt="a"), request(prompt="a 'longer' prompt " * 3, top_k=0), request(images=INPUT_IMAGES)]
    requests.append(request(images=INPUT_IMAGES, prompt="the same images, found in the cache"))
    with Engine(core_of(engine).loaded.settings["model"], device="cpu", enable_prefix_caching=False) as alone:
        for together, single in zip(engine.generate(requests), map(alone.generate, requests), strict=True):
            assert together.token_ids == single.token_ids
            assert levels_apart(together.images[0], single.images[0]) <= 1


def test_token_keys_tell_grids_of_two_shapes_apart(engine):
    wide, tall = (
        core_of(engine).model.program(request(images=[random_image(*size)])).prior for size in ((128, 64), (64, 128))
    )
    assert np.array_equal(wide.ids, tall.ids)
    assert not np.array_equal(wide.token_keys(wide.ids), tall.token_keys(tall.ids))


def test_the_seed_fixes_the_sample_and_defaults_are_the_checkpoints(engine):
    first, again, other = engine.generate([request(images=INPUT_IMAGES, top_k=0, seed=seed) for seed in (5, 5, 6)])
    assert first.token_ids == again.token_ids != other.token_ids
    assert [first.settings[name] for name in ("temperature", "top_p", "guidance_scale")] == [0.9, 0.75, 1.5]


def test_prior_tokens_and_embeddings_in_each_form(engine, reference):
    prompt, pipeline = "a sign, 'Open'", reference.pipeline
    generated = engine.generate(request(prompt=prompt))
    enlarged = pipeline.generate_prior_tokens(prompt, SMALL["height"], SMALL["width"])[0]
    embeds = pipeline.encode_prompt(prompt)[0]
    assert len(generated.token_ids) == 12 * 20 + 15
    for fields in (
        {"prompt": prompt, "prior_token_ids": generated.token_ids},
        {"prompt": prompt, "prior_token_ids": np.array(generated.token_ids[-15:])},
        {"prompt": None, "prior_token_ids": enlarged, "prompt_embeds": embeds},
        {"prompt": prompt, "prompt_embeds": embeds},
    ):
        result = engine.generate(request(**fields))
        assert levels_apart(result.images[0], generated.images[0]) <= 1
        assert (result.timings["decode_seconds"] == 0) == ("prior_token_ids" in fields)


def test_only_codes_that_the_dit_knows_are_sampled(folder, reference):
    overrides = {"vision_language_encoder": {"text_config": {"vision_vocab_size": 4 * CODES}}}
    with Engine(folder, device="cpu", load_format="dummy", hf_overrides=overrides) as engine:
        codes = engine.generate(request(top_k=0, top_p=1, temperature=5)).token_ids
    assert (len(codes), max(codes)) == (255, CODES - 1)


def test_odd_sizes_are_rounded_once_with_a_warning(engine):
    result = engine.generate(request(images=[random_image(1280, 720)], height=100, width=50))
    assert result.images[0].size == (64, 96)
    assert "1280 x 720, and is stretched to 256 x 160" in result.warnings[0]
    assert "50 x 100 becomes 64 x 96" in result.warnings[1]


def test_the_default_size_is_that_of_the_first_input_image_or_else_1024(engine):
    assert engine.generate(request(images=INPUT_IMAGES, height=None, width=None)).images[0].size == INPUT_IMAGES[0].size
    params = core_of(engine).model.program(Request(prompt="a fox")).params
    assert (params.height, params.width, params.steps, params.shift) == (1024, 1024, 50, 3.25)


@given(st.integers(1, 3000), st.floats(0.25, 4))
def test_any_input_image_gets_a_size_on_which_the_processor_and_the_vae_agree(width, aspect):
    from transformers.models.glm_image.image_processing_pil_glm_image import smart_resize

    height = max(-(-width // 4), int(width * aspect))
    height, width = fitted_size(height, width, Config.read(PRESETS["zai-org/GLM-Image"]).processor)
    assert (height % 32, width % 32) == (0, 0)
    assert smart_resize(height, width) == (height // 2, width // 2)


def test_what_has_no_effect_gets_a_warning(engine):
    fields = {"guidance_scale": 0.5, "negative_prompt": "dull", "prior_token_ids": [0] * 15, "top_p": 0.5}
    assert [warning.split()[0] for warning in engine.generate(request(**fields)).warnings] == [
        "negative_prompt",
        "guidance_scale",
        "top_p",
    ]


def test_a_long_quotation_is_read_whole_unless_max_sequence_length_cuts_it(engine, reference):
    codes = {"prior_token_ids": [0] * 15}
    prompt = f"'{'a' * 2047}{'z' * 200}' and 'b'"
    prior = {"prior_token_ids": torch.zeros(1, 60, dtype=torch.long)}
    whole, cut = (engine.generate(request(prompt=prompt, max_sequence_length=limit, **codes)) for limit in (None, 2048))
    for result, limit in ((whole, 4096), (cut, 2048)):
        embeds, _ = reference.pipeline.encode_prompt(prompt, False, max_sequence_length=limit)
        assert levels_apart(result.images[0], reference(prompt_embeds=embeds, **prior)) <= 1
    assert levels_apart(whole.images[0], cut.images[0]) > 1
    assert whole.warnings == []
    assert cut.warnings == [
        "A quoted text is truncated: it has 2247 bytes, and max_sequence_length leaves room for 2047."
    ]
    assert cut.settings["max_sequence_length"] == 2048


@pytest.mark.parametrize("oldest", [f"'{'a' * 4096}'", "a" * 21_000], ids=["quotation", "context"])
def test_a_long_chat_drops_its_oldest_turns(oldest, engine):
    messages = [{"role": "user", "content": turn} for turn in (oldest, "a sign", "that says 'Hi'")]
    model = core_of(engine).model
    chat, expected = (
        model.program(request(prompt=None, messages=messages)),
        model.program(request(prompt="a sign that says 'Hi'")),
    )
    assert (chat.prior.ids.tolist(), chat.glyphs) == (expected.prior.ids.tolist(), expected.glyphs)
    assert [warning.endswith("left out: 1 of the user's 3.") for warning in chat.params.warnings] == [True]


def test_the_memory_of_a_step_counts_the_quoted_text(engine):
    model = core_of(engine).model
    assert model.step_tokens(Request(prompt=f"'{'a' * 2999}'")) == 2 * (4096 + 3000)


def test_only_an_image_that_denoising_starts_from_is_stretched_to_the_result(engine):
    model = core_of(engine).model
    assert model.program(request(images=INPUT_IMAGES[:1])).params.warnings == []
    (warning,) = model.program(request(images=INPUT_IMAGES[:1], strength=0.5)).params.warnings
    assert "96 x 64, and is stretched to the result's 160 x 96" in warning


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prior_token_ids": [0] * 16}, "has 16 ids, but an image of 160 x 96 takes 15, or 255 with the preview"),
        ({"prior_token_ids": [CODES] * 15}, "from 0 to 63"),
        ({"prompt": f"'{'a' * 4096}'"}, "the longest has 4096. .* set max_sequence_length"),
        ({"prior_token_ids": [0.5] * 15}, "whole numbers"),
        ({"prior_token_ids": torch.arange(15).view(5, 3)}, "has 3 rows and 5 columns"),
        ({"prior_token_ids": range(60)}, "does not repeat each code"),
        ({"prompt": None, "prompt_embeds": torch.zeros(1, 32)}, "add a prompt, or prior_token_ids"),
        ({"images": [random_image(300, 50)]}, "at most 4 times"),
        ({"prompt": "fox " * 6000}, "the context holds 20480"),
        ({"height": 8192, "width": 8192}, "the context holds 20480"),
        ({"reasoning": "<think></think>"}, "reasoning cannot be used"),
    ],
)
def test_what_it_cannot_do_is_refused(fields, message, engine):
    with pytest.raises(InputError, match=message):
        engine.generate(request(**fields))


def test_the_processor_loads_as_it_is_published(folder, engine, tmp_path):
    component = shutil.copytree(folder, tmp_path / "model") / "processor"
    values = json.loads((component / "processor_config.json").read_text())["image_processor"]
    (component / "processor_config.json").unlink()
    values |= {"size": None, "min_pixels": 32**2, "max_pixels": 256**2}
    (component / "preprocessor_config.json").write_text(json.dumps(values))
    with Engine(component.parent, device="cpu") as other:
        assert core_of(other).model.config == core_of(engine).model.config


@pytest.mark.parametrize(("options", "bound"), [({"dtype": "bfloat16"}, 0.03), ({"quantization": "fp8"}, 0.1)])
def test_lower_precision_stays_near(options, bound, folder, engine):
    noise = torch.randn(1, 16, 12, 20, generator=torch.manual_seed(0))  # bfloat16 would draw other noise
    fixed = request(prompt="'Hi'", prior_token_ids=range(15), latents=noise, return_latents=True)
    with Engine(folder, device="cpu", **options) as other:
        near, exact = (one.generate(fixed).latents for one in (other, engine))
        assert len(other.generate(request(images=INPUT_IMAGES)).token_ids) == 15
    assert 0 < (near - exact).norm() / exact.norm() < bound


def test_edits_wait_for_memory_for_the_kv_of_their_input_images(engine):
    one = core_of(engine).model.networks.dit.new_kv_cache(4 * 6)[:, 1:].nbytes
    for room, started in ((one // 2, 1), (2 * one, 2)):
        loop = StepLoop(core_of(engine).model, core_of(engine).loaded.loop.pool, Options(), False, room)
        for _ in range(3):
            loop.submit(Submission(core_of(engine).model.program(request(images=INPUT_IMAGES[:1])), lambda event: None))
        assert len(list(iter(loop._scheduler.admit, None))) == started


def test_wrong_names_are_explained(folder, reference):
    with pytest.raises(CheckpointError, match="name the folder above it"):
        Engine(folder / "transformer", device="cpu")
    with pytest.raises(InputError, match="did you mean 'num_layers'"):
        Engine(folder, device="cpu", hf_overrides={"text_encoder": {"num_layerz": 1}})


@pytest.mark.usefixtures("short_previews")
def test_the_repaint_flag(folder, reference, tmp_path, monkeypatch, capsys, one_image_a_pass):
    def generate(*flags):
        app(["generate", "--json", "--device", "cpu", *map(str, flags)], standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    INPUT_IMAGES[0].save("source.png")
    size = ("--height", 64, "--width", 64, "--num-inference-steps", 2)
    first = generate("a fox", "-m", folder, *size, "--n", 2, "--top-k", 0, "-o", "a.png")
    second = generate("--repaint", "a_1.png", "-o", "b.png")
    assert (levels_apart(Image.open("a_1.png"), Image.open("b.png")), second["warnings"]) == (0, [])
    larger = generate("--repaint", "a_1.png", "--height", 256, "--width", 256)
    assert (first["settings"]["flow_shift"], larger["settings"]["flow_shift"]) == (0.4375, 1)
    assert len(generate("--repaint", "a_1.png", "--image", "source.png")["token_ids"]) == 4  # no preview

    tiny_pipelines.z_image(tmp_path / "z")
    other = generate("--repaint", "a_1.png", "-m", "z")
    assert [other["settings"][name] for name in ("height", "num_inference_steps", "guidance_scale")] == [64, 8, 0]
    assert (other["seed"], other["warnings"]) == (first["seed"] + 1, [])
