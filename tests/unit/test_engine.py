"""Streams, concurrency, sharing, and what is left after cancelling or failing."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from diptych import (
    DiptychError,
    Engine,
    InputError,
    OutOfMemoryError,
    Progress,
    Request,
    Result,
    TextDelta,
    UnavailableError,
)
from diptych.config.options import Options
from diptych.engine.api import core_of
from diptych.engine.planning import placement
from diptych.engine.step_loop import StepLoop, Submission
from diptych.errors import explain
from diptych.kv.pool import PagePool
from support import (
    FINAL_LATENTS,
    TALL,
    Case,
    difference,
    pages_in_use,
    python,
    quick,
    relative_error,
    skip_vae_decoding,
)

ENDLESS = quick(num_inference_steps=1000)


def new_loop(engine, pages=4000, **options):
    """Return a new step loop on the engine's weights, for the test to tick."""
    model = core_of(engine).model
    return StepLoop(model, PagePool(model.ar_model.page_shape, pages, torch.device("cpu")), Options(**options), False)


def submit(loop, engine, request, events=None):
    events = [] if events is None else events
    submission = Submission(core_of(engine).prepare(request)[0], events.append)
    loop.submit(submission)
    return submission, events


def drain(loop):
    for _ in range(2000):
        if not loop.submissions:
            return
        loop.tick()
    pytest.fail("the loop does not come to an end")


def test_streaming_gives_the_same_result(engines):
    engine, case = engines("tiny-instruct"), Case("t2i_think_retokenised")
    *events, result = engine.stream(case.request())
    case.check(result)
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == result.text
    assert len(events) > 30
    assert events[-4:] == [Progress(step, 4) for step in range(1, 5)]


def test_async_gives_the_same_result(engine):
    case = Case("t2i_drop_think")

    async def main():
        events = [event async for event in engine.astream(case.request())]
        return events[-1], await engine.agenerate(case.request()), *await engine.agenerate([case.request()] * 2)

    for result in asyncio.run(main()):
        case.check(result)


def test_threads_may_share_an_engine(engine):
    cases = [Case(name) for name in ("t2t", "i2t", "t2i_budget", "t2t_chat")] * 2
    with ThreadPoolExecutor(8) as threads:
        for case, result in zip(cases, threads.map(engine.generate, [case.request() for case in cases]), strict=True):
            case.check(result)


@pytest.mark.parametrize("how", ["close", "drop", "aclose", "cancel the task", "a neighbor in the list fails"])
def test_each_way_of_leaving_cancels(how, engine, monkeypatch):
    async def aclose():
        async with aclosing(engine.astream(ENDLESS)) as events:
            await anext(events)

    async def cancel():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.agenerate([ENDLESS, ENDLESS]), 0.2)

    if how in ("close", "drop"):
        stream = engine.stream(ENDLESS)
        next(stream)
        if how == "close":
            stream.close()
            assert list(stream) == []
        del stream
    elif how == "a neighbor in the list fails":
        with monkeypatch.context() as patch:
            patch.setattr(core_of(engine).model.networks.vae, "decode", lambda latents: 1 / 0)
            with pytest.raises(DiptychError, match="while decoding the image: ZeroDivisionError"):
                engine.generate([ENDLESS, quick()])
    else:
        asyncio.run(aclose() if how == "aclose" else cancel())
    engine.generate(quick())  # it queues behind the cancellation
    assert core_of(engine).loaded.loop.submissions == []
    assert pages_in_use(core_of(engine).loaded.loop) == 0


def test_closing_fails_what_is_running_and_ends_the_thread(checkpoints):
    threads = threading.active_count()
    engine = Engine(checkpoints / "tiny-distil", device="cpu")
    stream, networks = engine.stream(ENDLESS), core_of(engine).model.networks
    engine.close()
    engine.close()
    assert all(parameter.is_meta for parameter in networks.parameters())  # whoever still refers to them
    with pytest.raises(DiptychError, match="closed"):
        list(stream)
    with pytest.raises(DiptychError, match="closed") as caught:
        engine.generate(quick())
    assert not isinstance(caught.value, UnavailableError)  # a caller that retries on that would never stop
    assert threading.active_count() == threads


def test_a_forgotten_engine_stops(checkpoints):
    others = set(threading.enumerate())
    engine = Engine(checkpoints / "tiny-distil", device="cpu")
    (thread,) = (each for each in set(threading.enumerate()) - others if each.name == "diptych-loop")
    stream = engine.stream(Request(prompt="Hi", output="text", max_new_tokens=3))
    del engine
    gc.collect()
    assert isinstance(list(stream)[-1], Result)
    del stream
    thread.join(30)
    assert not thread.is_alive()


def test_a_program_may_exit_with_a_request_running(checkpoints):
    code = (
        "from diptych import *; import sys; s = Engine(sys.argv[1], device='cpu').stream(Request(prompt='a')); next(s)"
    )
    run = python("-c", code, checkpoints / "tiny-distil")
    assert (run.returncode, run.stderr) == (0, "")


def test_the_callers_torch_modes_do_not_matter(checkpoints):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), Engine(checkpoints / "tiny-instruct", device="cpu") as engine:
            Case("i2t").check(engine.generate(Case("i2t").request()))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (torch.OutOfMemoryError("any text"), OutOfMemoryError),
        (MemoryError(), OutOfMemoryError),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), OutOfMemoryError),
        (KeyError("out of memory"), DiptychError),
    ],
)
def test_running_out_of_memory_is_recognized(error, kind):
    assert type(explain(error, "denoising")) is kind


def test_a_deployment_is_resolved_once(models, monkeypatch):
    calls = []
    resolve = placement.resolve
    monkeypatch.setattr(placement, "resolve", lambda *given, **more: calls.append(given) or resolve(*given, **more))
    for name in ("tiny-distil", "z_image"):
        Engine(models(name), device="cpu").close()
    assert len(calls) == 2


def test_a_saved_result_never_replaces_a_config_file(checkpoints, tmp_path):
    (base := tmp_path / "base.txt").write_text(text := "stages: [{stage_id: 0}, {stage_id: 1}]")
    (top := tmp_path / "top.yaml").write_text("base_config: base.txt")
    with Engine(checkpoints / "tiny-distil", device="cpu", deploy_config=top) as engine:
        answer = engine.generate(Request(prompt="Hi", output="text", max_new_tokens=1))
    with pytest.raises(InputError, match="would overwrite the input"):
        answer.save(base)
    assert base.read_text() == text


def test_only_prompts_and_requests_are_accepted(engine):
    with pytest.raises(InputError, match="one prompt or Request, not int"):
        engine.generate(7)
    assert engine.generate([]) == []


@pytest.mark.usefixtures("each_image_encoded_once")
def test_requests_share_the_system_prompt_and_an_image_only_with_its_noise(engine):
    loop = new_loop(engine)
    requests = [quick("a fox"), quick("the sea"), *(quick(images=[TALL], seed=seed) for seed in (1, 2, 1))]
    outputs = []
    for request in requests:
        outputs.append(submit(loop, engine, request)[1])
        drain(loop)
    first, second, _, other_noise, same_noise = (events[-1].timings for events in outputs)
    system = Case("t2i_direct").image["cfg_common_prefix"]
    assert first["cache_reused_tokens"] == 0
    assert second["cache_reused_tokens"] >= system
    assert system < other_noise["cache_reused_tokens"] < system + 4
    assert same_noise["cache_reused_tokens"] > same_noise["branch_reused_tokens"] > 250  # the image and the prompt


@pytest.mark.usefixtures("each_image_encoded_once")
def test_reused_keys_and_values_are_those_that_would_be_computed(engine, monkeypatch):
    prefixes = []
    for reuse in (True, False):
        loop = new_loop(engine, kv_reuse=reuse, enable_prefix_caching=False)
        submission, events = submit(loop, engine, Case("edit_think_auto").request())
        while not any(isinstance(event, Progress) for event in events):
            loop.tick()
        conditional, unconditional = loop._running[submission].job._leases
        prefixes.append(torch.cat([conditional.export_kv(), unconditional.export_kv()], 1))
        shared = Case("edit_think_auto").image["cfg_common_prefix"] * reuse
        assert loop.pool.capacity - loop.pool.free == 2 * len(conditional) - shared
    assert difference(*prefixes) < 2e-5


def test_decoding_is_batched_continuously(engine, monkeypatch):
    loop, sizes = new_loop(engine), []
    advance = loop._decoder._run_step
    monkeypatch.setattr(loop._decoder, "_run_step", lambda shape, lora: (sizes.append(shape[0]), advance(shape, lora)))
    long, short = Case("t2t"), Case("t2t_chat")
    _, first = submit(loop, engine, long.request())
    for _ in range(5):
        loop.tick()
    _, second = submit(loop, engine, short.request())
    drain(loop)
    long.check(first[-1])
    short.check(second[-1])
    assert (sizes[0], sizes.count(2), sizes[-1]) == (1, 12, 1)


def test_a_request_that_can_never_fit_is_refused(engine):
    loop = new_loop(engine, pages=200)
    (_, large), (_, small) = (submit(loop, engine, quick(bot_task="think", max_new_tokens=n)) for n in (500, 5))
    drain(loop)
    assert isinstance(large[-1], OutOfMemoryError)
    assert "max_new_tokens" in str(large[-1])
    assert isinstance(small[-1], Result)


MIXED = [
    quick(),
    quick(bot_task="think_recaption", max_new_tokens=5, n=2, num_inference_steps=1),
    quick(bot_task="recaption", max_new_tokens=30, temperature=100, top_p=1, num_inference_steps=1),  # it grows
    quick(images=[TALL], num_inference_steps=1),
    Case("t2t_chat").request(),
    Case("i2t").request(),
]


@pytest.fixture(scope="module")
def mixed(checkpoints):
    """An engine whose VAE costs nothing, and the results of MIXED on it."""
    with Engine(checkpoints / "tiny-instruct", device="cpu") as engine:
        vae = core_of(engine).model.networks.vae
        vae.encode = lambda pixels: [torch.nn.functional.avg_pool2d(pixels, 16).repeat(1, 3, 1, 1)[:, :8]] * 2
        vae.decode = lambda latents: torch.zeros(1, 3, 1, 1)
        yield engine, [engine.generate(request) for request in MIXED]


@settings(max_examples=40)
@given(
    schedule=st.lists(
        st.tuples(st.integers(0, len(MIXED) - 1), st.integers(0, 10), st.none() | st.integers(0, 25)),
        min_size=1,
        max_size=5,
    ),
    faults=st.sets(st.integers(0, 60), max_size=3),
    pages=st.sampled_from([700, 4000]),
    options=st.fixed_dictionaries(
        {"kv_reuse": st.booleans(), "enable_prefix_caching": st.booleans(), "max_num_seqs": st.sampled_from([2, 16])}
    ),
)
def test_cancelling_or_failing_anywhere_harms_nothing_else(mixed, schedule, faults, pages, options):
    """Each entry of the schedule is (which request, the tick of its arrival, the ticks until it is cancelled)."""
    engine, expected = mixed
    networks, passes = core_of(engine).model.networks, iter(range(10**6))

    def fail(*_):  # after a layer has written its keys, and before the next one has
        if next(passes) in faults:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def check(events, which):
        assert events[-1].token_ids == expected[which].token_ids
        assert events[-1].latents is None or difference(events[-1].latents, expected[which].latents) <= FINAL_LATENTS

    loop, running = new_loop(engine, pages, **options), {}
    with networks.backbone.layers[1].register_forward_pre_hook(fail):
        for tick in range(36):
            for number, (which, arrival, lifetime) in enumerate(schedule):
                if tick == arrival:
                    running[number] = submit(loop, engine, MIXED[which])
                if lifetime is not None and tick == arrival + lifetime:
                    loop.end(running[number][0])
            loop.tick()
            for submission, state in loop._running.items():
                held = {page for lease in state.job._leases for page in lease.pages}
                entry = loop._scheduler._admitted.get(submission)
                assert len(held) <= (entry.claim.pages if entry else 0)
        drain(loop)

    for number, (which, _, lifetime) in enumerate(schedule):
        events = running[number][1]
        if events and isinstance(events[-1], DiptychError):
            assert isinstance(events[-1], OutOfMemoryError)
            assert "CUDA" in str(events[-1])
        elif lifetime is None or (events and isinstance(events[-1], Result)):
            check(events, which)
    _, following = submit(loop, engine, MIXED[schedule[0][0]])
    drain(loop)
    check(following, schedule[0][0])
    assert pages_in_use(loop) == 0
    assert not loop._decoder._slots


@pytest.mark.parametrize(
    ("module", "request_", "message"),
    [
        ("to_velocity", quick(), "latents after denoising step 1 are not finite"),
        ("vae.decoder", quick(), "decoded pixels are not finite"),
        ("vae.encoder", quick(images=[TALL], cache_salt="not cached yet"), "input image are not finite"),
        ("backbone.lm_head", Case("t2t").request(), "logits are not finite"),
    ],
)
def test_numbers_that_are_not_finite_are_an_error(module, request_, message, engines):
    engine = engines("tiny-instruct")
    poisoned = core_of(engine).model.networks.get_submodule(module)
    with poisoned.register_forward_hook(lambda *call: call[2] * torch.nan), pytest.raises(DiptychError, match=message):
        engine.generate(request_)
    Case("t2t").check(engine.generate(Case("t2t").request()))
    assert pages_in_use(core_of(engine).loaded.loop) == 0


@pytest.mark.parametrize(("options", "most"), [({"dtype": "bfloat16"}, 0.14), ({"quantization": "fp8"}, 0.3)])
def test_lower_precision_stays_near_the_reference(options, most, engines, monkeypatch):
    """The publisher's own code is off by 7% here in bfloat16; unrelated latents are off by 140%."""
    engine, case = engines("tiny-instruct", **options), Case("t2i_direct")
    skip_vae_decoding(engine, monkeypatch)
    result = engine.generate(case.request())
    assert 1e-3 < relative_error(result.latents, case.tensors["final_latents"]) < most
    assert options.items() <= result.settings.items()
