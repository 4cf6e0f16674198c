"""Encoded prompts and images are reused across requests."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import loras
from diptych import Engine
from diptych.layers.lora import NO_LORA
from diptych.parallel.world import World
from diptych.runtime.encoder_cache import EncoderCache, content_hash
from diptych.runtime.offload.manager import OffloadManager
from diptych.runtime.work import ENCODE, Encode
from support import core_of, skip_vae_decoding, small_request

JOB = SimpleNamespace(cache_salt=None, lora_key=None)
MIB = 2**20


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 96, 3), np.uint8))


@pytest.fixture
def prepared(monkeypatch):
    """The kinds of work for which weights have been put in place."""
    kinds, prepare = [], OffloadManager.prepare
    monkeypatch.setattr(OffloadManager, "prepare", lambda *given: kinds.append(given[1]) or prepare(*given))
    return kinds


@pytest.mark.parametrize("name", ["z_image", "glm_image", "tiny-instruct"])
@pytest.mark.usefixtures("linear_vae")
def test_a_run_of_seeds_encodes_once_and_gives_the_uncached_images(name, models, prepared, monkeypatch):
    def request(seed, image=0):
        return small_request(name, seed=seed, images=[picture(image)], strength=0.5)

    options = {"device": "cpu", "enable_cpu_offload": True, "max_num_seqs": 1}
    with Engine(models(name), enable_prefix_caching=False, **options) as engine:
        skip_vae_decoding(engine, monkeypatch)
        expected = [engine.generate(request(1)).latents]
        encodings = prepared.count(ENCODE)
        expected += [engine.generate(request(2)).latents, engine.generate(request(2, image=1)).latents]
    assert prepared.count(ENCODE) == 3 * encodings > 0

    prepared.clear()
    with Engine(models(name), **options) as engine:
        skip_vae_decoding(engine, monkeypatch)
        results = engine.generate([request(1), request(2)])
        assert prepared.count(ENCODE) == encodings
        results.append(engine.generate(request(2, image=1)))
    # HunyuanImage's prefix cache changes the shapes of its prefills, and so their rounding.
    tolerance = 1e-4 if name == "tiny-instruct" else 0
    for result, latents in zip(results, expected, strict=True):
        torch.testing.assert_close(result.latents, latents, atol=tolerance, rtol=0)


def test_another_prompt_salt_or_lora_is_encoded_again(models, prepared, tmp_path, monkeypatch):
    lora = str(loras.save(loras.for_every_layer(models("z_image"), "text_encoder."), tmp_path))
    variants = [{}, {"negative_prompt": "dull"}, {"cache_salt": "a"}, {"lora": lora}, {"lora": lora, "lora_scale": 2}]
    with Engine(models("z_image"), device="cpu", enable_cpu_offload=True) as engine:
        skip_vae_decoding(engine, monkeypatch)
        assert 0 < core_of(engine).loaded.loop.encoder_cache.max_bytes <= 2**30
        first, again = ([engine.generate(small_request("z_image", **own)) for own in variants] for _ in range(2))
    assert prepared.count(ENCODE) == len(variants)
    assert all(torch.equal(ours.latents, theirs.latents) for ours, theirs in zip(first, again, strict=True))


def work(name, size=MIB):
    return Encode(lambda lora: torch.zeros(size, dtype=torch.uint8), 7, content_hash(name))


def test_the_least_recently_used_entry_makes_way_and_one_that_is_too_large_is_not_kept():
    cache = EncoderCache(5 * MIB // 2, World())
    computed = [cache.run(work(name), JOB, NO_LORA)[1] for name in "abac"]
    cache.run(work("d", 3 * MIB), JOB, NO_LORA)
    assert computed == [7, 7, 0, 7]
    assert [name for name in "abcd" if cache.holds(work(name), JOB)] == ["a", "c"]
    assert cache.bytes <= cache.max_bytes


def test_ranks_evict_alike_though_their_entries_differ_in_size():
    world = SimpleNamespace(all_reduce_max=lambda own: [2 * MIB, own[1]])  # another rank's are larger
    cache = EncoderCache(3 * MIB, world)
    for name in "ab":
        cache.run(work(name), JOB, NO_LORA)
    assert [cache.holds(work(name), JOB) for name in "ab"] == [False, True]


def test_an_outcome_that_is_not_finite_is_not_kept():
    cache, faulty = EncoderCache(MIB, World()), Encode(lambda lora: torch.tensor([torch.nan]), 7, content_hash("a"))
    assert [cache.run(faulty, JOB, NO_LORA)[1] for _ in range(2)] == [7, 7]


def test_a_program_may_change_its_outcome_in_place():
    cache = EncoderCache(MIB, World())
    for _ in range(3):
        assert cache.run(work("a", 1), JOB, NO_LORA)[0].add_(1).item() == 1


def test_values_with_the_same_bytes_have_different_hashes():
    zeros = torch.zeros(2, 3, dtype=torch.bfloat16)
    values = [[[1, 2], [3]], [[1], [2, 3]], [12, 3], "1", 1, None, zeros, zeros.T, zeros.half(), np.zeros(6, np.int16)]
    values += [Image.new("RGB", (1, 4)), Image.new("RGB", (4, 1)), Image.new("RGBA", (1, 3))]
    assert len({content_hash(value) for value in values}) == len(values)
    assert content_hash(zeros, picture(0)) == content_hash(zeros.clone(), picture(0))
