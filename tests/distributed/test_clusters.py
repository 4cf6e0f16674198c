"""Replicas, Ray, and the connectors between hosts. Whatever could listen widely runs with only loopback."""

import os
import queue
import signal
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from diptych import DiptychError, Engine
from diptych.engine.api import core_of
from diptych.engine.executor.data_parallel import DataParallelRouter
from diptych.engine.step_loop import Submission
from diptych.errors import EngineClosedError
from support import FINAL_LATENTS, alive, difference, pids, quick, until
from system_packages import LOOPBACK_ONLY, require_connector_libraries, require_network_namespace

ENDLESS = quick(num_inference_steps=1000)


def on_loopback(code, *arguments):
    """Run Python code in a network namespace that has only loopback."""
    require_network_namespace()
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "UCX_TLS": "tcp"}
    command = [*LOOPBACK_ONLY, sys.executable, "-X", "faulthandler", "-c", code, *map(str, arguments)]
    run = subprocess.run(command, env=env | {"MC_FORCE_TCP": "1"}, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_a_dead_replicas_unstarted_requests_move_and_it_is_replaced(checkpoints, engines):
    with Engine(checkpoints / "tiny-distil", device="cpu", data_parallel_size=2, max_num_seqs=1) as engine:
        first, second = engine.stream(ENDLESS), engine.stream(ENDLESS)
        assert all((next(first), next(second)))  # with one slot each, so on different replicas
        waiting = engine.stream(quick())
        until(lambda: core_of(engine).executor.statuses[0].stats.waiting)
        os.kill(dead := pids(engine)[0], signal.SIGKILL)
        with pytest.raises(DiptychError, match="SIGKILL"):
            list(first)
        second.close()
        *_, result = waiting
        assert difference(result.latents, engines("tiny-distil").generate(quick()).latents) <= FINAL_LATENTS
        name = "final_layer.model.1.2.bias"
        engine.update_weights({name: (bias := torch.ones(core_of(engine).model.weight_loaders()[name].shape))})
        bias.zero_()
        engine.sleep(2)  # the new replica is still loading, and has to catch up
        until(lambda: [replica.state for replica in core_of(engine).executor.replicas] == ["ready"] * 2)
        for stream in [engine.stream(ENDLESS), engine.stream(ENDLESS)]:
            with pytest.raises(DiptychError, match="asleep"):
                next(stream)
        engine.wake_up()
        one, other = engine.generate([quick(num_inference_steps=1)] * 2)  # on different replicas
        assert (one.weight_version, other.weight_version, torch.equal(one.latents, other.latents)) == (1, 1, True)
        workers = pids(engine)
    assert dead not in workers
    assert not any(map(alive, workers))


def test_a_request_goes_to_the_replica_with_the_fewest_requests_ahead_of_it():
    taken = queue.SimpleQueue()

    def launch(index):
        ended = threading.Event()
        executor = Mock(fatal_error=None, wait_until_ended=ended.wait, submit=lambda submission: taken.put(index))

        def abort():
            executor.fatal_error = EngineClosedError()
            ended.set()

        executor.abort = executor.close = abort
        return executor

    router = DataParallelRouter(None, launch, 2)
    try:
        router.wait_until_started()
        for priority in (-1, 0, 0, 0, -1):
            router.submit(Submission(Mock(priority=priority), lambda event: None))
        assert [taken.get(timeout=60) for _ in range(5)] == [0, 1, 0, 1, 1]
    finally:
        router.close()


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
settings = {"host": "127.0.0.1"}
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


@pytest.mark.parametrize(("name", "module"), [("mooncake", "mooncake"), ("nixl", "nixl_cu12")])
def test_on_one_host_a_connector_is_reached_only_through_loopback(name, module):
    require_connector_libraries(name)
    pytest.importorskip(module)
    code = """
import os, socket, subprocess, sys, psutil, torch
from diptych.config.options import Options
from diptych.engine.executor.messages import StoreAddress
from diptych.engine.executor.worker import _with_connector_host
from diptych.parallel.connectors import CONNECTORS
# Both ends of this link are inside the test's own namespace.
links = "link add name near type veth peer name far", "link set near up", "link set far up"
for command in (*links, "address add 192.0.2.1/24 dev near"):
    subprocess.run(["ip", *command.split()], check=True)
options = _with_connector_host(Options(connector=sys.argv[1]), StoreAddress("/dev/fd/3"))
connector = CONNECTORS[sys.argv[1]](torch.device("cpu"), options.connector_config, 5)
ports = [each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
def reached(address):
    return sum(socket.socket().connect_ex((address, port)) == 0 for port in ports)
print(reached("192.0.2.1"), reached("127.0.0.1"), flush=True)
os._exit(0)
"""
    from_outside, from_loopback = map(int, on_loopback(code, name).splitlines()[-1].split())
    assert from_outside == 0 < from_loopback


def test_stages_on_ray_with_nixl(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # where Ray keeps its token
    pytest.importorskip("ray")
    code = """
import os, sys, psutil, ray
from diptych import DiptychError, Engine
from diptych.engine.api import core_of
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
    assert engine.update_weights(sys.argv[1]) == 1
    engine.sleep(2)
    assert engine.is_sleeping()
    engine.wake_up()
    case.check(result := engine.generate(case.request()))
    assert result.timings["phase_reused_tokens"] > 20, result.warnings
    assert ray.util.get_node_ip_address() == "127.0.0.1" and states() == ["CREATED"] * 2
    next(stream := engine.stream(quick(num_inference_steps=1000)))
    ray.kill(core_of(engine).executor.replicas[0].executor.stages[1].workers[1].actor)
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


# A family with a field of each kind, whose program reports what it finds in the request on the worker.
ECHO_FAMILY = """
from dataclasses import dataclass
from typing import Annotated
from diptych.family import Family
from diptych.request import FamilyFields, ImageField, Request, Tag, TensorField
from diptych.result import Result

class Fields(FamilyFields):
    sketch: ImageField = None
    codes: TensorField = None
    colors: frozenset[str] | None = None
    box: Annotated[tuple[int, int] | None, Tag.IMAGE_ONLY] = None

@dataclass
class Echo:
    request: Request

    def __call__(self, job):
        yield from ()
        own = Fields.of(self.request)
        text = repr((own.sketch.getpixel((0, 0)), own.codes.tolist(), own.colors, own.box))
        return Result(images=[], text=text, token_ids=[], latents=None, seed=0, settings={}, timings={}, warnings=[])

class EchoFamily(Family):
    name, model_type, presets, own_fields = "Echo", "echo", ("example/echo",), Fields

    def from_checkpoint(self, checkpoint, options, files):
        raise NotImplementedError

    def from_preset(self, checkpoint, options):
        from torch import nn
        from diptych.runtime.model import Model

        class EchoModel(Model):
            family, networks = self, nn.Module()
            activation_bytes = step_tokens = uses_cfg = lambda *_: 0

            def program(self, request) -> Echo:
                return Echo(request)

        return lambda build_config: EchoModel()

FAMILY = EchoFamily()
"""


def test_a_familys_own_fields_reach_a_worker_on_ray(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # where Ray keeps its token
    pytest.importorskip("ray")
    (tmp_path / "echo.py").write_text(ECHO_FAMILY)
    (info := tmp_path / "echo-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: echo\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[diptych.families]\necho = echo:FAMILY\n")
    Image.new("RGB", (8, 8), (1, 2, 3)).save(tmp_path / "sketch.png")
    monkeypatch.syspath_prepend(tmp_path)
    code = """
import sys
from diptych import Engine, Request
request = Request(prompt="a", sketch=sys.argv[1], codes=[4, 5], colors=["red"], box=[6, 7])
with Engine("example/echo", device="cpu", load_format="dummy", distributed_executor_backend="ray") as engine:
    print(engine.generate(request).text)
"""
    found = on_loopback(code, tmp_path / "sketch.png").splitlines()[-1]
    assert found == "((1, 2, 3), [4, 5], frozenset({'red'}), (6, 7))"
