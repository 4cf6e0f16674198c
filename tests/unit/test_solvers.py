"""The samplers and schedules against diffusers' schedulers, or against the formulas of their papers."""

import math

import diffusers
import pytest
import torch

from diptych import InputError, Request
from diptych.runtime.flow_matching import SOLVERS, named_sigmas, shifted_sigmas
from support import difference

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "solver_order": 2}
SCHEDULERS = {
    "euler": diffusers.FlowMatchEulerDiscreteScheduler,
    "dpmpp_2m": lambda shift: diffusers.DPMSolverMultistepScheduler(flow_shift=shift, **FLOW),
    "unipc": lambda shift: diffusers.UniPCMultistepScheduler(flow_shift=shift, **FLOW),
}
NOISE = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))


def velocity(x, sigma):
    return torch.sin(2 * x + 3 * sigma) + sigma * x.roll(1, -1)


def solve(name, sigmas):
    x, solver = NOISE, SOLVERS[name](sigmas)
    for step, sigma in enumerate(sigmas[:-1]):
        x = solver.step(x, velocity(x, sigma), step)
    return x


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(("steps", "shift"), [(1, 1.0), (2, 3.0), (3, 3.0), (8, 3.0), (30, 6.0)])
def test_a_sampler_matches_diffusers(name, steps, shift):
    x, scheduler = NOISE, SCHEDULERS[name](shift=shift)
    scheduler.set_timesteps(steps)
    for timestep, sigma in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        x = scheduler.step(velocity(x, sigma), timestep, x).prev_sample
    assert difference(solve(name, scheduler.sigmas), x) < 1e-4


@pytest.mark.parametrize("name", ["dpmpp_2m", "unipc", "res_multistep"])
def test_from_pure_noise_a_second_order_sampler_is_nearer_than_euler(name):
    exact, sigmas = solve("euler", shifted_sigmas(1000, 1)), shifted_sigmas(20, 1)
    assert difference(solve(name, sigmas), exact) < difference(solve("euler", sigmas), exact) / 2


def test_res_multistep_has_the_papers_coefficients():
    sigmas, x, previous = shifted_sigmas(8, 3.0), NOISE, None
    times = (-sigmas.double().log()).tolist()
    for step, sigma in enumerate(sigmas[:-2]):
        estimate, h = x - sigma * velocity(x, sigma), times[step + 1] - times[step]
        phi1 = (1 - math.exp(-h)) / h
        phi2 = (1 - phi1) / h
        b2 = phi2 / ((times[step - 1] - times[step]) / h) if step else 0
        x = math.exp(-h) * x + h * ((phi1 - b2) * estimate + (b2 * previous if step else 0))
        previous = estimate
    assert difference(solve("res_multistep", sigmas), x - sigmas[-2] * velocity(x, sigmas[-2])) < 1e-5


def ancestral(x, v, sigma, following, level):
    """The form for rectified flow, with eta = 1: go down to following**2 / sigma, and then add noise."""
    down, image, noise = following**2 / sigma, x - sigma * v, x + (1 - sigma) * v
    kept = down * (1 - following) / (1 - down)
    return (1 - following) * image + kept * noise, math.sqrt(following**2 - kept**2)


def flow_grpo(x, v, sigma, following, level):
    dt, g = following - sigma, level * math.sqrt(sigma / (1 - (following if sigma == 1 else sigma)))
    return x + (v + g**2 / (2 * sigma) * (x + (1 - sigma) * v)) * dt, g * math.sqrt(-dt)


def cps(x, v, sigma, following, level):
    std = following * math.sin(level * math.pi / 2)
    return (1 - following) * (x - sigma * v) + math.sqrt(following**2 - std**2) * (x + (1 - sigma) * v), std


@pytest.mark.parametrize(("name", "definition"), [("euler_ancestral", ancestral), ("sde", flow_grpo), ("cps", cps)])
@pytest.mark.parametrize("steps", [1, 2, 10])
def test_a_stochastic_step_has_its_published_distribution(name, definition, steps):
    sigmas, x, noise = shifted_sigmas(steps, 3.0), NOISE, NOISE.flip(1)
    solver = SOLVERS[name](sigmas, lambda: noise, 0.6, None)
    for step in range(steps):
        v = velocity(x, sigmas[step])
        mean, std = definition(x, v, *sigmas[step : step + 2].tolist(), 0.6)
        x = solver.step(x, v, step)
        assert difference(x, mean + std * noise) < 1e-5
        if std:
            assert difference(solver.log_prob(None), torch.distributions.Normal(mean, std).log_prob(x).mean()) < 1e-4
        else:
            assert solver.log_prob(None) is None


def test_the_named_schedules():
    assert named_sigmas("simple", 3) == (1, 0.667, 0.334)
    assert named_sigmas("beta", 8) == (1.0, 0.943, 0.824, 0.671, 0.501, 0.33, 0.177, 0.058)  # from SciPy's beta.ppf
    assert len(named_sigmas("beta", 200)) == 199


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("Euler a", "euler_ancestral"), ("DPM++ 2M", "dpmpp_2m"), ("uni_pc", "unipc"), ("k_euler", "euler")],
)
def test_other_tools_spellings(spelling, name):
    assert Request(prompt="a", sampler=spelling).sampler == name
    with pytest.raises(InputError, match=f"give it as sampler='{name}'"):
        Request(prompt="a", scheduler=spelling)
