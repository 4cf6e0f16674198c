"""A server that several people share: named keys, fair turns, LoRAs that come and go, and nginx in front of it."""

import contextlib
import io
import json
import os
import shlex
import socket
import ssl
import subprocess

import httpx
import pytest
from PIL import Image

import loras
import manual
from diptych import InputError
from diptych.server.admission.budgets import MemoryBudget
from diptych.server.admission.fair_queue import FairQueue
from diptych.server.replies.errors import HttpError
from servers import Server, events
from support import until
from system_packages import require_program

GENERATIONS, LOAD, UNLOAD = "/v1/images/generations", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
SMALL = {"prompt": "a red circle", "size": "80x48", "num_inference_steps": 2, "seed": 1}
ENDLESS = SMALL | {"size": "512x512", "num_inference_steps": 200, "n": 10, "stream": True}
ANN, BOB, ADMIN = ({"Authorization": f"Bearer {key}"} for key in ("secret-1", "secret-2", "secret-3"))
HOST = "images.example.com"


@pytest.fixture(scope="module")
def shared(pipelines, tmp_path_factory):
    """Z-Image, with room for one running request and two waiting ones. Its own client is Ann's."""
    model, folder = pipelines("z_image")[0], tmp_path_factory.mktemp("loras")
    flags = ["--named-api-key", "ann=secret-1", "bob=secret-2", "--priority-keys", "bob", "--admin-key", "secret-3"]
    flags += ["--max-num-seqs", 1, "--max-queue", 2, "--lora-dir", folder, "--allowed-hosts", HOST]
    with Server(model, "--served-model-name", "z", "--no-warmup", "--json-logs", *flags) as server:
        server.http.headers.update(ANN)
        server.folder = folder
        server.first, server.second = (
            loras.save(loras.for_every_layer(model, only), tmp_path_factory.mktemp("outside"))
            for only in ("attention", "feed_forward")
        )
        yield server.wait_until_ready()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_keys_come_from_flags_the_environment_and_a_file(encoding, serve, monkeypatch, tmp_path):
    lines = ["# The team", "", "cy = c#d==  # until May", 'dé: "e, f"', "cy='new' "]
    (file := tmp_path / "keys.txt").write_bytes("\r\n".join(lines).encode(encoding))
    monkeypatch.setenv("DIPTYCH_API_KEY", "old=a:b,c d")
    monkeypatch.setenv("DIPTYCH_NAMED_API_KEY", "ann=a1, bob=b/2=\n")
    settings = serve("--api-key-file", file)[2]
    file.unlink()
    expected = {"old=a:b,c d": "unnamed_1", "a1": "ann", "b/2=": "bob", "c#d==": "cy", "e, f": "dé", "new": "cy"}
    assert settings.model_copy().tenant_by_key == expected
    assert "a1" not in repr(settings)
    assert serve("--named-api-key", "x=1", "y=2", "a/b")[2].tenants == ("unnamed_1", "x", "y")


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("--named-api-key SECRET==", "", "number 1 should be NAME=KEY"),
        ("--named-api-key a=SECRET b=", "", "should be NAME=KEY"),
        ("--named-api-key a=SECRET b=SECRET", "", "the same API key"),
        ("--named-api-key SECRET=SECRET", "", "also the name"),
        ("--named-api-key a=SECRET --priority-keys SECRET", "", r"names of API keys \(a\)"),
        ("--named-api-key a=SECRET --admin-key SECRET", "", "also an API key"),
        ("--api-key-file keys", "a=b\nSECRET=\n", "line 2 of keys"),
        ("--api-key-file keys", "a=SECRET words", "Put quotes"),
        ("--api-key-file keys", "# a=SECRET\n", "holds no API key"),
        ("--api-key-file missing", "", "cannot be read"),
        ("--lora-dir keys", "", "not a folder"),
    ],
)
def test_bad_settings_stop_the_server_and_quote_no_key(flags, text, message, serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys").write_text(text)
    with pytest.raises(InputError, match=message) as caught:
        serve(*flags.split())
    assert "SECRET" not in str(caught.value)


def test_tenants_take_turns_and_none_starves():
    queue, line = FairQueue(), {}

    def send(name, is_image=True):
        line[name] = queue.take_turn(name, name[0], 0, is_image)

    def run_next():
        del line[name := min(line, key=line.get)]  # the first of equals, as in the engine
        queue.end_turn(name, has_run=True)
        return name

    for name in ("a1", "a2", "a3", "a4"):
        send(name)
    send("a5", is_image=False)  # an answer that overtakes them must not make others wait for them all
    del line["a5"]
    queue.end_turn("a5", has_run=True)
    send("b"), send("c")
    order = []
    for _ in range(10):  # two tenants who send a new request as soon as one has ended
        order.append(run_next())
        if order[-1] in ("b", "c"):
            send(order[-1])
    assert order == ["a1", "a2", "b", "c", "a3", "b", "c", "a4", "b", "c"]
    assert queue.take_turn("urgent", "a", -1, True) < min(line.values())


def test_one_tenant_leaves_memory_for_the_others():
    memory = MemoryBudget(100, is_shared=True)
    memory.claim("a1", 150, "a")
    with pytest.raises(HttpError):
        memory.claim("a2", 1, "a")
    memory.claim("b1", 40, "b")
    with pytest.raises(HttpError):
        memory.claim("c1", 20, "c")


def test_a_flood_gets_429_and_another_key_is_served_next(shared):
    with contextlib.ExitStack() as stack:
        urgent = ENDLESS | {"priority": -5}  # which Ann may not ask for
        running = stack.enter_context(shared.http.stream("POST", GENERATIONS, json=urgent))
        next(arriving := events(running))
        for _ in range(2):
            stack.enter_context(shared.http.stream("POST", GENERATIONS, json=urgent))
        assert shared.http.post(GENERATIONS, json=SMALL).status_code == 429
        other = stack.enter_context(shared.http.stream("POST", GENERATIONS, json=SMALL | {"stream": True}, headers=BOB))
        assert other.status_code == 200
        assert shared.http.post(GENERATIONS, json=SMALL, headers=BOB).status_code == 429  # its share is one of three
        until(lambda: shared.metric("diptych_queue_waiting") == 3)
        arriving.close()
        running.close()
        assert list(events(other))[-1]["type"] == "image_generation.completed"
        assert shared.metric("diptych_tenant_requests_in_flight", tenant="ann") == 2
    shared.wait_until_idle()
    assert shared.metric("diptych_requests_total", tenant="ann", status="429") == 1
    assert shared.metric("diptych_queue_seconds_count", tenant="bob") == 1
    assert shared.metric("diptych_queue_seconds_sum", tenant="bob") > 0
    until(lambda: any(json.loads(line).get("tenant") == "bob" for line in shared.log))
    assert "secret-" not in "".join(shared.log) + shared.http.get("/metrics").text


def test_only_a_named_key_may_raise_its_priority(shared):
    def warnings(priority, key):
        return shared.http.post(GENERATIONS, json=SMALL | {"priority": priority}, headers=key).json()["warnings"]

    assert warnings(-1, BOB) == warnings(3, ANN) == []
    assert "counts as 0" in warnings(-1, ANN)[0]
    assert "counts as -2147483647" in warnings(-(2**63), BOB)[0]


def offered(server):
    base, *others = server.http.get("/v1/models").json()["data"]
    assert base["adapters"] == [card["id"] for card in others]
    return base["adapters"]


def painted(server, **fields):
    """Return the image in base64, or the status of the error."""
    response = server.http.post(GENERATIONS, json=SMALL | fields)
    assert str(server.folder) not in response.text
    return response.json()["data"][0]["b64_json"] if response.is_success else response.status_code


def test_a_folders_loras_come_and_go(shared):
    file, first, second = shared.folder / "ink é.safetensors", shared.first.read_bytes(), shared.second.read_bytes()
    file.write_bytes(first)
    (peft := shared.folder / "oil").mkdir()
    (peft / "adapter_model.safetensors").write_bytes(second)
    (shared.folder / "link.safetensors").symlink_to(shared.first)
    (shared.folder / "z.safetensors").write_bytes(first)
    assert offered(shared) == ["ink é"]
    (peft / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
    assert offered(shared) == ["ink é", "oil"]
    ink, oil = painted(shared, lora="ink é"), painted(shared, model="oil")
    assert len({ink, oil, painted(shared, model="z"), 400}) == 4

    outside = os.path.relpath(shared.first, shared.folder)
    for name in ("link", outside, outside.removesuffix(".safetensors"), str(shared.first), "oil/", ".", "a\0"):
        assert painted(shared, lora=name) == painted(shared, model=name) == 400
    half = second[: len(second) // 2]
    for unfinished in (b"", half, half.ljust(len(second), b"\0")):
        file.write_bytes(unfinished)
        assert (offered(shared), painted(shared, lora="ink é")) == (["oil"], 400)
    file.write_bytes(second)
    assert painted(shared, lora="ink é") == oil
    assert shared.http.post(UNLOAD, json={"lora_name": "oil"}, headers=ADMIN).status_code == 400
    file.unlink()
    (peft / "adapter_model.safetensors").unlink()
    assert (offered(shared), painted(shared, model="oil")) == ([], 400)


def test_the_operator_loads_replaces_and_unloads_a_lora(shared):
    def load(path, name="new", **fields):
        return shared.http.post(LOAD, json={"lora_name": name, "lora_path": str(path)} | fields, headers=ADMIN)

    assert [shared.http.post(route).status_code for route in (LOAD, UNLOAD)] == [401, 401]
    assert load(shared.first).text == "Success: LoRA adapter 'new' added successfully."
    before = painted(shared, model="new")
    refused = [
        load(shared.second),
        load(__file__, load_inplace=True),
        load(shared.second, "z"),
        load(shared.second, ""),
    ]
    assert [response.status_code for response in refused] == [400] * 4
    assert (offered(shared), painted(shared, lora="new")) == (["new"], before)
    assert load(shared.second.parent, load_inplace=True).is_success
    assert painted(shared, lora="new") not in (before, 400)
    done, again = (shared.http.post(UNLOAD, json={"lora_name": "new"}, headers=ADMIN) for _ in range(2))
    assert (done.text, again.status_code) == ("Success: LoRA adapter 'new' removed successfully.", 404)
    assert (offered(shared), painted(shared, lora="new")) == ([], 400)


@pytest.fixture
def proxy(shared, tmp_path):
    """A client of nginx, which runs the example in the docs. Only its addresses and its files' folder are changed."""
    nginx, openssl = require_program("nginx", "nginx-light"), require_program("openssl", "openssl")
    request = f"req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1,DNS:{HOST}"
    subprocess.run(
        [openssl, *shlex.split(request), "-keyout", "diptych.key", "-out", "diptych.crt"], cwd=tmp_path, check=True
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (example,) = [block.code for block in manual.blocks("docs/server.md") if block.language == "nginx"]
    assert example.count("listen ") == example.count("listen 443") == example.count("127.0.0.1:8000") == 1
    example = example.replace("listen 443", f"listen 127.0.0.1:{port}").replace("/etc/nginx/tls", str(tmp_path))
    example = example.replace("127.0.0.1:8000", shared.url.removeprefix("http://"))
    folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    # With these defaults, any wait fails unless the example sets its own.
    defaults = "access_log off; proxy_read_timeout 1ms;"
    config = f"daemon off; master_process off; pid pid; events {{}} http {{ {folders} {defaults} {example} }}"
    (tmp_path / "nginx.conf").write_text(config)
    verify = ssl.create_default_context(cafile=tmp_path / "diptych.crt")
    with (
        subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process,
        httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=verify, timeout=300, trust_env=False) as client,
    ):
        try:
            until(lambda: (tmp_path / "pid").exists() or process.poll() is not None)
            client.headers.update(ANN | {"Host": f"{HOST}:{port}"})
            yield client
        finally:
            process.kill()


def test_the_nginx_example(shared, proxy):
    origin = f"https://{proxy.headers['Host']}"
    reply = proxy.post(
        GENERATIONS,
        json=SMALL | {"response_format": "url"},
        headers={"Origin": origin, "X-Forwarded-Host": "other.example"},
    )
    url = reply.json()["data"][0]["url"]
    assert url.startswith(f"{origin}/v1/")
    assert Image.open(io.BytesIO(proxy.get(url.removeprefix(origin)).content)).format == "PNG"
    for foreign in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
        assert proxy.post(GENERATIONS, json=SMALL, headers=foreign).status_code == 403
    assert [proxy.get(path).status_code for path in ("/", "/health", "/metrics")] == [200, 200, 404]

    largest = json.dumps(SMALL).encode().ljust(proxy.get("/v1/models").json()["data"][0]["limits"]["max_body_bytes"])
    assert proxy.post(GENERATIONS, content=largest).status_code == 200

    cancelled = shared.metric("diptych_requests_total", status="499")
    with proxy.stream("POST", GENERATIONS, json=ENDLESS) as response:
        arriving = events(response)
        assert next(arriving)["type"] == "progress"
        assert shared.metric("diptych_requests_in_flight") == 1  # so the event was not held back until the end
        arriving.close()
    shared.wait_until_idle()
    assert shared.metric("diptych_requests_total", status="499") == cancelled + 1
