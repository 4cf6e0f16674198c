"""A server as its operator sees it: other families, the key, the queue, failing workers, and stopping."""

import contextlib
import functools
import http.server
import json
import os
import shlex
import signal
import subprocess
import threading

import httpx
import openai
import pytest
import torch

import loras
import tiny_pipelines
from diptych import Engine, InputError
from diptych.engine.executor import serialization
from diptych.server.parsing.media import read_image
from diptych.server.settings import Settings
from servers import Server, as_url, decode_image, events
from support import alive, levels, python, small_request, until
from system_packages import require_program

GENERATIONS = "/v1/images/generations"
SMALL = {"prompt": "a fox", "size": "80x48", "num_inference_steps": 2, "seed": 1}
ENDLESS = {"prompt": "a", "size": "512x512", "num_inference_steps": 200, "n": 10, "stream": True}


@pytest.fixture(scope="module")
def small(pipelines, tmp_path_factory):
    """A Z-Image server with room for two requests. The tests share it, and the last one stops it."""
    folder, pipeline = pipelines("z_image")
    lora = loras.save(loras.for_every_layer(folder), tmp_path_factory.mktemp("lora"))
    flags = ["--max-num-seqs", 1, "--max-queue", 1, "--max-body-bytes", 10_000, "--rank-timeout", 2, "--json-logs"]
    flags += ["--lora-modules", f"style={lora}", "--request-memory-bytes", 100 * 2**20]
    with Server(folder, *flags, "--warmup-timeout", 0.01, "--drain-timeout", 3, key="secret", max_files=128) as server:
        assert server.http.get("/health/live").status_code == 200
        server.expected = pipeline(
            "a fox", 48, 80, 2, guidance_scale=0.0, generator=torch.Generator().manual_seed(1)
        ).images[0]
        yield server.wait_until_ready()


def generates_expected_image(server):
    return (
        levels(decode_image(server.http.post(GENERATIONS, json=SMALL).json()["data"][0]["b64_json"]), server.expected)
        <= 1
    )


def test_the_key_the_limit_and_the_log(small):
    with pytest.raises(openai.AuthenticationError):
        small.client.with_options(api_key="wrong").models.list()
    assert httpx.get(f"{small.url}/health", trust_env=False).status_code == 200
    for body in (b" " * 10_001, iter([b" " * 6000] * 2)):  # with a stated length, and without
        assert small.http.post(GENERATIONS, content=body).status_code == 413
    assert generates_expected_image(small)
    until(lambda: any(json.loads(line).get("status") == 200 for line in small.log))
    assert any("warm-up did not finish" in line for line in small.log)


def test_a_model_without_conversation_gets_the_users_turns(small):
    turns = [{"role": role, "content": text} for role, text in [("system", "Hi"), ("user", "a"), ("user", "fox")]]
    reply = small.http.post("/v1/chat/completions", json=SMALL | {"prompt": None, "messages": turns}).json()
    assert levels(decode_image(reply["choices"][0]["message"]["content"][0]["image_url"]["url"]), small.expected) <= 1
    assert "joined" in reply["warnings"][0]


def test_only_named_loras_are_served(small):
    def distance(lora):
        reply = small.http.post(GENERATIONS, json=SMALL | {"lora": lora}).json()
        return levels(decode_image(reply["data"][0]["b64_json"]), small.expected)

    assert distance({"name": "style", "scale": 0}) <= 1 < distance("style")
    reply = small.http.post(GENERATIONS, json=SMALL | {"lora": {"name": "style", "strength": 0}})
    assert "['strength'] will have no effect" in reply.text
    assert "has these LoRAs: style" in small.http.post(GENERATIONS, json=SMALL | {"lora": {"path": "."}}).text


def test_a_lora_that_the_workers_cannot_read_fails_alone(pipelines, tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "check_lora", lambda *_: None)  # as if the file had gone just after
    with Engine(pipelines("z_image")[0], device="cpu", gpus=2) as engine:
        with pytest.raises(InputError, match=f"{tmp_path / 'gone'} does not exist"), contextlib.chdir(tmp_path):
            engine.generate(small_request("z_image", lora="gone"))
        assert engine.generate(small_request("z_image")).images


def test_a_taken_port_is_refused_at_once(small):
    run = python("-m", "diptych", "serve", "--port", small.url.rpartition(":")[2])
    assert (run.returncode, "Choose another --host or --port" in run.stderr) == (1, True)


def test_a_full_queue_answers_429(small):
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(small.http.stream("POST", GENERATIONS, json=ENDLESS))
        with pytest.raises(openai.RateLimitError) as caught:
            small.client.images.generate(prompt="a")
        assert int(caught.value.response.headers["Retry-After"]) > 0
        until(lambda: small.metric("diptych_queue_waiting") == 1)
    small.wait_until_idle()


def test_requests_that_do_not_fit_in_memory_together_get_429(small):
    large = ENDLESS | {"size": "768x768"}  # its ten images will take 68 MiB, and requests have 75 in all
    with small.http.stream("POST", GENERATIONS, json=large):
        assert small.http.post(GENERATIONS, json=large).json()["error"]["code"] == "memory_full"
        assert small.http.post(GENERATIONS, json=SMALL | {"timeout": 0.01}).status_code == 408  # it was accepted
    small.wait_until_idle()
    assert small.metric("diptych_request_memory_bytes") == 0


def test_stalled_uploads_hold_no_place_in_the_queue(small):
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(small.stalled_upload(GENERATIONS))
        until(lambda: small.metric("diptych_uploads") == 4)
        assert generates_expected_image(small)
    until(lambda: small.metric("diptych_uploads") == 0)


def test_more_idle_connections_than_file_descriptors(small):
    with contextlib.ExitStack() as stack:
        first, *_ = [stack.enter_context(small.connect()) for _ in range(140)]
        assert httpx.get(f"{small.url}/health", trust_env=False, timeout=60).status_code == 200
        assert first.recv(1) == b""  # it was closed
        assert generates_expected_image(small)
    assert sum("connections are open" in line for line in small.log) == 1
    assert not any("Traceback" in line for line in small.log)


@pytest.mark.parametrize(("sent", "message"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "has not answered")])
def test_a_failed_worker_is_replaced(sent, message, small):
    (worker,) = small.workers()
    with small.http.stream("POST", GENERATIONS, json=ENDLESS) as response:
        next(arriving := events(response))
        os.kill(worker, sent)
        *_, last = arriving
    assert (last["error"]["code"], message in last["error"]["message"]) == ("unavailable", True)
    statuses = [small.http.get("/health"), small.http.post(GENERATIONS, json=SMALL), small.http.get("/health/live")]
    assert [response.status_code for response in statuses] == [503, 503, 200]
    assert generates_expected_image(small.wait_until_ready())
    assert not alive(worker)


def test_sigterm_drains_and_leaves_nothing(small):
    workers = small.workers()
    with contextlib.ExitStack() as stack:
        short, endless = (
            stack.enter_context(small.http.stream("POST", GENERATIONS, json=body))
            for body in (SMALL | {"stream": True, "num_inference_steps": 10}, ENDLESS)
        )
        for pid in (small.process.pid, *workers):  # as systemd does
            os.kill(pid, signal.SIGTERM)
        until(lambda: small.http.get("/health").json()["status"] == "draining")
        refused = small.http.post(GENERATIONS, json=SMALL)
        assert (refused.status_code, refused.headers["Connection"]) == (503, "close")
        assert list(events(short))[-1]["type"] == "image_generation.completed"
        assert "The server is stopping" in list(events(endless))[-1]["error"]["message"]
    assert small.process.wait(60) == 0
    assert not any(map(alive, workers))


def test_glm_image_on_two_ranks_over_tls(pipelines, tmp_path):
    folder, pipeline = pipelines("glm_image")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    arguments = shlex.split("req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1")
    subprocess.run([require_program("openssl", "openssl"), *arguments, "-keyout", key, "-out", certificate], check=True)
    with Server(folder, "--gpus", 2, "--no-warmup", "--ssl-keyfile", key, certificate=certificate) as server:
        assert server.url.startswith("https://")
        with pytest.raises(httpx.TransportError):
            httpx.get(server.url.replace("https", "http"), trust_env=False)
        source, fields = tiny_pipelines.random_image(96, 64, 1), {"prompt": "join 'them'", "num_inference_steps": 2}
        expected = pipeline(**fields, image=[source], height=96, width=160, generator=torch.Generator().manual_seed(1))
        body = fields | {"url": as_url(source), "size": "160x96", "seed": 1}
        reply = server.wait_until_ready().http.post("/v1/images/edits", data=body).json()
    assert levels(decode_image(reply["data"][0]["b64_json"]), expected.images[0]) <= 1
    assert reply["settings"]["cfg_parallel_size"] == 2


def test_only_the_allowed_folder_is_read(tmp_path):
    (folder := tmp_path / "open").mkdir()
    (folder / "a b.png").write_bytes(b"in")
    (secret := tmp_path / "opened.png").write_bytes(b"out")
    (folder / "link.png").symlink_to(secret)
    settings = Settings(allowed_local_media_path=str(folder))
    for name in ("a b.png", str(folder / "a b.png"), (folder / "a b.png").as_uri()):
        assert read_image(name, "Image 1", settings) == b"in"
    for name in ("../opened.png", str(secret), secret.as_uri(), "link.png", "a\0.png", "."):
        with pytest.raises(InputError):
            read_image(name, "Image 1", settings)


def test_only_allowed_hosts_are_fetched_from():
    asked = []

    class Host(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/away" else 200)
            self.send_header("Location", f"http://localhost:{self.server.server_port}/other")
            self.end_headers()
            self.wfile.write(self.path.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Host) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{host.server_port}"
        read = functools.partial(
            read_image, label="Image 1", settings=Settings(allowed_media_domains=address, max_body_bytes=9)
        )
        assert read(f"http://{address}/a") == b"/a"
        for url, message in [("/away", "outside"), ("/very-long-body", "larger")]:
            with pytest.raises(InputError, match=message):
                read(f"http://{address}{url}")
        with pytest.raises(InputError, match="outside"):
            read_image(f"http://{address}/port", "Image 1", Settings(allowed_media_domains="127.0.0.1"))
        host.shutdown()
    assert asked == ["/a", "/away", "/very-long-body"]
