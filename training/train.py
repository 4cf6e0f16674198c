"""Train the built-in model, on one GPU: python training/train.py FOLDER"""

import argparse
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from batches import Batches, Course
from checkpoint import write_text_files, write_weights
from diptych.config.options import Options
from diptych.layers.build_config import BuildConfig
from diptych.loader.weights import load_dummy_weights
from diptych.models import open_family
from diptych.models.hunyuan_image3.model import HunyuanImage3
from losses import BackboneStudent, FixedShapes, VaeStudent
from optimizer import Optimiser

COURSES = [Course("edit", 32, 640, True, True), Course("painting", 32, 384, False, True)]
COURSES += [Course("question", 16, 384, True, False), Course("chat", 8, 64, False, False)]
_REPORT_EVERY = 250


def compile_checked(layer: nn.Module) -> None:
    """A miscompiled layer still learns, but weights that mean nothing to the engine. So check the first call."""
    plain, compiled = layer.forward, torch.compile(layer.forward, dynamic=False)

    def first_call(x: Tensor, *rest: object) -> Tensor:
        layer.forward = compiled
        result, expected = compiled(x, *rest), plain(x, *rest).detach()
        if not (error := (result - expected).norm() / (expected - x).norm()) < 0.25:
            raise RuntimeError(f"torch.compile changes a layer's update by {error:.0%}; try another version of torch.")
        return result

    layer.forward = first_call


def untrained(folder: Path, seed: int, device: torch.device) -> HunyuanImage3:
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = open_family(folder, Options())[1](BuildConfig(dtype, kernels=FixedShapes(), vae_dtype=dtype))
    networks = model.networks.to(device)
    load_dummy_weights(model.weight_loaders(), model.random_weight, device)
    if device.type == "cuda":
        nn.utils.convert_conv2d_weight_memory_format(networks, torch.channels_last)
        nn.utils.convert_conv3d_weight_memory_format(networks, torch.channels_last_3d)
        for layer in networks.backbone.layers:
            compile_checked(layer)
    return model


def schedule(steps: int) -> Iterator[float]:
    """The share of the full learning rate at each step."""
    return (min((number + 1) / 100, 1, (steps - number) / (0.6 * steps)) for number in range(steps))


def fit(student: nn.Module, data: Batches, paces: Iterable[float]) -> None:
    """On a GPU a whole step is one CUDA graph."""
    began, device = time.perf_counter(), next(student.parameters()).device
    on_gpu = device.type == "cuda"
    workers = min(8, os.cpu_count() or 1) * on_gpu
    batches = iter(torch.utils.data.DataLoader(data, None, num_workers=workers, pin_memory=on_gpu))
    pace = torch.zeros((), device=device)
    optimiser, batch = Optimiser(student, pace), {key: value.to(device) for key, value in next(batches).items()}
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))

    def step() -> None:
        losses = student(batch)
        optimiser.step(torch.autograd.grad(sum(losses.values()), optimiser.weights))
        for name, loss in losses.items():
            totals[name] += loss.detach()

    if on_gpu:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            step()  # compiles; the pace is still zero
            step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
            step()
        step = graph.graph_runner
    for number, share in enumerate(paces, 1):
        for key, value in next(batches).items():
            batch[key].copy_(value, non_blocking=True)
        pace.fill_(share)
        step()
        if number % _REPORT_EVERY == 0:
            report = ", ".join(f"{name} {total.item() / _REPORT_EVERY:.4f}" for name, total in totals.items())
            print(f"step {number}, {time.perf_counter() - began:.0f} s: {report}", flush=True)
            torch._foreach_zero_(list(totals.values()))


def train(
    folder: Path, steps: int, vae_steps: int, seed: int, device: torch.device, courses: list[Course] = COURSES
) -> None:
    write_text_files(folder)
    model = untrained(folder, seed, device)
    fit(VaeStudent(model.networks.vae), Batches(model.template, [], seed), schedule(vae_steps))
    fit(BackboneStudent(model.networks, courses), Batches(model.template, courses, seed), schedule(steps))
    write_weights(folder, model.networks, model.config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=8400)
    parser.add_argument("--vae-steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train(arguments.folder, arguments.steps, arguments.vae_steps, arguments.seed, torch.device("cuda"))
