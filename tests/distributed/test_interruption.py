"""A cancellation ends the running pass at its next block, in this process and in a worker."""

import pytest

from diptych import Request
from diptych.engine.core import EngineCore
from diptych.engine.executor import worker_handle
from diptych.models.hunyuan_image3.vae import Vae
from support import quick, until

# Decodes an image again and again, as a large one takes long on a CPU. A file says how far it got.
SLOW_DECODING = """
import pathlib, time
from diptych.models.hunyuan_image3.vae import Vae

def decode(self, latents, original=Vae.decode):
    pathlib.Path({folder!r}, "began").touch()
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        original(self, latents)
    pathlib.Path({folder!r}, "finished").touch()

Vae.decode = decode
"""


@pytest.mark.parametrize("in_worker", [False, True], ids=["in process", "in a worker"])
def test_the_next_request_does_not_wait_for_a_cancelled_pass(in_worker, checkpoints, tmp_path, monkeypatch):
    code = SLOW_DECODING.format(folder=str(tmp_path))
    monkeypatch.setattr(worker_handle, "_MAIN", code + worker_handle._MAIN)
    monkeypatch.setattr(Vae, "decode", Vae.decode)  # so that it is restored
    exec(code, {})
    with EngineCore.open(checkpoints / "tiny-distil", {"device": "cpu"}, supervised=in_worker) as core:
        core.wait_until_started()
        stream = core.stream(quick(num_inference_steps=1))
        until((tmp_path / "began").exists)
        stream.close()
        assert core.generate(Request(prompt="Hi", output="text", max_new_tokens=1)).token_ids
    assert not (tmp_path / "finished").exists()
