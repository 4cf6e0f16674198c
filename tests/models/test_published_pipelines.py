"""GLM-Image and Z-Image at their published dimensions: on the meta device, in the benchmark, and on a GPU."""

import importlib
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tiny_pipelines
from diptych import Engine, InputError, Request
from diptych.bench.ceilings import Ceilings, has_fp8
from diptych.bench.suite import Suite, open_suite
from diptych.cli import app
from diptych.config.options import Options
from diptych.engine.api import core_of
from diptych.engine.planning import hardware
from diptych.kernels import Kernels
from diptych.kernels.attention import BlockTables
from diptych.layers.batch import PagedBatch, Row, SpanBatch
from diptych.layers.lora import NO_LORA
from diptych.models.glm_image import files as glm_image
from diptych.models.hunyuan_image3.vae import Vae
from diptych.models.registry import open_family
from diptych.models.z_image import files as z_image
from diptych.runtime import cuda_graph
from diptych.runtime.model import build_on_meta
from support import relative_error

GLM, TURBO = "zai-org/GLM-Image", "Tongyi-MAI/Z-Image-Turbo"


def builder(name):
    return open_family(name, Options(load_format="dummy"))[1]


@pytest.mark.parametrize(
    ("name", "family", "published"), [(TURBO, z_image, 10_261_196_515), (GLM, glm_image, 17_664_886_627)]
)
def test_a_preset_has_the_libraries_tensors_and_the_published_size(name, family, published):
    model = build_on_meta(builder(name))
    ours = model.weight_loaders()
    reference = importlib.import_module(f"{family.__package__}.bench")
    with torch.device("meta"):
        theirs = torch.nn.ModuleDict(reference.networks(model.config))
    shapes = {family.canonical_name(name): tuple(value.shape) for name, value in theirs.named_parameters()}
    assert {name: tuple(loader.shape) for name, loader in ours.items()} == shapes
    assert sum(math.prod(shape) for shape, *_ in ours.values()) == published


def test_checking_layers_is_refused_for_another_family():
    with pytest.raises(InputError, match="--quality works for any model"):
        app(["bench", "--check", "--model", TURBO, "--load-format", "dummy"], standalone_mode=False)


def test_without_a_model_bench_measures_hunyuan_at_its_real_dimensions():
    suite = open_suite(None, {"device": "cpu"}, {}, 1)
    assert (suite.meta_model.config.num_hidden_layers, suite.options["load_format"]) == (32, "dummy")
    assert suite.default_benchmarks() == ["request", "distil", "burst", "mixed", "bf16", "baseline", "startup", "load"]
    with pytest.raises(InputError, match="'lora', but for this model the choices are request,distil"):
        app(["bench", "--only", "lora", "--device", "cpu"], standalone_mode=False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quality --check", "only one of"),
        ("--check --context-tokens 64", "--context-tokens is for measuring speed"),
        ("--concurrency 1,8", "--concurrency is for measuring --url"),
        ("--repeats 0", "repeats"),
    ],
)
def test_bench_refuses_flags_that_do_not_fit(flags, message):
    with pytest.raises(InputError, match=message):
        app(["bench", *flags.split()], standalone_mode=False)


def test_the_default_suite_needs_no_code_of_the_family(pipelines, monkeypatch):
    monkeypatch.setattr("diptych.models.z_image.FAMILY.bench_suite", "diptych.bench.suite:Suite")
    suite = open_suite(str(pipelines("z_image")[0]), {"device": "cpu"}, {"side": 32}, 1)
    assert (type(suite), suite.default_benchmarks()) == (Suite, ["request", "concurrent", "startup"])
    suite.ceilings = Ceilings(bytes_per_second=1e12, flops={torch.bfloat16: 1e15})
    figures = {figure.name: figure for figure in (*suite.request(), *suite.concurrent())}
    assert {"whole request (float32, 8 steps)", "8 requests at once: throughput"} < set(figures)
    assert len(figures["denoising step"].samples) == 12
    assert figures["denoising step"].floor > 0


@pytest.mark.parametrize(
    ("name", "guidance", "step_ms", "token_ms"), [(TURBO, 0, 78.05, None), (GLM, 1.5, 164.93, 4.11)]
)
def test_the_ceilings_follow_from_the_published_dimensions(name, guidance, step_ms, token_ms):
    suite = open_suite(name, {"device": "cpu", "load_format": "dummy"}, {}, 1)
    suite.ceilings = Ceilings(bytes_per_second=4e12, flops={torch.bfloat16: 7e14})
    settings = {"height": 1024, "width": 1024, "guidance_scale": guidance, "quantization": "none"}
    result = SimpleNamespace(settings=settings)
    assert (suite.step_floor(result), suite.token_floor(result)) == pytest.approx((step_ms, token_ms), abs=0.01)


def test_fp8_attention_lowers_the_ceilings_time():
    def floor(**options):
        suite = open_suite(TURBO, {"device": "cpu", "load_format": "dummy", **options}, {}, 1)
        suite.ceilings = Ceilings(bytes_per_second=4e12, flops={torch.bfloat16: 7e14, torch.float8_e4m3fn: 14e14})
        settings = {"height": 1024, "width": 1024, "guidance_scale": 0, "quantization": "fp8"}
        return suite.step_floor(SimpleNamespace(settings=settings))

    assert floor() > floor(diffusion_kv_cache_dtype="fp8") == pytest.approx(78.05 / 2, abs=0.01)


@pytest.mark.parametrize(("family", "ar_tokens", "steps"), [("z_image", "", 8), ("glm_image", "8 tokens, ", 50)])
def test_bench_times_diffusers_in_the_same_run(family, ar_tokens, steps, tmp_path, monkeypatch):
    monkeypatch.setattr("diptych.models.glm_image.prompt._PREVIEW_SIDE", 2)  # decoding the usual 256 codes takes long
    getattr(tiny_pipelines, family)(tmp_path)
    suite = open_suite(str(tmp_path), {"device": "cpu"}, {"side": 64}, 1)
    own = ["speculation"] if ar_tokens else []
    assert suite.default_benchmarks() == ["request", *own, "concurrent", "thumbnails", "baseline", "startup"]
    figures = {f.name: f.samples for part in [*suite.default_benchmarks()[:-1], "lora"] for f in getattr(suite, part)()}
    if ar_tokens:
        assert figures["AR phase, forced rejection of every guess: reached"] == [1]
        assert figures["AR phase, forced acceptance of 2.5 tokens a pass: reached"][0] > 1.5  # of only 8 tokens
        monkeypatch.setattr("diptych.models.glm_image.bench._BATCH_SIZES", (1, 3))
        assert {f.name: len(f.samples) for f in suite.decoding()} == {"AR step, batch 1": 1, "AR step, batch 3": 3}
    assert f"whole request (float32, {ar_tokens}{steps} steps)" in figures
    assert len(figures["diffusers, eager: denoising step"]) == steps - 1
    assert len(figures["extra for a new prompt length and size"]) == 2
    assert figures["8 requests of 32 x 32 at once: the first"] <= figures["8 requests of 32 x 32 at once: the last"]
    assert figures["8 requests at once: throughput"] == [60 * 8 / figures["8 requests at once: the last"][0]]
    assert "with a LoRA of rank 32: denoise" in figures
    for name in ("AR token", "diffusers: AR phase"):
        assert (name in figures) == bool(ar_tokens)


def test_bench_times_a_burst_and_a_mixed_load(checkpoints, monkeypatch):
    monkeypatch.setattr("diptych.models.hunyuan_image3.bench.CONCURRENT", 2)
    monkeypatch.setattr(Vae, "decode", lambda vae, latents: torch.zeros(1, 3, 16, 16))
    suite = open_suite(str(checkpoints / "tiny-distil"), {"device": "cpu"}, {"context": 120, "reasoning": 20}, 1)
    names = [figure.name for figure in (*suite.burst(), *suite.mixed())]
    assert {"2 Distil requests at once: mean time to finish", "an answer of 10 tokens, alone"} < set(names)


def test_bench_times_image_control_beside_diffusers(pipelines, tmp_path):
    tiny_pipelines.z_image_controlnet(tmp_path)
    suite = open_suite(str(pipelines("z_image")[0]), {"device": "cpu", "controlnet": tmp_path}, {"side": 32}, 1)
    names = {figure.name for figure in suite.controls()}
    for task in ("image to image", "inpainting", "ControlNet"):
        assert {f"{task} (float32, 8 steps)", f"diffusers, eager: {task}"} <= names


@pytest.mark.parametrize(("name", "length", "flag"), [(TURBO, "context", "context-tokens"), (None, "side", "side")])
def test_bench_refuses_another_familys_lengths(name, length, flag):
    with pytest.raises(InputError, match=f"--{flag} has no meaning"):
        open_suite(name, {"load_format": "dummy"}, {length: 64}, 1)


def test_a_preset_generates_without_files():
    small = {"dim": 32, "n_heads": 2, "n_layers": 1, "cap_feat_dim": 16, "axes_dims": [4, 6, 6]}
    overrides = {"transformer": small, "vae": {"block_out_channels": [32] * 4, "layers_per_block": 1}}
    overrides["text_encoder"] = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    with Engine(TURBO, device="cpu", load_format="dummy", hf_overrides=overrides) as engine:
        result = engine.generate(Request(prompt="a fox", height=32, width=48, return_latents=True))
    assert (result.images[0].size, result.settings["num_inference_steps"]) == ((48, 32), 8)
    assert 0.3 < result.latents.std() < 3


@pytest.mark.gpu
@pytest.mark.parametrize(("quantization", "bound"), [("none", 0.03), ("fp8", 0.1)])
@pytest.mark.parametrize("family", ["z_image", "glm_image"])
def test_the_tuned_path_stays_near_the_plain_one(family, quantization, bound, tmp_path):
    if quantization == "fp8" and not has_fp8(torch.device("cuda")):
        pytest.skip("needs FP8 arithmetic")
    getattr(tiny_pipelines, family)(tmp_path)
    noise = torch.randn(1, 16, 12, 20, generator=torch.manual_seed(0)).cuda()
    request = Request(
        prompt="'Hi'", height=96, width=160, num_inference_steps=3, guidance_scale=2, latents=noise, return_latents=True
    )
    with Engine(tmp_path, quantization=quantization) as tuned, Engine(tmp_path, dtype="float32") as plain:
        near = tuned.generate(request)
        exact = plain.generate(request.model_copy(update={"prior_token_ids": near.token_ids or None}))
    assert (near.latents - exact.latents).norm() / exact.latents.norm() < bound


FEW_LAYERS = {
    TURBO: {"transformer": {"n_layers": 2, "n_refiner_layers": 1}, "text_encoder": {"num_hidden_layers": 3}},
    GLM: {
        "transformer": {"num_layers": 3},
        "vision_language_encoder": {"text_config": {"num_hidden_layers": 3}, "vision_config": {"depth": 1}},
    },
}


def outputs_at_real_width(name, monkeypatch, plain=False, **options):
    """Return the outputs of the VAE and of one guided step at 1024 x 1024.

    For GLM-Image there are also those of an edit, and the logits of one decoded token.
    """
    with monkeypatch.context() as patch:
        if plain:
            patch.setattr(hardware, "_choose_kernels", lambda *_: Kernels())
        engine = Engine(name, load_format="dummy", hf_overrides=FEW_LAYERS[name], max_num_seqs=1, **options)
    with engine, torch.no_grad():
        model, generator = core_of(engine).model, torch.manual_seed(0)
        noise = torch.randn(1, 16, 128, 128, generator=generator).cuda()
        request = Request(
            prompt="A sign: 'Hi'", num_inference_steps=1, guidance_scale=2, latents=noise, return_latents=True
        )
        found = {"VAE": model.networks.vae.decode(noise[..., :32, :48], NO_LORA)}
        if name == GLM:
            codes = torch.randint(16384, (1024,), generator=generator)
            request = request.model_copy(update={"prior_token_ids": codes})
            monkeypatch.setattr(model.networks.code_encoder, "forward", lambda view, lora: codes.view(32, 32))
            edit = request.model_copy(update={"images": [tiny_pipelines.random_image(1024, 1024)]})
            found["edit"] = engine.generate(edit).latents - noise.cpu()
            ar_model, pool, pages = model.ar_model, core_of(engine).loaded.loop.pool.storage, np.arange(1, 302)
            positions, x = np.arange(903).reshape(-1, 3) % 41, ar_model.embed(codes[:301].cuda())
            ar_model(x[:300], SpanBatch.pack([Row(positions[:300])], pool.device, pool, pages[:300]), NO_LORA)
            table, rows, length, last = (torch.tensor(v).cuda() for v in (pages[None], [0], [301], positions[300:]))
            batch = PagedBatch(last, BlockTables(table.int(), rows, length), length, pool)
            found["logits"] = ar_model.logits(ar_model(x[300:], batch, NO_LORA), NO_LORA)
        return found | {"step": engine.generate(request).latents - noise.cpu()}


@pytest.mark.gpu
@pytest.mark.parametrize("name", [TURBO, GLM])
def test_real_size_layers_agree_with_the_plain_path(name, monkeypatch):
    """The tuned path may be a fifth further from float32 than the plain path in its own precision is."""
    # Without "none", a GPU that is short of memory would quantize the reference.
    exact = outputs_at_real_width(name, monkeypatch, dtype="float32", quantization="none")
    for quantization in ["none", "int8", "w4a8", *["fp8"] * has_fp8(torch.device("cuda"))]:
        tuned, plain = (outputs_at_real_width(name, monkeypatch, p, quantization=quantization) for p in (False, True))
        for part, expected in exact.items():
            errors = [relative_error(path[part].float(), expected) for path in (tuned, plain)]
            print(f"{name} {quantization} {part}: against float32, tuned {errors[0]:.4f}, plain {errors[1]:.4f}")
            assert errors[0] < 1.2 * errors[1] < (0.5 if quantization == "w4a8" else 0.25)  # 4 bits err twice as much


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["none", "fp8"])
def test_cuda_graphs_and_batches_generate_the_codes_of_eager_single_requests(quantization, one_image_a_pass):
    if quantization == "fp8" and not has_fp8(torch.device("cuda")):
        pytest.skip("needs FP8 arithmetic")
    requests = [
        Request(prompt="fox " * 9 * n, height=64 * n, width=96, seed=n, num_inference_steps=1) for n in (1, 2, 3)
    ]
    options = {"load_format": "dummy", "hf_overrides": FEW_LAYERS[GLM], "quantization": quantization}
    with Engine(GLM, enforce_eager=True, enable_prefix_caching=False, **options) as engine:
        alone = [engine.generate(request) for request in requests]
    with Engine(GLM, max_num_seqs=3, enable_prefix_caching=False, **options) as engine:
        for result, expected in zip(engine.generate(requests), alone, strict=True):
            assert result.token_ids == expected.token_ids
            assert tiny_pipelines.levels_apart(result.images[0], expected.images[0]) == 0


@pytest.mark.gpu
def test_cuda_graph_passes_equal_eager_ones(monkeypatch, one_image_a_pass):
    monkeypatch.setattr(cuda_graph, "_MAX_GRAPHS", 2)
    monkeypatch.setattr(cuda_graph, "_IDLE_CALLS", 4)
    variants = [("a fox", 64, 0), ("a hen", 64, 0), ("an owl " * 9, 64, 0), ("a fox", 96, 2), ("a cat", 64, 0)]
    requests = [
        Request(prompt=prompt, height=height, width=80, guidance_scale=guidance, seed=1, return_latents=True)
        for prompt, height, guidance in variants
    ]
    with Engine(TURBO, load_format="dummy", hf_overrides=FEW_LAYERS[TURBO], enforce_eager=True) as engine:
        eager = engine.generate(requests)
    with Engine(TURBO, load_format="dummy", hf_overrides=FEW_LAYERS[TURBO]) as engine:
        for results in (map(engine.generate, requests), engine.generate(requests)):
            assert all(torch.equal(a.latents, b.latents) for a, b in zip(results, eager, strict=True))
        graphs = core_of(engine).model.networks.transformer.graph_runner._graphs
        assert len(graphs[NO_LORA].captured) == 2
    assert not graphs
    assert not torch.equal(eager[0].latents, eager[1].latents)
