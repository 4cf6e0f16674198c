"""`Suite`, the speed benchmarks that work for any family. A family may name a subclass as its `bench_suite`."""

import math
import pkgutil
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from rich.table import Table
from torch import nn

from diptych.bench.ceilings import Ceilings
from diptych.bench.figures import Figure, memory_figures, peak_memory, reset_peak_memory
from diptych.bench.rollout import time_rollouts
from diptych.bench.shares import share
from diptych.bench.sleep import time_sleep
from diptych.bench.timing import (
    CONCURRENT,
    TIMED_STEPS,
    WORDS,
    first_image,
    step_ms,
    time_burst,
    time_requests,
    token_ms,
)
from diptych.bench.weight_update import time_update
from diptych.config.options import Options
from diptych.engine.core import EngineCore
from diptych.engine.executor.uniproc import UniProcExecutor
from diptych.engine.planning.hardware import choose_device
from diptych.errors import InputError
from diptych.layers.self_attention import SelfAttention
from diptych.layers.weight import Weight
from diptych.models.registry import open_family
from diptych.quant import select_config
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.model import Model, build_on_meta
from diptych.runtime.work import DENOISE

LOSSY: Mapping[str, Mapping[str, Any]] = {
    "spectrum": {"cache_backend": "spectrum"},
    "taylor": {"cache_backend": "taylor"},
    "taylor-3": {"cache_backend": "taylor", "cache_config": {"interval": 3}},
    "residual": {"cache_backend": "residual"},
    "fp8-attention": {"diffusion_kv_cache_dtype": "fp8"},
    "fp8": {"quantization": "fp8"},
    "fp8-weights": {"quantization": "fp8_weights"},
    "int8": {"quantization": "int8"},
    "w4a8": {"quantization": "w4a8"},
}


class Suite:
    """A model's speed benchmarks. Each is a method that opens its own engine and yields figures."""

    # The names of those methods, as `--only` takes them.
    DEFAULT: ClassVar[tuple[str, ...]] = ("request", "concurrent", "startup")
    PARALLEL: ClassVar[tuple[str, ...]] = ("request", "concurrent")  # the default if the options give a layout
    OPTIONAL: ClassVar[tuple[str, ...]] = ("int8", "fp8", "spectrum", "shares", "rollout", "sleep", "update")

    LAYOUTS: ClassVar[Sequence[Mapping[str, int]]] = ({}, {"gpus": 2})  # for `shares`, unless the options give one
    # The lengths that flags may set, with their defaults. A side of 0 leaves the size to the model.
    LENGTHS: ClassVar[Mapping[str, int]] = {"prompt": 16, "side": 0}

    def __init__(self, model: str, options: Mapping[str, Any], lengths: Mapping[str, int], repeats: int) -> None:
        if unsupported := [name for name in lengths if name not in self.LENGTHS]:
            flag = unsupported[0] if unsupported[0] == "side" else f"{unsupported[0]}-tokens"
            raise InputError(f"--{flag} has no meaning for {model}; leave it out.")
        self.model, self.lengths, self.repeats = model, {**self.LENGTHS, **lengths}, repeats
        # Every request prefills its whole prompt, so that no figure depends on an earlier request's cache.
        self.options: dict[str, Any] = {"enable_prefix_caching": False, **options}
        self.random = random.Random(0)
        self.meta_model = open_on_meta(model, self.options)
        self.device = choose_device(Options(**self.options))
        self.parallel = Options(**self.options).parallel
        self.fp8_attention = Options(**self.options).diffusion_kv_cache_dtype == "fp8"
        on_one_gpu = self.device.type == "cuda" and not self.parallel  # rooflines are for one GPU
        self.ceilings = Ceilings.measure(self.device) if on_one_gpu else None

    @classmethod
    def without_model(cls, options: Mapping[str, Any], lengths: Mapping[str, int], repeats: int) -> Self:
        """Return the suite that runs if no model is named. Only the built-in model's family is asked."""
        raise InputError("Name the model to measure with --model.")

    def default_benchmarks(self) -> list[str]:
        """Return the benchmarks to run without `--only`."""
        return list(self.PARALLEL if self.parallel else self.DEFAULT)

    def request(self) -> Iterator[Figure]:
        """Time a whole request, a denoising step and a decode step, and report memory."""
        return self._single_requests("")

    def _single_requests(self, prefix: str, **options: Any) -> Iterator[Figure]:
        with self.open(**options) as engine:
            first = engine.generate(self.make_request(num_inference_steps=1))  # compiles the kernels
            requests = [self.make_request() for _ in range(self.repeats)]
            yield from time_requests(engine, f"{prefix}whole request", requests)
            denoising = self.make_request(num_inference_steps=TIMED_STEPS + 1, **engine.family.replay_fields(first))
            yield Figure(f"{prefix}denoising step", "ms", step_ms(engine, denoising), self.step_floor(first))
            if first.token_ids:
                result = engine.generate(self.make_request(num_inference_steps=1))
                yield Figure(f"{prefix}AR token", "ms", [token_ms(result)], self.token_floor(first))
            yield from self.peak_memory(f"{prefix}peak memory", engine)
            if overheads := list(self.first_run_overheads(engine)):
                yield Figure(f"{prefix}extra for a new prompt length and size", "s", overheads)

    def int8(self) -> Iterator[Figure]:
        """Measure the same as `request`, in INT8."""
        return self._single_requests("INT8 ", quantization="int8")

    def fp8(self) -> Iterator[Figure]:
        """Measure the same as `request`, in FP8."""
        return self._single_requests("FP8 ", quantization="fp8")

    def spectrum(self) -> Iterator[Figure]:
        """Time a whole request without a step cache and with Spectrum, or with the cache that the options name."""
        backend, medians = self.options.get("cache_backend", "spectrum"), []
        no_cache = {"cache_backend": "none", "cache_config": {}}
        for name, options in (("no step cache", no_cache), (backend, {"cache_backend": backend})):
            with self.open(**options) as engine:
                engine.generate(self.make_request(num_inference_steps=1))  # compiles the kernels
                whole, *parts = time_requests(engine, name, [self.make_request() for _ in range(self.repeats)])
            medians.append(statistics.median(whole.samples))
            yield from (whole, *parts)
        yield Figure(f"{backend}: time over that without a step cache", "times", [medians[1] / medians[0]])

    def concurrent(self) -> Iterator[Figure]:
        """Time several requests that are submitted together."""
        with self.open() as engine:
            engine.generate(self.make_request(num_inference_steps=1))
            burst = [self.make_request() for _ in range(CONCURRENT)]
            yield from time_burst(engine, f"{CONCURRENT} requests at once", [burst])

    def startup(self) -> Iterator[Figure]:
        """Time a fresh process up to its first image."""
        return first_image(self.model, self.options, self.size, self.device)

    def sleep(self) -> Iterator[Figure]:
        """Time sleeping and waking, in INT8 unless the options name a quantization."""
        with self.open(quantization=self.options.get("quantization", "int8")) as engine:
            engine.generate(self.make_request(num_inference_steps=1))  # compiles the kernels
            yield from time_sleep(engine, self.make_request, self.repeats, self.device)

    def update(self) -> Iterator[Figure]:
        """Time replacing the whole DiT from bfloat16 tensors, in INT8 unless the options name a quantization."""
        with self.open(quantization=self.options.get("quantization", "int8")) as engine:
            engine.generate(self.make_request())  # compiles the kernels, and captures the graphs
            yield from time_update(engine, self.make_request, self.repeats, self.device)

    def rollout(self) -> Iterator[Figure]:
        """Time a rollout against a plain request, in INT8 unless the options name a quantization."""
        with self.open(quantization=self.options.get("quantization", "int8")) as engine:
            yield from time_rollouts(engine, [self.make_request() for _ in range(1 + self.repeats)])

    def shares(self) -> Iterator[Figure]:
        """Time one rank of each parallel layout, with a simulated link in place of its peers."""
        return self._shares(self.make_request, self.options)

    def _shares(self, make_request: Callable[[], Request], options: Mapping[str, Any]) -> Iterator[Figure]:
        for layout in [{}] if self.parallel else self.LAYOUTS:
            yield from share(self.model, {**options, **layout}, make_request)

    @property
    def size(self) -> dict[str, Any]:
        """The request fields for the image's size."""
        side = self.lengths["side"]
        return {"height": side, "width": side} if side else {}

    def make_request(self, **fields: Any) -> Request:
        """Return a whole request with a new prompt and seed."""
        return Request(prompt=self.make_prompt(), seed=self.random.getrandbits(32), **self.size | fields)

    def make_prompt(self) -> str:
        """Return a random prompt. Its words are so common that most tokenizers have one token for each."""
        return " ".join(self.random.choices(WORDS, k=self.lengths["prompt"]))

    def first_run_overheads(self, engine: EngineCore) -> Iterator[float]:
        """Yield how many seconds longer a request of a new length and size takes than its second run, if known."""
        return iter(())

    def step_floor(self, result: Result) -> float | None:
        """Return the roofline of one of `result`'s steps in milliseconds, or None unless its blocks are dense."""
        blocks = self.denoising_blocks()
        shapes = weight_shapes(blocks)
        if self.ceilings is None or not shapes or any(len(shape) != 2 for shape in shapes):
            return None
        heads = [module.heads for block in blocks for module in block.modules() if isinstance(module, SelfAttention)]
        tokens = self.branch_tokens(result)
        branches = 2 if self.meta_model.uses_cfg(result.settings["guidance_scale"]) else 1
        return self.ceilings.pass_ms(
            weights=sum(map(math.prod, shapes)),
            method=select_config(result.settings["quantization"]).method_for("dense_mlp"),
            tokens=branches * tokens,
            keys=tokens,
            attention_width=sum(count * size for count, _, size in heads),
            fp8_attention=self.fp8_attention,
        )

    def denoising_blocks(self) -> Sequence[nn.Module]:
        """Return the blocks that each token of a denoising step passes through once."""
        return [unit.module for unit in self.meta_model.offload_units() if unit.streams and DENOISE in unit.work_kinds]

    def branch_tokens(self, result: Result) -> int:
        """Return the tokens of one guidance branch in a step of `result`."""
        return self.meta_model.step_tokens(Request(prompt="a", **self.size)) // 2

    def token_floor(self, result: Result) -> float | None:
        """Return the roofline of a decode step in milliseconds, which is the time to read its weights, if known."""
        return None

    def open(self, model: str | None = None, **options: Any) -> EngineCore:
        """Start an engine with the suite's options and these, and measure peak memory from here on."""
        reset_peak_memory(self.device)
        engine = EngineCore.open(model or self.model, self.options | options)
        engine.wait_until_started()
        return engine

    def peak_memory(self, name: str, engine: EngineCore) -> Iterator[Figure]:
        if self.device.type != "cuda":
            return
        if isinstance(engine.executor, UniProcExecutor):
            yield from peak_memory(name, self.device)
            yield Figure(f"{name}, planned", "GiB", [engine.loaded.planned_bytes / 2**30])
        else:
            used, reserved = zip(*(status.peak_bytes for status in engine.executor.statuses.values()), strict=True)
            yield from memory_figures(f"{name} of a rank", used, reserved)

    @staticmethod
    def draws_shapes(model: Model) -> bool:
        """Return whether the model was trained on `bench.shapes`, so that `--quality` can score its images."""
        return False

    @staticmethod
    def check_layers(model: str | None, options: Options, prompt: str | None) -> tuple[dict[str, Any], Table]:
        """Return the report of `--check`, and its table."""
        raise InputError(f"--check is not written for {model}; --quality works for any model.")


def open_on_meta(model: str | None, options: Mapping[str, Any]) -> Model:
    """Return the model of this name without its weights."""
    _, build = open_family(model, Options(**options))
    return build_on_meta(build)


def suite_class(model: Model) -> type[Suite]:
    return pkgutil.resolve_name(model.family.bench_suite)


def open_suite(model: str | None, options: Mapping[str, Any], lengths: Mapping[str, int], repeats: int) -> Suite:
    """Return the suite of the model's family. Without a model, the built-in model's family chooses what to measure."""
    if model is None:
        return suite_class(open_on_meta(None, {})).without_model(options, lengths, repeats)
    return suite_class(open_on_meta(model, options))(model, options, lengths, repeats)


def weight_shapes(networks: Sequence[nn.Module]) -> list[tuple[int, ...]]:
    return [module.shape for network in networks for module in network.modules() if isinstance(module, Weight)]
