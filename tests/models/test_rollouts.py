"""Rollouts, second passes, soft masks and large seeds, through an engine."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from diptych import Engine, InputError, Request
from support import FAMILIES, FINAL_LATENTS, difference, skip_vae_decoding, small_request
from tiny_pipelines import box_mask, random_image

ROLLOUT = {"sampler": "sde", "return_trajectory": True, "num_inference_steps": 3}
SOURCE = random_image(96, 64)


@pytest.fixture(scope="module")
def z_image(models):
    with Engine(models("z_image"), device="cpu") as engine:
        yield lambda **fields: engine.generate(small_request("z_image", **fields))


def test_log_probabilities_are_those_that_a_trainer_recomputes_with_diffusers(z_image, pipelines):
    result, pipeline = z_image(**ROLLOUT, n=2, noise_level=0.5), pipelines("z_image")[1]
    states, sigmas = result.trajectory_latents, [*(result.trajectory_timesteps / 1000).tolist(), 0]
    assert (states.shape, result.trajectory_log_probs.shape) == ((2, 4, 16, 8, 12), (2, 3))
    assert torch.equal(states[:, -1], result.latents)
    with torch.no_grad():
        (positive,), (negative,) = pipeline.encode_prompt("a 'red' fox")
        for step in range(3):
            x, sigma, dt = states[:, step], sigmas[step], sigmas[step + 1] - sigmas[step]
            conditional, unconditional = (
                -torch.stack(pipeline.transformer(list(x[:, :, None]), torch.full((2,), 1 - sigma), [text] * 2)[0])
                for text in (positive, negative)
            )
            v = (conditional + 2 * (conditional - unconditional))[:, :, 0]
            g = 0.5 * math.sqrt(sigma / (1 - (sigmas[1] if sigma == 1 else sigma)))
            mean = x + (v + g**2 / (2 * sigma) * (x + (1 - sigma) * v)) * dt
            expected = torch.distributions.Normal(mean, g * math.sqrt(-dt)).log_prob(states[:, step + 1])
            assert difference(result.trajectory_log_probs[:, step], expected.mean((1, 2, 3))) < 1e-4


@pytest.mark.parametrize("family", [*FAMILIES, "krea2", "qwen_image21"])
def test_every_family_rolls_out_a_group_and_takes_a_second_pass(family, models, monkeypatch):
    fixed = {"glm_image": {"prior_token_ids": range(6)}, "tiny-instruct": {"bot_task": "image"}}.get(family, {})
    with Engine(models(family), device="cpu") as engine:
        if family in FAMILIES:
            skip_vae_decoding(engine, monkeypatch)

        def run(**fields):
            return engine.generate(small_request(family, **fixed | ROLLOUT | {"scheduler": "beta"} | fields))

        group, alone = run(n=2, seed=2**64 - 1), run(seed=0)
        assert difference(group.trajectory_latents[1:], alone.trajectory_latents) <= FINAL_LATENTS
        assert torch.equal(group.trajectory_log_probs[1:], alone.trajectory_log_probs)
        assert difference(group.latents[:1], alone.latents) > 0.1

        second = run(seed=0, latents=group.latents[:1], strength=0.5, sampler="res_multistep")
    assert torch.equal(second.trajectory_timesteps, alone.trajectory_timesteps[1:])
    sigma, noise = second.trajectory_timesteps[0] / 1000, alone.trajectory_latents[:, 0]
    assert difference(second.trajectory_latents[:, 0], sigma * noise + (1 - sigma) * group.latents[:1]) < 1e-5
    assert (second.settings["strength"], second.settings["scheduler"]) == (0.5, "beta")


def test_steps_without_noise_are_eulers(z_image):
    plain, result = z_image(**ROLLOUT | {"sampler": "euler"}), z_image(**ROLLOUT, sde_step_indices=[1])
    assert torch.equal(result.trajectory_latents[:, :2], plain.trajectory_latents[:, :2])
    assert (result.trajectory_log_probs != 0).tolist() == [[False, True, False]]
    assert torch.equal(z_image(**ROLLOUT, noise_level=0).latents, plain.latents)


def test_a_second_pass_resizes_its_latents(z_image):
    result = z_image(latents=torch.ones(1, 16, 4, 6), strength=0.5, return_trajectory=True)
    sigma, noise = result.trajectory_timesteps[0] / 1000, z_image(return_trajectory=True).trajectory_latents[:, 0]
    assert difference(result.trajectory_latents[:, 0], sigma * noise + 1 - sigma) < 1e-5
    assert (result.images[0].size, result.warnings) == ((96, 64), [])
    assert "are stretched" in z_image(latents=torch.ones(1, 16, 4, 4), strength=0.5).warnings[0]


def test_a_soft_masks_level_is_a_strength(z_image):
    fields = {"images": [SOURCE], "num_inference_steps": 4}
    gray = z_image(**fields, mask=Image.new("L", SOURCE.size, 63), soft_mask=True)
    assert difference(gray.latents, z_image(**fields, strength=0.25).latents) < 1e-5
    mask = box_mask(96, 64, (16, 8, 56, 40))
    (image,) = z_image(**fields, mask=mask.point(lambda level: level // 2), soft_mask=True).images
    changed = (np.asarray(image) != np.asarray(SOURCE)).any(2)
    assert not changed[np.asarray(mask) == 0].any()
    assert changed[np.asarray(mask) > 0].mean() > 0.9


@pytest.mark.usefixtures("linear_vae")
def test_a_soft_mask_follows_a_padded_image(engine):
    fields = {"images": [random_image(131, 20)], "height": None, "width": None, "bot_task": "image"}
    request = small_request("tiny-instruct", **fields, mask=box_mask(131, 20, (16, 4, 56, 12)), resize_mode="pad")
    hard, soft = engine.generate([request, request.model_copy(update={"soft_mask": True})])
    assert difference(soft.latents, hard.latents) <= FINAL_LATENTS


def test_a_step_cache_is_not_used_with_a_sampler_that_adds_noise(z_image, models):
    fields = {"sampler": "euler_ancestral", "num_inference_steps": 12}
    with Engine(models("z_image"), device="cpu", cache_backend="spectrum") as engine:
        result = engine.generate(small_request("z_image", **fields))
    assert torch.equal(result.latents, z_image(**fields).latents)
    assert ["The step cache is not used" in warning for warning in result.warnings] == [True]


def test_each_images_trajectory_is_saved_beside_it(z_image, tmp_path):
    result = z_image(**ROLLOUT, n=2, seed=2**64 - 1, return_latents=False)
    assert [path.stem for path in result.save(tmp_path / "{seed}.png")] == [str(2**64 - 1), "0"]
    saved = load_file(tmp_path / "0.latents.safetensors")
    assert torch.equal(saved["trajectory_latents"], result.trajectory_latents[1:])
    assert torch.equal(saved["trajectory_timesteps"], result.trajectory_timesteps)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sde_step_indices": [3]}, "runs are 0 to 2"),
        ({"sampler": "cps", "noise_level": 1.5}, "cps takes at most 1"),
        ({"n": 64, "num_inference_steps": 1000, "height": 256}, "the limit is 1,024 MiB"),
        ({"latents": torch.ones(1, 3, 4, 6), "strength": 0.5}, "latents has the shape"),
        ({"seed": 2**64}, "less than"),
    ],
)
def test_refusals(fields, message, z_image):
    with pytest.raises(InputError, match=message):
        z_image(**ROLLOUT | fields)


def test_fields_without_an_effect_are_reported(z_image):
    warnings = z_image(noise_level=0.5, sigmas=[1, 0.5], scheduler="beta", soft_mask=True).warnings
    assert [warning.split()[0] for warning in warnings] == ["scheduler", "noise_level", "soft_mask"]


def test_the_examples_trainer_recomputes_the_engines_log_probabilities(monkeypatch):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "flow_grpo.py"))
    request = Request(prompt="a red circle", seed=0, noise_level=0.7, **example["FIELDS"] | ROLLOUT)
    with Engine(device="cpu") as engine:
        skip_vae_decoding(engine, monkeypatch)
        result, policy = engine.generate(request), example["Policy"](engine)
        recomputed = policy.log_prob(request, result.trajectory_latents[0], result.trajectory_timesteps, 1)
    assert difference(recomputed, result.trajectory_log_probs[0, 1]) < 1e-4
