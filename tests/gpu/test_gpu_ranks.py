"""Ranks that share one GPU and talk over NCCL. Run with -s to see what is measured.

They take turns on the GPU, so that a collective takes milliseconds. Hence the small images and the few tokens.
"""

import functools
import math
import os
import re
import signal
import statistics
import warnings

import psutil
import pytest
import torch

import loras
from diptych import DiptychError, Engine, InputError, Progress, Request
from diptych.bench.shares import SimulatedRank
from diptych.bench.timing import noise_image
from diptych.config.interconnect import link_of
from diptych.config.options import DENOISE_DEGREES
from diptych.doctor import diagnosis
from diptych.doctor.checks import Target
from diptych.engine.api import core_of
from diptych.kernels.sampling import sample
from diptych.parallel import Degrees
from diptych.parallel.simulation import SimulatedWorld
from diptych.runtime.cuda_graph import capture
from gpu_ranks import RunningRanks, passes, passes_as_over_nvlink, sampling_steps, vae_peaks
from support import alive, relative_error

pytestmark = pytest.mark.gpu

TP, ULYSSES, RING, CFG = "tensor_parallel_size", "ulysses_degree", "ring_degree", "cfg_parallel_size"
PP, AR, EP = "pipeline_parallel_size", "ar_tensor_parallel_size", "enable_expert_parallel"
VAE, FP8 = "vae_patch_parallel_size", {"quantization": "fp8"}
# Without "none", a GPU that is short of memory would quantize the references.
SHARED = {"device": "cuda:0", "load_format": "dummy", "max_num_seqs": 2, "quantization": "none"}

MODELS = {
    "hunyuan": "tencent/HunyuanImage-3.0-Instruct",
    "glm": "zai-org/GLM-Image",
    "zimage": "Tongyi-MAI/Z-Image-Turbo",
    "qwen": "Qwen/Qwen-Image-2.1",
    "krea": "krea/Krea-2-Raw",
}
# These are about a quarter of the real widths, with heads of the real size, so that four ranks fit in 10 GiB.
SMALL_VAE = {"vae": {"block_out_channels": [32] * 4}}
DECODER = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 4}
QWEN3 = DECODER | {"num_key_value_heads": 4, "vocab_size": 512}
QWEN3_VL = {
    "text_config": QWEN3,
    "vision_config": {"depth": 3, "deepstack_visual_indexes": [0, 1, 2], "out_hidden_size": 1024},
}
SHALLOW_HUNYUAN = {"num_hidden_layers": 2, "num_experts": 16, "image_base_size": 512,
                   "vae": {"block_out_channels": [32] * 5}, "vit": {"num_hidden_layers": 1}}  # fmt: skip
NARROW = {
    "hunyuan": SHALLOW_HUNYUAN | {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4,
                                  "moe_intermediate_size": 1024, "patch_embed_hidden_dim": 256},
    "glm": SMALL_VAE | {"transformer": {"num_layers": 3, "num_attention_heads": 8}, "text_encoder": {"num_layers": 1},
                        "vision_language_encoder": {"text_config": DECODER, "vision_config": {"depth": 1}}},
    "zimage": SMALL_VAE | {"transformer": {"dim": 768, "n_heads": 6, "n_layers": 4, "n_refiner_layers": 1,
                                           "cap_feat_dim": 1024},
                           "text_encoder": QWEN3},
    "qwen": {"transformer": {"num_layers": 3, "num_attention_heads": 8, "context_in_dim": 1024},
             "text_encoder": QWEN3_VL, "vae": {"base_dim": 32, "decoder_base_dim": 32}},
    "krea": {"transformer": {"num_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4,
                             "intermediate_size": 2048, "num_text_layers": 3, "text_hidden_dim": 1024,
                             "text_num_attention_heads": 8, "text_num_key_value_heads": 8,
                             "text_intermediate_size": 2048},
             "text_encoder": QWEN3_VL, "text_encoder_select_layers": [1, 2, 3], "vae": {"base_dim": 32}},
}  # fmt: skip
WIDE = {  # these need up to 35 GiB
    "hunyuan": SHALLOW_HUNYUAN,
    "glm": SMALL_VAE | {"transformer": {"num_layers": 2},
                        "vision_language_encoder": {"text_config": {"num_hidden_layers": 2}}},
    "zimage": SMALL_VAE | {"transformer": {"n_layers": 2, "n_refiner_layers": 1},
                           "text_encoder": {"num_hidden_layers": 2}},
}  # fmt: skip

# The second step replays the graph that the first has captured.
PAINT = {"prompt": "A fox", "num_inference_steps": 2, "guidance_scale": 2, "seed": 1, "return_latents": True}
TALL = PAINT | {"height": 672, "width": 352, "negative_prompt": "blurred"}
REQUESTS = {
    "hunyuan": [
        Request(**PAINT, bot_task="image", height=512, width=512),
        Request(prompt="A fox", output="text", max_new_tokens=3, seed=1),
    ],
    "glm": [
        Request(**TALL | {"prompt": "'Hi'", "negative_prompt": None}, prior_token_ids=list(range(21 * 11))),
        Request(prompt="A fox", images=[noise_image(64)], height=64, width=96, num_inference_steps=1, seed=1),
    ],
    "zimage": [Request(**TALL)],
    "qwen": [Request(**TALL)],
    "krea": [Request(**TALL), Request(**TALL | {"num_inference_steps": 1}, rewrite_prompt=True, max_new_tokens=3)],
}

# Between them, each family's layouts use every kind of parallelism. The VAE makes most of a short request's calls,
# so only TP2 x Ulysses2 splits it.
COMMON_LAYOUTS = {
    "TP4_fp8": {TP: 4} | FP8,
    "TP2_Ulysses2": {TP: 2, ULYSSES: 2, VAE: 4},
    "ring2_CFG2": {RING: 2, CFG: 2},
    "TP2_PP2": {TP: 2, PP: 2},
}
LAYOUTS = {
    "hunyuan": {
        "TP4_fp8": {TP: 4} | FP8,
        "TP2_Ulysses2_AR4_fp8": {TP: 2, ULYSSES: 2, AR: 4, VAE: 4} | FP8,
        "EP2_CFG2_AR4_fp8": {TP: 2, CFG: 2, AR: 4, EP: True} | FP8,
        "TP2_ring2": {TP: 2, RING: 2},
        "TP2_PP2_fp8": {TP: 2, PP: 2} | FP8,
    },
    "glm": COMMON_LAYOUTS | {"Ulysses2_CFG2_AR4": {ULYSSES: 2, CFG: 2, AR: 4}},
    "zimage": COMMON_LAYOUTS | {"Ulysses4": {ULYSSES: 4}, "Ulysses2_ring2": {ULYSSES: 2, RING: 2}, "PP4": {PP: 4}},
    "qwen": COMMON_LAYOUTS,
    "krea": COMMON_LAYOUTS | {"PP3_uneven": {PP: 3, "pipeline_layer_partition": (1, 2, 1)}},
}


def options_of(family, wide=False):
    return SHARED | {"hf_overrides": (WIDE if wide else NARROW)[family], "kv_cache_memory_bytes": 2**27, VAE: 1}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """`ranks(count)` returns so many running ranks, and starts them if a failure has ended the last."""
    running = {}

    def get(count):
        if count not in running or not running[count].alive:
            running[count] = RunningRanks(count, tmp_path_factory.mktemp("ranks") / "store")
        return running[count]

    yield get
    for each in running.values():
        each.close()


@pytest.fixture(scope="module")
def compare(ranks, tmp_path_factory):
    """`compare(family, layout)` requires that a layout is at most a fifth further from float32 than one device is."""

    @functools.cache
    def references(family, with_lora, wide):
        requests, options = REQUESTS[family], options_of(family, wide)
        if with_lora:
            pairs = loras.for_every_layer(MODELS[family], **options)
            path = loras.save(pairs, tmp_path_factory.mktemp("lora"))
            requests = [Request(**request.model_dump(exclude_unset=True), lora=path) for request in requests]
        precisions = [{"dtype": "float32"}, {}] if with_lora else [{"dtype": "float32"}, {}, FP8]
        outcomes = ranks(4).apart([(passes, MODELS[family], options | each, requests) for each in precisions])
        return requests, [outputs for _, outputs in outcomes]

    def run(family, layout, with_lora=False, wide=False, job=passes):
        if "quantization" in layout and torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("this GPU has no FP8 arithmetic")
        requests, (exact, *one_device) = references(family, with_lora, wide)
        count = math.prod(layout.get(name, 1) for name in DENOISE_DEGREES)
        options = options_of(family, wide) | layout
        (seen, outputs), *others = ranks(count).together(job, MODELS[family], options, requests)
        assert all(own == seen for own, _ in others)
        alone, ratios = one_device["quantization" in layout], []
        for name, expected in exact.items():
            error, single = relative_error(outputs[name], expected), relative_error(alone[name], expected)
            print(f"{family} {layout} {name}: against float32 {error:.4f}, and one device {single:.4f}")
            ratios.append(error / single)
        assert all(ratio < 1.2 for ratio in ratios)

    return run


@pytest.mark.parametrize(("family", "name"), [(family, name) for family in LAYOUTS for name in LAYOUTS[family]])
def test_a_layout_matches_one_device(family, name, compare):
    compare(family, LAYOUTS[family][name])


@pytest.mark.parametrize("layout", [{TP: 4}, {TP: 2, ULYSSES: 2}], ids=["TP4", "TP2_Ulysses2"])
@pytest.mark.parametrize("family", WIDE)
def test_shards_of_the_real_widths(family, layout, compare):
    compare(family, layout | FP8, wide=True)


@pytest.mark.parametrize("family", ["hunyuan", "qwen"])
def test_the_overlap_for_nvlink_matches_one_device(family, compare):
    compare(family, {TP: 2, ULYSSES: 2} | FP8, job=passes_as_over_nvlink)


@pytest.mark.parametrize("family", ["hunyuan", "zimage"])
def test_a_lora_matches_one_device(family, compare):
    compare(family, {TP: 2, ULYSSES: 2}, with_lora=True)


@pytest.mark.parametrize("layout", [{TP: 4}, {TP: 2, RING: 2}], ids=["TP4", "TP2_ring2"])
def test_sampled_text_differs_only_by_rounding(layout, ranks):
    """Up to the first token that differs, the sampler's only other input is the logits, which differ by rounding.

    The yardstick for rounding is how far one device's logits are from float32's, at the first step.
    """
    request = Request(prompt="A fox", output="text", max_new_tokens=8, seed=1, temperature=1, top_k=1024)
    model, options = MODELS["hunyuan"], options_of("hunyuan")
    jobs = [(sampling_steps, model, options | precision, request) for precision in ({"dtype": "float32"}, {})]
    (_, (exact_logits, *_)), (expected, (expected_logits, *expected_settings)) = ranks(4).apart(jobs)
    (tokens, (logits, *settings)), *others = ranks(4).together(sampling_steps, model, options | layout, request)
    assert all(own == tokens for own, _ in others)

    differing = [step for step, pair in enumerate(zip(tokens, expected, strict=True)) if len(set(pair)) > 1]
    steps = differing[0] + 1 if differing else len(tokens)  # those with the same tokens before them
    settings = [rows[:steps] for rows in settings]
    assert all(torch.equal(rows, other[:steps]) for rows, other in zip(settings, expected_settings, strict=True))
    assert sample(logits[:steps], *settings).tolist() == tokens[:steps]
    assert sample(expected_logits[:steps], *settings).tolist() == expected[:steps]
    rounding = relative_error(expected_logits[0], exact_logits[0])
    error = relative_error(logits[:steps], expected_logits[:steps])
    print(f"{layout}: steps {differing} differ; logits within {error:.4f}, and one device's of float32 {rounding:.4f}")
    assert error < 2 * rounding  # each of the two may be that far from float32


@pytest.mark.parametrize("side", [1024, 2048])
@pytest.mark.parametrize("family", ["zimage", "glm", "hunyuan"])
def test_the_vaes_activations_fall_with_the_ranks(family, side, ranks):
    def job(**options):
        return vae_peaks, MODELS[family], SHARED | options, side

    (*whole, pixels), tiled = ranks(4).apart([job(), job(vae_use_tiling=True)])
    splits = {
        "2 ranks": (0.6, ranks(2).together(*job(ulysses_degree=2))),
        "4 ranks": (0.35, ranks(4).together(*job(ulysses_degree=4))),
        "tiled": (1, [tiled]),
    }
    passed = []
    for name, (most, outcomes) in splits.items():
        pairs = [(max(outcome[part] for outcome in outcomes) / 2**30, whole[part] / 2**30) for part in range(2)]
        worst = ((outcomes[0][2] - pixels).square().mean((0, 1, 3)).max() / pixels.square().mean()).sqrt()
        shares = [f"{own:.2f} of {alone:.2f} GiB" for own, alone in pairs]
        print(f"{family} at {side}, {name}: decoding {shares[0]}, encoding {shares[1]}, worst row {worst:.4f}")
        # No row, at a cut or elsewhere, may be further off than rounding explains.
        passed += [worst < 0.03, *(own <= most * alone for own, alone in pairs)]
    assert all(passed)


@pytest.mark.parametrize("family", MODELS)
def test_a_step_synchronizes_only_for_its_timesteps_and_its_check(family):
    request, counts = REQUESTS[family][0].model_copy(update={"num_inference_steps": 4, "n": 2}), []
    with SimulatedRank(MODELS[family], options_of(family) | {TP: 2, ULYSSES: 2}) as rank:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                for tick in rank.ticks([request] * 2):
                    if tick.images > 1:
                        counts.append(sum("synchronizing" in str(each.message) for each in caught))
                    caught.clear()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert statistics.mode(counts) == 2, counts  # a pass with new rows also prepares them


# The rest run the built-in model, through workers as a user's engine starts them.
BUILT_IN = {"device": "cuda:0", "max_num_seqs": 2, "kv_cache_memory_bytes": 2**25}
QUESTION = Request(prompt="how many sides does a triangle have?", output="text", temperature=0, max_new_tokens=8)
ENDLESS = Request(prompt="a red circle", bot_task="image", aspect_ratio="1:1", num_inference_steps=1000)


def workers_of(engine):
    return [worker.process.pid for worker in core_of(engine).executor.workers.values()]


def test_two_workers_answer_and_cancel_on_loopback_and_shut_down(caplog, capfd):
    with Engine(**BUILT_IN, tensor_parallel_size=2) as engine:
        with engine.stream(ENDLESS) as events:
            assert isinstance(next(events), Progress)
        assert engine.generate(QUESTION).text == "three."
        workers = workers_of(engine)
        for process in map(psutil.Process, workers):
            assert {each.laddr.ip for each in process.net_connections()} <= {"127.0.0.1", "::1"}
    assert not any(map(alive, workers))
    assert "2 ranks share one GPU" in caplog.text
    assert "symmetric" not in caplog.text
    assert not re.search("NCCL|Warning", capfd.readouterr().err)


def test_a_killed_worker_fails_the_request_and_leaves_no_process():
    """Its peer is left inside one of NCCL's kernels. Decoding's all-reduces go over NCCL here too."""
    with Engine(**BUILT_IN, tensor_parallel_size=2, disable_custom_all_reduce=True) as engine:
        assert engine.generate(QUESTION).text == "three."
        workers = workers_of(engine)
        with engine.stream(ENDLESS) as events:
            next(events)
            os.kill(workers[1], signal.SIGKILL)
            with pytest.raises(DiptychError, match=r"Rank 1 .*SIGKILL"):
                list(events)
    assert not any(map(alive, workers))


def test_workers_in_stages_apart_hand_over_their_kv():
    fields = PAINT | {"prompt": "a red circle", "aspect_ratio": "1:1"}
    request = Request(**fields, bot_task="think", max_new_tokens=3, temperature=0)
    stages = {"ar": {"devices": "0,1", TP: 2}, "denoise": {"devices": "2,3", ULYSSES: 2, VAE: 1}}
    with Engine(**BUILT_IN, dtype="float32", stage_overrides=stages) as engine:
        result = engine.generate(request)
    with Engine(**BUILT_IN, dtype="float32") as engine:
        expected = engine.generate(request)
    assert relative_error(result.latents, expected.latents) < 1e-3
    assert result.timings["phase_reused_tokens"] > 0
    assert not any("handoff" in warning for warning in result.warnings)


def test_doctor_runs_every_collective_eagerly_and_captured(tmp_path):
    targets = [Target(device="cuda:0", gpus=3, rank=rank, store=str(tmp_path / "store")) for rank in range(3)]
    run = diagnosis.Run("collectives", targets, 120)
    found = {}
    try:
        for finding in run.findings():
            print(finding)
            found[finding.name] = finding
    finally:
        run.close()
    assert {finding.status for finding in found.values()} == {"ok"}
    assert "NCCL" in found["connecting ranks"].detail
    assert found.keys() >= {"reduce-scatter, captured", "send and receive, captured", "custom all-reduce, captured"}


def test_more_ranks_than_gpus_are_refused():
    with pytest.raises(InputError, match="PyTorch sees"):
        Engine(ring_degree=torch.cuda.device_count() + 1)


def test_a_simulated_links_calls_can_be_captured():
    group = SimulatedWorld(Degrees(4), link_of("nvlink")).layouts()[0].tensor
    x = torch.zeros(1001, 33, dtype=torch.bfloat16, device="cuda")

    def exchange():
        return group.start_all_gather(group.start_reduce_scatter(group.all_reduce(x + 1))(), len(x))()

    exchange()
    graph, gathered = capture(exchange, torch.cuda.Stream(), None)
    x.normal_()
    graph.replay()
    assert torch.equal(gathered, (x + 1)[:251].repeat(4, 1)[:1001])
