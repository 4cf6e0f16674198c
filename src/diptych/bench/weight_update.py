"""Times `update_weights` as a trainer on the same device calls it."""

import time
from collections.abc import Callable, Iterator

import torch

from diptych.bench.figures import Figure
from diptych.engine.core import EngineCore
from diptych.request import Request


def time_update(
    engine: EngineCore, make_request: Callable[[], Request], repeats: int, device: torch.device
) -> Iterator[Figure]:
    """Yield the figures of a warmed-up engine, whose DiT gets random weights. The next request shows any aftermath."""
    model = engine.model
    tensors = {
        name: model.random_weight(name, torch.randn(loader.shape, dtype=torch.bfloat16, device=device))
        for name, loader in model.weight_loaders().items()
        if name.startswith("transformer.")
    }
    updating, next_request = [], []
    for _ in range(repeats):
        request, began = make_request(), time.perf_counter()
        engine.update_weights(tensors)
        updating.append(time.perf_counter() - began)
        began = time.perf_counter()
        engine.generate(request)
        next_request.append(time.perf_counter() - began)
    yield Figure("replacing the whole DiT from bfloat16 tensors on the device", "s", updating)
    yield Figure("whole request after that", "s", next_request)
