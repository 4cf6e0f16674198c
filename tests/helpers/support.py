"""The reference cases, and small helpers that several test modules share."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from diptych import Request
from diptych.engine.api import core_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
CASES = FIXTURES / "cases"
WIDE, TALL, SQUARE = (CASES / "inputs" / f"{name}.png" for name in ("wide", "tall", "square"))

FAMILIES = ("tiny-instruct", "glm_image", "z_image")

# Largest absolute differences in float32; fixtures/README.md says where they come from.
INTERMEDIATE, FINAL_LATENTS, LEVELS = 2e-4, 5e-4, 1

_RENAMED = {"task": "output", "diff_infer_steps": "num_inference_steps", "diff_guidance_scale": "guidance_scale"}


class Case:
    """A request that the publisher's implementation has run, with its outputs."""

    def __init__(self, name):
        self.name = name
        self.spec = json.loads((CASES / f"{name}.json").read_text(encoding="utf-8"))
        self.checkpoint = self.spec["checkpoint"]
        self.text, self.image = self.spec.get("text_phase"), self.spec.get("image_phase")

    @property
    def tensors(self):
        return load_file(CASES / self.spec["tensors"])

    @property
    def options(self):
        config = {name: value for name, value in self.spec["request"].items() if name.startswith("taylor")}
        return {"cache_backend": "taylor", "cache_config": config} if config else {}

    def request(self, **changes):
        """Return the case's request, translating the publisher's argument names."""
        fields = {_RENAMED.get(name, name): value for name, value in self.spec["request"].items()}
        fields = {name: value for name, value in fields.items() if "taylor" not in name}
        if fields.pop("do_sample", None) is False:
            fields["temperature"] = 0
        size = fields.pop("image_size", "auto")
        if "x" in size:
            fields["height"], fields["width"] = map(int, size.split("x"))
        elif ":" in size:
            fields["aspect_ratio"] = size
        fields["images"] = [CASES / path for path in fields.get("images", [])]
        return Request(**fields | {"return_latents": self.image is not None} | changes)

    def check(self, result, pixels=True):
        """Assert that a result matches the publisher's. Without `pixels`, an image is judged by its latents alone."""
        assert result.token_ids == (self.text["generated_ids"] if self.text else [])
        if self.image is None:
            assert result.text == self.text["generated_text"].removesuffix("<|endoftext|>")
            assert result.images == []
            return
        assert result.text.endswith(self.image["cot_text"] or "")
        assert (result.settings["height"], result.settings["width"]) == (self.image["height"], self.image["width"])
        assert difference(result.latents, self.tensors["final_latents"]) <= FINAL_LATENTS
        if pixels and "output" in self.spec:
            assert levels(result.images[0], Image.open(CASES / self.spec["output"]["png"])) <= LEVELS


# This leaves out the cases of the VAE alone, which are not requests, and the Taylor cache, which needs its own engine.
REQUEST_CASES = [
    Case(path.stem) for path in sorted(CASES.glob("*.json")) if not path.stem.startswith(("vae", "t2i_taylor"))
]


def difference(actual, expected):
    assert actual.shape == expected.shape
    return (actual - expected).abs().max().item()


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def levels(actual, expected):
    """Return the largest difference between two images' 8-bit values."""
    assert actual.size == expected.size
    return np.abs(np.asarray(actual, int) - np.asarray(expected, int)).max()


def quick(prompt="a red fox", **changes):
    """Return the cheapest HunyuanImage request that generates an image."""
    fields = {"bot_task": "image", "height": 128, "width": 384, "num_inference_steps": 2, "seed": 1}
    return Request(prompt=prompt, **fields | {"return_latents": True} | changes)


def small_request(model, **changes):
    """Return a cheap request for any family, with CFG and, if the model has one, an AR phase."""
    fields = {"seed": 1, "num_inference_steps": 2, "return_latents": True, "height": 64, "width": 96}
    if model.startswith("tiny"):
        fields |= {"bot_task": "think", "max_new_tokens": 5, "temperature": 0, "height": 128, "width": 384}
    return Request(prompt="a 'red' fox", guidance_scale=2, **fields | changes)


def pages_in_use(loop):
    """Return the number of KV pages that something other than the prefix cache holds."""
    loop.cache.make_room(loop.pool.capacity)
    return loop.pool.capacity - loop.pool.free


def skip_vae_decoding(engine, monkeypatch):
    """Make the VAE return a blank image, for tests of latents only. It takes most of a tiny model's time."""
    vae = core_of(engine).model.networks.vae
    monkeypatch.setattr(vae, "decode", lambda latents, *lora: torch.zeros(1, 3, *latents.shape[2:]))


def shorten_glm_previews(monkeypatch):
    """Make GLM-Image decode about 16 codes before those of its image. The usual 256 take most of a request's time."""
    monkeypatch.setattr("diptych.models.glm_image.prompt._PREVIEW_SIDE", 4)


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def pids(engine):
    """Return the process ids of an engine's workers, by replica, stage and rank."""

    def of(executor):
        if hasattr(executor, "workers"):
            return [worker.process.pid for worker in executor.workers.values()]
        inner = getattr(executor, "stages", None) or [replica.executor for replica in executor.replicas]
        return [pid for each in inner for pid in of(each)]

    return of(core_of(engine).executor)


def until(condition, seconds=120):
    """Wait until `condition()` is true, and return it. The limit only keeps a broken run from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def python(*arguments, env=None, wait=True, **options):
    """Run Python in a fresh process that sees the same package."""
    options |= {"env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | (env or {}), "encoding": "utf-8"}
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return (subprocess.run if wait else subprocess.Popen)([sys.executable, *map(str, arguments)], **options)
