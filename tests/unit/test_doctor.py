"""`diptych doctor`. Suites run in this process, except for the collectives and where the processes are the subject."""

import importlib
import json
import multiprocessing
import sys
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from diptych import Engine, InputError
from diptych.cli import app
from diptych.config.options import Options
from diptych.doctor import diagnosis, end_to_end, model_files, system
from diptych.doctor.checks import Finding, Target
from diptych.doctor.kernels import Comparisons
from diptych.engine.planning.hardware import choose_device
from diptych.engine.planning.report import make_report
from diptych.kernels import Kernels
from diptych.parallel import peers

SUITES = {"system": system, "end_to_end": end_to_end, "model_files": model_files}


def findings(checks):
    messages = []
    diagnosis.run_checks(checks, messages.append)
    return {message.name: message for message in messages if message}  # a finding replaces its announcement


@pytest.fixture
def doctor(monkeypatch):
    def start(suite, targets, timeout, original=diagnosis.Run):
        if suite not in SUITES:
            return original(suite, targets, timeout)
        return SimpleNamespace(findings=findings(SUITES[suite].checks(*targets)).values, close=lambda: None)

    monkeypatch.setattr(diagnosis, "Run", start)
    return lambda *arguments: CliRunner().invoke(app, ["doctor", *map(str, arguments)])


def test_a_sound_machine_passes_on_two_ranks_and_no_secret_is_shown(doctor, checkpoints, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a secret")
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    run = doctor("--device", "cpu", "--gpus", 2, "--model", checkpoints / "tiny-distil")
    assert run.exit_code == 0, run.output
    passed = {line[9:].partition(":")[0] for line in run.output.splitlines() if line.startswith("ok ")}
    assert passed >= {"special tokens", "tensors", "contents", "built-in model", "built-in model on 2 ranks"}
    assert passed >= {"commands", "all-reduce", "all-gather", "all-to-all", "ring shift", "halo exchange"}
    assert passed >= {"reduce-scatter", "send and receive"}
    assert "NCCL_DEBUG=WARN" in run.output
    assert "secret" not in run.output


def test_the_users_home_is_not_shown(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(home := tmp_path / "jane"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(home / "kernels"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home))
    output = doctor("--device", "cuda:99").output
    assert "TRITON_CACHE_DIR=~/kernels" in output
    assert "model cache: ~, " in output
    assert "jane" not in output


def test_a_failure_says_what_to_try_and_sets_the_status(doctor):
    run = doctor("--device", "cuda:99", "--gpus", 2)
    assert run.exit_code == 1
    assert "FAILED   device: PyTorch" in run.output
    assert "try: Change --device" in run.output
    assert "all-reduce" not in run.output


@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        ("time.sleep(600)", "no answer in"),
        ("print('last words', flush=True) or os._exit(3)", "ended with status 3"),
        ("1 / 0", "on rank 1: ZeroDivisionError"),
    ],
)
def test_one_ranks_hang_crash_or_error_is_blamed_on_its_check(fault, detail, monkeypatch, tmp_path):
    program = f"""
import os, sys, time
from diptych.doctor import diagnosis
from diptych.doctor.checks import Check
def checks(target):
    yield Check("first", lambda: "fine")
    while target.rank and not os.path.exists(target.store):  # until rank 0 has reported that
        time.sleep(0.01)
    os.makedirs(target.store, exist_ok=True)
    time.sleep(0.2 * target.rank)
    yield Check("second", lambda: {fault} if target.rank else "fine", "the advice")
    yield Check("third", lambda: time.sleep(600))
def child(*arguments):
    sys.modules["diptych.doctor.collectives"] = sys.modules[__name__]
    diagnosis._child(*arguments)
"""
    (tmp_path / "faulty_suite.py").write_text(program)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "faulty_suite", raising=False)
    monkeypatch.setattr(diagnosis, "_child", importlib.import_module("faulty_suite").child)
    run = diagnosis.Run("collectives", [Target(rank=rank, store=str(tmp_path / "mark")) for rank in range(2)], 120)
    found = run.findings()
    assert next(found) == Finding("first", "ok", "fine")
    if "sleep" in fault:
        run._timeout = 1
    (second,) = found
    run._timeout = 120
    run.close()
    assert (second.name, second.status) == ("second", "failed")
    assert detail in second.detail
    assert second.advice.startswith("the advice")
    assert ("last words" in second.notes) == ("exit" in fault)
    assert not multiprocessing.active_children()


def test_a_child_imports_nothing_from_the_current_folder(monkeypatch, tmp_path):
    (tmp_path / "signal.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    run = diagnosis.Run("system", [Target()], 120)
    first = next(run.findings())
    run.close()
    assert (first.name, first.status) == ("platform", "ok")


@pytest.mark.parametrize("name", [name for name, member in vars(Kernels).items() if isinstance(member, staticmethod)])
@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_each_kernel_is_compared_with_its_definition(name, factor):
    def wrong(*arguments, **keywords):
        output = getattr(Kernels, name)(*arguments, **keywords)
        return (output[0] * factor, output[1]) if isinstance(output, tuple) else output * factor

    kernels = Kernels()
    setattr(kernels, name, wrong)
    comparisons = Comparisons(kernels, torch.device("cpu"), torch.float32, width=32, tokens=12)
    found = [*findings(comparisons.checks(None)).values(), *findings(comparisons.checks("int8")).values()]
    failed = [finding for finding in found if finding.status == "failed"]
    assert 1 <= len(failed) <= 2
    assert all("relative error" in finding.detail and finding.advice for finding in failed)


def test_gpus_are_listed_with_their_memory_and_peer_access(monkeypatch):
    class Properties:
        name, major, minor = "NVIDIA L40S", 8, 9

    monkeypatch.setattr(torch, "ones", lambda count, device: torch.full([count], 1))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: Properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: ((44 - 30 * index) * 2**30, 45 * 2**30))
    monkeypatch.setattr(peers, "peer_access", lambda *pair: peers.PeerAccess(2 not in pair, False))
    assert system._gpu(0)[:2] == ("ok", "NVIDIA L40S, compute capability 8.9, 44.0 of 45.0 GiB free")
    assert system._gpu(1).status == "warning"
    assert system._peer_access() == "memory only (0-1); none (0-2 1-2)"


@pytest.mark.parametrize("family", ["glm_image", "z_image"])
def test_a_pipelines_files_pass(family, models):
    found = findings(model_files.checks(Target(model=str(models(family)))))
    assert [finding.status for finding in found.values()] == ["ok"] * 4


def test_a_models_faults_are_named(copy):
    def check():
        return findings(model_files.checks(Target(model=str(copy))))

    tokenizer, shard = copy / "tokenizer.json", min(copy.glob("*.safetensors"))
    tokenizer.write_text(tokenizer.read_text("utf-8").replace("</recaption>", "</other>"), "utf-8")
    data = shard.read_bytes()
    shard.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    found = check()
    assert found["special tokens"].detail == "tokenizer.json lacks </recaption>"
    assert (found["tensors"].status, found["contents"].status) == ("ok", "failed")
    assert shard.name in found["contents"].detail
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"vocab_size": 1000}))
    assert "of the wrong shape" in check()["tensors"].detail


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    """A machine with a card whose driver is older than torch's CUDA."""

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 535.104.05\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_a_driver_that_is_too_old_is_an_error_and_not_a_run_on_the_cpu(old_driver, doctor):
    message = r"NVIDIA driver 535\.104\.05 .* CUDA 13\.0 .*too old.* device='cpu'"
    for start in (Engine, lambda: Engine(device="cuda"), lambda: make_report(None, {})):
        with pytest.raises(InputError, match=message):
            start()
    run = doctor()
    assert (run.exit_code, "FAILED   device: The NVIDIA driver 535.104.05" in run.output) == (1, True)


def test_an_old_driver_does_not_matter_where_no_gpu_is_wanted(old_driver, monkeypatch):
    assert choose_device(Options(device="cpu")).type == "cpu"
    assert make_report(None, {}, gpu_bytes=2**34)["fits"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(Options()).type == "cpu"
