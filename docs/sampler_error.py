"""Measures how near each sampler comes to the converged solution, by its number of steps, on the built-in model.

The error is the relative L2 distance of the final latents from those of 200 steps of UniPC. It needs no GPU.

Every schedule has the same last step, that of the model's default. Its training gave little weight to the lowest noise
levels, which only long schedules reach, and its error there would hide that of the samplers.
"""

import statistics

import torch
from torch import Tensor

from diptych import Engine, Request

PROMPTS = ("a red circle", "three yellow triangles", "a small blue square left of a green triangle", "a purple square")
SAMPLERS, STEPS = ("euler", "dpmpp_2m", "unipc"), (4, 8, 16, 32)
LAST_SIGMA = 1 / 16


def final_latents(engine: Engine, sampler: str, steps: int) -> list[Tensor]:
    fields = {"sampler": sampler, "sigmas": torch.linspace(1, LAST_SIGMA, steps), "return_latents": True}
    requests = [Request(prompt=prompt, seed=seed, **fields) for seed, prompt in enumerate(PROMPTS)]
    return [result.latents for result in engine.generate(requests)]


if __name__ == "__main__":
    with Engine(dtype="float32") as engine:
        converged = final_latents(engine, "unipc", 200)
        for steps in STEPS:
            for sampler in SAMPLERS:
                pairs = zip(final_latents(engine, sampler, steps), converged, strict=True)
                error = statistics.median(float((found - exact).norm() / exact.norm()) for found, exact in pairs)
                print(f"{sampler}, {steps} steps: {error:.2%}", flush=True)
