"""Times sleeping at level 1 and waking from it, and reports the GPU memory that a sleeping engine holds."""

import time
from collections.abc import Callable, Iterator

import torch

from diptych.bench.figures import Figure
from diptych.engine.core import EngineCore
from diptych.engine.executor.uniproc import UniProcExecutor
from diptych.engine.sleep import Sleep, WakeUp
from diptych.request import Request


def time_sleep(
    engine: EngineCore, make_request: Callable[[], Request], repeats: int, device: torch.device
) -> Iterator[Figure]:
    """Yield the figures of a warmed-up engine. The request after each waking captures its graphs again."""
    sleeping, waking, with_request, held = [], [], [], []
    for _ in range(repeats + 1):
        request, began = make_request(), time.perf_counter()
        engine.command(Sleep(1)).result()
        sleeping.append(time.perf_counter() - began)
        if device.type == "cuda" and isinstance(engine.executor, UniProcExecutor):
            held.append(torch.cuda.memory_reserved(device) / 2**30)
        began = time.perf_counter()
        engine.command(WakeUp()).result()
        waking.append(time.perf_counter() - began)
        engine.generate(request)
        with_request.append(time.perf_counter() - began)
    yield Figure("going to sleep the first time, which pins host memory", "s", sleeping[:1])
    yield Figure("going to sleep again", "s", sleeping[1:])
    yield Figure("waking from level 1", "s", waking)
    yield Figure("waking from level 1, to the end of the next image", "s", with_request)
    if held:
        yield Figure("GPU memory reserved while asleep", "GiB", held)
