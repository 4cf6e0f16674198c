"""Several processes that share one GPU, at the real widths. They want 100 GiB; run with -s to see what is measured."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from diptych import Engine, InputError, Request
from diptych.bench import exam
from diptych.layers.replay import capture
from diptych.parallel.links import ProcessLink, Traffic
from ranks import run_on_ranks
from support import relative_error

pytestmark = pytest.mark.gpu

INSTRUCT, GLM, TURBO = "tencent/HunyuanImage-3.0-Instruct", "zai-org/GLM-Image", "Tongyi-MAI/Z-Image-Turbo"
TP, ULYSSES, RING, CFG = "tensor_parallel_size", "ulysses_degree", "ring_degree", "cfg_parallel_size"
AR, FP8 = "ar_tensor_parallel_size", {"quantization": "fp8"}
SHARED = {"device": "cuda:0", "load_format": "dummy", "max_num_seqs": 2}

PAINT = {"num_inference_steps": 1, "guidance_scale": 2, "seed": 1, "return_latents": True}
SMALL_VAE = {"vae": {"block_out_channels": [32] * 4}}
FAMILIES = {
    INSTRUCT: (
        {"num_hidden_layers": 2, "vae": {"block_out_channels": [32] * 5}, "vit": {"num_hidden_layers": 1}},
        [Request(prompt="A fox " * 40, bot_task="image", aspect_ratio="9:16", **PAINT),
         Request(prompt="A fox", output="text", max_new_tokens=5, seed=1)],
        [{TP: 4} | FP8, {TP: 2, ULYSSES: 2, AR: 4} | FP8, {TP: 2, CFG: 2, AR: 4, "enable_expert_parallel": True} | FP8,
         {TP: 2, RING: 2, AR: 4}],
    ),
    GLM: (
        SMALL_VAE | {"transformer": {"num_layers": 2},
                     "vision_language_encoder": {"text_config": {"num_hidden_layers": 2}}},
        [Request(prompt="'Hi'", height=1280, width=704, prior_token_ids=list(range(880)), **PAINT)],
        [{TP: 4} | FP8, {ULYSSES: 2, CFG: 2, AR: 4}],
    ),
    TURBO: (
        SMALL_VAE | {"transformer": {"n_layers": 2, "n_refiner_layers": 1}, "text_encoder": {"num_hidden_layers": 2}},
        [Request(prompt="A fox", height=1280, width=720, **PAINT)],
        [{TP: 4} | FP8, {ULYSSES: 4}, {ULYSSES: 2, RING: 2}],
    ),
}  # fmt: skip


@pytest.mark.parametrize("model", FAMILIES)
def test_the_tuned_kernels_under_each_layout(model, tmp_path_factory):
    """Against one device in bfloat16, FP8 may be off by a fifth more than alone, and bfloat16 by half as much."""
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 arithmetic")
    overrides, requests, layouts = FAMILIES[model]

    def run(count, layout, folder):
        options = SHARED | {"hf_overrides": overrides, "kv_cache_memory_bytes": 2**27, **layout}
        first, *others = run_on_ranks(count, {"": ("passes", model, options, requests)}, folder)[""]
        for other in others:
            assert [(r.token_ids, r.images) for r in other["results"]] == [
                (r.token_ids, r.images) for r in first["results"]
            ]
        return {"latents": first.pop("results")[0].latents, **first}

    with ThreadPoolExecutor(3) as threads:
        folders = [tmp_path_factory.mktemp("ranks") for _ in range(2 + len(layouts))]
        exact, rounded, *spread = threads.map(run, [1, 1, *[4] * len(layouts)], [{}, FP8, *layouts], folders)
    for layout, outputs in zip(layouts, spread, strict=True):
        for name, expected in exact.items():
            error, of_fp8 = relative_error(outputs[name], expected), relative_error(rounded[name], expected)
            print(f"{model} {layout} {name}: {error:.4f}; FP8 on one device {of_fp8:.4f}")
            assert error < (1.2 if "quantization" in layout else 0.5) * of_fp8


def test_the_vaes_activations_fall_with_the_ranks(tmp_path_factory):
    def run(count, **options):
        jobs = {model: ("vae_peaks", model, SHARED | {"gpus": count} | options, [1024, 2048]) for model in FAMILIES}
        return run_on_ranks(count, jobs, tmp_path_factory.mktemp("ranks"))

    serial, missed = run(1), []
    for name, most, outcomes in [
        ("2 ranks", 0.6, run(2)),
        ("4 ranks", 0.35, run(4)),
        ("tiled", 1, run(1, vae_use_tiling=True)),
    ]:
        for model, ranks in outcomes.items():
            for side, (*whole, pixels) in serial[model][0].items():
                peaks = [max(rank[side][part] for rank in ranks) for part in range(2)]
                shares = [
                    f"{own / 2**30:.2f} of {alone / 2**30:.2f} GiB" for own, alone in zip(peaks, whole, strict=True)
                ]
                print(f"{model} at {side}, {name}: decoding {shares[0]}, encoding {shares[1]}")
                missed += [(name, model, side) for own, alone in zip(peaks, whole, strict=True) if own > most * alone]
                rows = (ranks[0][side][2] - pixels).square().mean((0, 1, 3)).sqrt() / pixels.square().mean().sqrt()
                assert rows.max() < 0.03  # no row, at a cut or elsewhere, is further off than rounding explains
    assert not missed


def test_the_built_in_model_means_the_same_on_two_ranks(caplog):
    questions = [question for task in exam.TASKS for question in exam.questions(task, 1)]
    with Engine(device="cuda:0", tensor_parallel_size=2, max_num_seqs=2) as engine:
        results = engine.generate([question.request for question in questions])
    assert all(judge(result) for (_, judge), result in zip(questions, results, strict=True))
    assert "2 ranks share one GPU" in caplog.text
    assert "symmetric" not in caplog.text


def test_more_ranks_than_gpus_are_refused():
    with pytest.raises(InputError, match="PyTorch sees"):
        Engine(ring_degree=torch.cuda.device_count() + 1)


def test_nccl_calls_can_be_captured(tmp_path, monkeypatch):
    """In a group of one, which is all that NCCL allows on one GPU."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store")), rank=0, world_size=1)
    try:
        link, x = ProcessLink(dist.group.WORLD, Traffic()), torch.zeros(6, dtype=torch.bfloat16, device="cuda")

        def exchange():
            return link.swap(link.gather(link.sum(x + 1))[0], [6], [6])()

        exchange()
        graph, received = capture(exchange, torch.cuda.Stream(), None)
        x.normal_()
        graph.replay()
        assert link.captures
        assert torch.equal(received, x + 1)
        del graph
    finally:
        dist.destroy_process_group()
