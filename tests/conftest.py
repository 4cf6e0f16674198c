"""Fixtures and settings for all tests."""

import dataclasses
import functools
import gc
import os
import shutil
import tarfile

import pytest
import torch
import torch.nn.functional as F
import typer
from hypothesis import settings

from diptych import Engine
from diptych.config.options import Topic, options_about
from diptych.engine.planning import placement
from diptych.engine.planning.dry_run import building_to_measure
from diptych.kernels import Kernels
from diptych.loader import weights
from diptych.models.hunyuan_image3.conditioning import Conditioning
from diptych.models.hunyuan_image3.vae import Vae
from support import FIXTURES, REQUEST_CASES, Case, shorten_glm_previews, skip_vae_decoding

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import of one
    weights._READERS = 1  # more threads only slow the reading of tiny tensors; servers and workers keep all of theirs

# Typer builds the hundreds of flags anew for each call of the application, and a test may make dozens of calls.
typer.main.get_command = functools.cache(typer.main.get_command)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection():
    gc.disable()  # the imported libraries' objects live forever, and every full collection would walk them


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)  # each model is thousands of objects, so the default of 700 collects all the time
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _cache_of_the_tests(tmp_path_factory):
    """Keep the index of checksums out of the user's cache, in child processes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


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
    """`engines(name, **options)` returns a CPU engine that all tests share."""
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
    """The shared tiny-instruct engine without VAE decoding, for tests that do not look at pixels."""
    skip_vae_decoding(engines("tiny-instruct"), monkeypatch)
    return engines("tiny-instruct")


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    """`pipelines(family)` returns the folder of a tiny pipeline, and the diffusers pipeline that was saved there."""
    import tiny_krea
    import tiny_pipelines
    import tiny_qwen

    @functools.cache
    def get(family):
        folder = tmp_path_factory.mktemp(family)
        module = {"krea2": tiny_krea, "qwen_image21": tiny_qwen}.get(family, tiny_pipelines)
        return folder, getattr(module, family)(folder)

    return get


@pytest.fixture(scope="session")
def models(checkpoints, pipelines):
    """`models(name)` returns the folder of a tiny model of any family."""
    return lambda name: checkpoints / name if name.startswith("tiny") else pipelines(name)[0]


@pytest.fixture(scope="session")
def server():
    """A running server with the built-in model, which all tests share."""
    from servers import Server  # here, so that the GPU tests need none of its clients

    with Server("--no-warmup") as running:
        yield running.wait_until_ready()


@pytest.fixture(scope="module")
def shared_meta_builds():
    """Let a module's plans share the builds of the published models, which are most of their time."""
    open_family, opened, kernels = placement.open_family, {}, Kernels()

    def open_once(name, options):
        if options.load_format != "dummy":
            return open_family(name, options)
        key = repr([name, *(getattr(options, each) for each in options_about(Topic.MODEL) if each != "quantization")])
        if key not in opened:
            checkpoint, build = open_family(name, options)
            opened[key] = checkpoint, building_to_measure(build)
        checkpoint, build = opened[key]
        return checkpoint, lambda config: build(dataclasses.replace(config, kernels=kernels))

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(placement, "open_family", open_once)
        yield


@pytest.fixture
def linear_vae(monkeypatch):
    """Replace HunyuanImage's VAE, which takes a second for each image, by a linear map between patches and latents.

    It is for tests that compare runs in this process with each other, and whose subject is not the VAE's weights.
    """

    def projection(vae):
        return torch.randn(vae.decoder.conv_in.in_channels, 3, 16, 16, generator=torch.Generator().manual_seed(0))

    def encode(vae, pixels):
        mean = F.conv2d(pixels.float(), projection(vae) / 16, stride=16)
        return mean, torch.full_like(mean, -2)

    def decode(vae, latents):
        return F.conv_transpose2d(latents.float(), projection(vae) / 8, stride=16)

    monkeypatch.setattr(Vae, "encode", encode)
    monkeypatch.setattr(Vae, "decode", decode)


_POSTERIORS = {}


@pytest.fixture
def each_image_encoded_once(monkeypatch):
    """Memoize HunyuanImage's VAE encoder, which is most of the time of an edit. Its first weight tells models apart."""
    encode = Vae.encode

    def memoized(vae, pixels):
        key = pixels.shape, pixels.numpy().tobytes(), vae.encoder.conv_in.weight.float().numpy().tobytes(), vae.dtype
        if key not in _POSTERIORS:
            _POSTERIORS[key] = encode(vae, pixels)
        return _POSTERIORS[key]

    monkeypatch.setattr(Vae, "encode", memoized)


@pytest.fixture
def short_previews(monkeypatch):
    """Apply `shorten_glm_previews`, for tests that compare runs in this process with each other."""
    shorten_glm_previews(monkeypatch)


@pytest.fixture
def one_image_a_pass(monkeypatch):
    """Keep new engines from batching denoising steps, for comparisons to the bit."""
    monkeypatch.setattr("diptych.engine.planning.costs._SATURATING_TOKENS", 1)


@pytest.fixture
def separate_prefills(monkeypatch):
    """Keep prefills from being deferred to denoising passes, for comparisons to the bit."""
    monkeypatch.setattr("diptych.models.hunyuan_image3.networks.Networks.defers_prefills", False)


@pytest.fixture
def stored_noise(monkeypatch):
    """Give a case's seed the noise stored with the case, in place of what this device would draw."""
    cases = {case.spec["request"].get("seed"): case for case in [*REQUEST_CASES, Case("t2i_taylor")]}
    original = Conditioning._draw

    def draw(self, grid, dtype=None):
        drawn, case = original(self, grid, dtype), cases.get(self._noise_source._generator.initial_seed())
        if case is None:
            return drawn
        self.draws = getattr(self, "draws", -1) + 1
        stored = case.tensors.get(f"cond.{self.draws}.posterior_noise", case.tensors.get("noise"))
        return stored.reshape(drawn.shape).to(drawn) if stored.numel() == drawn.numel() else drawn

    monkeypatch.setattr(Conditioning, "_draw", draw)


@pytest.fixture(autouse=True)
def _noise_of_older_torch(request):
    if torch.__version__ < "2.13":  # its CPU generator draws other bfloat16 numbers
        request.getfixturevalue("stored_noise")
