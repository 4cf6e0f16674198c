"""vLLM-Omni's offline interface gives what the engine gives."""

import argparse
import copy

import pytest
import tokenizers
import torch
from PIL import Image

from diptych import DiptychError, InputError, Request, compat
from diptych.compat import LoRARequest, Omni, SamplingParams, get_system_prompt
from diptych.compat import OmniDiffusionSamplingParams as DiffusionParams
from diptych.compat.request_parser import ParamsByStage, read_request
from diptych.engine.api import core_of
from support import WIDE, levels, python, skip_vae_decoding

IMAGE = Image.open(WIDE)
START = "<|startoftext|>"
SMALL = {"height": 128, "width": 384, "num_inference_steps": 1}


@pytest.fixture(scope="module")
def omni(checkpoints):
    with Omni(model=checkpoints / "tiny-instruct", device="cpu", log_stats=False, cache_backend=None) as omni:
        yield omni


@pytest.fixture
def read(omni):
    def read(prompt, *params):
        return read_request(prompt, ParamsByStage.of(params), {}, core_of(omni.engine).model, read.warnings.append)

    read.warnings = []
    return read


def chat(system, images, tag, prompt):
    return f"{START}{system}\n\nUser: {images}{prompt}\n\nAssistant: {tag}"


def plain(system, images, tag, prompt):
    return f"{START}{system}{images}{tag}{prompt}"


@pytest.mark.parametrize("template", [chat, plain])
@pytest.mark.parametrize("literal", [False, True])
@pytest.mark.parametrize("images", [0, 2])
@pytest.mark.parametrize(("tag", "task"), [("", "image"), ("<think>", "think_recaption"), ("<recaption>", "recaption")])
def test_a_wrapped_prompt_is_the_plain_one(template, literal, images, tag, task, omni, read):
    prompt = "a sign:\n\nUser: <think> twice "
    for name, text in core_of(omni.engine).model.system_prompts.items():
        wrapped = template((text if literal else get_system_prompt(name, task)).strip(), "<img>" * images, tag, prompt)
        request = read({"prompt": wrapped, "multi_modal_data": {"image": [IMAGE] * images}})
        assert request == Request(prompt=prompt, images=[IMAGE] * images, bot_task=task, use_system_prompt=name)
    assert read.warnings == []


@pytest.mark.parametrize("template", [chat, plain])
def test_other_system_prompts(template, omni, read):
    def system(text):
        prompt = {"prompt": template(text, "<img>", "", "What?"), "multi_modal_data": {"image": IMAGE}}
        request = read(prompt | {"modalities": ["text"]})
        assert (request.prompt, request.output, request.bot_task) == ("What?", "text", None)
        return request.use_system_prompt, request.system_prompt

    assert system("") == ("None", None)
    assert system(get_system_prompt("custom", None, "Be brief.")) == ("custom", "Be brief.")
    published = core_of(omni.engine).model.system_prompts["en_recaption"].strip()
    assert system(f"{get_system_prompt('dynamic', 'recaption')} Be brief.") == ("custom", f"{published} Be brief.")


def test_a_marker_as_system_prompt_and_tags_in_a_plain_prompt(read):
    request = read({"prompt": "<img><think>", "system_prompt": get_system_prompt("en_vanilla")})
    assert request == Request(prompt="<img><think>", use_system_prompt="en_vanilla")


def test_token_ids_are_read_back(checkpoints, read):
    inner = tokenizers.Tokenizer.from_file(str(checkpoints / "tiny-instruct/tokenizer.json"))
    tokenizer = argparse.Namespace(encode=lambda text, **options: inner.encode(text, **options).ids)
    built = compat.build_prompt_tokens("雪, isn't it ?", tokenizer, task="it2i", bot_task="recaption")
    prompt = {
        "prompt_token_ids": built.token_ids,
        "prompt": "雪, isn't it ?",
        "use_system_prompt": built.system_prompt_type,
    }
    request = read(prompt | {"multi_modal_data": {"image": IMAGE}})
    assert request == Request(
        prompt="雪, isn't it ?", images=[IMAGE], bot_task="recaption", use_system_prompt="en_unified"
    )
    assert read.warnings == []


def test_only_what_was_given_takes_part(omni, read):
    assert read("fox", *omni.default_sampling_params_list) == Request(prompt="fox")
    assert compat.DiffusionParallelConfig(ring_degree=1).given() == {"ring_degree": 1}
    shown = SamplingParams.showing({"max_new_tokens": 9, "seed": 42})
    edited = compat.clone_sampling_params(shown)
    edited.seed = 42
    assert (shown.max_tokens, copy.deepcopy(shown).given(), edited.given()) == (9, {}, {"seed": 42})


def test_names_and_objects(read):
    generator, lora = torch.Generator().manual_seed(7), LoRARequest("style", 1, "adapters/style")
    request = read(
        {"prompt": "fox", "mm_processor_kwargs": {"target_h": 64, "target_w": 96, "infer_align_image_size": True}},
        SamplingParams(temperature=0, max_tokens=5, n=1, detokenize=False),
        DiffusionParams(
            generator=generator,
            guidance_scale=0,
            num_outputs_per_prompt=2,
            lora_request=lora,
            extra_args={"lora_scale": 0.5},
        ),
    )
    fields = {"height": 64, "width": 96, "infer_align_image_size": True, "temperature": 0, "max_new_tokens": 5, "n": 2}
    assert request == Request(prompt="fox", seed=7, guidance_scale=0, lora="adapters/style", lora_scale=0.5, **fields)
    assert read.warnings == []


def used_generator():
    torch.rand(1, generator=(generator := torch.Generator().manual_seed(1)))
    return generator


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("fox", [DiffusionParams(guidance_scale_2=4)], "guidance_scale_2 has no effect"),
        ("fox", [SamplingParams(min_tokens=3)], "min_tokens has no effect"),
        ("fox", [SamplingParams(seed=1), DiffusionParams(seed=2)], "seed is 2"),
        ("fox", [DiffusionParams(generator=used_generator())], "Only the generator's seed"),
        ({"prompt": "fox", "seed": 3}, [DiffusionParams(seed=2)], "seed is 3, from the prompt"),
        ({"prompt": chat("Hi.", "", "", "fox"), "use_system_prompt": "en_vanilla"}, [], "use_system_prompt has no"),
        ({"prompt": chat("Hi.", "", "<think>", "fox"), "bot_task": "image"}, [], "takes the place"),
    ],
)
def test_nothing_is_dropped_in_silence(prompt, params, message, read):
    read(prompt, *params)
    assert len(read.warnings) == 1
    assert message in read.warnings[0]


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("fox", [DiffusionParams(), DiffusionParams()], "not for each prompt"),
        ("fox", [DiffusionParams(timesteps=[900])], "with sigmas"),
        ("fox", [DiffusionParams(extra_args={"bot_tsk": "think"})], "did you mean 'bot_task'"),
        ("fox", [DiffusionParams(generator=[torch.Generator(), torch.Generator()])], "consecutive"),
        ("fox", [SamplingParams(n=2)], "repeat the prompt"),
        (7, None, "a string or a dict"),
        ({"prompt": "fox", "multi_modal_data": {"audio": b"."}}, None, "only images"),
        ({"prompt_token_ids": [10**9]}, None, "this model's ids"),
        (chat("", "<img>", "", "fox"), None, "one for each"),
        (chat("", "", "<think>Well", "fox"), None, "words of the assistant"),
        (f"{get_system_prompt('en_unified')} fox", None, "out of place"),
    ],
)
def test_what_cannot_be_done_is_refused(prompt, params, message, omni):
    with pytest.raises(InputError, match=message):
        omni.generate(prompt, params)


def test_image_control_under_vllm_omnis_names(read):
    mask, control, noise = Image.new("L", (8, 8)), Image.new("RGB", (8, 8)), torch.zeros(1, 4, 2, 2)
    loras = [LoRARequest("a", 1, "a.safetensors"), LoRARequest("b", 2, "owner/b")]
    same = {"strength": 0.5, "sigmas": [1, 0.5], "generator_device": "cpu", "max_sequence_length": 9, "latents": noise}
    extras = {"sampler": "unipc", "priority": -1}
    request = read(
        {"prompt": "a", "multi_modal_data": {"image": IMAGE, "mask_image": [mask], "control_image": control}},
        SamplingParams(stop=["."], extra_args={"target_h": 64, "target_w": 96}),
        DiffusionParams(
            **same, lora_request=loras, lora_scale=[1, 0.5], extra_args=extras | {"controlnet_conditioning_scale": 2}
        ),
    )
    expected = {"images": IMAGE, "mask": mask, "control_image": control, "control_scale": 2, "stop": "."}
    expected |= {"height": 64, "width": 96, "lora": ["a.safetensors", "owner/b"], "lora_scale": [1, 0.5]}
    assert (request, read.warnings) == (Request(prompt="a", **same, **extras, **expected), [])


@pytest.mark.usefixtures("linear_vae")
def test_two_stages_give_the_engines_text_and_image(omni, caplog):
    ar, denoise = map(compat.clone_sampling_params, omni.default_sampling_params_list)
    ar.max_tokens, denoise.seed, denoise.true_cfg_scale = 6, 5, 4
    vars(denoise).update(SMALL)
    text, image = omni.generate(chat(get_system_prompt("en_unified"), "", "<think>", "a fox"), [ar, denoise])
    expected = omni.engine.generate(Request(prompt="a fox", max_new_tokens=6, seed=5, **SMALL))
    assert [(each.stage_id, each.final_output_type) for each in (text, image)] == [(0, "text"), (1, "image")]
    assert text.request_output.outputs[0].text == expected.text
    assert levels(image.request_output.images[0], expected.images[0]) <= 1
    assert "true_cfg_scale has no effect" in caplog.text


def test_without_ar_parameters_the_first_output_has_the_image(omni, monkeypatch):
    skip_vae_decoding(omni.engine, monkeypatch)
    (output,) = omni.generate("a fox", DiffusionParams(**SMALL, output_type="latent", extra_args={"max_tokens": 3}))
    assert output.custom_output["ar_generated_text"] == output.result.text
    assert len(output.images) == len(output.latents) == 1


def test_streaming_and_aborting(omni):
    prompts = [{"prompt": text, "modalities": ["text"]} for text in ("Why?", "How?")]
    params = SamplingParams(max_tokens=6, temperature=0, output_kind=compat.RequestOutputKind.DELTA)
    whole, other = omni.generate(prompts, params)
    pieces = []
    for piece in omni.generate(prompts, params, py_generator=True):
        pieces.append(piece)
        omni.abort(str(int(other.request_id) + 2))
    assert "".join(piece.outputs[0].text for piece in pieces) == whole.outputs[0].text
    assert [piece.finished for piece in pieces[-2:]] == [False, True]


def test_a_text_mode_has_one_stage_with_its_defaults(checkpoints):
    defaults = {"0": {"max_tokens": 3}}
    omni = Omni(checkpoints / "tiny-instruct", device="cpu", mode="text-to-text", default_sampling_params=defaults)
    assert [params.max_tokens for params in omni.default_sampling_params_list] == [3]
    assert omni.generate("Why?")[0].result.settings["max_new_tokens"] == 3
    omni.close()
    with pytest.raises(DiptychError, match="closed"):
        omni.generate("Why?")


@pytest.mark.parametrize(("family", "stages"), [("z_image", 1), ("glm_image", 2)])
@pytest.mark.usefixtures("short_previews")
def test_the_other_families(family, stages, models):
    fields = {"height": 64, "width": 96, "num_inference_steps": 1, "seed": 3}
    with Omni(models(family), device="cpu", parallel_config=compat.DiffusionParallelConfig(ulysses_degree=1)) as omni:
        (output,) = omni.generate({"prompt": "a fox", **fields})
        assert (omni.num_stages, output.stage_id) == (stages, stages - 1)
        assert levels(output.images[0], omni.engine.generate(Request(prompt="a fox", **fields)).images[0]) <= 1
        with pytest.raises(InputError, match="HunyuanImage's template"):
            omni.generate(chat("", "", "", "a fox"))


OWN_FIELD = """
from diptych.models.z_image import ZImageFamily
from diptych.request import FamilyFields

class Fields(FamilyFields):
    resolution: int | None = None  # vLLM-Omni has this name too, and for our families it has no effect

class Other(ZImageFamily):
    name, model_type, presets, own_fields = "Other", "other", (), Fields

FAMILY = Other()
"""


def test_a_familys_own_field_works_as_a_default_and_in_scripts(tmp_path):
    (tmp_path / "other.py").write_text(OWN_FIELD)
    (info := tmp_path / "other-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[diptych.families]\nother = other:FAMILY\n")
    code = """if True:
        import sys
        sys.path.append(sys.argv[1])
        from diptych import Request
        from diptych.compat import OmniDiffusionSamplingParams as Params
        from diptych.compat.request_parser import ParamsByStage, read_request
        from diptych.config import ModelTraits, resolve, with_defaults
        from other import FAMILY

        deployment = resolve({"default_sampling_params": {"0": {"resolution": 1}}}, ModelTraits(FAMILY))
        print(with_defaults(Request(prompt="a"), deployment, FAMILY).resolution, *deployment.warnings)
        for prompt, params in [
            ({"prompt": "a", "resolution": 2}, None),
            ("a", Params(resolution=3)),
            ("a", Params(extra_args={"resolution": 4})),
        ]:
            print(read_request(prompt, ParamsByStage.of(params), {}, None, print).resolution)
    """
    run = python("-c", code, tmp_path)
    assert run.stdout.split() == ["1", "2", "3", "4"], run.stderr
