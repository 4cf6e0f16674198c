"""Replicas, Ray, and the connectors between hosts. Whatever could listen widely runs with only loopback."""

import os
import signal
import subprocess
import sys

import pytest

from diptych import DiptychError, Engine
from support import FINAL_LATENTS, alive, difference, pids, quick, until
from system_packages import LOOPBACK_ONLY, require_connector_libraries, require_network_namespace

ENDLESS = quick(num_inference_steps=1000)


def on_loopback(code, *arguments):
    """Run Python code in a network namespace that has only loopback."""
    require_network_namespace()
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    command = [*LOOPBACK_ONLY, sys.executable, "-X", "faulthandler", "-c", code, *map(str, arguments)]
    run = subprocess.run(command, env=env | {"MC_FORCE_TCP": "1"}, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_a_dead_replicas_unstarted_requests_move_and_it_is_replaced(checkpoints, engines):
    with Engine(checkpoints / "tiny-distil", device="cpu", data_parallel_size=2, max_num_seqs=1) as engine:
        first, second = engine.stream(ENDLESS), engine.stream(ENDLESS)
        assert all((next(first), next(second)))  # with one slot each, so on different replicas
        waiting = engine.stream(quick())
        until(lambda: engine._core.executor.statuses[0].stats.waiting)
        os.kill(dead := pids(engine)[0], signal.SIGKILL)
        with pytest.raises(DiptychError, match="SIGKILL"):
            list(first)
        second.close()
        *_, result = waiting
        assert difference(result.latents, engines("tiny-distil").generate(quick()).latents) <= FINAL_LATENTS
        until(lambda: [replica.state for replica in engine._core.executor.replicas] == ["ready"] * 2)
        workers = pids(engine)
    assert dead not in workers
    assert not any(map(alive, workers))


@pytest.mark.parametrize(("name", "module"), [("mooncake", "mooncake"), ("nixl", "nixl_cu12")])
def test_a_connector_moves_bytes_between_processes_over_tcp(name, module):
    require_connector_libraries(name)
    pytest.importorskip(module)
    code = """
import json, os, sys, torch
from diptych.parallel.connectors import CONNECTORS
data = torch.randint(256, (3, 3_000_001), dtype=torch.uint8)
(descriptors, exporting), (done, fetching) = os.pipe(), os.pipe()
sender = os.fork()
settings = {"host": "127.0.0.1"} if sys.argv[1] == "mooncake" else {}
connector = CONNECTORS[sys.argv[1]](torch.device("cpu"), settings, 5)
if not sender:
    for row in data:
        with connector.export(row) as descriptor:
            os.write(exporting, json.dumps(descriptor).encode())
            os.read(done, 1)
for row in data[:2]:
    assert torch.equal(connector.fetch(json.loads(os.read(descriptors, 2**16)), len(row)), row)
    os.write(fetching, b".")
descriptor = json.loads(os.read(descriptors, 2**16))
os.kill(sender, 9), os.wait()
try:
    connector.fetch(descriptor, len(row))
except Exception:
    os._exit(0)  # as a rank ends, without teardown: NIXL's crashes once a connection has failed
sys.exit("it fetched from a dead process")
"""
    on_loopback(code, name)


def test_stages_on_ray_with_nixl(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # where Ray keeps its token
    pytest.importorskip("ray")
    code = """
import os, sys, psutil, ray
from diptych import DiptychError, Engine
from support import *
stages = {"ar": {"devices": 0}, "denoise": {"devices": "1,2", "tensor_parallel_size": 2}}
options = {"distributed_executor_backend": "ray", "connector": "nixl", "stage_overrides": stages}
case, states = Case("t2i_think_auto"), lambda: sorted(g["state"] for g in ray.util.placement_group_table().values())
home = os.environ.get("HOME")
with Engine(sys.argv[1], device="cpu", **options) as engine:
    assert os.environ.get("HOME") == home
    processes = psutil.Process().children(recursive=True)
    (gcs,) = [process.environ() for process in processes if process.name() == "gcs_server"]
    assert os.path.exists(f"{gcs['HOME']}/ray_bootstrap_config.yaml") and gcs["RAY_USAGE_STATS_ENABLED"] == "0"
    case.check(result := engine.generate(case.request()))
    assert result.timings["phase_reused_tokens"] > 20, result.warnings
    assert ray.util.get_node_ip_address() == "127.0.0.1" and states() == ["CREATED"] * 2
    next(stream := engine.stream(quick(num_inference_steps=1000)))
    ray.kill(engine._core.executor.replicas[0].executor.stages[1].workers[1].actor)
    try:
        list(stream)
        sys.exit("it went on without a rank")
    except DiptychError as error:
        assert "Ray lost its actor" in str(error), error
    until(lambda: states() == ["CREATED"] * 2 + ["REMOVED"] * 2)
until(lambda: states() == ["REMOVED"] * 4)
print(gcs["HOME"], *(process.pid for process in processes), flush=True)
os._exit(0)  # without exit handlers, as if it were killed
"""
    home, *descendants = on_loopback(code, checkpoints / "tiny-instruct").splitlines()[-1].split()
    until(lambda: not any(map(alive, descendants)) and not os.path.exists(home))
