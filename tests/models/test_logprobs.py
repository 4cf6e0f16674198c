"""Log-probabilities, against those that transformers and plain PyTorch recompute from the returned tokens."""

import numpy as np
import pytest
import torch
import transformers

from diptych import Engine, InputError, Request, TextDelta, TokenLogprob
from diptych.compat import SamplingParams
from diptych.compat.request_parser import ParamsByStage, read_request
from diptych.engine.api import core_of
from diptych.layers.batch import Row, SpanBatch
from diptych.layers.lora import NO_LORA
from diptych.models.common.tokenizer import Tokenizer
from diptych.request import ScriptedRequest
from support import difference, quick, skip_vae_decoding

TOLERANCE = 1e-4
SAMPLED = {"temperature": 3, "top_k": 9, "top_p": 0.9, "repetition_penalty": 2, "seed": 1, "top_logprobs": 3}
ONE_STEP = {"num_inference_steps": 1, "guidance_scale": 1, "height": 64, "width": 96}


def check(result, logits):
    """Compare with the logits of a whole sequence, whose last rows predict the result's tokens."""
    expected = logits[-len(result.token_ids) :].log_softmax(1)
    own = expected.gather(1, torch.tensor(result.token_ids)[:, None])[:, 0]
    assert difference(torch.tensor(result.token_logprobs), own) < TOLERANCE
    values, ids = expected.topk(3)
    assert [list(top) for top in result.top_logprobs] == ids.tolist()
    assert difference(torch.tensor([list(top.values()) for top in result.top_logprobs]), values) < TOLERANCE


@torch.no_grad()
def hunyuan_logits(engine, request, result, *tags):
    model = core_of(engine).model
    prompt = model.request_parser.parse(request).prompt + model.template.tags(*tags)
    ids, backbone = torch.tensor([*prompt.ids, *result.token_ids[:-1]]), model.ar_model
    batch = SpanBatch.pack([Row(np.arange(len(ids))[:, None])], ids.device)
    return backbone.logits(backbone(backbone.embed(ids), batch, NO_LORA), NO_LORA)


def test_an_answer_in_a_batch_with_requests_that_ask_for_less(engine):
    request = Request(prompt="a fox", output="text", max_new_tokens=6, **SAMPLED)
    others = [request.model_copy(update={"top_logprobs": 0, "logprobs": asks}) for asks in (False, True)]
    without, own_only, result = engine.generate([*others, request])
    check(result, hunyuan_logits(engine, request, result))
    assert without.token_ids == own_only.token_ids == result.token_ids
    assert (without.token_logprobs, without.token_forced, own_only.top_logprobs) == (None, None, None)
    assert own_only.token_logprobs == pytest.approx(result.token_logprobs, abs=TOLERANCE)
    assert result.token_forced == [False] * 6


def test_a_stream_has_each_token_before_its_text_and_marks_those_that_are_forced(engine):
    fields = dict(quick(bot_task="think_recaption", max_new_tokens=7, num_inference_steps=1, **SAMPLED))
    request = ScriptedRequest(**fields, script="a</think>")
    *events, result = engine.stream(request)
    check(result, hunyuan_logits(engine, request, result, "<think>"))
    assert result.token_forced == [True] * 3 + [False] * 4  # the script, and then <recaption>
    tokens = [event for event in events if isinstance(event, TokenLogprob)]
    assert [(token.token_id, token.logprob) for token in tokens] == list(
        zip(result.token_ids, result.token_logprobs, strict=True)
    )
    assert [type(event) for event in events[:2]] == [TokenLogprob, TextDelta]


@pytest.mark.parametrize(("bot_task", "tokens"), [("think", 3), ("image", 1)])
def test_the_token_of_the_size_has_one_only_if_it_is_returned(bot_task, tokens, engine):
    fields = {"height": None, "width": None, "max_new_tokens": 3, "num_inference_steps": 1, "guidance_scale": 1}
    result = engine.generate(quick(bot_task=bot_task, logprobs=True, **fields))
    assert len(result.token_logprobs) == len(result.token_ids) == tokens


def test_glm_images_codes_with_speculation_against_transformers(pipelines, monkeypatch):
    folder, pipeline = pipelines("glm_image")
    rows = []
    head = pipeline.vision_language_encoder.lm_head
    with head.register_forward_hook(lambda module, inputs, logits: rows.append(logits[0, -1])):
        pipeline.generate_prior_tokens("a fox", 64, 96)
    with Engine(folder, device="cpu", num_speculative_tokens=5) as engine:
        skip_vae_decoding(engine, monkeypatch)
        result = engine.generate(Request(prompt="a fox", top_logprobs=3, **ONE_STEP))
        given = engine.generate(Request(prompt="a fox", logprobs=True, prior_token_ids=result.token_ids, **ONE_STEP))
    check(result, torch.stack(rows[: len(result.token_ids)]))
    assert result.timings["tokens_per_pass"] > 1
    assert (given.token_logprobs, given.warnings) == (None, ["logprobs has no effect: this request decodes no tokens."])


def test_krea_2s_rewritten_prompt_with_speculation_against_transformers(pipelines, monkeypatch):
    folder, pipeline = pipelines("krea2")
    request = Request(prompt="a", system_prompt="Go.", rewrite_prompt=True, max_new_tokens=12, **SAMPLED, **ONE_STEP)
    with Engine(folder, device="cpu", num_speculative_tokens=5) as engine:
        skip_vae_decoding(engine, monkeypatch)
        result, prompt = engine.generate(request), core_of(engine).model.program(request).rewriting.ids
    model = transformers.Qwen3VLForConditionalGeneration(pipeline.text_encoder.config).eval()
    model.model.load_state_dict(pipeline.text_encoder.state_dict())
    with torch.no_grad():
        check(result, model(torch.tensor([prompt + result.token_ids[:-1]])).logits[0])


def test_the_bytes_of_tokens_join_to_the_text_even_inside_a_character():
    tokenizer, text = Tokenizer.byte_level(["<end>"]), "é 狐\xad🦊<end>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


def test_vllms_count_of_logprobs_is_understood_and_too_many_are_refused(engine):
    request = read_request("a", ParamsByStage(SamplingParams(logprobs=2), None), {}, core_of(engine).model, pytest.fail)
    assert (request.logprobs, request.top_logprobs) == (True, 2)
    with pytest.raises(InputError, match="top_logprobs"):
        Request(prompt="a", top_logprobs=21)
