"""Speculative decoding gives the tokens of plain decoding in fewer passes, and sizes its window by itself."""

import contextlib
import functools
from statistics import mode
from unittest import mock

import pytest
import torch

import loras
from diptych import Engine, InputError, Request, Result, TextDelta
from diptych.cli.runs.record import merge_with_record
from diptych.config.options import Options
from diptych.engine.api import core_of
from diptych.engine.step_loop import StepLoop, Submission
from diptych.kernels import Kernels
from diptych.kernels.sampling import sample
from diptych.kv.pool import PagePool
from diptych.request import ScriptedRequest
from diptych.runtime.speculation import MAX_ROWS, Acceptance, WindowPolicy
from support import FINAL_LATENTS, SQUARE, Case, difference, pages_in_use, quick, skip_vae_decoding

HOT = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.5, "seed": 3}
ONE_STEP = {"num_inference_steps": 1, "guidance_scale": 1, "return_latents": True}
REQUESTS = {
    "glm_image": HOT | ONE_STEP | {"prompt": "a fox", "height": 128, "width": 192, "images": [SQUARE]},
    "krea2": HOT | ONE_STEP | {"prompt": "a", "height": 32, "width": 32, "rewrite_prompt": True, "max_new_tokens": 24},
    "tiny-instruct": HOT | {"prompt": "a fox", "output": "text", "max_new_tokens": 24},
}  # fmt: skip


@pytest.fixture(scope="module")
def opened(models):
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(Engine(models(name), device="cpu")))


class Loop:
    """A step loop with a window of its own, on an engine's weights and a KV pool that is full of NaN."""

    def __init__(self, engine, window):
        self.core = core_of(engine)
        pool = PagePool(self.core.model.ar_model.page_shape, 3000, torch.device("cpu"))
        pool.storage.fill_(torch.nan)
        self.loop = StepLoop(self.core.model, pool, Options(num_speculative_tokens=window), False)

    def submit(self, request):
        events = []
        self.loop.submit(submission := Submission(self.core.prepare(request)[0], events.append))
        return submission, events

    def run(self, *requests):
        """Return each request's events. They start a few ticks apart, and leave no page behind."""
        all_events = []
        with self.loop.torch_context():
            for request in requests:
                all_events.append(self.submit(request)[1])
                for _ in range(3):
                    self.loop.tick()
            while self.loop.tick():
                pass
        assert all(isinstance(events[-1], Result) for events in all_events), all_events
        assert pages_in_use(self.loop) == 0
        return all_events

    def result(self, request):
        return self.run(request)[0][-1]


@pytest.mark.parametrize("name", REQUESTS)
def test_any_window_and_batch_gives_the_tokens_of_plain_decoding(name, opened, monkeypatch):
    engine, fields = opened(name), REQUESTS[name]
    skip_vae_decoding(engine, monkeypatch)
    requests = [Request(**fields), Request(**fields | {"seed": 4, "temperature": 9, "top_k": 0, "min_p": 0})]
    plain = [Loop(engine, 0).result(request) for request in requests]
    assert [result.timings["tokens_per_pass"] for result in plain] == [1, 1]
    for window in (2, 40):
        all_events = Loop(engine, window).run(*requests)
        for (*events, result), expected in zip(all_events, plain, strict=True):
            assert result.token_ids == expected.token_ids
            assert "".join(event.text for event in events if isinstance(event, TextDelta)) == expected.text
            assert result.timings["tokens_per_pass"] == len(result.token_ids) / result.timings["decode_passes"]
        assert result.timings["tokens_per_pass"] > 1.2


@pytest.mark.parametrize("name", ["t2i_think_auto", "t2t_chat"])
def test_stop_tokens_forced_tags_and_the_kv_for_denoising_are_those_of_the_publisher(name, engine):
    case = Case(name)
    case.spec.pop("output", None)  # its pixels, which this engine does not decode
    case.check(Loop(engine, 6).result(case.request()))


def test_a_stop_string_inside_a_run_of_accepted_guesses_ends_the_answer_there(engine):
    fields = {"prompt": "a", "output": "text", "script": "a red fox. a blue owl and a cat", "stop": ["blue"]}
    plain, result = (Loop(engine, window).result(ScriptedRequest(**fields)) for window in (0, 30))
    assert (result.text, result.token_ids) == ("a red fox. a ", plain.token_ids)
    assert result.timings["decode_passes"] == 2


def test_a_cancelled_request_leaves_nothing_to_the_next_in_its_slot(opened, monkeypatch):
    skip_vae_decoding(opened("glm_image"), monkeypatch)
    loop, request = Loop(opened("glm_image"), 5), Request(**REQUESTS["glm_image"])
    expected = loop.result(request)
    submission, _ = loop.submit(request.model_copy(update={"seed": 9, "prompt": "an owl in a tree"}))
    with loop.loop.torch_context():
        while not loop.loop._decoder._slots:
            loop.loop.tick()
        loop.loop.tick()
    loop.loop.end(submission)
    result = loop.result(request)
    assert result.token_ids == expected.token_ids
    assert result.timings["decode_passes"] == expected.timings["decode_passes"]


def test_requests_with_and_without_a_lora_speculate_side_by_side(opened, models, tmp_path):
    pairs = loras.for_every_layer(models("tiny-instruct"))
    fields = REQUESTS["tiny-instruct"]
    requests = [Request(**fields, lora=loras.save(pairs, tmp_path), lora_scale=8), Request(**fields)]
    plain = [result.token_ids for result in opened("tiny-instruct").generate(requests)]
    assert [events[-1].token_ids for events in Loop(opened("tiny-instruct"), 4).run(*requests)] == plain
    assert plain[0] != plain[1]


@pytest.mark.parametrize(("rate", "most_rows"), [(1, 1.25), (2.5, 2)])
def test_by_default_it_speculates_only_while_guesses_are_accepted(rate, most_rows, opened, monkeypatch):
    engine, rows = opened("glm_image"), []
    skip_vae_decoding(engine, monkeypatch)
    ar_model = core_of(engine).model.ar_model
    with ar_model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(len(logits))):
        result = engine.generate(ScriptedRequest(prompt="a", height=32, width=32, tokens_per_pass=rate, **ONE_STEP))
    assert 0.95 * rate < result.timings["tokens_per_pass"] <= rate  # a CPU's first passes have only one guess
    assert len(result.token_ids) < sum(rows) < most_rows * len(result.token_ids)


def test_a_mixture_of_experts_speculates_only_if_it_is_asked_to(opened):
    ar_model = core_of(opened("tiny-instruct")).model.ar_model
    assert [WindowPolicy.of(ar_model, asked).next_window([Acceptance()]) for asked in (None, 5)] == [0, 5]


def windows(policy, accepted, sequences=1):
    """Return the window of each of 600 passes, in which `accepted(number, window)` guesses are right."""
    batch, chosen = [Acceptance() for _ in range(sequences)], []
    for number in range(600):
        chosen.append(window := policy.next_window(batch))
        for sequence in batch if window else ():
            sequence.observe(min(accepted(number, window), window), window)
    return chosen


def test_the_window_follows_the_acceptance_and_the_batch():
    def growing(number, window):
        return window // 3 + 1

    adaptive = WindowPolicy(None)
    assert [mode(windows(adaptive, growing, sequences)) for sequences in (1, 4, 65)] == [15, 3, 0]
    assert mode(windows(adaptive, lambda number, window: 1 + number % 2)) < 15  # since that would accept no more
    assert windows(adaptive, lambda number, window: 0).count(0) == 564  # all but three trials
    assert mode(windows(adaptive, lambda number, window: int(number % 7 == 0))) == 0  # 1.14 tokens a pass do not pay
    late = windows(adaptive, lambda number, window: growing(number, window) if number > 200 else 0)
    assert (late[200], mode(late[300:])) == (0, 15)
    assert [max(windows(WindowPolicy(20), growing, count)) for count in (1, 8, 65)] == [20, MAX_ROWS // 8 - 1, 0]


@pytest.mark.parametrize("name", REQUESTS)
def test_a_record_gives_its_image_whatever_its_seed_now_samples(name, opened, models, tmp_path, monkeypatch):
    """Earlier releases drew in another way. A record holds what its AR phase decoded, so it does not depend on that."""
    fields = REQUESTS[name]
    skip_vae_decoding(opened(name), monkeypatch)
    if name == "tiny-instruct":
        fields = dict(quick(**HOT, bot_task="think", max_new_tokens=6, num_inference_steps=1, guidance_scale=1))

    def earlier_sample(logits, params, seeds, *masks):
        return sample(logits, params, seeds + 1, *masks)

    with mock.patch.object(Kernels, "sample", staticmethod(earlier_sample)):
        earlier = opened(name).generate(Request(**fields))
    (path,) = earlier.save(tmp_path / "earlier.png")
    repeated, _, _ = merge_with_record(path, {}, {}, str(models(name)))
    again = opened(name).generate(Request(**repeated, return_latents=True))
    assert "decode_passes" not in again.timings
    assert difference(again.latents, earlier.latents) <= FINAL_LATENTS


def test_a_window_out_of_range_is_refused():
    with pytest.raises(InputError, match="num_speculative_tokens"):
        Engine(num_speculative_tokens=MAX_ROWS)
