"""A Z-Image server that is set up as one behind a proxy and a chat front end would be."""

import pytest

import loras
import tiny_pipelines
from diptych import Engine, Request
from servers import Server


@pytest.fixture(scope="session")
def z_server(pipelines, tmp_path_factory):
    """Its command line is one written for vLLM, with lists and with flags that have no effect here."""
    folder = pipelines("z_image")[0]
    paths = {
        name: loras.save(loras.for_every_layer(folder, only), tmp_path_factory.mktemp("private"))
        for name, only in [("ink", "attention"), ("oil", "feed_forward")]
    }
    tiny_pipelines.z_image_controlnet(controlnet := tmp_path_factory.mktemp("private") / "union")
    flags = ["--omni", "--served-model-name", "z", "turbo", "--enable-lora", "--max-lora-rank", 64, "--seed", 0]
    flags += ["--lora-modules", *(f"{name}={path}" for name, path in paths.items()), "--root-path", "/paint/"]
    flags += ["--allowed-origins", '["https://chat.example"]', "--chat-image-format", "images", "--no-warmup"]
    with Server(folder, *flags, "--controlnet", controlnet, key="secret") as server:
        server.folder, server.loras, server.controlnet = folder, paths, controlnet
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def painted(z_server):
    """`painted(**fields)` returns the image that the Python API gives for a small fox with those changes."""
    with Engine(z_server.folder, device="cpu", controlnet=z_server.controlnet) as engine:
        base = {"prompt": "a fox", "width": 80, "height": 48, "num_inference_steps": 2, "seed": 1}
        yield lambda **fields: engine.generate(Request(**base | fields)).images[0]
