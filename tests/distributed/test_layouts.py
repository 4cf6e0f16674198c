"""Each parallel mode, and their main combinations, on CPU ranks against the publisher's cases and diffusers."""

import functools
import math

import pytest
import torch

import loras
from diptych import Engine, Request
from ranks import run_on_ranks
from support import FINAL_LATENTS, Case, difference, levels, quick, relative_error, skip_vae_decoding
from tiny_pipelines import box_mask, random_image, z_image_controlnet

TP, ULYSSES, RING, CFG = "tensor_parallel_size", "ulysses_degree", "ring_degree", "cfg_parallel_size"
AR, EP, PP = "ar_tensor_parallel_size", "enable_expert_parallel", "pipeline_parallel_size"

HUNYUAN = {
    "TP2": ({TP: 2}, ["t2i_think_retokenised", "i2t"]),
    "EP2": ({TP: 2, EP: True}, ["t2i_drop_think"]),
    "Ulysses2": ({ULYSSES: 2}, ["t2i_chinese"]),
    "ring2": ({RING: 2, "vae_use_tiling": True}, ["distil_edit"]),
    "CFG2, AR2": ({CFG: 2, AR: 2}, ["t2i_budget", "t2i_guidance1"]),
    "TP4": ({TP: 4}, ["base_t2i"]),
    "TP2 x Ulysses2, AR4": ({TP: 2, ULYSSES: 2, AR: 4}, ["edit_think_auto", "t2t_chat"]),
    "EP2 x CFG2, AR4": ({TP: 2, EP: True, CFG: 2, AR: 4, "vae_patch_parallel_size": 2}, ["t2i_think_auto"]),
    "Ulysses2 x ring2, AR4": ({ULYSSES: 2, RING: 2, AR: 4}, ["edit_align"]),
    "ring4": ({RING: 4}, ["distil_t2i"]),
    "Ulysses2 x PP2, AR2": ({ULYSSES: 2, PP: 2, AR: 2}, ["t2i_think_retokenised"]),
}
# The VAE's split follows from the number of ranks and its own options. These jobs have each split, and a pipeline.
DECODED = {"TP2", "ring2", "TP4", "TP2 x Ulysses2, AR4", "EP2 x CFG2, AR4", "Ulysses2 x PP2, AR2"}
QUANTIZED = {
    "fp8": {TP: 2, ULYSSES: 2, AR: 4},
    "int8": {TP: 2, ULYSSES: 2, AR: 4},
    "w4a8": {TP: 2, EP: True, CFG: 2, AR: 4},
}

Z_GUIDED = {"prompt": "a fox", "negative_prompt": "blurred " * 9, "guidance_scale": 4.0, "cfg_truncation": 0.2}
Z_SMALL = [Z_GUIDED | {"height": 48, "width": 80, "num_inference_steps": 3}]
Z_TALL, Z_WIDE = (
    {"prompt": "a", "height": h, "width": w, "num_inference_steps": 1} for h, w in [(1280, 720), (720, 1280)]
)
GLM = {"prompt": "join 'them'", "height": 96, "width": 160, "num_inference_steps": 2}
GLM_EDIT = [GLM | {"images": [random_image(96, 64, 1), random_image(32, 128, 2)]}]
GLM_LEAST = GLM_EDIT[0] | {"height": 32, "width": 32, "prompt": "a", "guidance_scale": 1.0}  # five tokens
PIPELINES = {
    "z_image, CFG2": ({CFG: 2}, Z_SMALL),
    "z_image, ring2": ({RING: 2}, Z_SMALL),
    "z_image, TP4": ({TP: 4}, Z_SMALL),  # six heads
    "z_image, Ulysses4": ({ULYSSES: 4}, [*Z_SMALL, Z_TALL]),
    "z_image, TP2 x Ulysses2": ({TP: 2, ULYSSES: 2, "vae_use_tiling": True}, [Z_WIDE]),
    "glm_image, TP2": ({TP: 2}, [GLM]),
    "glm_image, TP4": ({TP: 4}, GLM_EDIT),  # two KV heads
    "glm_image, Ulysses2 x CFG2, AR4": ({"gpus": 4}, GLM_EDIT),
    "glm_image, TP2 x ring2, AR1": ({TP: 2, RING: 2, AR: 1}, GLM_EDIT),
    "glm_image, ring4": ({RING: 4}, [*GLM_EDIT, GLM_LEAST]),
    "glm_image, TP2 x PP2": ({TP: 2, PP: 2}, GLM_EDIT),
}


def ranks_of(options):
    return options.get("gpus") or math.prod(options.get(name, 1) for name in (TP, ULYSSES, RING, CFG, PP))


# Features that must not depend on the layout: the model, the options of both, the layout, and the request.
RESIDUAL = {"cache_backend": "residual", "cache_config": {"threshold": 0.9, "max_warmup_steps": 1}}
SPECTRUM = {"cache_backend": "spectrum", "cache_config": {"warmup_steps": 2, "cfg_gate": 0.5}}
THINKS = dict(quick(bot_task="think", max_new_tokens=4, temperature=0)) | {"lora": True}
MASKED = {"images": [random_image(96, 32)], "mask": box_mask(96, 32, (8, 8, 48, 24)), "n": 2}
STEERED = Z_SMALL[0] | MASKED | {"control_image": random_image(80, 48, 1)}
FEATURES = {
    "Taylor": ("tiny-instruct", Case("t2i_taylor").options, {ULYSSES: 2, CFG: 2}, dict(Case("t2i_taylor").request())),
    "Spectrum": ("z_image", SPECTRUM, {ULYSSES: 2, CFG: 2}, Z_SMALL[0] | {"num_inference_steps": 8}),
    "residual": (
        "z_image",
        RESIDUAL,
        {RING: 2, CFG: 2},
        Z_SMALL[0] | {"num_inference_steps": 12, "cfg_truncation": 0.6},
    ),
    "LoRA, offloaded": ("tiny-instruct", {"enable_layerwise_offload": True}, {TP: 2, ULYSSES: 2, AR: 4}, THINKS),
    "LoRA, EP": ("tiny-instruct", {}, {TP: 2, EP: True}, THINKS),
    "LoRA, z_image": ("z_image", {}, {TP: 4}, Z_SMALL[0] | {"lora": True}),
    "batched, masked": ("tiny-instruct", {}, {RING: 2, CFG: 2}, dict(quick(cfg_truncation=0.1, **MASKED))),
    "SDE": (
        "z_image",
        {},
        {ULYSSES: 2, CFG: 2},
        Z_SMALL[0] | {"n": 2, "sampler": "sde", "return_trajectory": True},
    ),
    "batched, glm_image": ("glm_image", {}, {ULYSSES: 2, CFG: 2}, GLM | {"n": 2, "sampler": "unipc"}),
    "residual, TP2": ("z_image", RESIDUAL, {TP: 2}, Z_SMALL[0] | {"num_inference_steps": 6, "cfg_truncation": 0.4}),
    "NVLink, TP2 x Ulysses2": ("tiny-instruct", {}, {TP: 2, ULYSSES: 2}, dict(quick(n=2))),
    "NVLink, glm_image": ("glm_image", {}, {TP: 2}, GLM | {"n": 3, "cfg_truncation": 0.0}),
    "ControlNet, TP2 x Ulysses2": ("z_image", {}, {TP: 2, ULYSSES: 2}, STEERED),
    "ControlNet, ring2 x CFG2": ("z_image", {}, {RING: 2, CFG: 2}, STEERED),
    "ControlNet, ring2 x PP2": ("z_image", {}, {RING: 2, PP: 2}, STEERED),
    "LoRA, offloaded, EP2 x PP2": (
        "tiny-instruct",
        {"enable_layerwise_offload": True},
        {TP: 2, EP: True, PP: 2},
        THINKS,
    ),
    "Taylor, CFG2 x PP2": (
        "tiny-instruct",
        Case("t2i_taylor").options,
        {CFG: 2, PP: 2},
        dict(Case("t2i_taylor").request()),
    ),
}


def compares_pixels(name):
    """Return whether a job's images are compared with a reference. The other jobs are judged by their latents."""
    return name in DECODED or name in PIPELINES


def rank_function(name):
    if name.startswith("NVLink"):
        return "generate_as_over_nvlink"
    return "generate" if compares_pixels(name) else "generate_latents"


@pytest.fixture(scope="module")
def features(models, tmp_path_factory):
    found = {}
    for name, (model, options, layout, fields) in FEATURES.items():
        lora = fields.get("lora") and loras.save(loras.for_every_layer(models(model)), tmp_path_factory.mktemp("lora"))
        if fields.get("control_image"):
            z_image_controlnet(folder := tmp_path_factory.mktemp("controlnet"))
            options = options | {"controlnet": folder}
        request = Request(**{"seed": 1} | fields | {"lora": lora, "return_latents": True})
        found[name] = models(model), options | layout, [request]
    return found


@pytest.fixture(scope="module")
def results(checkpoints, pipelines, features, tmp_path_factory):
    """`results(name)` returns a job's results on rank 0, after checking that all ranks agree to the bit."""
    jobs = dict(features)
    for name, layout in QUANTIZED.items():
        jobs[name] = checkpoints / "tiny-instruct", layout | {"quantization": name}, [Case("t2i_direct").request()]
    for name, (options, cases) in HUNYUAN.items():
        jobs[name] = checkpoints / Case(cases[0]).checkpoint, options, [Case(case).request() for case in cases]
    for name, (options, requests) in PIPELINES.items():
        jobs[name] = pipelines(name.split(",")[0])[0], options, [Request(seed=1, **fields) for fields in requests]

    @functools.cache
    def run(count):
        own = {
            name: (
                rank_function(name),
                model,
                options | {"device": "cpu"},
                requests,
            )
            for name, (model, options, requests) in jobs.items()
            if ranks_of(options) == count
        }
        return run_on_ranks(count, own, tmp_path_factory.mktemp("ranks"))

    def get(name):
        first, *others = run(ranks_of(jobs[name][1]))[name]
        for results in others:
            assert [(r.token_ids, r.images) for r in results] == [(r.token_ids, r.images) for r in first]
            for result, expected in zip(results, first, strict=True):
                assert result.latents is None or torch.equal(result.latents, expected.latents)
        return first

    return get


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its CPU generator draws other noise than the cases have")
@pytest.mark.parametrize("name", HUNYUAN)
def test_the_publishers_cases(name, results):
    options, cases = HUNYUAN[name]
    for case, result in zip(cases, results(name), strict=True):
        Case(case).check(result, compares_pixels(name))
        assert {
            key: value for key, value in options.items() if key != "vae_use_tiling"
        }.items() <= result.settings.items()
        assert any("half the devices" in warning for warning in result.warnings) == (case == "t2i_guidance1")


@pytest.mark.parametrize("name", ["TP2 x Ulysses2, AR4", "EP2 x CFG2, AR4"])
@pytest.mark.usefixtures("each_image_encoded_once")
def test_the_ar_layouts_kv_cache_is_reused(name, results, engines, monkeypatch):
    engine = engines("tiny-instruct", enable_prefix_caching=False)
    skip_vae_decoding(engine, monkeypatch)
    alone = engine.generate(Case(HUNYUAN[name][1][0]).request())
    assert results(name)[0].timings["phase_reused_tokens"] == alone.timings["phase_reused_tokens"] > 20


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.usefixtures("short_previews")
def test_features_give_what_they_give_on_one_device(name, results, features, monkeypatch):
    (result,), (model, options, (request,)) = results(name), features[name]
    with Engine(
        model, device="cpu", **{key: options[key] for key in options.keys() - FEATURES[name][2].keys()}
    ) as engine:
        skip_vae_decoding(engine, monkeypatch)
        alone = engine.generate(request)
    assert difference(result.latents, alone.latents) <= FINAL_LATENTS
    assert (result.token_ids, result.timings.get("cached_steps")) == (
        alone.token_ids,
        alone.timings.get("cached_steps"),
    )
    assert result.timings.get("cached_steps") != 0


@pytest.mark.parametrize("name", PIPELINES)
def test_images_match_diffusers(name, results, pipelines):
    family = name.split(",")[0]
    for fields, result in zip(PIPELINES[name][1], results(name), strict=True):
        theirs = {"image" if key == "images" else key: value for key, value in fields.items()}
        theirs = {"guidance_scale": 0.0} | theirs if family == "z_image" else theirs
        expected = pipelines(family)[1](**theirs, generator=torch.Generator().manual_seed(1)).images[0]
        assert levels(result.images[0], expected) <= 1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its CPU generator draws other noise than the cases have")
@pytest.mark.parametrize("method", QUANTIZED)
def test_quantized_in_two_layouts_is_as_near_to_float32_as_on_one_device(method, results, engines, monkeypatch):
    """The two are not near each other: any difference in rounding soon flips the rounding of activations."""
    case, engine = Case("t2i_direct"), engines("tiny-instruct", quantization=method)
    skip_vae_decoding(engine, monkeypatch)
    both = results(method)[0], engine.generate(case.request())
    sharded, alone = (relative_error(result.latents, case.tensors["final_latents"]) for result in both)
    assert alone / 1.2 < sharded < 1.2 * alone
