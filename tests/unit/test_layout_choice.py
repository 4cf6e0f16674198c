"""The choice of a layout by its estimated time, the hardware behind it, and what `diptych plan` says of it."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from diptych.cli import app
from diptych.config.interconnect import LINKS
from diptych.config.options import Options
from diptych.engine.planning import dry_run, topology
from diptych.engine.planning.cards import card_like
from diptych.engine.planning.costs import estimate_costs
from diptych.engine.planning.estimates import Offloading
from diptych.engine.planning.hardware import Machine
from diptych.engine.planning.memory import building_once
from diptych.engine.planning.placement import place_stages
from diptych.engine.planning.report import make_report
from diptych.errors import InputError
from diptych.parallel import Degrees, peers
from diptych.parallel.world import World
from diptych.runtime.work import DECODE

INSTRUCT, GLM, TURBO = "tencent/HunyuanImage-3.0-Instruct", "zai-org/GLM-Image", "Tongyi-MAI/Z-Image-Turbo"
QWEN, KREA, GIB = "Qwen/Qwen-Image-2.1", "krea/Krea-2-Turbo", 2**30

pytestmark = pytest.mark.usefixtures("shared_meta_builds")


def placed(model, *gib, **options):
    """Return the stage of a model on cards with so much memory."""
    cards = tuple(card_like(size * GIB) for size in gib)
    machine = Machine(torch.device("cuda"), cards[0].bytes, 512 * GIB, (9, 0), 64, assumed_cards=cards)
    return place_stages(model, {"load_format": "dummy", **options}, lambda *_: machine).stages[0]


@pytest.mark.parametrize(
    ("model", "quantization", "step_ms", "token_ms"),
    [
        (INSTRUCT, "int8", 218, 3.68),
        (GLM, "int8", 113, 2.52),
        (GLM, "none", 186, 4.82),
        (TURBO, "int8", 54.7, None),
        (QWEN, "none", 105, None),
        (KREA, "none", 181, 2.73),
    ],
)
def test_estimates_are_near_what_an_h200_measures(model, quantization, step_ms, token_ms):
    estimate = placed(model, 140, quantization=quantization).search.estimator(Degrees(), 0, [Offloading()]).estimate(1)
    assert 1e3 * estimate.step_seconds == pytest.approx(step_ms, rel=0.1)
    assert 1e3 * (estimate.token_seconds or 0) == pytest.approx(token_ms or 0, rel=0.1)


@pytest.mark.parametrize(
    ("model", "gib", "options", "expected"),
    [
        (INSTRUCT, 79, {"gpus": 4}, Degrees(4, 1, 1, 1, 4, 4)),  # TP2 x CFG2 would be quicker, but only in INT8
        (INSTRUCT, 45, {"gpus": 8}, Degrees(4, 1, 1, 2, 8, 8)),
        (INSTRUCT, 79, {"gpus": 2, "quantization": "int8", "interconnect": 6}, Degrees(1, 1, 1, 1, 1, 2, False, 2)),
        (INSTRUCT, 140, {"tensor_parallel_size": 2, "ring_degree": 2}, Degrees(2, 1, 2, 1, 2, 4)),
        (TURBO, 79, {"gpus": 2}, Degrees(1, 2, 1, 1, 1, 2)),
        (TURBO, 79, {"gpus": 2, "default_sampling_params": {"0": {"guidance_scale": 3}}}, Degrees(1, 1, 1, 2, 1, 2)),
    ],
)
def test_the_layout_follows_the_memory_the_link_and_the_request(model, gib, options, expected):
    assert placed(model, gib, **options).degrees == expected


def test_tight_cards_take_few_builds_and_get_the_rating_of_a_full_plan(monkeypatch):
    built = []

    def counting(build):
        return building_once(lambda config: built.append(config) or build(config))

    monkeypatch.setattr(dry_run, "building_once", counting)
    stage = placed(INSTRUCT, 24, gpus=8)
    assert (str(stage.degrees), len(built) <= 12) == ("TP4 x PP2", True)
    search = stage.search
    assert search.rate(stage.degrees) == search.rate_plans(stage.degrees, search.dry_run.plans(stage.degrees))


@pytest.mark.parametrize(("gib", "precision"), [(8, "INT8"), (12, "bfloat16"), (16, "bfloat16")])
def test_skipping_hopeless_ways_changes_no_rating(gib, precision):
    stage = placed(TURBO, gib, tensor_parallel_size=2)
    full = stage.search.rate_plans(stage.degrees, stage.search.dry_run.plans(stage.degrees))
    assert (stage.search.rate(stage.degrees), full.precision) == (full, precision)


def test_unequal_cards_get_unequal_ranges_and_one_plan():
    stage = placed(INSTRUCT, 79, 32, gpus=2, quantization="int8", interconnect="pcie4")
    large, small = stage.search.dry_run.plans(stage.degrees)
    layers = stage.degrees.pipeline_layer_partition
    assert (sum(layers), layers[0] > layers[1]) == (32, True)
    assert large.page * layers[1] == small.page * layers[0]
    assert (large.pages, large.spare, large.offloaded_bytes) == (small.pages, small.spare, small.offloaded_bytes)
    assert small.peak <= small.available < large.peak <= large.available


def test_four_guided_images_share_a_pass_of_four_pipeline_ranks():
    stage = placed(INSTRUCT, 79, pipeline_parallel_size=4, quantization="fp8")
    for plan in stage.search.dry_run.plans(stage.degrees):
        assert estimate_costs(plan, World(stage.degrees)).batch_tokens >= 4 * 2 * 4097
        assert plan.peak <= plan.available


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 3, "pipeline_layer_partition": [1, 1]}, "2 entries, but .* is 3"),
        ({"pipeline_parallel_size": 64}, "can be at most 8"),
        ({"pipeline_parallel_size": 2, "ar_tensor_parallel_size": 2}, "ranks that hold the same layers.* gpus=4"),
    ],
)
def test_an_impossible_pipeline_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        place_stages(None, {"device": "cpu", **options})


@pytest.mark.parametrize(
    ("atomics", "slots", "name", "gb_per_second"),
    [
        (lambda *_: True, "5, 16\n5, 16", "nvlink", 300),
        (lambda first, second: first // 2 == second // 2, "5, 16\n5, 16", "pcie5", 50),  # bridges between pairs
        (lambda *_: False, "5, 16\n4, 4", "6.25", 6.25),
        (lambda *_: False, "[N/A], [N/A]", "pcie4", 25),
    ],
)
def test_the_cards_and_their_link_are_detected(atomics, slots, name, gb_per_second, monkeypatch):
    def properties(index):
        return SimpleNamespace(
            total_memory=(45, 22)[index == 3] * GIB, major=8, minor=9, multi_processor_count=71, uuid=index
        )

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(peers, "peer_access", lambda *pair: peers.PeerAccess(True, atomics(*pair)))
    monkeypatch.setattr(topology.shutil, "which", lambda program: program)
    monkeypatch.setattr(topology.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=slots))
    machine = Machine(torch.device("cuda"), 45 * GIB, 64 * GIB, (8, 9), 4)
    found = topology.find_topology(machine, Options(), [[3, 0, 1]])
    assert (found.link.name, found.link.bytes_per_second, found.link_source) == (name, 1e9 * gb_per_second, "detected")
    assert [card.name for card in found.cards] == ["L4", "L40S", "L40S"]
    assert found.cards[1].flops == card_like(45 * GIB).flops // 2
    assert topology.find_topology(machine, Options(interconnect="pcie5"), [[0, 1]]).link == LINKS["pcie5"]


def test_a_group_that_spans_hosts_has_the_networks_link():
    search = placed(TURBO, 79, ulysses_degree=4).search
    one_host = search.estimator(Degrees(1, 4), 0, [Offloading()])
    two_hosts = replace(one_host, topology=one_host.topology._replace(ranks_per_host=2))
    assert two_hosts.step_seconds() > 1.5 * one_host.step_seconds()


def test_the_plan_gives_estimates_runners_up_and_replicas(capsys):
    flags = f"plan -m {TURBO} --load-format dummy --gpus 2 --gpu-memory 24GiB,24GiB --interconnect pcie4".split()
    app([*flags, "--json"], standalone_mode=False)
    estimates = json.loads(capsys.readouterr().out)["estimates"]["all"]
    chosen, most = estimates["chosen"], estimates["most_images"]
    assert [entry["layout"] for entry in (chosen, *estimates["runners_up"])] == ["Ulysses2", "TP2", "PP2"]
    assert all(chosen["step_ms"] < entry["step_ms"] for entry in estimates["runners_up"])
    assert (most["options"], most["images_per_second"] > chosen["images_per_second"]) == (
        {"data_parallel_size": 2},
        True,
    )
    app(flags, standalone_mode=False)
    text = capsys.readouterr().out
    assert all(words in text for words in ("not measurements", "25 GB/s (given", "see --host-memory"))
    assert "pass --data-parallel-size 2 in place of --gpus" in text  # with it, each replica would get two GPUs


def test_the_plan_says_when_a_slow_card_only_hinders(capsys):
    flags = f"plan -m {TURBO} --load-format dummy --gpu-memory 12GiB,24GiB --host-memory 64GiB".split()
    app([*flags, "--gpus", "2"], standalone_mode=False)
    slower, faster = re.search(r"cards: (.+) s in place of (.+) s. .* --devices 1 in", capsys.readouterr().out).group(
        2, 1
    )
    app([*flags, "--devices", "1", "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["estimates"]["all"]["chosen"]["request_seconds"] == float(faster)
    assert float(faster) < float(slower)
    app(flags, standalone_mode=False)
    assert "Only the first of the 2 GPUs is used" in capsys.readouterr().out
    with pytest.raises(InputError, match="needs 3 GPUs, but --gpu-memory lists 2"):
        app([*flags, "--gpus", "3"], standalone_mode=False)


def test_replicas_are_not_advised_if_they_would_be_less_exact():
    estimates = make_report(QWEN, {"load_format": "dummy", "gpus": 2}, 16 * GIB, 64 * GIB)["estimates"]["all"]
    assert (estimates["chosen"]["precision"], estimates["most_images"]) == ("bfloat16", None)  # replicas need INT8


@pytest.mark.parametrize(("host", "pinned", "pool"), [(32, 25.5, 2.5), (64, 28.8, 7.4)])
def test_a_larger_pool_is_taken_only_if_the_host_has_ample_room(host, pinned, pool):
    report = make_report(QWEN, {"load_format": "dummy"}, 24 * GIB, host * GIB)
    sizes = report["memory_gib"]["all"]
    assert report["phases"]["denoise"]["quantization"]["value"] == "none"
    assert (sizes["weights_on_host"], sizes["kv_pool"]) == pytest.approx((pinned, pool), abs=0.06)


def test_the_encoder_cache_shrinks_before_the_precision_does():
    report = make_report(TURBO, {"load_format": "dummy"}, 12 * GIB, 31 * GIB // 2)
    assert report["phases"]["denoise"]["quantization"]["value"] == "int8"
    sizes = report["memory_gib"]["all"]
    assert sizes["weights_on_host"] + sizes["encoder_cache"] + 3 == pytest.approx(15.5, abs=0.02)
    assert make_report(TURBO, {"load_format": "dummy"}, 8 * GIB, 16 * GIB)["memory_gib"]["all"]["encoder_cache"] == 0.06


@pytest.mark.parametrize(
    ("options", "rows"),
    [({"num_speculative_tokens": 1}, 34), ({"num_speculative_tokens": 40}, 64), ({"max_num_seqs": 64}, 65)],
)
def test_the_memory_plan_counts_the_rows_of_the_largest_decode_pass(options, rows, checkpoints):
    def planned(**options):
        (stage,) = place_stages(checkpoints / "tiny-instruct", {"device": "cpu", **options}).stages
        return stage.search.model.activation_bytes(DECODE)

    assert planned(**options) * 17 == planned() * rows


def test_described_cards_count_under_ray_and_replicas_are_in_the_verdict():
    options = {"load_format": "dummy", "data_parallel_size": 2, "distributed_executor_backend": "ray"}
    report = make_report(TURBO, options, [24 * GIB, 12 * GIB], 64 * GIB)
    assert "in INT8 on one GPU for each of 2 replicas" in report["verdict"]
