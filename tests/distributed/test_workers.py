"""An engine's worker processes: using them, their failures, and what they leave behind."""

import contextlib
import json
import os
import signal
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from PIL import Image

from diptych import DiptychError, Engine, InputError, OutOfMemoryError, TextDelta
from diptych.cli.runs import record
from diptych.engine.api import core_of
from diptych.engine.executor.health import Watchdog
from diptych.engine.executor.messages import ErrorData, WorkerStatus
from diptych.parallel import waiting
from support import FINAL_LATENTS, Case, alive, difference, levels, pids, python, quick, until

ENDLESS = quick(num_inference_steps=1000)

# A sitecustomize module for the workers. The first signal makes a layer raise, and the second makes it sleep.
FAULTS = """
import signal, time

def inject(fault):
    def handler(*_):
        from diptych.layers.moe import MoE
        MoE.forward = lambda *_: fault()
    return handler

def exhaust():
    raise RuntimeError("CUDA out of memory. Tried to allocate 7 GiB")

def doze():
    time.sleep(1000)

signal.signal(signal.SIGUSR1, inject(exhaust))
signal.signal(signal.SIGUSR2, inject(doze))
"""


def listening_addresses(pid):
    own = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path for name in ("tcp", "tcp6") if (path := Path(f"/proc/{pid}/net/{name}")).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@pytest.fixture(scope="module")
def pair(checkpoints):
    """An engine with two ranks. It stays open beside the other tests' engines, on the same host."""
    with Engine(checkpoints / "tiny-instruct", device="cpu", gpus=2) as engine:
        yield engine


def test_each_rank_reports_its_settings_and_its_load_time(pair, engine):
    for each, ranks in ((engine, 1), (pair, 2)):
        reports = core_of(each).rank_reports
        assert [report.settings["quantization"] for report in reports] == ["none"] * ranks
        assert all(report.load_seconds > 0 for report in reports)


def test_requests_streams_and_cancelling(pair):
    endless = pair.stream(ENDLESS)
    next(endless)
    *events, answer = pair.stream(Case("t2t_chat").request())
    Case("t2t_chat").check(answer)
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == answer.text
    endless.close()
    with pytest.raises(InputError, match="does not exist"):
        pair.generate(quick(images=["nothing.png"]))
    until(lambda: not any(status.stats.running for status in core_of(pair).executor.statuses.values()))
    assert all(listening_addresses(pid) == {"0100007F"} for pid in pids(pair))


def test_ranks_agree_on_a_random_seed_and_warnings_come_back(pair, engines):
    request = quick(seed=None, images=[Image.new("RGBA", (64, 64), (9, 99, 9, 0))], num_inference_steps=1)
    result = pair.generate(request)
    alone = engines("tiny-instruct").generate(request.model_copy(update={"seed": result.seed}))
    assert difference(result.latents, alone.latents) <= FINAL_LATENTS
    assert sorted(result.warnings) == sorted(alone.warnings) != []
    assert result.settings.items() >= alone.settings.items() | {("cfg_parallel_size", 2)}


@pytest.mark.parametrize(
    ("sent", "kind", "message"),
    [
        (signal.SIGKILL, DiptychError, "Rank 1 .* SIGKILL"),
        (signal.SIGUSR1, OutOfMemoryError, "Rank 1 .* while denoising.* 7 GiB"),
        (signal.SIGUSR2, DiptychError, "Rank 1 has kept the others waiting .* in doze"),
        (signal.SIGSTOP, DiptychError, "Rank 1 has not answered"),
    ],
    ids=["dies", "raises", "hangs", "freezes"],
)
def test_a_failing_rank_fails_every_request_with_its_own_error(sent, kind, message, checkpoints, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.syspath_prepend(tmp_path)
    shared = set(os.listdir("/dev/shm"))
    with Engine(checkpoints / "tiny-distil", device="cpu", tensor_parallel_size=2, rank_timeout=2) as engine:
        streams = [engine.stream(ENDLESS) for _ in range(2)]
        assert all(map(next, streams))
        os.kill(pids(engine)[1], sent)
        for stream in streams:
            with pytest.raises(kind, match=message):
                list(stream)
        with pytest.raises(kind, match=message):
            engine.generate(quick())
    assert not any(map(alive, pids(engine)))
    assert set(os.listdir("/dev/shm")) <= shared


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_ranks_end_with_their_parent(sent, checkpoints, tmp_path):
    code = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
import psutil
from diptych import Engine, Request
engine = Engine(sys.argv[1], device="cpu", ulysses_degree=2)
stream = engine.stream(Request(prompt="a", bot_task="image", aspect_ratio="1:1", num_inference_steps=1000))
next(stream)
print(*(child.pid for child in psutil.Process().children()), flush=True)
list(stream)
"""
    with python("-c", code, checkpoints / "tiny-distil", env={"TMPDIR": str(tmp_path)}, wait=False) as parent:
        children = parent.stdout.readline().split()
        parent.send_signal(sent)
        parent.communicate(timeout=60)  # the ranks hold its pipes too
    assert len(children) == 2
    until(lambda: not any(map(alive, children)))
    assert [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")] == []


@contextlib.contextmanager
def launched(*arguments):
    """Run two processes in the environment of torchrun on two hosts. Its own store would listen on all interfaces."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    env |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    processes = [python(*arguments, env=env | {"RANK": str(rank)}, wait=False) for rank in range(2)]
    try:
        yield [(*process.communicate(timeout=180), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_the_command_line_under_torchrun(checkpoints, engines, tmp_path):
    flags = ["--bot-task", "image", "--height", 128, "--width", 384, "--num-inference-steps", 2, "--seed", 1, "--json"]
    model = ["--model", checkpoints / "tiny-distil", "--device", "cpu", "-o", tmp_path / "a.png"]
    with launched("-m", "diptych", "generate", "a red fox", *flags, *model) as ((out, err, code), follower):
        assert (code, follower[0], follower[2]) == (0, "", 0), (err, follower)
    assert "Layout on 2 CPU ranks: Ulysses2" in err
    assert json.loads(out)["settings"]["ulysses_degree"] == 2
    assert levels(Image.open(tmp_path / "a.png"), engines("tiny-distil").generate(quick()).images[0]) <= 1
    assert "ulysses_degree" not in record.read_record(tmp_path / "a.png")[1]


def test_a_script_under_torchrun_gets_results_and_errors_in_every_process(checkpoints):
    code = """
import os, sys, psutil
from diptych import *
with Engine(sys.argv[1], device="cpu", tensor_parallel_size=2) as engine:
    assert engine.update_weights(sys.argv[1]) == 1
    engine.sleep(2)
    assert engine.is_sleeping()
    engine.wake_up()
    print(engine.generate(Request(prompt="Hi", output="text", max_new_tokens=5, temperature=9)).token_ids)
    try:
        engine.generate(Request(prompt="Hi", output="text", max_new_tokens=2, seed=int(os.environ["RANK"])))
    except InputError as error:
        print(error, file=sys.stderr)
    stream = engine.stream(Request(prompt="a", bot_task="image", aspect_ratio="1:1", num_inference_steps=1000))
    next(stream)
    if os.environ["RANK"] == "1":
        (worker,) = psutil.Process().children()
        worker.kill()
    list(stream)
"""
    with launched("-c", code, checkpoints / "tiny-distil") as (first, second):
        assert first[0] == second[0] != ""
        assert ["differs from rank 0" in err for _, err, _ in (first, second)] == [False, True]
        assert all(
            "Rank 1 stopped the engine. Its process was ended by SIGKILL" in err for _, err, _ in (first, second)
        )


def test_processes_of_torchrun_that_differ_in_an_option_are_refused(checkpoints):
    code = """
import os, sys
from diptych import Engine
Engine(sys.argv[1], device="cpu", tensor_parallel_size=2, max_num_seqs=1 + int(os.environ["RANK"]))
"""
    with launched("-c", code, checkpoints / "tiny-distil") as processes:
        assert all("The ranks differ in max_num_seqs." in err for _, err, _ in processes), processes


def watched(seconds, *ranks):
    """Return the second and the text of the watchdog's first error, if rank r's status at check n is `ranks[r](n)`."""
    watchdog = Watchdog(6)
    for n in range(seconds):
        statuses = {
            r: WorkerStatus(**{"state": "running", "heartbeat": n} | fields(n)) for r, fields in enumerate(ranks)
        }
        if error := watchdog.check(statuses, 1):
            return n + 1, str(error)
    return None


def test_only_a_rank_that_stands_still_hangs():
    def ahead(n):
        return {"progress": (1, 1)}

    assert watched(200, ahead, lambda n: {"activity": n}) is None
    assert watched(55, ahead, lambda n: {"compiling": True}) is None
    assert watched(55, ahead, lambda n: {"state": "starting", "heartbeat": 0}) is None
    assert watched(35, lambda n: {"progress": (0, int(n > 30))}, lambda n: {}) is None
    assert watched(99, ahead, lambda n: {})[0] == 7
    assert watched(99, lambda n: {"asleep": True})[0] == 7
    assert watched(55, lambda n: {"asleep": True}, lambda n: {}) is None
    assert "SIGTERM" in watched(9, lambda n: {"got_sigterm": True})[1]
    assert "No rank has made progress for 60 s" in watched(99, ahead, ahead)[1]


def test_a_rank_that_waits_for_its_partner_is_not_blamed():
    def partner(n):
        return {"progress": (1, 3), "waiting": True}

    def other_branch(n):  # it replays a graph, whose calls are not counted
        return {"progress": (1, 1), "waiting": True}

    assert "Rank 1 has kept" in watched(9, partner, lambda n: {"progress": (1, 2)}, other_branch, other_branch)[1]
    assert watched(55, partner, lambda n: {"progress": (1, 2), "compiling": True}, other_branch, other_branch) is None
    loading = {"state": "starting"}
    assert "rank 1" in watched(99, lambda n: loading | {"waiting": True}, lambda n: loading)[1]


def test_a_hang_in_a_collective_names_what_to_try_and_a_slow_start_of_nccl_is_none():
    def connecting(n):
        return {"state": "starting", "connecting": True, "waiting": True, "asleep": True}

    assert watched(290, connecting, connecting) is None
    for stuck in (connecting, lambda n: {"waiting": True}):
        message = watched(400, stuck, stuck)[1]
        assert all(word in message for word in ("P2P", "NCCL_DEBUG", "/dev/shm", "doctor --gpus 2"))
    assert "NCCL" not in watched(99, lambda n: {"asleep": True})[1]


def test_an_error_in_a_collective_waits_for_its_cause():
    def disconnected(n):
        return {
            "state": "failed",
            "error": ErrorData("DiptychError", "Connection closed"),
            "failed_in_collective": True,
        }

    assert "Rank 1" in watched(9, disconnected, lambda n: {"state": "failed"} if n else {})[1]
    assert "Connection closed" in watched(9, disconnected, lambda n: {})[1]


def test_collectives_mark_the_wait_and_type_their_errors():
    with waiting.FOR_PEERS:
        assert waiting.FOR_PEERS.active
    with pytest.raises(waiting.CommunicationError, match="Connection closed"), waiting.FOR_PEERS:
        raise RuntimeError("Connection closed")
    with pytest.raises(torch.OutOfMemoryError), waiting.FOR_PEERS:
        raise torch.OutOfMemoryError
    assert not waiting.FOR_PEERS.active
