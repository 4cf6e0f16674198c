"""What the benchmarks of all families share. Each part opens its own engine, so that any can run alone."""

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

from diptych.bench.ceilings import Ceilings
from diptych.bench.figures import Figure, memory_figures, peak_memory, reset_peak_memory
from diptych.config.options import Options
from diptych.engine.api import Engine, core_of
from diptych.engine.core import EngineCore
from diptych.engine.executor.uniproc import UniProcExecutor
from diptych.engine.planning.hardware import choose_device
from diptych.errors import InputError
from diptych.models.common.tokenizer import Tokenizer
from diptych.quant import select_config
from diptych.request import Request
from diptych.result import Progress
from diptych.runtime.work import WORK_KINDS

TIMED_STEPS = 12

_FOR_A_LAYOUT = {"request", "distil", "fp8", "concurrent"}
_ON_REQUEST = {"shares", "lossy", "handoff", "small"}
WORDS = "the a red green blue fox boat tree moon sea snow light warm dark small tall near on in and".split()  # noqa: SIM905

LOSSY: Mapping[str, Mapping[str, Any]] = {
    "taylor": {"cache_backend": "taylor"},
    "taylor-3": {"cache_backend": "taylor", "cache_config": {"interval": 3}},
    "residual": {"cache_backend": "residual"},
    "fp8-attention": {"diffusion_kv_cache_dtype": "fp8"},
    "fp8-weights": {"quantization": "fp8_weights"},
}


class Suite:
    PARTS: ClassVar[tuple[str, ...]]  # methods that yield figures
    LAYOUTS: ClassVar[tuple[Mapping[str, int], ...]]  # for `shares`, unless the options name one
    LENGTHS: ClassVar[Mapping[str, int]]  # what may be set, and its default

    def __init__(self, model: str, options: Mapping[str, Any], lengths: Mapping[str, int], repeats: int) -> None:
        if foreign := [name for name in lengths if name not in self.LENGTHS]:
            flag = foreign[0] if foreign[0] == "side" else f"{foreign[0]}-tokens"
            raise InputError(f"--{flag} has no meaning for {model}; leave it out.")
        self.model, self.lengths, self.repeats = model, {**self.LENGTHS, **lengths}, repeats
        # Every request pays for its whole prompt: no figure rests on an earlier request's cache.
        self.options: dict[str, Any] = {"enable_prefix_caching": False, **options}
        self.device = choose_device(Options(**self.options))
        alone = self.device.type == "cuda" and not Options(**self.options).parallel  # a floor is one device's
        self.ceilings = Ceilings.measure(self.device) if alone else None

    def usual_parts(self) -> list[str]:
        """With a layout, those that it bears on."""
        wanted = _FOR_A_LAYOUT if Options(**self.options).parallel else set(self.PARTS) - _ON_REQUEST
        return [part for part in self.PARTS if part in wanted]

    def layouts(self) -> list[dict[str, Any]]:
        return (
            [self.options] if Options(**self.options).parallel else [{**self.options, **more} for more in self.LAYOUTS]
        )

    def peak_memory(self, name: str, engine: Engine | EngineCore) -> Iterator[Figure]:
        executor = core_of(engine).executor
        if isinstance(executor, UniProcExecutor):
            yield from peak_memory(name, self.device)
            if self.device.type == "cuda":
                yield Figure(f"{name}, planned", "GiB", [executor.loaded.planned_bytes / 2**30])
        elif self.device.type == "cuda":
            used, reserved = zip(*(status.peak_bytes for status in executor.statuses.values()), strict=True)
            yield from memory_figures(f"{name} of a rank", used, reserved)

    def open(self, model: str, **options: Any) -> Engine:
        reset_peak_memory(self.device)
        return Engine(model, **self.options | options)


def filler(tokenizer: Tokenizer, tokens: int, chance: random.Random) -> str:
    """Plain words, `tokens` long."""
    ids = tokenizer.encode(" ".join(chance.choices(WORDS, k=max(tokens, 1))))
    text = tokenizer.decode(ids[: max(tokens, 1)])
    return text[:-1] + "a" if text.endswith(" ") else text  # a system prompt would lose that space


def step_ms(engine: Engine | EngineCore, request: Request) -> list[float]:
    """From the end of one denoising step to the end of the next, as a caller sees it."""
    marks = [time.perf_counter() for event in engine.stream(request) if isinstance(event, Progress)]
    return [1e3 * (later - earlier) for earlier, later in pairwise(marks)]


def time_requests(engine: Engine | EngineCore, name: str, requests: Sequence[Request]) -> Iterator[Figure]:
    """One after another: the whole, and each phase."""
    seconds, results = [], []
    for request in requests:
        began = time.perf_counter()
        results.append(engine.generate(request))
        seconds.append(time.perf_counter() - began)
    settings, written = results[0].settings, len(results[0].token_ids)
    quant = select_config(settings["quantization"])
    precision = quant.label if quant.is_quantized else settings["dtype"]
    facts = [precision, *[f"{written} tokens"] * bool(written), f"{settings['num_inference_steps']} steps"]
    yield Figure(f"{name} ({', '.join(facts)})", "s", seconds)
    for part in WORK_KINDS:
        if any(samples := [result.timings[f"{part}_seconds"] for result in results]):
            yield Figure(f"{name}: {part}", "s", samples)
    if any(samples := [result.timings["reused_tokens"] for result in results]):
        yield Figure(f"{name}: reused", "tokens", samples)
