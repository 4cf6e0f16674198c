"""The speed benchmarks of HunyuanImage-3.0."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from huggingface_hub import save_torch_state_dict

from diptych.bench.ceilings import default_eight_bits
from diptych.bench.figures import Figure, reset_peak_memory
from diptych.bench.rollout import time_rollouts
from diptych.bench.sleep import time_sleep
from diptych.bench.suite import LOSSY, Suite, open_on_meta
from diptych.bench.timing import CONCURRENT, TIMED_STEPS, first_image, noise_image, step_ms, time_burst, time_requests
from diptych.engine.core import EngineCore
from diptych.engine.planning.memory import CONTEXT_BYTES
from diptych.engine.planning.memory_plan import GIB
from diptych.errors import InputError
from diptych.models.hunyuan_image3 import DISTIL, FAMILY, INSTRUCT
from diptych.models.hunyuan_image3.bench.baseline import baseline
from diptych.models.hunyuan_image3.bench.check import check_layers
from diptych.models.hunyuan_image3.bench.workload import Workload
from diptych.models.hunyuan_image3.config import Config, at_layer
from diptych.models.hunyuan_image3.model import HunyuanImage3
from diptych.quant import QuantMethod, Role, select_config
from diptych.request import Request
from diptych.runtime.model import Model

_LONG_PROMPT = 5250  # extra tokens, as an input image would add: 900 MB of KV cache in all
_BF16_LAYERS = 12  # 55 GiB, so that this benchmark runs on an 80 GB card too
_SHARD_BYTES = 5 * 10**9  # as published


class HunyuanSuite(Suite):
    """The benchmarks of HunyuanImage-3.0. Without a model they use Instruct and Distil, with random weights."""

    DEFAULT = ("request", "distil", "burst", "mixed", "bf16", "baseline", "startup", "load")
    PARALLEL = ("request", "distil", "burst", "mixed")
    OPTIONAL = ("shares", "lossy", "handoff", "small", "smallest", "rollout", "sleep")
    LAYOUTS = (
        {},
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 4},
        {"tensor_parallel_size": 2, "ulysses_degree": 2, "ar_tensor_parallel_size": 4},
        {"tensor_parallel_size": 2, "cfg_parallel_size": 2, "ar_tensor_parallel_size": 4},
        {"tensor_parallel_size": 2, "gpus": 8},
        {"pipeline_parallel_size": 4},
    )
    # In tokens: a whole request's prompt with its template, its reasoning, and what precedes a timed step or token.
    LENGTHS = {"prompt": 1250, "reasoning": 400, "context": 1600}  # noqa: RUF012

    meta_model: HunyuanImage3
    _distil_model: str | None = None  # None if the model that was named is measured in its place

    check_layers = staticmethod(check_layers)

    @classmethod
    def without_model(cls, options: Mapping[str, Any], lengths: Mapping[str, int], repeats: int) -> Self:
        suite = cls(INSTRUCT, {"load_format": "dummy", **options}, lengths, repeats)
        suite._distil_model = DISTIL
        return suite

    @staticmethod
    def draws_shapes(model: Model) -> bool:
        """Only the built-in model, as shipped or retrained, declares a scope."""
        return isinstance(model, HunyuanImage3) and model.defaults.scope is not None

    def default_benchmarks(self) -> list[str]:
        left_out = () if self._distil_model else ("distil", "burst", "mixed")
        return [name for name in super().default_benchmarks() if name not in left_out]

    def request(self) -> Iterator[Figure]:
        """Time a whole request, a denoising step, a decode step and an edit, and report memory and expert load."""
        repeats = range(self.repeats)
        with self._workload() as (engine, workload):
            engine.generate(workload.whole_request(num_inference_steps=1))  # captures decoding's CUDA graph
            yield from time_requests(engine, "whole request", [workload.whole_request() for _ in repeats])
            samples = step_ms(engine, workload.image_request(TIMED_STEPS + 1))
            yield Figure("denoising step", "ms", samples, self._step_floor(engine, workload))
            samples = [workload.token_ms(engine, 1) for _ in repeats]
            yield Figure("AR token, batch 1", "ms", samples, self._token_floor(engine, workload))
            yield Figure("AR step, batch 8", "ms", [workload.token_ms(engine, 8) for _ in repeats])
            edit = {"images": [noise_image(workload.side)]}
            engine.generate(workload.whole_request(num_inference_steps=1).model_copy(update=edit))
            yield from time_requests(engine, "edit with one image", [workload.whole_request().model_copy(update=edit)])
            yield from self.peak_memory("peak memory", engine)
            if not self.parallel:
                with workload.expert_loads() as loads:
                    engine.generate(workload.image_request(1))
                yield Figure("tokens an expert in a step", "tokens", torch.cat(loads).tolist())

    def distil(self) -> Iterator[Figure]:
        """Time a whole request on the distilled model."""
        with self._workload(self._distil_model) as (engine, workload):
            yield from time_requests(engine, "Distil request", [workload.whole_request() for _ in range(self.repeats)])

    def burst(self) -> Iterator[Figure]:
        """Time several Distil requests without reasoning that arrive together."""
        with self._workload(self._distil_model) as (engine, workload):
            bursts = [[workload.image_request() for _ in range(CONCURRENT)] for _ in range(self.repeats)]
            yield from time_burst(engine, f"{CONCURRENT} Distil requests at once", bursts)

    def mixed(self) -> Iterator[Figure]:
        """Time a Distil image without reasoning and an answer, each alone and both together."""
        with self._workload(self._distil_model) as (engine, workload):

            def seconds(*kinds: Callable[[], Request]) -> list[float]:
                runs = [engine.generate([kind() for kind in kinds]) for _ in range(self.repeats)]
                return [max(result.timings["total_seconds"] for result in results) for results in runs]

            image, answer = seconds(workload.image_request), seconds(workload.text_request)
            together = seconds(workload.image_request, workload.text_request)
        yield Figure("Distil without reasoning, alone", "s", image)
        yield Figure(f"an answer of {self.lengths['reasoning'] // 2} tokens, alone", "s", answer)
        yield Figure("both together", "s", together)

    def sleep(self) -> Iterator[Figure]:
        """Time sleeping and waking. The image that follows has one step, and no reasoning."""
        with self._workload(quantization=self.options.get("quantization", "int8")) as (engine, workload):
            yield from time_sleep(engine, lambda: workload.image_request(1), self.repeats, self.device)

    def rollout(self) -> Iterator[Figure]:
        """Time a whole request with the log-probabilities of both phases, against one without."""
        with self._workload(quantization=self.options.get("quantization", "int8")) as (engine, workload):
            yield from time_rollouts(engine, [workload.whole_request() for _ in range(1 + self.repeats)])

    def bf16(self) -> Iterator[Figure]:
        """Time one layer of an unquantized denoising step, on as many layers as fit on one GPU."""
        layers = min(self.meta_model.config.num_hidden_layers, _BF16_LAYERS)
        with self._workload(dtype="bfloat16", quantization="none", **self._with_layers(layers)) as (engine, workload):
            floor = self._step_floor(engine, workload)
            samples = [ms / layers for ms in step_ms(engine, workload.image_request(TIMED_STEPS + 1))]
            layer_floor = None if floor is None else floor / layers
            yield Figure(f"bfloat16: one layer of a step ({layers} resident)", "ms", samples, layer_floor)

    def baseline(self) -> Iterator[Figure]:
        """Time transformers' layer of the same shapes."""
        tokens = (self.meta_model.config.image_base_size // 16) ** 2
        yield from baseline(self.meta_model.config, self.lengths["context"], tokens, self.device)

    def startup(self) -> Iterator[Figure]:
        """Time a fresh process up to its first image."""
        fields = {"bot_task": "image", "aspect_ratio": "1:1"}
        return first_image(self._distil_model or self.model, self.options, fields, self.device)

    def load(self) -> Iterator[Figure]:
        """Measure how fast a checkpoint of two layers loads, from disk and from the page cache."""
        options: dict[str, Any] = self.options | {"load_format": "auto", "hf_overrides": {}, "revision": None}
        options["enforce_eager"] = True
        options = default_eight_bits(self.device) | options  # as the whole model would be
        two_layers = self._with_layers(min(self.meta_model.config.num_hidden_layers, 2))
        with tempfile.TemporaryDirectory() as folder:
            size = _write_checkpoint(open_on_meta(self.model, self.options | two_layers), Path(folder), self.device)
            for source in ("disk", "the page cache"):
                with EngineCore.open(folder, options) as engine:
                    engine.wait_until_started()
                    seconds = max(rank.load_seconds for rank in engine.rank_reports)
                yield Figure(f"loading {size / 1e9:.1f} GB from {source}", "GB/s", [size / 1e9 / seconds])

    def shares(self) -> Iterator[Figure]:
        """Time one rank of each parallel layout, with a simulated link in place of its peers."""
        precision = default_eight_bits(self.device)  # as one device would run it
        return self._shares(Workload(self.meta_model, self.lengths).whole_request, precision | self.options)

    def lossy(self) -> Iterator[Figure]:
        """Time each lossy setting."""
        for name, options in LOSSY.items():
            with self._workload(**{"max_num_seqs": 1, **options}) as (engine, workload):
                if "cache_backend" not in options:
                    steps = step_ms(engine, workload.image_request(TIMED_STEPS // 2))
                    yield Figure(f"{name}: denoising step", "ms", steps)
                    yield Figure(f"{name}: AR token", "ms", [workload.token_ms(engine, 1)])
                    continue
                timings = engine.generate(workload.whole_request()).timings
                yield Figure(f"{name}: whole request", "s", [timings["total_seconds"]])
                yield Figure(f"{name}: cached steps", "steps", [timings["cached_steps"]])

    def handoff(self) -> Iterator[Figure]:
        """Time the KV transfer between two stages.

        Both stages share the device, so the model has few experts. Its KV cache is of the full size.
        """
        options: dict[str, Any] = {"connector": "auto", "gpus": 1, "max_num_seqs": 1, "load_format": "dummy"}
        options |= self.options
        lengths = dict(self.lengths)
        if self.device.type == "cuda":
            few_experts = {"num_experts": self.meta_model.config.moe_topk, "moe_intermediate_size": 256}
            options["hf_overrides"] = options.get("hf_overrides", {}) | few_experts
            lengths["prompt"] += _LONG_PROMPT
        with self.open(**options) as engine:
            workload = Workload(engine.model, lengths)
            settings = engine.generate(workload.whole_request(num_inference_steps=1)).settings
            runs = [engine.generate(workload.whole_request(num_inference_steps=1)).timings for _ in range(self.repeats)]
        page = workload.model.ar_model.page_shape._replace(dtype=getattr(torch, settings["dtype"]))
        name = f"handoff by {settings['connector']}"
        yield Figure(f"{name}: keys and values", "MB", [run["phase_reused_tokens"] * page.bytes / 1e6 for run in runs])
        yield Figure(f"{name}: from pool to pool", "ms", [1e3 * run["handoff_seconds"] for run in runs])

    def small(self) -> Iterator[Figure]:
        """Time Distil with and without reasoning, and a token, with the memory of a 24 GiB GPU."""
        yield from self._on_small_card(24)

    def smallest(self) -> Iterator[Figure]:
        """Measure the same with the memory of a 12 GiB GPU."""
        yield from self._on_small_card(12)

    def _on_small_card(self, gib: int) -> Iterator[Figure]:
        """Limit the allocator to what it would have on a GPU of this size. The bus and the kernels stay this GPU's."""
        if self.device.type != "cuda":
            raise InputError("The benchmarks 'small' and 'smallest' cap a GPU's memory, but there is no GPU.")
        total = torch.cuda.get_device_properties(self.device).total_memory
        reset_peak_memory(self.device)
        # Earlier benchmarks leave cuBLAS's workspaces behind. The engine's budget comes on top of those.
        limit = gib * GIB - CONTEXT_BYTES + torch.cuda.memory_allocated(self.device)
        torch.cuda.set_per_process_memory_fraction(min(limit / total, 1), self.device)
        try:
            utilization = min(gib * GIB / total, 1)
            with self._workload(self._distil_model, gpu_memory_utilization=utilization) as (engine, workload):
                for n, name in ((1, f"Distil in {gib} GiB"), (4, f"Distil in {gib} GiB, n=4")):
                    requests = [workload.image_request(n=n) for _ in range(self.repeats)]
                    yield from time_requests(engine, name, requests)
                yield Figure(f"AR token in {gib} GiB", "ms", [workload.token_ms(engine, 1)])
                yield from time_requests(engine, f"Distil in {gib} GiB, with reasoning", [workload.whole_request()])
                yield from self.peak_memory(f"peak memory in {gib} GiB", engine)
                yield Figure(f"host memory beside {gib} GiB", "GiB", [psutil.Process().memory_info().rss / GIB])
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, self.device)

    def _with_layers(self, layers: int) -> dict[str, Any]:
        """Return the options for a model of fewer layers, with random weights."""
        return {
            "load_format": "dummy",
            "hf_overrides": {**self.options.get("hf_overrides", {}), "num_hidden_layers": layers},
        }

    @contextmanager
    def _workload(self, model: str | None = None, **options: Any) -> Iterator[tuple[EngineCore, Workload]]:
        """Yield a new engine that is warmed up, and a workload for it."""
        with self.open(model, **options) as engine:
            workload = Workload(engine.model, self.lengths)
            engine.generate(workload.image_request(1))  # compiles the kernels
            yield engine, workload

    def _step_floor(self, engine: EngineCore, workload: Workload) -> float | None:
        """Return the roofline of a denoising step in milliseconds, or None without measured ceilings."""
        if self.ceilings is None:
            return None
        config, template = workload.model.config, workload.model.template
        tokens, branches = len(template.image_tokens(template.square)), 1 if config.cfg_distilled else 2
        width = config.num_attention_heads * config.attention_head_dim * config.num_hidden_layers
        keys = self.lengths["context"] + tokens
        weights, method = sum(_active_weights(config).values()), _method(engine, "routed_expert")
        return self.ceilings.pass_ms(weights, method, branches * tokens, keys, width, self.fp8_attention)

    def _token_floor(self, engine: EngineCore, workload: Workload) -> float | None:
        """Return the roofline of a decode step in milliseconds: the time to read its weights once."""
        config = workload.model.config
        read = 2 * config.vocab_size * config.hidden_size
        for role, count in _active_weights(config).items():
            shape = count // config.hidden_size, config.hidden_size
            read += _method(engine, role).nbytes(shape, torch.bfloat16)
        return self.ceilings.read_ms(read) if self.ceilings else None


def _write_checkpoint(model: Model, folder: Path, device: torch.device) -> int:
    """Write a bfloat16 checkpoint with random weights, drop it from the page cache, and return its bytes."""
    assert isinstance(model, HunyuanImage3)
    tensors = {}
    for name, weight_loader in model.weight_loaders().items():
        noise = torch.randn(tuple(weight_loader.shape), dtype=torch.bfloat16, device=device)
        tensors[name] = model.random_weight(name, noise).cpu()
    save_torch_state_dict(tensors, folder, max_shard_size=_SHARD_BYTES)
    for name, text in {
        "config.json": json.dumps(model.config.model_dump() | {"model_type": FAMILY.model_type}),
        "generation_config.json": model.defaults.model_dump_json(),
        "tokenizer.json": model.template.tokenizer.to_json(),
        "tokenizer_config.json": "{}",
    }.items():
        (folder / name).write_text(text, encoding="utf-8")
    shards = list(folder.glob("*.safetensors"))
    for shard in shards:
        with shard.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(shard.stat().st_size for shard in shards)


def _method(engine: EngineCore, role: Role) -> QuantMethod:
    return select_config(engine.rank_reports[-1].settings["quantization"]).for_moe_model().method_for(role)


def _active_weights(config: Config) -> dict[Role, int]:
    """Return the number of parameters in the decoder layers that are active for one token, by role."""
    layers = range(config.num_hidden_layers)

    def of_experts(counts: int | list[int]) -> int:
        return 3 * sum(at_layer(config.moe_intermediate_size, layer) * at_layer(counts, layer) for layer in layers)

    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.attention_head_dim
    rows: dict[Role, int] = {
        "attention": len(layers) * attention,
        "routed_expert": of_experts(config.moe_topk),
        "shared_expert": of_experts(config.num_shared_expert),
    }
    return {role: count * config.hidden_size for role, count in rows.items()}
