"""Runs the workflows through the queue of a real ComfyUI, if the variable COMFYUI_DIR names its folder.

This Python must be able to run it. It gets a base directory of its own, so the folder's models and nodes are not used.
"""

import io
import os
import shutil
import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest
from PIL import Image

from comfy_stand_ins import WORKFLOWS, read_workflow
from support import until
from tiny_pipelines import box_mask, random_image

pytestmark = pytest.mark.skipif("COMFYUI_DIR" not in os.environ, reason="COMFYUI_DIR names no ComfyUI")

PHOTO = random_image(64, 64)


@pytest.fixture(scope="module")
def http(tmp_path_factory, models):
    base = tmp_path_factory.mktemp("ComfyUI")
    for folder in ("custom_nodes", "input"):
        (base / folder).mkdir()
    (base / "custom_nodes/diptych").symlink_to(WORKFLOWS.parent)
    for family in ("z_image", "qwen_image21"):
        shutil.copytree(models(family), base / "models/diffusers" / family)
    painted = PHOTO.copy()
    painted.putalpha(box_mask(64, 64, (0, 0, 48, 64)))  # the mask editor saves what is painted as transparent
    painted.save(base / "input/example.png")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--cpu", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes", "--base-directory", base]
    flags += ["--database-url", "sqlite:///:memory:"]
    with (
        subprocess.Popen([sys.executable, "main.py", *flags], cwd=os.environ["COMFYUI_DIR"]) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):

        def answers():
            assert process.poll() is None, "ComfyUI has ended"
            try:
                return client.get("/queue").is_success
            except httpx.TransportError:
                return False

        try:
            until(answers)
            yield client
        finally:
            process.kill()


def tiny_workflow(name, **changes):
    prompt = read_workflow(name)
    files = dict.fromkeys(("diffusion_model", "text_encoder", "vae"), "none")
    prompt["1"]["inputs"] |= files | {"model": "diffusers/qwen_image21" if name == "edit" else "diffusers/z_image"}
    for inputs in (node["inputs"] for node in prompt.values() if node["class_type"] == "DiptychGenerate"):
        inputs |= {"width": inputs["width"] // 16, "height": inputs["height"] // 16, "steps": 2} | changes
        inputs["extra_fields"] = '{"output_resolution": 64}' if name == "edit" else ""
    return prompt


def queue(http, prompt):
    reply = http.post("/prompt", json={"prompt": prompt})
    assert reply.is_success, reply.text
    return reply.json()["prompt_id"]


def outcome(http, prompt_id):
    return until(lambda: http.get(f"/history/{prompt_id}").json().get(prompt_id))


def saved_image(http, prompt):
    entry = outcome(http, queue(http, prompt))
    assert entry["status"]["status_str"] == "success", entry["status"]
    (file,) = [each for node in entry["outputs"].values() for each in node["images"] if each["type"] == "output"]
    return Image.open(io.BytesIO(http.get("/view", params=file).content))


@pytest.mark.parametrize(("name", "side"), [("generate", 64), ("edit", 64), ("inpaint", 64), ("second_pass", 96)])
def test_a_workflow_runs(name, side, http):
    image = saved_image(http, tiny_workflow(name))
    assert image.size == (side, side)
    if name == "inpaint":
        change = np.abs(np.asarray(image, int) - np.asarray(PHOTO, int))
        assert change[:, :32].max() == 0
        assert change[:, 48:].mean() > 10


def test_comfyui_goes_on_after_an_error_cancel_and_freeing(http):
    first = saved_image(http, tiny_workflow("generate"))
    kind, error = outcome(http, queue(http, tiny_workflow("generate", cfg=0.5)))["status"]["messages"][-1]
    assert (kind, error["node_type"]) == ("execution_error", "DiptychGenerate")
    assert "1 for no guidance" in error["exception_message"]

    long_run = queue(http, tiny_workflow("generate", steps=1000, batch_size=64))
    until(lambda: http.post("/interrupt").is_success and http.get(f"/history/{long_run}").json())
    assert outcome(http, long_run)["status"]["messages"][-1][0] == "execution_interrupted"

    for previews, what in enumerate(("unload_models", "free_memory")):
        http.post("/free", json={what: True})
        again = saved_image(http, tiny_workflow("generate", previews=previews))
        assert np.array_equal(np.asarray(again), np.asarray(first))
