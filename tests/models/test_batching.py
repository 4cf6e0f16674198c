"""Denoising passes that several images share, and the order in which requests are served."""

import pytest
import torch

import loras
from diptych import DiptychError, Engine, OutOfMemoryError, Progress, Request, Result
from diptych.config.options import Options
from diptych.engine.api import core_of
from diptych.engine.step_loop import StepLoop, Submission
from diptych.runtime.denoise_runner import DenoiseRunner
from diptych.runtime.offload.policy import choose_resident
from support import FAMILIES, FINAL_LATENTS, difference, pages_in_use, quick, skip_vae_decoding, small_request
from tiny_pipelines import box_mask, random_image


class Stepper:
    """Ticks a step loop of its own on an engine's weights, and records the number of images in each pass."""

    def __init__(self, engine, monkeypatch, **costs):
        skip_vae_decoding(engine, monkeypatch)
        self.engine, self.passes, self.finished, step = engine, [], [], DenoiseRunner.step
        loaded = core_of(engine).loaded
        costs = loaded.loop._costs._replace(**costs)
        self.loop = StepLoop(
            loaded.model, loaded.loop.pool, Options(max_num_seqs=4, enable_prefix_caching=False), False, costs=costs
        )

        def recorded(runner, works, lora):
            self.passes.append(sum(len(work.images) for work in works))
            return step(runner, works, lora)

        monkeypatch.setattr(DenoiseRunner, "step", recorded)

    def submit(self, request):
        """Return the submission, and the list that gets its events."""
        events = []
        self.loop.submit(submission := Submission(core_of(self.engine).prepare(request)[0], events.append))
        return submission, events

    def tick_until(self, condition=lambda: False):
        while not condition() and self.loop.tick():
            pass

    def alone(self, request):
        _, events = self.submit(request)
        self.tick_until()
        return events[-1]


@pytest.fixture(scope="module")
def opened(models):
    engines = {family: Engine(models(family), device="cpu", max_num_seqs=4) for family in FAMILIES}
    yield engines
    for engine in engines.values():
        engine.close()


def z_request(**fields):
    return small_request("z_image", **{"num_inference_steps": 4} | fields)


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_at_different_steps_share_a_pass_and_keep_their_results(family, opened, monkeypatch):
    stepper = Stepper(opened[family], monkeypatch)
    other_size = {"height": 384, "width": 128} if family.startswith("tiny") else {"height": 32, "width": 64}
    variants = [
        {"num_inference_steps": 6, "cfg_truncation": 0.3},
        {"prompt": "a much longer prompt " * 3, "seed": 2, "sampler": "unipc", "num_inference_steps": 3, **other_size},
        {"guidance_scale": 0 if family == "z_image" else 1, "seed": 3, "n": 2},
    ]
    skip_ar_phase = {"bot_task": "image"} if family.startswith("tiny") else {}
    requests = [small_request(family, **skip_ar_phase).model_copy(update=fields) for fields in variants]
    if family == "glm_image":
        requests = [r.model_copy(update={"prior_token_ids": range(r.height * r.width // 1024)}) for r in requests]
    expected = [stepper.alone(request) for request in requests]
    stepper.passes.clear()
    events = [stepper.submit(requests[0])[1]]
    stepper.tick_until(lambda: len(stepper.passes) == 2)
    events += [stepper.submit(request)[1] for request in requests[1:]]
    stepper.tick_until()
    assert stepper.passes == [1, 1, 4, 4, 2, 1]
    for (*_, result), alone in zip(events, expected, strict=True):
        assert difference(result.latents, alone.latents) <= FINAL_LATENTS


def test_an_image_with_fp8_attention_is_the_same_beside_any_other(models, monkeypatch):
    """The passes have one shape, since a CPU's matmul rounds by its shape, and FP8 would magnify that."""
    found = []
    with Engine(models("z_image"), device="cpu", diffusion_kv_cache_dtype="fp8") as engine:
        stepper = Stepper(engine, monkeypatch)
        for neighbor in (z_request(seed=2), z_request(seed=3)):
            _, events = stepper.submit(z_request())
            stepper.submit(neighbor)
            stepper.tick_until()
            found.append(events[-1].latents)
    assert stepper.passes.count(2) >= 6
    assert difference(*found) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_the_images_of_a_request_share_a_pass_as_far_as_they_fit(family, opened, monkeypatch):
    stepper, request = Stepper(opened[family], monkeypatch), small_request(family, n=3)
    together = stepper.alone(request)
    assert stepper.passes == [3, 3]
    stepper = Stepper(opened[family], monkeypatch, batch_tokens=1)
    assert difference(stepper.alone(request).latents, together.latents) <= FINAL_LATENTS
    assert stepper.passes == [1] * 6


@pytest.mark.usefixtures("linear_vae")
def test_edits_and_masks_share_a_pass_with_other_requests(opened, monkeypatch):
    stepper, source = Stepper(opened["tiny-instruct"], monkeypatch), random_image(384, 128)
    masked = quick(images=[source], mask=box_mask(384, 128, (0, 0, 99, 99)), seed=3)
    requests = [quick(), quick(images=[source], seed=2), masked]
    expected = [stepper.alone(request) for request in requests]
    events = [stepper.submit(request)[1] for request in requests]
    stepper.tick_until()
    assert max(stepper.passes) == 3
    for (*_, result), alone in zip(events, expected, strict=True):
        assert difference(result.latents, alone.latents) <= FINAL_LATENTS


def test_only_requests_with_the_same_adapters_share_a_pass(opened, models, monkeypatch, tmp_path):
    stepper = Stepper(opened["z_image"], monkeypatch)
    lora = loras.save(loras.for_every_layer(models("z_image")), tmp_path)
    requests = [z_request(lora=lora), z_request(), z_request(lora=lora, seed=2), z_request(lora=lora, lora_scale=2)]
    expected = [stepper.alone(request) for request in requests]
    stepper.passes.clear()
    events = [stepper.submit(request)[1] for request in requests]
    stepper.tick_until()
    assert stepper.passes == [2] * 4 + [1] * 8
    for (*_, result), alone in zip(events, expected, strict=True):
        assert difference(result.latents, alone.latents) <= FINAL_LATENTS


def test_cancelling_or_failing_one_request_leaves_its_neighbours_alone(opened, monkeypatch):
    stepper, dit = (
        Stepper(opened["z_image"], monkeypatch),
        core_of(opened["z_image"]).model.networks.transformer,
    )
    expected, predict = stepper.alone(z_request()), dit.predict

    def fails_for_a_square(latents, *arguments):
        assert all(x.shape[2] != x.shape[3] for x in latents), "a square"
        return predict(latents, *arguments)

    monkeypatch.setattr(dit, "predict", fails_for_a_square)
    requests = [z_request(seed=2), z_request(height=96), z_request(), z_request(latents=expected.latents * 3e37)]
    (cancelled, unfinished), (_, failed), (_, kept), (_, overflowed) = map(stepper.submit, requests)
    stepper.tick_until(lambda: len(unfinished) == 2)
    stepper.loop.end(cancelled)
    stepper.tick_until()
    assert unfinished == [Progress(1, 4), Progress(2, 4)]
    assert (isinstance(failed[-1], DiptychError), "a square" in str(failed[-1])) == (True, True)
    assert "not finite" in str(overflowed[-1])
    assert difference(kept[-1].latents, expected.latents) <= FINAL_LATENTS


def test_a_pass_stops_at_the_next_block_once_all_its_requests_are_cancelled(opened, monkeypatch):
    stepper, dit = (
        Stepper(opened["z_image"], monkeypatch),
        core_of(opened["z_image"]).model.networks.transformer,
    )
    (first, events), (second, _) = stepper.submit(z_request()), stepper.submit(z_request())
    cancellations = iter([first, second])
    with dit.layers[0].register_forward_hook(lambda *_: stepper.loop.interrupt(next(cancellations))):
        stepper.tick_until(lambda: len(stepper.passes) == 2)
    assert events == [Progress(1, 4)]


def test_denoising_is_first_come_first_served_within_a_priority(opened, monkeypatch):
    stepper, order = Stepper(opened["z_image"], monkeypatch, batch_tokens=1), []

    def submit(name, **fields):
        program, _ = core_of(stepper.engine).prepare(z_request(**fields))
        stepper.loop.submit(
            Submission(program, lambda event: order.append(name.upper() if isinstance(event, Result) else name))
        )

    submit("a"), submit("l", priority=1), submit("b")
    stepper.tick_until(lambda: len(order) == 2)
    submit("u", priority=-1)
    stepper.tick_until()
    assert "".join(order) == "aa" "uuuuU" "aaA" "bbbbB" "llllL"  # fmt: skip


def test_an_answer_does_not_wait_for_an_image(opened, monkeypatch):
    stepper = Stepper(opened["tiny-instruct"], monkeypatch)
    image, steps = stepper.submit(quick(num_inference_steps=1000))
    stepper.tick_until(lambda: steps)
    _, answer = stepper.submit(Request(prompt="Why?", output="text", max_new_tokens=40, temperature=0))
    stepper.tick_until(lambda: answer and isinstance(answer[-1], Result))
    stepper.loop.end(image)
    assert 1 < len(steps) < 45


@pytest.mark.parametrize("kv_reuse", [True, False])
def test_with_streamed_weights_prefills_are_deferred_to_the_first_step(kv_reuse, opened, models, monkeypatch):
    requests = [quick(), quick("a blue boat", images=[random_image(384, 128)], n=2), small_request("tiny-instruct")]
    skip_vae_decoding(opened["tiny-instruct"], monkeypatch)
    expected = opened["tiny-instruct"].generate(requests)
    with Engine(models("tiny-instruct"), device="cpu", enable_layerwise_offload=True, kv_reuse=kv_reuse) as engine:
        skip_vae_decoding(engine, monkeypatch)
        passes, loaded = [], core_of(engine).loaded
        loaded.model.networks.backbone.register_forward_pre_hook(lambda *_: passes.append(None))
        results = [engine.generate(requests[0])]
        assert len(passes) == requests[0].num_inference_steps
        results += engine.generate(requests)
        assert results[1].timings["cache_reused_tokens"] > 0
        assert pages_in_use(loaded.loop) == 0
    for result, resident in zip(results, [expected[0], *expected], strict=True):
        assert difference(result.latents, resident.latents) <= FINAL_LATENTS


def test_a_prefill_whose_pass_fails_leaves_nothing_in_the_prefix_cache(models, monkeypatch):
    with Engine(models("tiny-instruct"), device="cpu", enable_layerwise_offload=True) as engine:
        monkeypatch.setattr(DenoiseRunner, "step", lambda *_: 1 / 0)
        with pytest.raises(DiptychError, match="denoising"):
            engine.generate(quick())
        assert core_of(engine).loaded.loop.stats.used_pages == 0


def test_a_step_that_runs_out_of_memory_is_repeated_once_with_more_weights_on_the_host(models, monkeypatch, caplog):
    with Engine(models("tiny-instruct"), device="cpu", enable_layerwise_offload=True, kv_reuse=False) as engine:
        skip_vae_decoding(engine, monkeypatch)
        loaded, failures, rooms = core_of(engine).loaded, [], []

        def fail(*_):
            if failures:
                raise failures.pop()

        def recorded(units, sizes, work, room, policy):
            rooms.extend([room] * (work == "denoise"))
            return choose_resident(units, sizes, work, room, policy)

        loaded.model.networks.backbone.layers[-1].mlp.register_forward_pre_hook(fail)
        monkeypatch.setattr("diptych.runtime.offload.manager.choose_resident", recorded)
        failures.append(torch.OutOfMemoryError("CUDA out of memory"))
        repeated = engine.generate(quick())
        assert "repeated with more weights on the host" in caplog.text
        assert rooms[0] - rooms[-1] > 2**29
        assert difference(repeated.latents, engine.generate(quick()).latents) <= FINAL_LATENTS
        failures.append(torch.OutOfMemoryError("CUDA out of memory"))
        with pytest.raises(OutOfMemoryError, match="denoising"):
            engine.generate(quick())
        assert pages_in_use(loaded.loop) == 0


def test_a_cached_step_that_runs_out_of_memory_fails_and_announces_the_wider_margin(models, monkeypatch, caplog):
    with Engine(models("tiny-instruct"), device="cpu", enable_layerwise_offload=True, cache_backend="taylor") as engine:
        skip_vae_decoding(engine, monkeypatch)
        failures, step = [torch.OutOfMemoryError("CUDA out of memory")], DenoiseRunner.step

        def fail_once(runner, works, lora):
            if failures:
                raise failures.pop()
            return step(runner, works, lora)

        monkeypatch.setattr(DenoiseRunner, "step", fail_once)
        with pytest.raises(OutOfMemoryError, match="denoising"):
            engine.generate(quick())
        assert "More weights stay on the host from now on" in caplog.text
        assert len(engine.generate(quick()).images) == 1
