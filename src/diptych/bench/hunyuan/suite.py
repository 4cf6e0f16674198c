"""The benchmark's parts."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from diptych.bench.ceilings import has_fp8
from diptych.bench.figures import Figure, reset_peak_memory
from diptych.bench.hunyuan.baseline import baseline
from diptych.bench.hunyuan.loading import load_rate
from diptych.bench.hunyuan.meta_model import hunyuan_on_meta
from diptych.bench.hunyuan.workload import Lengths, Workload
from diptych.bench.shares import share
from diptych.bench.startup import first_image
from diptych.bench.suite import LOSSY, TIMED_STEPS, Suite, step_ms, time_requests
from diptych.config.options import Options
from diptych.engine.planning.memory import CONTEXT_BYTES
from diptych.errors import InputError
from diptych.models import open_family
from diptych.models.hunyuan_image3.config import Config, at_layer
from diptych.models.hunyuan_image3.model import HunyuanImage3

INSTRUCT, DISTIL = "tencent/HunyuanImage-3.0-Instruct", "tencent/HunyuanImage-3.0-Instruct-Distil"

_LONG_PROMPT = 5250  # more tokens, as for an input image: 900 MB of keys and values in all
_SMALL_CARD = 24 * 2**30
_BF16_LAYERS = 12  # 55 GiB, so that this part runs on an 80 GB card too


class HunyuanSuite(Suite):
    """Without a `model`: the published Instruct and Distil, with random weights."""

    PARTS = ("request", "distil", "bf16", "baseline", "startup", "load", "shares", "lossy", "handoff", "small")
    LAYOUTS = (
        {},
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 4},
        {"tensor_parallel_size": 2, "ulysses_degree": 2, "ar_tensor_parallel_size": 4},
        {"tensor_parallel_size": 2, "cfg_parallel_size": 2, "ar_tensor_parallel_size": 4},
        {"tensor_parallel_size": 2, "gpus": 8},
    )
    LENGTHS = dataclasses.asdict(Lengths())

    def __init__(self, model: str | None, options: Mapping[str, Any], lengths: Mapping[str, int], repeats: int) -> None:
        super().__init__(
            model or INSTRUCT, {**({} if model else {"load_format": "dummy"}), **options}, lengths, repeats
        )
        self._fast_model, self._config = model or DISTIL, self._blueprint().config

    def usual_parts(self) -> list[str]:
        return [part for part in super().usual_parts() if part != "distil" or self._fast_model != self.model]

    def request(self) -> Iterator[Figure]:
        with self._work(self.model) as work:
            yield from time_requests(work.engine, "whole request", [work.whole() for _ in range(self.repeats)])
            samples = step_ms(work.engine, work.picture(TIMED_STEPS + 1))
            yield Figure("denoising step", "ms", samples, self._step_floor(work))
            samples = [work.token_ms(1) for _ in range(self.repeats)]
            yield Figure("AR token, batch 1", "ms", samples, self._token_floor(work))
            yield Figure("AR step, batch 8", "ms", [work.token_ms(8) for _ in range(self.repeats)])
            work.engine.generate(work.edit().model_copy(update={"num_inference_steps": 1}))
            yield from time_requests(work.engine, "edit with one image", [work.edit()])
            yield from self.peak_memory("peak memory", work.engine)
            if not Options(**self.options).parallel:
                with work.expert_loads() as loads:
                    work.engine.generate(work.picture(1))
                yield Figure("tokens an expert in a step", "tokens", torch.cat(loads).tolist())

    def distil(self) -> Iterator[Figure]:
        with self._work(self._fast_model) as work:
            yield from time_requests(work.engine, "Distil request", [work.whole() for _ in range(self.repeats)])

    def bf16(self) -> Iterator[Figure]:
        layers = min(self._config.num_hidden_layers, _BF16_LAYERS)
        with self._work(self.model, dtype="bfloat16", quantization="none", **self._with_layers(layers)) as work:
            floor = self._step_floor(work)
            samples = [ms / layers for ms in step_ms(work.engine, work.picture(TIMED_STEPS + 1))]
            yield Figure(f"bfloat16: one layer of a step ({layers} resident)", "ms", samples, floor and floor / layers)

    def baseline(self) -> Iterator[Figure]:
        tokens = (self._config.image_base_size // 16) ** 2
        yield from baseline(self._config, self.lengths["context"], tokens, self.device)

    def startup(self) -> Iterator[Figure]:
        reset_peak_memory(self.device)
        yield from first_image(self._fast_model, self.options, {"bot_task": "image", "aspect_ratio": "1:1"})

    def load(self) -> Iterator[Figure]:
        options: dict[str, Any] = self.options | {"load_format": "auto", "hf_overrides": {}, "revision": None}
        options["enforce_eager"] = True
        if has_fp8(self.device):
            options.setdefault("quantization", "fp8")  # as the whole model would be
        blueprint = self._blueprint(**self._with_layers(min(self._config.num_hidden_layers, 2)))
        yield from load_rate(blueprint, options, self.device)

    def shares(self) -> Iterator[Figure]:
        fp8 = {"quantization": "fp8"} if has_fp8(self.device) else {}  # as one device would run it
        steps, lengths = self._blueprint().defaults.diff_infer_steps, Lengths(**self.lengths)
        for options in self.layouts():
            yield from share(self.model, fp8 | options, lambda engine: Workload(engine, lengths).whole(), steps)

    def lossy(self) -> Iterator[Figure]:
        for name, options in LOSSY.items():
            with self._work(self.model, **{"max_num_seqs": 1, **options}) as work:
                if "cache_backend" not in options:
                    yield Figure(f"{name}: denoising step", "ms", step_ms(work.engine, work.picture(TIMED_STEPS // 2)))
                    yield Figure(f"{name}: AR token", "ms", [work.token_ms(1)])
                    continue
                timings = work.engine.generate(work.whole()).timings
                yield Figure(f"{name}: whole request", "s", [timings["total_seconds"]])
                yield Figure(f"{name}: cached steps", "steps", [timings["cached_steps"]])

    def handoff(self) -> Iterator[Figure]:
        """Both stages share the device, with few experts. Their keys and values are of the full size."""
        few = {"num_experts": self._config.moe_topk, "moe_intermediate_size": 256} if self.device.type == "cuda" else {}
        options: dict[str, Any] = {
            "connector": "auto",
            "gpus": 1,
            "max_num_seqs": 1,
            "load_format": "dummy",
        } | self.options
        options["hf_overrides"] = self.options.get("hf_overrides", {}) | few
        with self.open(self.model, **options) as engine:
            work = Workload(
                engine,
                Lengths(prompt=self.lengths["prompt"] + _LONG_PROMPT * bool(few), reasoning=self.lengths["reasoning"]),
            )
            _, *results = [engine.generate(work.whole(num_inference_steps=1)) for _ in range(self.repeats + 1)]
            page = work.model.transformer.page_shape._replace(dtype=getattr(torch, results[0].settings["dtype"])).bytes
        name, timings = f"handoff by {results[0].settings['connector']}", [result.timings for result in results]
        yield Figure(f"{name}: keys and values", "MB", [own["phase_reused_tokens"] * page / 1e6 for own in timings])
        yield Figure(f"{name}: from pool to pool", "ms", [1e3 * own["handoff_seconds"] for own in timings])

    def small(self) -> Iterator[Figure]:
        """Distil without reasoning, with the allocator held to what a 24 GiB card leaves it."""
        if self.device.type != "cuda":
            raise InputError("The part 'small' caps a GPU's memory, and there is none; leave it out.")
        total = torch.cuda.get_device_properties(self.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min((_SMALL_CARD - CONTEXT_BYTES) / total, 1), self.device)
        try:
            with self._work(self._fast_model, gpu_memory_utilization=min(_SMALL_CARD / total, 1)) as work:
                requests = [work.picture(work.model.defaults.diff_infer_steps) for _ in range(self.repeats)]
                yield from time_requests(work.engine, "Distil in 24 GiB", requests)
                yield from self.peak_memory("peak memory in 24 GiB", work.engine)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, self.device)

    def _with_layers(self, layers: int) -> dict[str, Any]:
        return {
            "load_format": "dummy",
            "hf_overrides": {**self.options.get("hf_overrides", {}), "num_hidden_layers": layers},
        }

    def _blueprint(self, **options: Any) -> HunyuanImage3:
        return hunyuan_on_meta(open_family(self.model, Options(**self.options | options))[1])

    @contextmanager
    def _work(self, model: str, **options: Any) -> Iterator[Workload]:
        with self.open(model, **options) as engine:
            work = Workload(engine, Lengths(**self.lengths))
            engine.generate(work.picture(1))  # compiles the kernels
            yield work

    def _step_floor(self, work: Workload) -> float | None:
        if self.ceilings is None:
            return None
        config, template = work.model.config, work.model.template
        tokens, branches = len(template.picture(template.square)), 1 if config.cfg_distilled else 2
        width = config.num_attention_heads * config.attention_head_dim * config.num_hidden_layers
        keys = self.lengths["context"] + tokens
        method = work.quant.method_for("routed_expert")
        return self.ceilings.pass_ms(_active_weights(config), method, branches * tokens, keys, width)

    def _token_floor(self, work: Workload) -> float | None:
        config = work.model.config
        shape = _active_weights(config) // config.hidden_size, config.hidden_size
        read = work.quant.method_for("routed_expert").nbytes(shape, torch.bfloat16)
        read += 2 * config.vocab_size * config.hidden_size
        return self.ceilings.read_ms(read) if self.ceilings else None


def _active_weights(config: Config) -> int:
    """Those of the layers that one token meets."""
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.attention_head_dim
    units = sum(
        at_layer(config.moe_intermediate_size, layer)
        * (at_layer(config.moe_topk, layer) + at_layer(config.num_shared_expert, layer))
        for layer in range(config.num_hidden_layers)
    )
    return config.hidden_size * (config.num_hidden_layers * attention + 3 * units)
