"""Compares the Spectrum and the Taylor cache on the built-in model, at equal shares of skipped steps.

Each figure compares 6 images with those made without a cache, in float32. It takes minutes on a CPU.

Every schedule ends with the last step of the model's default, for the reason that sampler_error.py gives.
"""

import statistics
from typing import Any

import torch

from diptych import Engine, Request, Result
from diptych.bench.eval import TASKS, questions
from diptych.bench.quality import psnr, ssim

SAMPLES = 2  # of each task that draws
LAST_SIGMA = 1 / 16
EVENLY = {"warmup_steps": 1, "flex_window": 0}  # with these, Spectrum computes the same steps as the Taylor cache
SETTINGS: dict[int, list[tuple[str, dict[str, Any]]]] = {
    50: [
        ("spectrum", {}),
        ("spectrum", EVENLY | {"window_size": 4}),
        ("taylor", {"interval": 4, "enable_tailing_enhance": True}),
        ("spectrum", {"flex_window": 1}),
        ("taylor", {}),
    ],
    16: [
        ("spectrum", {}),
        ("taylor", {"interval": 3, "enable_first_enhance": True}),
        ("spectrum", EVENLY | {"window_size": 3}),
        ("taylor", {"interval": 3}),
        ("spectrum", EVENLY | {"window_size": 5}),
        ("taylor", {}),
        ("spectrum", EVENLY | {"window_size": 1, "cfg_gate": 0.5}),
    ],
}


def generate(requests: list[Request], **options: Any) -> list[Result]:
    with Engine(dtype="float32", **options) as engine:
        return engine.generate(requests)


def compare(steps: int) -> None:
    """Print a row for each setting."""
    asked = [question.request for task in TASKS for question in questions(task, SAMPLES)]
    sigmas = tuple(torch.linspace(1, LAST_SIGMA, steps).tolist())
    requests = [request.model_copy(update={"sigmas": sigmas}) for request in asked if request.output == "image"]
    exact = generate(requests)
    for backend, config in SETTINGS[steps]:
        results = generate(requests, cache_backend=backend, cache_config=config)
        pairs = [(found.images[0], reference.images[0]) for found, reference in zip(results, exact, strict=True)]
        decibels = [psnr(*pair) for pair in pairs]
        print(
            f"{steps} steps, {results[0].timings['cached_steps'] / steps:.0%} skipped, {backend} {config}: "
            f"median PSNR {statistics.median(decibels):.1f} dB, lowest {min(decibels):.1f} dB, "
            f"median SSIM {statistics.median(ssim(*pair) for pair in pairs):.4f}",
            flush=True,
        )


if __name__ == "__main__":
    for steps in SETTINGS:
        compare(steps)
