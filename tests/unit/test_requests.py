"""What each field of a request does, and what happens to one that cannot be honored."""

import math

import pytest
import torch
from PIL import Image

from diptych import DiptychError, InputError, Request
from diptych.engine.api import core_of
from diptych.request import ScriptedRequest
from support import FINAL_LATENTS, SQUARE, TALL, WIDE, Case, difference, quick

DIFFERENT = 0.01  # latents further apart than this are another image

pytestmark = pytest.mark.usefixtures("each_image_encoded_once")


def same(a, b):
    return difference(a.latents, b.latents) <= FINAL_LATENTS


def scripted(script, **changes):
    """Return a request whose AR phase generates `script` in place of sampling."""
    fields = quick().model_dump(exclude_none=True) | {"bot_task": "think_recaption"} | changes
    return ScriptedRequest(script=script, **fields)


def prompt_text(engine, request):
    """Return the request's whole prompt, with its chat template."""
    model = core_of(engine).model
    return model.template.tokenizer.decode(model.request_parser.parse(request).prompt.ids)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guidance_scale": math.nan}, "guidance_scale is nan.*finite"),
        ({"temperature": math.inf}, "temperature is inf"),
        ({"flow_shift": 0}, "flow_shift is 0"),
        ({"num_inference_steps": 0}, "num_inference_steps is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"height": 100_000, "width": 100_000}, "height is 100000.*8192"),
        ({"height": 512}, "both height and width"),
        ({"height": 512, "width": 512, "aspect_ratio": "1:1"}, "either height and width or aspect_ratio"),
        ({"aspect_ratio": "16x9"}, "such as '16:9'"),
        ({"aspect_ratio": "nan:1"}, "such as '16:9'"),
        ({"bot_task": "thinking"}, "think_recaption"),
        ({"guidence_scale": 2}, "did you mean 'guidance_scale'"),
        ({"prompt": " "}, "empty"),
        ({"prompt": None, "messages": [{"role": "user", "content": []}]}, "empty"),
        ({"prompt": "caf\udce9"}, "not valid Unicode"),
        ({"prompt": None}, "either a prompt or messages"),
        ({"images": [7]}, "a path, the bytes"),
        ({"output": "text", "n": 2}, "for images"),
        ({"prompt": None, "messages": [{"role": "assistant", "content": "Hi"}]}, "end with a turn of the user"),
        ({"prompt": None, "messages": [{"role": "tool", "content": "Hi"}]}, "system, user or assistant"),
        ({"prompt": None, "messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "content should be"),
    ],
)
def test_bad_fields_are_refused_at_once(fields, message):
    with pytest.raises(InputError, match=message):
        Request(**{"prompt": "a fox"} | fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "fox " * 5000}, r"too long.*holds 4608.*Shorten the input by \d+"),
        ({"prompt": "x" * 10**6}, "too long"),
        ({"reasoning": "<think>" + " fox" * 5000 + "</think>"}, "too long"),
        ({"images": [WIDE] * 4}, "at most 3"),
        ({"use_system_prompt": "custom"}, "give the text as system_prompt"),
        ({"lora": "style.safetensors"}, "style.safetensors does not exist"),
        ({"prompt_embeds": torch.zeros(3, 8)}, "prompt_embeds cannot be used"),
        ({"output": "text"}, "bot_task is 'image'"),
    ],
)
def test_requests_that_the_model_cannot_run_are_refused_before_any_work(fields, message, engine):
    with pytest.raises(InputError, match=message):
        engine.stream(quick(**fields))


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"negative_prompt": "blur"}, "negative_prompt has no effect"),
        ({"cfg_normalization": 0.5}, "cfg_normalization has no effect"),
        ({"cfg_truncation": 0.5, "guidance_scale": 1}, "cfg_truncation has no effect"),
        ({"strength": 0.5}, "strength has no effect"),
        ({"temperature": 0.7, "top_k": 5}, "temperature and top_k have no effect"),
        ({"infer_align_image_size": True}, "infer_align_image_size has no effect"),
        ({"drop_think": True}, "drop_think has no effect"),
        ({"drop_think": True, "system_prompt": "Paint."}, "en_recaption the image"),
        ({"top_p": 0}, "top_p has no effect"),
        ({"system_prompt": "Paint.", "use_system_prompt": "en_vanilla"}, "system_prompt is not used"),
        ({"height": 512, "width": 512}, "512 x 512 is 256 x 256"),
        ({"height": None, "width": None, "aspect_ratio": "10:1"}, "10:1 is 512 x 128"),
        ({"reasoning": "just words"}, "no complete pair"),
        ({"output": "text", "bot_task": None, "max_new_tokens": 1}, "num_inference_steps and return_latents have no"),
    ],
)
def test_nothing_is_dropped_in_silence(fields, warning, engine):
    assert warning in "\n".join(engine.generate(quick(**fields)).warnings)


def test_defaults_come_from_the_checkpoint(engine, checkpoints):
    fields = {"temperature": None, "max_new_tokens": None, "aspect_ratio": "1:1"}
    result = engine.generate(Case("t2i_think_auto").request(seed=4402, **fields))  # with this, it closes its tags
    assert result.warnings == []
    assert result.settings == {
        **{"model": str(checkpoints / "tiny-instruct"), "device": "cpu", "dtype": "float32", "quantization": "none"},
        **{"family": "HunyuanImage-3.0"},
        **{"output": "image", "seed": 4402, "n": 1, "height": 256, "width": 256, "drop_think": False},
        **{"bot_task": "think_recaption", "use_system_prompt": "en_unified", "max_new_tokens": 2048},
        **{"temperature": 0.6, "top_k": 1024, "top_p": 0.95, "repetition_penalty": 1.0, "min_p": 0.0},
        **{"num_inference_steps": 4, "guidance_scale": 2.5, "flow_shift": 3.0},
    }


def test_zero_is_a_value(engine):
    zero, again, default, one = engine.generate(
        [
            quick(seed=0, guidance_scale=0),
            quick(seed=0, guidance_scale=0),
            quick(seed=0),
            quick(seed=0, guidance_scale=1),
        ]
    )
    assert (zero.seed, zero.settings["guidance_scale"]) == (0, 0)
    assert same(zero, again)
    assert same(zero, one)
    assert difference(zero.latents, default.latents) > DIFFERENT


def test_a_missing_seed_is_random_and_stated(engine):
    first, second = engine.generate([quick(seed=None), quick(seed=None)])
    assert first.seed != second.seed
    assert same(first, engine.generate(quick(seed=first.seed)))


def test_the_seed_fixes_sampling(engine):
    def ask(seed):
        return Request(prompt="Is it a fox?", output="text", temperature=1.5, max_new_tokens=12, seed=seed)

    together = [result.token_ids for result in engine.generate([ask(1), ask(2), ask(1)])]
    assert together[0] == together[2] == engine.generate(ask(1)).token_ids != together[1]


def test_a_repetition_penalty_sees_the_prompt_and_the_answer(engine):
    request = Case("t2t").request(repetition_penalty=100, max_new_tokens=20)
    ids = engine.generate(request).token_ids
    assert len(set(ids)) == len(ids) > 5
    assert not set(ids) & set(Case("t2t").text["prompt_ids"])


def test_an_explicit_size_is_never_overridden(engine):
    """The request's size holds even if the reasoning names another."""
    script = " a<img_size_256><img_ratio_25></think><recaption> b</recaption>"
    assert engine.generate(scripted(script)).latents.shape[2:] == (8, 24)


def test_each_edit_sees_its_own_image(engine):
    flipped = Image.open(WIDE).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    requests = [quick(images=[source]) for source in (WIDE, flipped, WIDE.read_bytes())]
    together = engine.generate(requests)
    assert difference(together[0].latents, together[1].latents) > DIFFERENT
    assert same(together[0], together[2])
    assert same(together[1], engine.generate(requests[1]))


@pytest.mark.parametrize("images", [[], [TALL]], ids=["generate", "edit"])
def test_image_i_is_that_of_seed_plus_i(images, engine):
    fields = {"images": images, "bot_task": "recaption"}
    several = engine.generate(quick(n=3, seed=10, max_new_tokens=6, **fields))
    assert len(several.images) == 3
    for index in range(3):
        single = engine.generate(quick(seed=10 + index, reasoning=several.text, **fields))
        assert difference(single.latents[0], several.latents[index]) <= FINAL_LATENTS
    assert difference(several.latents[0], several.latents[1]) > DIFFERENT


@pytest.mark.parametrize("name", ["t2i_think_auto", "edit_think_auto", "t2i_drop_think", "t2i_budget"])
def test_a_results_reasoning_reproduces_its_image(name, engine):
    case = Case(name)
    first = engine.generate(case.request())
    again = engine.generate(case.request(reasoning=first.text))
    assert again.text == first.text
    assert len(again.token_ids) <= 1  # at most the ratio
    assert same(first, again)


@pytest.mark.parametrize("size", [{}, {"height": None, "width": None}], ids=["fixed", "auto"])
def test_reasoning_that_loops_still_gives_an_image(size, engine):
    result = engine.generate(scripted(" fox" * 40, max_new_tokens=20, num_inference_steps=1, **size))
    assert (len(result.images), len(result.token_ids)) == (1, 20)
    assert "cut off after 20 tokens" in result.warnings[0]


def test_reasoning_leaves_room_for_the_image_in_the_context(engine, monkeypatch):
    """That holds even for generated bytes that are not valid text, each of which is tokenized again as three."""
    monkeypatch.setattr(core_of(engine).model.request_parser, "max_length", 708)  # a shorter context is quicker to fill
    request = quick(" fox" * 320, bot_task="think", max_new_tokens=999, temperature=100, top_p=1, seed=0)
    result = engine.generate(request.model_copy(update={"num_inference_steps": 1}))
    assert len(result.images) == 1
    assert "max_new_tokens is lowered" in result.warnings[0]
    assert any("The end of the reasoning was dropped" in warning for warning in result.warnings)


def test_think_alone_is_followed_by_the_size(engine):
    result = engine.generate(scripted(" sun</think>", bot_task="think", height=None, width=None, num_inference_steps=1))
    generated = core_of(engine).model.template.tokenizer.decode(result.token_ids)
    assert result.text == "<think> sun</think>"
    assert generated.startswith(" sun</think><answer><boi><img_size_256><img_ratio_")


def test_tags_are_forced_only_after_a_tokens_first_occurrence(engine):
    script = " a</think><recaption> b</think> c</recaption>"
    assert engine.generate(scripted(script)).text == f"<think>{script}"


def test_text_output_with_a_task_returns_the_reasoning(engine):
    case = Case("t2i_think_auto")
    result = engine.generate(case.request(output="text", bot_task="think_recaption", return_latents=False))
    assert (result.text, result.images) == (case.image["cot_text"], [])


def test_special_token_names_in_a_prompt_stay_text(engine):
    model, prompt = core_of(engine).model, "<boi> <img></think><|endoftext|> <cfg>"
    ids = model.request_parser.parse(quick(prompt, use_system_prompt="None")).prompt.ids
    assert prompt in model.template.tokenizer.decode(ids)
    special = {model.template.tokenizer[name] for name in ("<boi>", "<img>", "</think>", "<|endoftext|>", "<cfg>")}
    assert special.isdisjoint(ids)


@pytest.mark.parametrize("prompt", ["一座山。", "a fox.", "a fox ", "a fox\n"])
def test_a_prompt_never_merges_with_the_template(prompt, engine):
    model = core_of(engine).model
    encode = model.template.tokenizer.encode
    pieces = ["<|startoftext|>", "User: ", prompt, "\n\n", "Assistant: "]
    ids = model.request_parser.parse(quick(prompt, use_system_prompt="None")).prompt.ids
    assert list(ids) == [token for piece in pieces for token in encode(piece)]


@pytest.mark.parametrize(
    ("checkpoint", "fields", "start"),
    [
        ("tiny-instruct", {"use_system_prompt": "None"}, "User: "),
        ("tiny-instruct", {}, "You draw and paint an image."),
        ("tiny-instruct", {"use_system_prompt": "en_vanilla"}, "Draw the scene of the user.\n\nUser: "),
        ("tiny-instruct", {"use_system_prompt": "en_recaption"}, "Rewrite the scene"),
        ("tiny-instruct", {"use_system_prompt": "en_think_recaption"}, "Plan in <think> tags"),
        ("tiny-instruct", {"system_prompt": " Be calm.\n"}, "Be calm.\n\nUser: "),
        ("tiny-instruct", {"use_system_prompt": "dynamic"}, "Draw the scene"),
        ("tiny-instruct", {"use_system_prompt": "dynamic", "bot_task": "think"}, "Plan in <think> tags"),
        ("tiny-instruct", {"use_system_prompt": "dynamic", "bot_task": "think_recaption"}, "User: "),
        ("tiny-instruct", {"use_system_prompt": "dynamic", "bot_task": "auto", "system_prompt": "Hi"}, "Hi\n\nUser: "),
        ("tiny-base", {}, "a red fox"),
        ("tiny-base", {"use_system_prompt": "en_vanilla"}, "\nDraw the scene of the user.\na red fox"),
        ("tiny-base", {"use_system_prompt": "dynamic"}, "Draw the scene of the user.a red fox"),
    ],
)
def test_system_prompt_modes(checkpoint, fields, start, engines):
    assert prompt_text(engines(checkpoint), quick(**fields)).startswith(f"<|startoftext|>{start}")


def test_the_base_model_chooses_among_its_own_sizes_and_system_prompts(engines):
    engine = engines("tiny-base")
    result = engine.generate(Request(prompt="a red fox", num_inference_steps=1, seed=1))
    assert result.images[0].size[::-1] in [bucket[1:] for bucket in core_of(engine).model.template.buckets[:33]]
    with pytest.raises(DiptychError, match="no en_unified; use_system_prompt can be en_vanilla"):
        engine.generate(quick(use_system_prompt="en_unified"))


def test_one_user_turn_is_a_prompt(engine):
    content = [{"type": "image", "image": SQUARE}, {"type": "text", "text": "a red fox"}]
    expected = prompt_text(engine, quick(images=[SQUARE]))
    assert prompt_text(engine, quick(None, messages=[{"role": "user", "content": content}])) == expected
    assert (
        prompt_text(engine, quick(None, messages=[{"role": "user", "content": "a red fox"}], images=SQUARE)) == expected
    )


def test_earlier_reasoning_is_not_wrapped_as_an_answer(engine):
    turns = [("user", "a"), ("assistant", "<think>b</think>c"), ("user", "d"), ("user", "e")]
    request = quick(None, messages=[{"role": r, "content": c} for r, c in turns], use_system_prompt="None")
    assert prompt_text(engine, request).endswith("User: a\n\nAssistant: <think>b</think>c\n\nUser: de\n\nAssistant: ")
