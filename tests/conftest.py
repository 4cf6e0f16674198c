import functools
import os
import shutil
import tarfile

import pytest
import torch
from hypothesis import settings

from diptych import Engine
from support import FIXTURES, skip_vae_decoding

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import of one

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folder that holds tiny-base, tiny-instruct and tiny-distil."""
    folder = tmp_path_factory.mktemp("checkpoints")
    for path in FIXTURES.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def copy(checkpoints, tmp_path):
    """A copy of tiny-instruct to damage."""
    return shutil.copytree(checkpoints / "tiny-instruct", tmp_path / "model")


@pytest.fixture(scope="session")
def engines(checkpoints):
    """`engines(name, **options)`: a CPU engine that all tests share."""
    opened = []

    @functools.cache
    def get(name, **options):
        opened.append(Engine(checkpoints / name, device="cpu", **options))
        return opened[-1]

    yield get
    for engine in opened:
        engine.close()


@pytest.fixture
def engine(engines, monkeypatch):
    """tiny-instruct, for tests of everything but pixels."""
    skip_vae_decoding(engines("tiny-instruct"), monkeypatch)
    return engines("tiny-instruct")
