"""The baseline for GLM-Image and Z-Image: diffusers, both eager and with its DiT's blocks compiled."""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import diffusers
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from diptych.bench.figures import Figure, peak_memory, reset_peak_memory, time_calls
from diptych.bench.pipelines import reference
from diptych.bench.pipelines.controls import Task
from diptych.models.common.diffusers import random_weight
from diptych.models.z_image.model import ZImage

log = logging.getLogger("diptych")

# cuDNN would build a new plan for each sequence length, a cost that only a first request pays.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@torch.no_grad()
def baseline(
    config: reference.Config, arguments: dict[str, Any], repeats: int, device: torch.device
) -> Iterator[Figure]:
    """Time diffusers' pipeline, called with `arguments`. Its AR phase is never compiled, so it is timed once."""
    components = _with_random_weights(lambda: reference.networks(config), device)
    pipeline, ar_seconds = reference.pipeline(config, components), 0.0
    reset_peak_memory(device)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    if hasattr(pipeline, "generate_prior_tokens"):
        pipeline.vision_language_encoder.model.language_model(torch.zeros(1, 1, dtype=torch.int64, device=device))
        began = now()
        with sdpa_kernel(_WITHOUT_CUDNN):
            codes, _, _ = pipeline.generate_prior_tokens(arguments["prompt"], arguments["height"], arguments["width"])
        ar_seconds, arguments = now() - began, arguments | {"prior_token_ids": codes}
        yield Figure("diffusers: AR phase", "s", [ar_seconds])

    def on_step_end(*_: object) -> dict[str, Any]:
        timestamps.append(now())
        return {}

    for mode in ("eager", "compiled"):
        if mode == "compiled":
            if device.type != "cuda":
                log.warning("diffusers is compiled only on a GPU.")
                break
            pipeline.transformer.compile_repeated_blocks(dynamic=False)
        pipeline(**arguments | {"num_inference_steps": 2})
        seconds, steps = [], []
        for _ in range(repeats):
            began, timestamps = now(), list[float]()
            pipeline(**arguments, callback_on_step_end=on_step_end)
            seconds.append(ar_seconds + now() - began)
            steps += [1e3 * (later - earlier) for earlier, later in pairwise(timestamps)]
        yield Figure(f"diffusers, {mode}: whole request", "s", seconds)
        yield Figure(f"diffusers, {mode}: denoising step", "ms", steps)
        if mode == "eager":
            yield from peak_memory("diffusers: peak memory", device)


@torch.no_grad()
def controls_baseline(
    model: ZImage, tasks: Mapping[str, Task], arguments: dict[str, Any], repeats: int, device: torch.device
) -> Iterator[Figure]:
    """Time diffusers' eager pipeline for each task. `model` has a ControlNet, and gives the dimensions."""
    assert model.networks.controlnet is not None
    dit, settings = model.config.transformer, model.networks.controlnet.config.model_dump()
    settings |= {"dim": dit.dim, "n_heads": dit.n_heads, "n_kv_heads": dit.n_heads}
    shared = reference.pipeline(model.config, _with_random_weights(lambda: reference.networks(model.config), device))
    controlnet = _with_random_weights(lambda: {"controlnet": diffusers.ZImageControlNetModel(**settings)}, device)
    for name, task in tasks.items():
        components = shared.components | (controlnet if "control_image" in task.arguments else {})
        pipeline = getattr(diffusers, task.pipeline)(**components)
        pipeline.set_progress_bar_config(disable=True)
        call = functools.partial(pipeline, **arguments, **task.arguments)
        yield Figure(f"diffusers, eager: {name}", "s", time_calls(call, repeats, device))


def _with_random_weights(build: Callable[[], dict[str, Any]], device: torch.device) -> dict[str, Any]:
    """Build a pipeline's networks on the device."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16 if device.type == "cuda" else torch.float32)
    try:
        with device:
            components = build()
    finally:
        torch.set_default_dtype(before)
    for name, weight in torch.nn.ModuleDict(components).eval().requires_grad_(False).named_parameters():
        random_weight(name, weight.normal_())
    return components
