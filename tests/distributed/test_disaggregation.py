"""The AR and denoising stages in different processes give the same image, whatever happens to the handoff."""

import os
import queue
import signal
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

import tiny_krea
import tiny_pipelines
from diptych import DiptychError, Engine, InputError, Progress, Request, Result
from diptych.config.options import Options
from diptych.engine.api import core_of
from diptych.engine.executor.messages import EventData, decode, encode
from diptych.engine.executor.serialization import pack_event, prepare_for_workers, unpack_event, unpack_parsed
from diptych.engine.startup import start
from diptych.engine.step_loop import Submission
from diptych.models.registry import open_family
from diptych.parallel.connectors.on_host import SharedMemory
from diptych.parallel.world import World
from diptych.runtime import kv_transfer
from diptych.runtime.kv_transfer import HandoffMetadata
from diptych.runtime.model import build_on_meta
from support import FINAL_LATENTS, Case, alive, difference, levels, pages_in_use, pids, quick, until
from weight_files import load_folder

ENDLESS = quick(num_inference_steps=1000)


def exports(pid):
    links = Path(f"/proc/{pid}/fd").iterdir()
    return [link for link in links if "memfd:diptych" in os.path.realpath(link)]


@pytest.fixture(scope="module")
def disaggregated(checkpoints):
    """An engine with two AR ranks and one denoising rank, so the KV cache is resharded. Its last test ends it."""
    stages = {"ar": {"devices": "0,1", "tensor_parallel_size": 2}, "denoise": {"devices": 2}}
    with Engine(checkpoints / "tiny-instruct", device="cpu", stage_overrides=stages, max_num_seqs=2) as engine:
        yield engine


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its CPU generator draws other noise than the cases have")
def test_the_publishers_cases(disaggregated):
    cases = [Case(name) for name in ("edit_think_auto", "t2i_think_retokenised", "t2i_drop_think", "t2t")]
    results = disaggregated.generate([case.request() for case in cases])
    for case, result in zip(cases, results, strict=True):
        case.check(result)
        assert not any("handoff" in warning for warning in result.warnings)
    assert results[0].timings["phase_reused_tokens"] > 256  # the input image, and more
    assert (results[0].settings["connector"], results[0].settings["ar_tensor_parallel_size"]) == ("shared_memory", 2)


def empty_the_prefix_cache(engine):
    """A prefill that starts after a cached prefix rounds differently, and sleeping and updating both drop the cache."""
    engine.sleep(1)
    engine.wake_up()


def test_a_request_finishes_both_stages_before_they_sleep(disaggregated):
    empty_the_prefix_cache(disaggregated)
    running = disaggregated.stream(request := quick(num_inference_steps=1, guidance_scale=1))
    disaggregated.sleep(2)
    *_, before = running
    with pytest.raises(DiptychError, match="asleep"):
        disaggregated.generate(request)
    disaggregated.wake_up()
    assert torch.equal(disaggregated.generate(request).latents, before.latents)


def test_an_update_reaches_every_rank_of_both_stages_or_none(disaggregated, checkpoints):
    request = quick(bot_task="think", max_new_tokens=2, num_inference_steps=1, guidance_scale=1, logprobs=True)
    name = "model.layers.0.self_attn.o_proj.weight"
    weight = load_folder(checkpoints / "tiny-instruct")[name]
    empty_the_prefix_cache(disaggregated)
    running = disaggregated.stream(request)
    disaggregated.update_weights({name: -weight})
    *_, before = running
    changed = disaggregated.generate(request)
    assert (before.weight_version, changed.weight_version) == (0, 1)
    assert changed.token_logprobs != before.token_logprobs
    weight[0, -1] = torch.nan  # which the first AR rank does not hold
    with pytest.raises(InputError, match="NaN"):
        disaggregated.update_weights({name: weight})
    assert torch.equal(disaggregated.generate(request).latents, changed.latents)
    assert disaggregated.update_weights(checkpoints / "tiny-instruct") == 2
    assert torch.equal(disaggregated.generate(request).latents, before.latents)


def test_logprobs_cross_from_the_ar_stage(disaggregated, engine):
    request = quick(bot_task="think", max_new_tokens=4, top_logprobs=2, num_inference_steps=1, guidance_scale=1)
    result, alone = disaggregated.generate(request), engine.generate(request)
    assert (result.token_ids, result.token_forced) == (alone.token_ids, alone.token_forced)
    assert result.token_logprobs == pytest.approx(alone.token_logprobs, abs=1e-4)
    assert result.top_logprobs == [pytest.approx(top, abs=1e-4) for top in alone.top_logprobs]


def test_one_request_decodes_while_another_denoises_and_cancelling_frees_both_sides(disaggregated):
    with disaggregated.stream(ENDLESS) as denoising:
        next(denoising)
        Case("t2t").check(disaggregated.generate(Case("t2t").request()))
        for pause in (0, 0.02, 0.1):
            with disaggregated.stream(ENDLESS.model_copy(update={"bot_task": "think", "max_new_tokens": 4})):
                time.sleep(pause)
        assert isinstance(next(denoising), Progress)

    def idle():
        loads = [status.stats for status in core_of(disaggregated).executor.statuses.values()]
        return not any(load.running or load.used_pages - load.cached_pages for load in loads)

    until(lambda: idle() and not any(map(exports, pids(disaggregated))))


def test_an_urgent_request_overtakes_those_that_wait_in_and_between_the_stages(disaggregated):
    executor, finished = core_of(disaggregated).executor, queue.SimpleQueue()

    def submit(name, request):
        def receive(event):
            if isinstance(event, Result):
                finished.put(name)

        executor.submit(submission := Submission(executor.prepare(request), receive))
        return submission

    def waiting_to_denoise():
        return executor.stages[1].statuses[0].stats.waiting

    blockers = [submit("endless", ENDLESS) for _ in range(2)]
    others = [submit(number, quick(num_inference_steps=1)) for number in range(6)]
    until(lambda: waiting_to_denoise() == 2)
    submit("urgent", quick(num_inference_steps=1, priority=-100))
    until(lambda: waiting_to_denoise() == 3)
    for submission in blockers:
        executor.cancel(submission)
    assert finished.get(timeout=60) == "urgent"
    for submission in others:
        executor.cancel(submission)


def test_a_stage_that_dies_stops_the_other(disaggregated):
    next(stream := disaggregated.stream(ENDLESS))
    os.kill(pids(disaggregated)[0], signal.SIGKILL)
    with pytest.raises(DiptychError, match=r"AR stage: Rank 0 .* SIGKILL"):
        list(stream)
    disaggregated.close()
    assert not any(map(alive, pids(disaggregated)))


def through_stages(model, request, **options):
    """Run both stages' loops in this thread. Return the result, and the two stages."""
    checked = Options(device="cpu", connector="shared_memory", **options)
    stages = [start(*open_family(model, checked), checked, World(), phase) for phase in ("ar", "denoise")]
    packed = prepare_for_workers(build_on_meta(open_family(model, checked)[1]), request)
    events, handoffs, submissions = queue.SimpleQueue(), [], []
    with torch.no_grad():
        for stage in stages:
            submissions.append(Submission(stage.bind(unpack_parsed(stage.model, packed), handoffs), events.put))
            stage.loop.submit(submissions[-1])
            while stage.loop.tick():
                pass
            *_, last = (events.get() for _ in range(events.qsize()))
            handoffs = [unpack_event(decode(encode(pack_event(last)), EventData))]
            assert isinstance(last, Result if stage is stages[1] else HandoffMetadata), last
    stages[0].loop.end(submissions[0])
    assert [pages_in_use(stage.loop) for stage in stages] == [0, 0]
    return last, stages


def lose(*_):
    raise OSError("the cable is cut")


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [("fetch", lose, "cable"), ("export", lose, "cable"), ("fetch", lambda *_: time.sleep(1), "transfer_timeout")],
    ids=["lost", "never sent", "late"],
)
@pytest.mark.usefixtures("linear_vae")
def test_what_does_not_arrive_is_computed_again(method, fault, cause, checkpoints, engines, monkeypatch):
    monkeypatch.setattr(SharedMemory, method, fault)
    request = quick(
        images=[Image.new("RGB", (64, 64), "red")], bot_task="think", max_new_tokens=3, num_inference_steps=1
    )
    result, _ = through_stages(checkpoints / "tiny-distil", request, transfer_timeout=0.2)
    expected = engines("tiny-distil").generate(request)
    assert difference(result.latents, expected.latents) <= FINAL_LATENTS
    assert result.warnings[:-1] == expected.warnings
    assert cause in result.warnings[-1]
    assert result.timings["phase_reused_tokens"] == 0


@pytest.mark.usefixtures("linear_vae")
def test_what_has_arrived_counts_even_if_the_loop_polls_late(checkpoints, monkeypatch):
    # The poll returns only once the transfer is over, as if another request's tick had delayed it.
    monkeypatch.setattr(kv_transfer, "wait", lambda futures, timeout: futures[0].exception())
    request = quick(bot_task="think", max_new_tokens=3, num_inference_steps=1)
    result, _ = through_stages(checkpoints / "tiny-distil", request, transfer_timeout=1e-9)
    assert result.timings["phase_reused_tokens"] > 0
    assert not any("handoff" in warning for warning in result.warnings)


def test_glm_images_stages_hold_only_their_own_networks(pipelines):
    (folder, pipeline), source = pipelines("glm_image"), tiny_pipelines.random_image(96, 64, 1)
    fields = {"prompt": "join 'them'", "height": 96, "width": 160, "num_inference_steps": 2}
    result, stages = through_stages(folder, Request(**fields, images=[source], seed=1))
    expected = pipeline(**fields, image=[source], generator=torch.Generator().manual_seed(1)).images[0]
    assert levels(result.images[0], expected) <= 1
    held = [{name for name, _ in stage.model.networks.named_children()} for stage in stages]
    assert held == [{"ar_model", "code_encoder"}, {"glyph_encoder", "dit", "vae"}]


def test_krea_2s_ar_stage_holds_only_the_text_encoder_and_hands_over_the_rewritten_prompt(tmp_path):
    tiny_krea.krea2(tmp_path)
    request = Request(prompt="a fox", height=32, width=48, seed=1, rewrite_prompt=True, max_new_tokens=8)
    result, stages = through_stages(tmp_path, request)
    with Engine(tmp_path, device="cpu") as engine:
        expected = engine.generate(request)
    assert (result.text, result.images, result.warnings) == (expected.text, expected.images, expected.warnings)
    held = [{name for name, _ in stage.model.networks.named_children()} for stage in stages]
    assert held == [{"text_encoder"}, {"text_encoder", "transformer", "vae"}]


def test_a_text_mode_generates_no_image(checkpoints):
    with Engine(checkpoints / "tiny-instruct", device="cpu", mode="text-to-text") as engine:
        Case("t2t").check(engine.generate(Case("t2t").request()))
        with pytest.raises(InputError, match="only the AR stage"):
            engine.generate(quick())
