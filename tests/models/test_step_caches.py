"""The lossy options of denoising: step caches, and attention in FP8."""

import numpy as np
import pytest
import torch

from diptych import Engine, InputError
from diptych.config.step_cache import ResidualConfig, SpectrumConfig, TaylorConfig, parse_cache_config
from diptych.runtime.denoise_runner import DenoiseRunner
from diptych.runtime.predictors import ChebyshevFit, LastValue, TaylorSeries
from diptych.runtime.step_cache import StepCache
from support import FAMILIES, Case, relative_error, skip_vae_decoding, small_request


def follow(cache, steps, value_at):
    """Return the steps that a cache computes, and its value at every step."""
    computed, values = [], []
    for cache.step in range(steps):
        values.append(cache(lambda: computed.append(cache.step) or value_at(cache.step)))
    return computed, values


@pytest.fixture
def passes(monkeypatch):
    """For each denoising pass, the number of guidance branches of each of its images."""
    found, step = [], DenoiseRunner.step

    def record(self, works, lora):
        found.append([len(image.branches) for work in works for image in work.images])
        return step(self, works, lora)

    monkeypatch.setattr(DenoiseRunner, "step", record)
    return found


def test_the_publishers_taylor_case_beside_another_request(checkpoints, monkeypatch):
    case = Case("t2i_taylor")
    with Engine(checkpoints / case.checkpoint, device="cpu", **case.options) as engine:
        skip_vae_decoding(engine, monkeypatch)
        result, _ = engine.generate([case.request(), case.request(seed=1, num_inference_steps=5)])
    case.check(result)
    assert (result.timings["cached_steps"], result.settings["cache_backend"]) == (4, "taylor")


def test_a_straight_line_is_extrapolated_exactly_once_it_has_two_points():
    cache = StepCache(TaylorConfig(interval=3).schedule(9), lambda: TaylorSeries((2, 2)))
    start, slope = torch.randn(2, 2, 7, 4, generator=torch.Generator().manual_seed(0))
    computed, found = follow(cache, 9, lambda step: start + step * slope)
    assert computed == [0, 3, 6]
    assert all(torch.allclose(x, start + step * (step >= 3) * slope, atol=1e-5) for step, x in enumerate(found))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"flex_window": 0.75}, [0, 1, 2, 3, 4, 6, 8, 11, 15, 20, 25, 31, 38, 46]),  # the paper's 14 passes
        ({"flex_window": 3}, [0, 1, 2, 3, 4, 6, 11, 19, 30, 44]),  # and its 10
        ({"flex_window": 100, "tail_steps": 2}, [0, 1, 2, 3, 4, 6, 48, 49]),
    ],
)
def test_spectrums_schedule(settings, expected):
    config = SpectrumConfig(**{"warmup_steps": 5, "window_size": 2, "tail_steps": 0} | settings)
    assert follow(StepCache(config.schedule(50), LastValue), 50, torch.tensor)[0] == expected


@pytest.mark.parametrize("blend", [0, 0.3, 1])
def test_the_forecast_blends_ridge_regression_with_a_straight_line(blend):
    steps, values = np.array([0, 1, 2, 4, 7, 11]), np.random.default_rng(0).normal(5, 1, (6, 3))
    fit = ChebyshevFit(steps=20, degree=3, ridge=0.1, blend=blend)
    for step, value in zip(steps.tolist(), values, strict=True):
        fit.record(step, torch.from_numpy(value))

    polynomials = np.cos(np.arange(4) * np.arccos(np.append(steps, 14)[:, None] / 10 - 1))
    penalty = 0.1**0.5 * np.eye(4)[1:]
    coefficients = np.linalg.lstsq(np.vstack([polynomials[:-1], penalty]), np.vstack([values, np.zeros((3, 3))]))[0]
    line = values[-1] + 3 / 4 * (values[-1] - values[-2])
    assert np.allclose(fit.forecast(14), blend * polynomials[-1] @ coefficients + (1 - blend) * line, atol=1e-4)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen_image21", "krea2"])
@pytest.mark.usefixtures("short_previews")
def test_spectrum_skips_whole_passes_and_shares_the_others(family, models, passes, monkeypatch):
    request = small_request(family, num_inference_steps=8)
    config = {"warmup_steps": 3, "window_size": 2, "flex_window": 1, "tail_steps": 0}  # steps 3, 5 and 6 are skipped
    with Engine(models(family), device="cpu", cache_backend="spectrum", cache_config=config) as engine:
        skip_vae_decoding(engine, monkeypatch)
        one, two = engine.generate(request), engine.generate(request.model_copy(update={"n": 2}))
    assert [len(images) for images in passes] == [1] * 5 + [2] * 5
    assert [result.timings["cached_steps"] for result in (one, two)] == [3, 6]
    assert one.settings["cache_config"] == SpectrumConfig(**config).model_dump()
    assert sum("meant for many steps" in warning for warning in two.warnings) == 1
    with Engine(models(family), device="cpu") as engine:
        skip_vae_decoding(engine, monkeypatch)
        exact = engine.generate(request)
    assert relative_error(two.latents[:1], one.latents) < 1e-4 < relative_error(one.latents, exact.latents) < 0.5


def test_spectrum_keeps_its_schedule_and_its_history_when_guidance_ends(models, passes):
    config = {"warmup_steps": 2, "window_size": 3, "flex_window": 0, "tail_steps": 0}
    request = small_request("z_image", num_inference_steps=13, cfg_truncation=0.3, flow_shift=1)
    with Engine(models("z_image"), device="cpu", cache_backend="spectrum", cache_config=config) as engine:
        assert not engine.generate(request).warnings
    assert passes == [[2], [2], [1], [1], [1]]  # steps 0, 1, 4, 7 and 10


@pytest.mark.parametrize(
    ("backend", "no_skips"),
    [("spectrum", {"warmup_steps": 4}), ("taylor", {"interval": 1}), ("residual", {"threshold": 0})],
)
def test_the_difference_between_the_branches_is_reused_after_the_gate(backend, no_skips, models, monkeypatch):
    guided, step = [], DenoiseRunner.step

    def stand_in(self, works, lora):
        """Give the conditional branch the number of the pass, and the other one three times that."""
        guided.append(len(works[0].images[0].branches) == 2)
        ((velocities,),) = step(self, works, lora)
        return [[torch.ones_like(velocities) * len(guided) * torch.tensor([1, 3])[: len(velocities), None, None, None]]]

    monkeypatch.setattr(DenoiseRunner, "step", stand_in)
    options = {"cache_backend": backend, "cache_config": no_skips | {"cfg_gate": 0.5}}
    with Engine(models("tiny-instruct"), device="cpu", **options) as engine:
        skip_vae_decoding(engine, monkeypatch)
        request = small_request("tiny-instruct", num_inference_steps=4, flow_shift=1)
        gated = engine.generate(request)
        guided.clear()
        stronger = engine.generate(request.model_copy(update={"guidance_scale": 3}))
    assert (guided, gated.timings["cached_guidance_steps"]) == ([True, True, False, False], 2)
    # The differences are -2, -4 and twice more -4, and each step has the length -1/4.
    assert torch.allclose(stronger.latents - gated.latents, torch.tensor(3.5), atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("short_previews")
def test_the_residual_cache_skips_within_its_limits_and_is_new_for_each_image(family, models, monkeypatch):
    def run(requests, **config):
        options = {"cache_backend": "residual", "cache_config": config} if config else {}
        with Engine(models(family), device="cpu", **options) as engine:
            skip_vae_decoding(engine, monkeypatch)
            return engine.generate(requests)

    request = small_request(family, num_inference_steps=8)
    exact, never = run(request), run(request, threshold=0)
    assert (torch.equal(never.latents, exact.latents), never.timings["cached_steps"]) == (True, 0)
    both = [request, request.model_copy(update={"n": 2})]
    one, two = run(both, rel_l1_thresh=99, max_warmup_steps=2, max_continuous_cached_steps=2)
    assert [result.timings["cached_steps"] for result in (one, two)] == [4, 8]  # steps 2, 3, 5 and 6
    assert relative_error(two.latents[:1], one.latents) < 1e-4 < relative_error(one.latents, exact.latents) < 0.5


def test_the_residual_caches_limits_count_across_the_end_of_guidance(models):
    request = small_request("z_image", num_inference_steps=8, cfg_truncation=0.3)
    config = {"threshold": 99, "max_warmup_steps": 1, "max_continuous_cached_steps": -1}
    for limit, cached in ((2, 2), (-1, 6)):  # without a limit, all but the first step of each kind
        options = {"cache_backend": "residual", "cache_config": config | {"max_cached_steps": limit}}
        with Engine(models("z_image"), device="cpu", **options) as engine:
            assert engine.generate(request).timings["cached_steps"] == cached


def test_settings(models):
    warnings, cache_dit_config = (
        [],
        {"residual_diff_threshold": 0.24, "Fn_compute_blocks": 1, "enable_taylorseer": True},
    )
    assert parse_cache_config("residual", cache_dit_config, warnings.append) == ResidualConfig(threshold=0.24)
    assert ["enable_taylorseer" in warning and "Fn" not in warning for warning in warnings] == [True]
    parse_cache_config("taylor", {"first_enhance_steps": 4}, warnings.append)
    assert "without enable_first_enhance" in warnings[1]
    with pytest.raises(InputError, match="did you mean 'interval'"):
        Engine(device="cpu", cache_backend="taylor", cache_config={"intervall": 2})
    assert parse_cache_config("spectrum", {"m": 3, "lam": 1, "w": 1}, print) == SpectrumConfig(
        degree=3, ridge=1, blend=1
    )
    for bad in ({"window_size": 0.5}, {"ridge": 0}, {"cfg_gate": 1.5}, {"warmup_steps": 0}, {"interval": 3}):
        with pytest.raises(InputError, match=f"Invalid cache_config for 'spectrum': '?{next(iter(bad))}"):
            parse_cache_config("spectrum", bad, print)
    with pytest.raises(InputError, match="use cache_backend='spectrum' or cache_backend='residual'"):
        Engine(models("z_image"), device="cpu", cache_backend="taylor")


def test_fp8_attention_changes_only_denoising(engines, monkeypatch):
    both = engines("tiny-distil"), engines("tiny-distil", diffusion_kv_cache_dtype="fp8")
    for engine in both:
        skip_vae_decoding(engine, monkeypatch)
    exact, quantized = (engine.generate(small_request("tiny-distil")) for engine in both)
    assert quantized.token_ids == exact.token_ids
    assert 1e-4 < relative_error(quantized.latents, exact.latents) < 0.1
