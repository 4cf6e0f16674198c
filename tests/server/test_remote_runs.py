"""`diptych generate --url` and its client, against a real server and against one that misbehaves."""

import contextlib
import http.server
import json
import shutil
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from diptych import DiptychError, InputError, Preview, Progress, Request, UnavailableError
from diptych.cli import main
from diptych.cli.runs.record import load_record
from diptych.client import Client

SMALL = {"width": 80, "height": 48, "num_inference_steps": 2, "seed": 1}
FLAGS = ["--width", 80, "--height", 48, "--num-inference-steps", 2, "--seed", 1]


@pytest.fixture
def generate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DIPTYCH_API_KEY", "secret")

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["diptych", "generate", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


def are_same(first, second):
    """Requests that share a pass round differently, and timing decides which do."""
    with Image.open(first) as one, Image.open(second) as other:
        return np.abs(np.asarray(one, int) - np.asarray(other, int)).max() <= 1


def test_a_server_gives_the_files_of_a_local_run_and_each_resumes_the_other(z_server, generate):
    Image.effect_noise((80, 48), 40).convert("RGB").save("photo.png")
    Image.linear_gradient("L").resize((80, 48)).save("mask.png")
    rows = [
        {"prompt": "a fox", "n": 2},
        {"prompt": "a hen", "images": ["photo.png"], "mask": "mask.png", "lora": str(z_server.loras["ink"])},
        {"prompt": "an owl", "latents": "here/0_0.latents.safetensors"},
    ]
    local = ["--model", z_server.folder, "--device", "cpu", "--controlnet", z_server.controlnet]
    remote = ["--url", f"{z_server.url}/paint/v1"]
    assert generate("a fox", *FLAGS, *local, "--return-latents", "-o", "here/0_0.png").code == 0
    Path("rows.json").write_text(json.dumps(rows))
    for where, folder in ((local, "local"), (remote, "remote")):
        run = generate("-f", "rows.json", *FLAGS, *where, "-o", folder + "/{index}_{sample}.png", "--json")
        assert run.code == 0, run.err
    assert str(z_server.folder) not in run.out + run.err
    for name in ("0_0.png", "0_1.png", "1_0.png", "2_0.png"):
        assert are_same(f"remote/{name}", f"local/{name}")
        theirs, ours = (load_record(Path(folder, name)) for folder in ("remote", "local"))
        assert theirs["settings"]["model"] == "z"
        for record in (theirs, ours):  # the server has names of its own for these
            for file in [record["identity"]["model"], *record["identity"].get("lora", [])]:
                file["name"] = record["settings"]["model"] = record["settings"]["lora"] = None
        assert theirs == ours

    for where, folder in ((local, "remote"), (remote, "local")):
        run = generate("-f", "rows.json", *FLAGS, *where, "-o", folder + "/{index}_{sample}.png", "--resume")
        assert "3 of 3 rows are already done" in run.err
    run = generate("a fox", *FLAGS, *remote, "--flow-shift", 2, "-o", "remote/0_0.png", "--resume")
    assert "made with another flow_shift" in run.err

    for name in ("0_1.png", "1_0.png", "2_0.png"):
        run = generate("--repaint", f"local/{name}", *remote, "-o", "again.png")
        assert run.code == 0, run.err
        assert are_same("again.png", f"local/{name}")


def test_repainting_on_updated_weights_must_be_asked_for(z_server, generate, monkeypatch):
    remote = ["--url", z_server.url]
    assert generate("--prompt", "a fox", *FLAGS, *remote, "-o", "before.png").code == 0
    identity, updates = Client.identity, {"weight_updates": [{"name": "step-1", "sha256": "0" * 64}]}
    monkeypatch.setattr(Client, "identity", lambda *arguments: identity(*arguments) | updates)
    assert "may have other weights" in generate("--repaint", "before.png", *remote).err
    assert generate("--repaint", "before.png", *remote, "--model", "z", "-o", "after.png").code == 0


def test_repainting_on_another_model_must_be_asked_for(z_server, generate):
    shutil.copy(next(Path(__file__).parents[1].glob("fixtures/release-0.1.0/**/*.png")), "old.png")
    run = generate("--repaint", "old.png", "--url", z_server.url)
    assert "made with another model" in run.err
    assert "--model z" in run.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantization", "fp8"], "--quantization cannot change a running server"),
        (["--model", "other"], "has the model 'z', not 'other'"),
        (["--api-key", "wrong"], "does not accept the API key"),
        (["--lora", "chalk"], "this server has these LoRAs: ink, oil"),
        (["--image", "gone.png"], "(gone.png) does not exist"),
        (["--n", 11], "limit is 10"),
    ],
)
def test_a_refusal_names_its_cause(z_server, generate, flags, message):
    run = generate("a fox", "--url", z_server.url, *flags)
    assert (run.code, run.out) == (1, "")
    assert message in run.err


def test_the_client_streams_previews_and_takes_values_in_memory(z_server, painted):
    client = Client(z_server.url, "secret")
    photo = Image.effect_noise((80, 48), 40).convert("CMYK")
    fields = {"images": [photo], "strength": 1.0, "return_latents": True}
    *events, result = client.stream(Request(prompt="a fox", partial_images=1, **SMALL, **fields))
    assert {type(event) for event in events} == {Progress, Preview}
    assert result.images[0].tobytes() == painted(**fields).tobytes()
    latents = result.latents.to(torch.bfloat16)
    *_, result = client.stream(Request(prompt="a fox", latents=latents, **SMALL))
    assert np.array_equal(result.images[0], painted(latents=latents))
    assert client.family.name == "Z-Image"


def test_closing_a_stream_cancels_its_request(z_server):
    before = z_server.metric("diptych_images_total")
    stream = Client(z_server.url, "secret").stream(
        Request(prompt="a fox", **SMALL | {"num_inference_steps": 200}, n=10)
    )
    assert isinstance(next(stream), Progress)
    threading.Thread(target=stream.close).start()
    assert all(isinstance(event, Progress) for event in stream)
    z_server.wait_until_idle()
    assert z_server.metric("diptych_images_total") == before


@contextlib.contextmanager
def scripted(*replies):
    """Yield the URL of a server that gives these statuses and bodies in turn."""
    pending = list(replies)

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = pending.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_full_queue_is_waited_for_and_a_broken_reply_is_an_error(monkeypatch):
    monkeypatch.setattr("diptych.client._BUSY_SECONDS", 0)
    step = 'data: {"type": "progress", "step": 1, "total": 2}\n\ndata: {"type": "pro'
    with scripted((429, ""), (429, ""), (200, step)) as url:
        stream = Client(url).stream(Request(prompt="a fox"))
        assert next(stream) == Progress(1, 2)
        with pytest.raises(UnavailableError, match=r"was lost .* may have stopped"):
            next(stream)
    with scripted((200, "<html>")) as url, pytest.raises(DiptychError, match="is no Diptych server"):
        _ = Client(url).card


def test_a_stopped_server_and_a_bad_url_are_named(generate):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        run = generate("a fox", "--url", f"127.0.0.1:{unused.getsockname()[1]}")
    assert "cannot be reached (Connection refused)" in run.err
    for url in ("", "ftp://127.0.0.1", "http://127.0.0.1:port", "http://me:hunter2@127.0.0.1"):
        with pytest.raises(InputError, match="The server's URL") as error:
            Client(url)
        assert "hunter2" not in str(error.value)


def test_a_conversation_beyond_the_servers_limit_loses_its_oldest_images(z_server, painted):
    photos = [Image.new("RGB", (80, 48), (20 * number, 0, 0)) for number in range(12)]
    turns = [{"role": "user", "content": [{"type": "image", "image": photo}]} for photo in photos]
    request = Request(messages=[*turns, {"role": "user", "content": "a fox"}], **SMALL)
    *_, result = Client(z_server.url, "secret").stream(request)
    assert "has 12 images and there is room for 1" in " ".join(result.warnings)
    assert result.images[0].tobytes() == painted(prompt=" " * 12 + "a fox", images=photos[-1]).tobytes()
