"""The memory plan for any hardware, `diptych plan`, and weights that live on the host."""

import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from diptych import DiptychError, Engine
from diptych.cli import app
from diptych.config.options import Options
from diptych.engine.api import core_of
from diptych.engine.planning import placement
from diptych.engine.planning.hardware import Machine, requested_build_config
from diptych.engine.planning.memory import CONTEXT_BYTES, plan_memory
from diptych.engine.planning.report import make_report
from diptych.models import z_image
from diptych.models.registry import open_family
from diptych.parallel import Degrees
from diptych.parallel.world import World
from diptych.quant.fp8 import Fp8Method
from diptych.runtime.model import build_on_meta
from diptych.runtime.offload.policy import OffloadPolicy, OffloadUnit, choose_resident
from diptych.runtime.work import WORK_KINDS
from support import FAMILIES, WIDE, python, small_request

INSTRUCT, GLM, GIB = "tencent/HunyuanImage-3.0-Instruct", "zai-org/GLM-Image", 2**30
TURBO = "Tongyi-MAI/Z-Image-Turbo"
EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.usefixtures("shared_meta_builds")


@pytest.mark.parametrize(
    ("gpu", "host", "options", "precision", "hosted"),
    [
        (180, 64, {}, "none", 0),
        (160, 64, {}, "none", 16),
        (140, 64, {}, "int8", 0),
        (180, 64, {"quantization": "fp8"}, "fp8", 0),
        (140, 64, {"quantization": "none"}, "none", 45),
        (80, 64, {}, "int8", 22),
        (24, 128, {}, "int8", 80),
    ],
)
def test_precision_and_placement_follow_memory(gpu, host, options, precision, hosted, caplog):
    report = make_report(INSTRUCT, {"load_format": "dummy", **options}, gpu * GIB, host * GIB)
    sizes = report["memory_gib"]["all"]
    assert (report["fits"], report["phases"]["denoise"]["quantization"]["value"]) == (True, precision)
    assert 0.7 * hosted <= sizes["weights_on_host"] <= hosted
    assert sizes["peak"] <= sizes["available"] < gpu
    assert ("using INT8" in caplog.text) == (precision == "int8")
    assert ("on the host" in caplog.text) == bool(hosted)


@pytest.mark.parametrize(
    ("model", "gpu", "host", "capability", "precision"),
    [
        (INSTRUCT, 11, 64, (8, 6), "w4a8"),  # a 12 GiB card that also drives a display
        (INSTRUCT, 12, 64, (8, 6), "w4a8"),
        (INSTRUCT, 16, 64, (12, 0), "w4a8"),
        (INSTRUCT, 24, 64, (8, 9), "w4a8"),
        (INSTRUCT, 32, 64, (12, 0), "w4a8"),
        (INSTRUCT, 80, 64, (8, 0), "int8"),
        (INSTRUCT, 96, 64, (10, 3), "fp8"),  # a share of a B300, whose INT8 is slow
        (GLM, 12, 32, (8, 6), "int8"),
        (GLM, 24, 64, (8, 9), "none"),
        (GLM, 12, 15.5, (8, 6), "w4a8"),  # what the system reports of 16 GiB
        (TURBO, 8, 15.5, (8, 9), "int8"),
        (TURBO, 8, 15, (8, 9), "w4a8"),  # INT8 would leave less than the process and the system need
        (TURBO, 12, 32, (12, 0), "int8"),
        (TURBO, 16, 32, (8, 9), "none"),
    ],
)
def test_the_common_cards_fit(model, gpu, host, capability, precision):
    report = make_report(model, {"load_format": "dummy"}, gpu * GIB, int(host * GIB), capability)
    assert (report["fits"], report["phases"]["denoise"]["quantization"]["value"]) == (True, precision)


@pytest.mark.parametrize(("gpu", "precision"), [(12, "W4A8"), (24, "W4A8"), (45, "INT8")])
def test_the_reason_given_for_offloading_is_what_the_model_needs_without_it(gpu, precision, caplog):
    sizes = make_report(INSTRUCT, {"load_format": "dummy"}, gpu * GIB, 64 * GIB)["memory_gib"]["all"]
    quoted = re.search(rf"([\d.]+) GiB of GPU memory in {precision}\.", caplog.text)
    assert float(quoted[1]) > max(sizes["weights"], sizes["weights_on_host"], gpu)


def test_a_larger_image_is_planned_for_with_the_flags_that_it_needs(capsys):
    def plan(*flags):
        fixed = "plan -m Tongyi-MAI/Z-Image --load-format dummy --gpu-memory 24GiB --compute-capability sm_86 --json"
        app([*fixed.split(), "--host-memory", "64GiB", *flags], standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    usual, large = plan(), plan("--height", "2048", "--width", "2048")
    assert large["memory_gib"]["all"]["activations"] > 3 * usual["memory_gib"]["all"]["activations"]
    assert (usual["notes"], usual["phases"]["denoise"]["quantization"]["value"]) == ([], "none")
    assert large["notes"][0].endswith("pass --enable-cpu-offload.")


def test_the_plan_counts_a_step_cache():
    def sizes(backend):
        options = {"load_format": "dummy", "enforce_eager": True, "cache_backend": backend}
        return make_report("Tongyi-MAI/Z-Image", options, 80 * GIB, 64 * GIB)["memory_gib"]["all"]

    plain, cached = sizes("none"), sizes("residual")
    assert (plain["step_cache"], cached["step_cache"]) == (0, 0.12)  # two residuals of 8,448 x 3,840 in bfloat16
    assert cached["peak"] - plain["peak"] == pytest.approx(0.12, abs=0.015)


def test_stages_and_replicas_are_counted_together_and_each_for_what_it_holds():
    apart = {"load_format": "dummy", "deploy_config": EXAMPLES / "stages-apart.yaml"}
    assert [make_report(INSTRUCT, apart, 24 * GIB, host * GIB)["fits"] for host in (64, 128)] == [False, True]
    twice = {"load_format": "dummy", "devices": "0,0", "data_parallel_size": 2, "gpu_memory_utilization": 0.9}
    assert "adds up to 1.8" in make_report(INSTRUCT, twice, 141 * GIB, 256 * GIB)["problems"][0]
    assert (
        make_report("zai-org/GLM-Image", apart, 24 * GIB, 64 * GIB)["phases"]["ar"]["quantization"]["value"] == "none"
    )


def test_what_cannot_fit_is_refused_with_what_would_and_json_still_comes(capsys):
    flags = f"plan -m {INSTRUCT} --load-format dummy --gpu-memory 24GiB --host-memory 32GB --json"
    with pytest.raises(
        DiptychError, match=r"needs at least 4\d GiB of host memory in W4A8, but the host has only 32 GiB.* more GPUs"
    ):
        app(flags.split(), standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["fits"] is False


@pytest.mark.parametrize(
    ("gpu", "host", "short"), [(24, 16, "the host"), (4, 256, "cuda"), (0.1, 1, "cuda .* the host")]
)
def test_a_refusal_names_the_memory_that_is_short_and_an_amount_that_is_enough(gpu, host, short):
    (problem,) = make_report(INSTRUCT, {"load_format": "dummy"}, int(gpu * GIB), host * GIB)["problems"]
    assert re.search(f"but {short} has only", problem)
    device = re.search(r"([\d.]+) GiB of GPU memory", problem)
    gpu_bytes = int((float(device[1]) + 0.05) * GIB) + CONTEXT_BYTES if device else gpu * GIB
    host_bytes = int(re.search(r"(\d+) GiB of host memory", problem)[1]) * GIB
    assert make_report(INSTRUCT, {"load_format": "dummy"}, gpu_bytes, host_bytes)["fits"]


def test_the_verdict_comes_first_and_defaults_only_on_request(capsys):
    flags = ["plan", "-m", TURBO, "--load-format", "dummy", "--gpu-memory", "16GiB", "--host-memory", "64GiB"]
    app(flags, standalone_mode=False)
    verdict, *rest = capsys.readouterr().out.splitlines()
    assert re.match(
        rf"{TURBO} fits\. It runs in bfloat16 on one GPU, with [\d.]+ GiB of weights in host memory", verdict
    )
    assert ["load_format" in "".join(rest), "max_num_seqs" in "".join(rest)] == [True, False]
    app([*flags, "--show-defaults"], standalone_mode=False)
    assert "max_num_seqs" in capsys.readouterr().out


def test_a_layout_shards_further_rather_than_offload_within_a_share_of_the_gpu():
    unsharded = make_report(TURBO, {"load_format": "dummy", "gpus": 2}, 80 * GIB, 64 * GIB)["memory_gib"]["all"]["peak"]
    options = {"load_format": "dummy", "gpus": 2, "gpu_memory_utilization": (unsharded + 0.3) / 80}
    report = make_report(TURBO, options, 80 * GIB, 64 * GIB)
    assert report["phases"]["denoise"]["tensor_parallel_size"]["value"] == 2
    assert report["memory_gib"]["all"]["weights_on_host"] == 0


def test_weights_that_a_file_holds_in_fp8_stay_so_when_they_stream():
    options = Options(load_format="dummy")
    build = open_family(TURBO, options)[1]
    layers = [name.removesuffix(".weight") for name in build_on_meta(build).weight_loaders()]
    stored = {name: Fp8Method() for name in layers if name.startswith("transformer.layers.")}
    from_file = z_image.FAMILY.from_preset(open_family(TURBO, options)[0], options)
    machine = Machine(torch.device("cuda"), 7 * GIB, 64 * GIB, (8, 9), 1)
    plan = plan_memory(
        lambda config: from_file(replace(config, quant=replace(config.quant, stored=stored))),
        requested_build_config(options, machine), options, machine, World(), machine.bytes,
    )  # fmt: skip
    assert (plan.quant.name, plan.streamed_bytes["denoise"] > 0) == ("fp8", True)


class ThreadWorld(World):
    """One of two ranks that are threads of this process."""

    def __init__(self, rank, barrier, board):
        super().__init__(Degrees(2, ar_tensor_parallel_size=2), rank)
        self.barrier, self.board = barrier, board

    def all_reduce_min(self, values):
        self.board[self.rank] = values
        self.barrier.wait()
        minima = [min(pair) for pair in zip(*self.board, strict=True)]
        self.barrier.wait()
        return minima


@pytest.mark.parametrize(
    ("cards", "precision"),
    [([(24, 128, (9, 0)), (24, 64, (9, 0))], "w4a8"), ([(270, 128, (10, 3)), (70, 128, (9, 0))], "int8")],
)
def test_ranks_on_unlike_hosts_make_one_plan(cards, precision):
    options, barrier, board = Options(load_format="dummy"), threading.Barrier(2, timeout=120), [None, None]
    build = placement.open_family(INSTRUCT, options)[1]

    def plan(rank):
        (gpu, host, capability), world = cards[rank], ThreadWorld(rank, barrier, board)
        machine = Machine(torch.device("cuda"), gpu * GIB, host * GIB, capability, 1)
        layout, ar_layout = world.layouts()
        asked = replace(requested_build_config(options, machine), layout=layout, ar_layout=ar_layout)
        found = plan_memory(build, asked, options, machine, world, machine.bytes)
        return found.quant.name, found.pages, found.spare, len(found.offloaded_units)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(plan, range(2))
    assert (first, first[0]) == (second, precision)


def test_a_launchers_processes_choose_one_layout():
    code = f"""
import os
from diptych.engine.planning import hardware, placement
hardware.host_bytes = lambda: (128, 64)[int(os.environ["RANK"])] * 2**30
options = dict(load_format="dummy", device="cpu", gpus=2)
print(placement.place_stages("{TURBO}", options).stages[0].degrees)
"""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    processes = [python("-c", code, env=env | {"WORLD_SIZE": "2", "RANK": str(rank)}, wait=False) for rank in range(2)]
    try:
        assert [process.communicate(timeout=300)[0].strip() for process in processes] == ["TP2", "TP2"]
    finally:
        for process in processes:
            process.kill()


def test_the_plan_refuses_what_the_ranks_would():
    with pytest.raises(DiptychError, match="in a ring"):
        make_report(None, {"ring_degree": 2, "diffusion_kv_cache_dtype": "fp8"})


def test_the_plan_gives_each_value_and_its_origin(capsys, caplog):
    flags = ["plan", "-m", INSTRUCT, "--load-format", "dummy", "--gpu-memory", "141GiB", "--max-num-seqs", "3"]
    app(
        [*flags, "--deploy-config", str(hybrid := EXAMPLES / "four-gpus.yaml"), "--json"],
        standalone_mode=False,
    )
    ar, denoise = json.loads(capsys.readouterr().out)["phases"].values()
    assert [phase["tensor_parallel_size"]["value"] for phase in (ar, denoise)] == [4, 2]
    assert ar["devices"]["value"] == denoise["devices"]["value"] == [0, 1, 2, 3]
    assert (str(hybrid) in ar["devices"]["source"], ar["max_num_seqs"]) == (True, {"value": 3, "source": "option"})
    assert "held twice" not in caplog.text
    app([*flags, "--deploy-config", str(EXAMPLES / "stages-apart.yaml")], standalone_mode=False)
    assert ("as separate stages" in capsys.readouterr().out, "held twice" in caplog.text) == (True, True)


@given(
    st.lists(st.tuples(st.sets(st.sampled_from(WORK_KINDS)), st.booleans(), st.integers(1, 9)), max_size=12),
    st.sampled_from(WORK_KINDS),
    st.integers(0, 60),
    st.builds(OffloadPolicy, st.booleans(), st.booleans()),
)
def test_a_choice_holds_what_cannot_stream_and_otherwise_fits(specs, work, room, policy):
    parts, sizes = [OffloadUnit(None, works, streams) for works, streams, _ in specs], [size for *_, size in specs]
    choice, least = (choose_resident(parts, sizes, work, given, policy) for given in (room, 0))
    absent = [n for n, part in enumerate(parts) if work in part.work_kinds and n not in choice.resident]
    assert all(parts[n].streams and (work == "decode" or sizes[n] <= choice.staging) for n in absent)
    assert choice.bytes == sum(sizes[n] for n in choice.resident) + 2 * choice.staging <= max(room, least.bytes)


@pytest.mark.parametrize(("family", "quantization"), [*zip(FAMILIES, ["w4a8", "int8", "fp8"], strict=True)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloaded_weights_give_the_resident_results(family, quantization, device, models, separate_prefills):
    requests = [small_request(family, images=[WIDE] * (family != "z_image")), small_request(family, seed=2)]
    options = {"device": device, "quantization": quantization, "enable_prefix_caching": False, "max_num_seqs": 1}
    with Engine(models(family), **options) as engine:
        expected = engine.generate(requests)
    with Engine(models(family), enable_cpu_offload=True, enable_layerwise_offload=True, **options) as engine:
        results, offloaded_modules = (
            engine.generate(requests),
            core_of(engine).loaded.loop.offload_manager._offloaded_modules,
        )
        assert [offloaded.unit.work_kinds for offloaded in offloaded_modules if offloaded.copy is not None] == [
            ("decode_image",)
        ]
    for result, other in zip(results, expected, strict=True):
        assert (result.token_ids, result.images) == (other.token_ids, other.images)
        assert torch.equal(result.latents, other.latents)
