"""The lossy options of denoising: step caches, and attention in FP8."""

import pytest
import torch

from diptych import Engine, InputError
from diptych.config.step_cache import ResidualConfig, TaylorConfig, parse_cache_config
from diptych.runtime.step_cache import TaylorCache
from support import FAMILIES, Case, relative_error, skip_vae_decoding, small_request


def test_the_publishers_taylor_case_beside_another_request(checkpoints, monkeypatch):
    case = Case("t2i_taylor")
    with Engine(checkpoints / case.checkpoint, device="cpu", **case.options) as engine:
        skip_vae_decoding(engine, monkeypatch)
        result, _ = engine.generate([case.request(), case.request(seed=1, num_inference_steps=5)])
    case.check(result)
    assert (result.timings["cached_steps"], result.settings["cache_backend"]) == (4, "taylor")


def test_a_straight_line_is_extrapolated_exactly_once_it_has_two_points():
    cache = TaylorCache(TaylorConfig(interval=3), 9, lambda: None)
    start, slope = torch.randn(2, 2, 7, 4)
    computed = []
    found = [cache(lambda step=step: computed.append(step) or start + step * slope) for step in range(9)]
    assert computed == [0, 3, 6]
    assert all(torch.allclose(x, start + step * (step >= 3) * slope, atol=1e-5) for step, x in enumerate(found))


@pytest.mark.parametrize("family", FAMILIES)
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
    with pytest.raises(InputError, match="use cache_backend='residual'"):
        Engine(models("z_image"), device="cpu", cache_backend="taylor")


def test_fp8_attention_changes_only_denoising(engines, monkeypatch):
    both = engines("tiny-distil"), engines("tiny-distil", diffusion_kv_cache_dtype="fp8")
    for engine in both:
        skip_vae_decoding(engine, monkeypatch)
    exact, quantized = (engine.generate(small_request("tiny-distil")) for engine in both)
    assert quantized.token_ids == exact.token_ids
    assert 1e-4 < relative_error(quantized.latents, exact.latents) < 0.1
