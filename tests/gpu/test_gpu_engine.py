"""The whole engine on a GPU. The real-size tests want about 60 GiB; run with -s to see the errors measured."""

import functools
import gc
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

import loras
from diptych import Engine, OutOfMemoryError, Request
from diptych.bench import eval
from diptych.bench.ceilings import has_fp8
from diptych.config.options import Options
from diptych.engine.api import core_of
from diptych.engine.planning import hardware, memory
from diptych.kernels.attention import BlockTables
from diptych.kv.pool import PagePool
from diptych.layers.batch import PagedBatch, Row, SpanBatch
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import NO_LORA
from diptych.layers.weight_loader import find_weight_loaders
from diptych.loader.weights import load_dummy_weights
from diptych.models.hunyuan_image3 import weights
from diptych.models.hunyuan_image3.backbone import Backbone
from diptych.models.hunyuan_image3.config import Config
from diptych.models.hunyuan_image3.presets import PRESETS
from diptych.models.hunyuan_image3.sequence import TokenSequence
from diptych.models.hunyuan_image3.vae import Vae
from diptych.quant import select_config
from support import REQUEST_CASES, WIDE, Case, pages_in_use, quick, relative_error, small_request

pytestmark = pytest.mark.gpu

INSTRUCT = "tencent/HunyuanImage-3.0-Instruct"
TURBO = "Tongyi-MAI/Z-Image-Turbo"
CUDA = torch.device("cuda")
TWO_LAYERS = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": 2}, "kv_cache_memory_bytes": 2**28}
# A tuned path may be this much further from float32 than the plain path in its own precision is.
SLACK = 1.2

precisions = pytest.mark.parametrize("quantization", ["none", "fp8", "int8", "w4a8"])


@pytest.fixture(autouse=True)
def needs_fp8(request):
    if "fp8" in request.node.name and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 arithmetic")


def tuned_config(**fields):
    return BuildConfig(kernels=hardware.choose_build_config(Options(), CUDA).kernels, **fields)


def randomized(make, draw=weights.random_weight):
    with torch.device("meta"):
        module = make()
    module.requires_grad_(False).to_empty(device=CUDA)
    load_dummy_weights(find_weight_loaders(module), draw, CUDA)
    return module


@pytest.mark.parametrize("checkpoint", ["tiny-base", "tiny-instruct", "tiny-distil"])
def test_cases_in_float32(checkpoint, checkpoints, stored_noise, caplog):
    cases = [case for case in REQUEST_CASES if case.checkpoint == checkpoint]
    with Engine(checkpoints / checkpoint, dtype="float32") as engine:
        for case, result in zip(cases, engine.generate([case.request() for case in cases]), strict=True):
            case.check(result)
    assert "plain PyTorch" in caplog.text


@pytest.mark.parametrize("name", ["t2i_direct", "edit_three", "distil_t2i", "base_t2i"])
def test_tiny_checkpoints_on_the_tuned_path(name, checkpoints, stored_noise):
    case = Case(name)
    with Engine(checkpoints / case.checkpoint) as engine:
        error = relative_error(engine.generate(case.request()).latents, case.tensors["final_latents"])
    print(f"{name}: bfloat16 final latents are off by {error:.3f}")
    assert error < 0.14  # twice the 7% of the publisher's own code in bfloat16 on t2i_direct


def three_passes(build_config):
    """What three real-size layers add to a prefill, a guided denoising step, and a decoded token."""
    config = Config.read(PRESETS[INSTRUCT][0], {"num_hidden_layers": 3, "vocab_size": 64})
    backbone = randomized(lambda: Backbone(config, build_config))
    pool = PagePool(backbone.page_shape, 1601, CUDA).storage
    generator = torch.Generator(CUDA).manual_seed(1)
    x = torch.randn(1600 + 8194 + 1, 4096, generator=generator, device=CUDA, dtype=torch.bfloat16).to(
        build_config.dtype
    )
    positions, pages = TokenSequence((0,) * 5697, grids=((1601, 64, 64),)).positions(), np.arange(1601, 0, -1)
    on_device = functools.partial(torch.tensor, device=CUDA)
    tables = BlockTables(on_device(pages[None].copy(), dtype=torch.int32), on_device([0]), on_device([1601]))
    batches = [
        SpanBatch.pack([Row(positions[:1600], [(100, 400)])], CUDA, pool, pages[:1600]),
        SpanBatch.pack([Row(positions[1600:], [(1601, 5697)], pages[:1600])] * 2, CUDA, pool),
        PagedBatch(on_device([[1600]]), tables, on_device([1]), pool),
    ]
    parts = x.split([1600, 8194, 1])
    return [backbone(part, batch, NO_LORA).float() - part.float() for part, batch in zip(parts, batches, strict=True)]


@functools.cache
def exact_passes():
    return three_passes(BuildConfig())


@precisions
def test_real_size_layers_agree_with_the_plain_path(quantization):
    fields = {"dtype": torch.bfloat16, "quant": select_config(quantization)}
    passes = exact_passes(), three_passes(BuildConfig(**fields)), three_passes(tuned_config(**fields))
    for name, exact, plain, tuned in zip(("prefill", "denoise", "decode"), *passes, strict=True):
        errors = relative_error(tuned, exact), relative_error(plain, exact)
        print(f"{quantization} {name}: against float32, tuned {errors[0]:.4f}, plain {errors[1]:.4f}")
        assert errors[0] < SLACK * errors[1] < (0.3 if quantization == "w4a8" else 0.15)  # 4 bits err twice as much


def test_real_size_vae_agrees_with_the_plain_path():
    config = Config.read(PRESETS[INSTRUCT][0]).vae
    pixels = torch.rand(1, 3, 256, 384, device=CUDA) * 2 - 1
    latents = torch.randn(1, 32, 16, 24, device=CUDA)
    exact, tuned = (
        randomized(lambda: Vae(config, BuildConfig())),
        randomized(lambda: Vae(config, tuned_config()).half()),
    )
    for run in (lambda vae: vae.encode(pixels)[0], lambda vae: vae.decode(latents)):
        assert relative_error(run(tuned), run(exact)) < 0.01


@precisions
def test_graphs_agree_with_eager_and_batches_with_single_requests(quantization):
    requests = [
        Request(
            prompt="fox " * 9 * n + "?", output="text", max_new_tokens=20 + 3 * n, seed=n, repetition_penalty=1 + n / 9
        )
        for n in range(5)
    ]
    options = {"quantization": quantization, "enable_prefix_caching": False, "max_num_seqs": 4, **TWO_LAYERS}
    with Engine(INSTRUCT, enforce_eager=True, **options) as engine:
        eager = [engine.generate(request).token_ids for request in requests]
    with Engine(INSTRUCT, **options) as engine:
        assert [result.token_ids for result in engine.generate(requests)] == eager
        assert pages_in_use(core_of(engine).loaded.loop) == 0
    assert len({token for ids in eager for token in ids}) > 60


def test_reuse_changes_only_rounding_at_real_size():
    request = Request(prompt="Make it winter", images=[WIDE], max_new_tokens=24, aspect_ratio="1:1", seed=3)
    request = request.model_copy(update={"num_inference_steps": 2, "return_latents": True})
    results = []
    for reuse in (True, False):
        with Engine(INSTRUCT, kv_reuse=reuse, **TWO_LAYERS) as engine:
            results.append(engine.generate(request))
    assert results[0].token_ids == results[1].token_ids
    assert results[0].timings["reused_tokens"] > 12000
    assert results[1].timings["reused_tokens"] == 0
    assert relative_error(results[0].latents, results[1].latents) < 0.02


def test_turns_to_int8_only_where_idle_networks_on_the_host_are_not_enough(monkeypatch, caplog):
    def precision(gib, **options):
        caplog.clear()
        monkeypatch.setattr(memory, "available_bytes", lambda machine: gib * 2**30)
        with caplog.at_level(logging.WARNING), Engine(INSTRUCT, max_num_seqs=1, **TWO_LAYERS | options) as engine:
            return engine.generate(Request(prompt="Hi", output="text", max_new_tokens=2)).settings["quantization"]

    assert precision(21) == "none"
    assert "weights on the host" in caplog.text
    with pytest.raises(OutOfMemoryError, match="unquantized"):
        precision(13, quantization="none")
    assert precision(13) == "int8"
    assert "using INT8" in caplog.text


def test_idle_networks_on_the_host_give_the_resident_image(monkeypatch):
    request = Request(prompt="a red fox", num_inference_steps=2, seed=1, return_latents=True)
    with Engine(TURBO, load_format="dummy") as engine:
        expected = engine.generate(request)
    monkeypatch.setattr(memory, "available_bytes", lambda machine: int(15.4 * 2**30))  # a card of 16 GiB
    with Engine(TURBO, load_format="dummy") as engine:
        result = engine.generate(request)
    assert result.settings["quantization"] == "none"
    assert torch.equal(result.latents, expected.latents)


def test_running_out_of_memory_leaves_the_engine_usable(checkpoints):
    def allocated():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # torch keeps one for each thread and stream
        return torch.cuda.memory_allocated()

    at_first = allocated()
    with Engine(checkpoints / "tiny-instruct") as engine:
        before = engine.generate(quick())
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(CUDA).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / total)
        try:
            with pytest.raises(OutOfMemoryError, match="while"):
                engine.generate(quick(height=768, width=1024))
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert pages_in_use(core_of(engine).loaded.loop) == 0
        assert torch.equal(engine.generate(quick()).latents, before.latents)
    assert allocated() - at_first < 2**22


def test_the_built_in_model_means_the_same_on_every_path():
    questions = [question for task in eval.TASKS for question in eval.questions(task, 3)]
    for setting in ({"dtype": "float32"}, {}, {"quantization": "int8"}, *[{"quantization": "fp8"}] * has_fp8(CUDA)):
        with Engine(**setting) as engine:
            results = engine.generate([question.request for question in questions])
        assert sum(judge(result) for (_, judge), result in zip(questions, results, strict=True)) >= 11


def test_replayed_steps_equal_eager_ones(one_image_a_pass):
    requests = [Request(prompt=f"a {color} circle", seed=1, return_latents=True) for color in ("red", "large blue")]
    with Engine(enforce_eager=True, enable_prefix_caching=False) as engine:
        eager = engine.generate(requests)
    with Engine(max_num_seqs=2, enable_prefix_caching=False) as engine:
        for results in (engine.generate(requests), engine.generate(requests[::-1])[::-1]):
            assert all(torch.equal(a.latents, b.latents) for a, b in zip(results, eager, strict=True))
        assert core_of(engine).model.networks.graph_runner._memory.latest is not None


@pytest.mark.parametrize("quantization", ["fp8", "int8", "w4a8"])
def test_experts_that_stream_give_the_resident_results_at_real_size(quantization, separate_prefills):
    options = TWO_LAYERS | {"quantization": quantization, "hf_overrides": {"num_hidden_layers": 3}}
    requests = [quick(bot_task="think", max_new_tokens=6, height=1024, width=1024, num_inference_steps=3)]
    requests += [Request(prompt=f"{n}?", output="text", max_new_tokens=40, seed=n) for n in range(16)]
    found = []
    for more in ({}, {"enable_layerwise_offload": True}):
        with Engine(INSTRUCT, enable_prefix_caching=False, **options | more) as engine:
            found.append([engine.generate(requests[0]), engine.generate(requests[1:])])
    (painted, answers), (streamed, their_answers) = found
    assert (painted.token_ids, painted.images) == (streamed.token_ids, streamed.images)
    assert [result.token_ids for result in answers] == [result.token_ids for result in their_answers]


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_down_projections_that_stream_and_a_deferred_prefill_give_the_resident_results(quantization, monkeypatch):
    options = TWO_LAYERS | {"quantization": quantization, "hf_overrides": {"num_hidden_layers": 3}}
    request = quick("a red fox " * 30, height=256, width=256)
    # Outside Hopper, the prefill's rows would join a larger matmul, for which another kernel may have been chosen.
    monkeypatch.setattr("diptych.kernels.autotune.fastest", lambda problem, device, ways: next(iter(ways)))
    with Engine(INSTRUCT, **options) as engine:
        expected = engine.generate(request)

    def with_down(build, asked, *_):
        return [memory.Candidate(replace(asked, offloads=True, offloaded_experts="down"))]

    monkeypatch.setattr("diptych.engine.planning.memory._candidates", with_down)
    monkeypatch.setattr("diptych.engine.planning.fitting.Fitter._most_tokens", lambda *_: 2**14)
    with Engine(INSTRUCT, enable_layerwise_offload=True, **options) as engine:
        assert torch.equal(engine.generate(request).latents, expected.latents)


@precisions
def test_an_adapter_on_the_tuned_path(quantization, checkpoints, tmp_path):
    pairs, request = loras.for_every_layer(model := checkpoints / "tiny-instruct"), small_request("tiny")
    lora, merged = loras.save(pairs, tmp_path), loras.merged(model, pairs, 1, tmp_path / "merged")
    fixed = request.model_copy(update={"reasoning": "<think>a</think>", "max_new_tokens": None})
    with Engine(merged, dtype="float32") as exact, Engine(merged, quantization=quantization) as tuned:
        expected, near = exact.generate(fixed).latents, tuned.generate(fixed).latents
    with Engine(model, quantization=quantization) as engine:
        before = engine.generate(request)
        adapted, _, beside = engine.generate(
            [*(r.model_copy(update={"lora": lora}) for r in (fixed, request)), request]
        )
    assert relative_error(adapted.latents, expected) < 1.5 * relative_error(near, expected)
    assert beside.token_ids == before.token_ids
    assert relative_error(beside.latents, before.latents) < relative_error(near, expected)


def test_stages_hand_over_within_one_gpu(checkpoints):
    request = small_request("tiny", images=[WIDE])
    with Engine(checkpoints / "tiny-instruct") as engine:
        expected = engine.generate(request)
    with Engine(checkpoints / "tiny-instruct", connector="auto", gpus=1) as engine:
        result = engine.generate(request)
    assert (result.settings["connector"], result.warnings) == ("cuda_ipc", expected.warnings)
    assert torch.equal(result.latents, expected.latents)
