"""The benchmark's parts. Each opens its own engine, so that any can run alone."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from diptych.bench import startup
from diptych.bench.baseline import baseline
from diptych.bench.blueprint import hunyuan_blueprint
from diptych.bench.ceilings import Ceilings
from diptych.bench.figures import Figure
from diptych.bench.workload import Lengths, Workload
from diptych.engine import Engine
from diptych.engine.hardware import choose_device
from diptych.models import open_family
from diptych.models.hunyuan_image3.model import HunyuanImage3
from diptych.options import Options
from diptych.request import Request

INSTRUCT, DISTIL = "tencent/HunyuanImage-3.0-Instruct", "tencent/HunyuanImage-3.0-Instruct-Distil"

_TIMED_STEPS = 12
_BF16_LAYERS = 12  # 55 GiB, so that this part runs on an 80 GB card too


class Suite:
    """Without a `model`: the published Instruct and Distil, with random weights."""

    def __init__(self, model: str | None, options: Mapping[str, Any], lengths: Lengths, repeats: int) -> None:
        self._model, self._fast_model = model or INSTRUCT, model or DISTIL
        # Every request pays for its whole prompt: no figure rests on an earlier request's cache.
        self._options = {"enable_prefix_caching": False, **({} if model else {"load_format": "dummy"}), **options}
        self._lengths, self._repeats = lengths, repeats
        self._device = choose_device(Options(**self._options))
        self._config = self._blueprint().config
        self._ceilings = Ceilings.measure(self._device) if self._device.type == "cuda" else None

    def ceilings(self) -> Iterator[Figure]:
        yield from self._ceilings.figures() if self._ceilings else ()

    def request(self) -> Iterator[Figure]:
        with self._open(self._model) as work:
            yield from self._whole(work, "whole request", [work.whole() for _ in range(self._repeats)])
            yield Figure("denoising step", "ms", work.step_ms(_TIMED_STEPS), self._step_floor(work))
            floor = self._ceilings.token_ms(work.model.config, work.fp8) if self._ceilings else None
            yield Figure("AR token, batch 1", "ms", [work.token_ms(1) for _ in range(self._repeats)], floor)
            yield Figure("AR step, batch 8", "ms", [work.token_ms(8) for _ in range(self._repeats)])
            work.engine.generate(work.edit().model_copy(update={"num_inference_steps": 1}))
            yield from self._whole(work, "edit with one image", [work.edit()])
            if self._device.type == "cuda":
                yield Figure("peak memory, reserved", "GiB", [torch.cuda.max_memory_reserved(self._device) / 2**30])
            with work.expert_loads() as loads:
                work.engine.generate(work.picture(1))
            yield Figure("tokens an expert in a step", "tokens", torch.cat(loads).tolist())

    def distil(self) -> Iterator[Figure]:
        with self._open(self._fast_model) as work:
            yield from self._whole(work, "Distil request", [work.whole() for _ in range(self._repeats)])

    def bf16(self) -> Iterator[Figure]:
        layers = min(self._config.num_hidden_layers, _BF16_LAYERS)
        with self._open(self._model, dtype="bfloat16", quantization="none", **self._with_layers(layers)) as work:
            floor = self._step_floor(work)
            samples = [ms / layers for ms in work.step_ms(_TIMED_STEPS)]
            yield Figure(f"bfloat16: one layer of a step ({layers} resident)", "ms", samples, floor and floor / layers)

    def baseline(self) -> Iterator[Figure]:
        yield from baseline(
            self._config, self._lengths.context, (self._config.image_base_size // 16) ** 2, self._device
        )

    def startup(self) -> Iterator[Figure]:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        yield from startup.first_image(self._fast_model, self._options)

    def load(self) -> Iterator[Figure]:
        options: dict[str, Any] = self._options | {
            "load_format": "auto",
            "hf_overrides": {},
            "revision": None,
            "enforce_eager": True,
        }
        if self._ceilings and True in self._ceilings.flops:
            options.setdefault("quantization", "fp8")  # as the whole model would be
        blueprint = self._blueprint(**self._with_layers(min(self._config.num_hidden_layers, 2)))
        yield from startup.load_rate(blueprint, options, self._device)

    def _with_layers(self, layers: int) -> dict[str, Any]:
        return {
            "load_format": "dummy",
            "hf_overrides": {**self._options.get("hf_overrides", {}), "num_hidden_layers": layers},
        }

    def _blueprint(self, **options: Any) -> HunyuanImage3:
        return hunyuan_blueprint(open_family(self._model, Options(**self._options | options))[1])

    @contextmanager
    def _open(self, model: str, **options: Any) -> Iterator[Workload]:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        with Engine(model, **self._options | options) as engine:
            work = Workload(engine, self._lengths)
            engine.generate(work.picture(1))  # compiles the kernels
            yield work

    def _step_floor(self, work: Workload) -> float | None:
        if self._ceilings is None:
            return None
        config, template = work.model.config, work.model.template
        tokens = len(template.picture(template.square))
        branches = 1 if config.cfg_distilled else 2
        return self._ceilings.step_ms(config, work.fp8, branches * tokens, self._lengths.context + tokens)

    def _whole(self, work: Workload, name: str, requests: list[Request]) -> Iterator[Figure]:
        seconds, results = [], []
        for request in requests:
            began = time.perf_counter()
            results.append(work.engine.generate(request))
            seconds.append(time.perf_counter() - began)
        steps, precision = (
            results[0].settings["num_inference_steps"],
            "FP8" if work.fp8 else results[0].settings["dtype"],
        )
        yield Figure(f"{name} ({precision}, {len(results[0].token_ids)} tokens, {steps} steps)", "s", seconds)
        for part in ("encode", "prefill", "decode", "denoise", "decode_image"):
            if any(samples := [result.timings[f"{part}_seconds"] for result in results]):
                yield Figure(f"{name}: {part}", "s", samples)
        yield Figure(f"{name}: reused", "tokens", [result.timings["reused_tokens"] for result in results])
