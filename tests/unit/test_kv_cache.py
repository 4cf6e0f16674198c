"""Invariants of the page pool, leases and the prefix cache."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diptych.kv.pool import Lease, PagePool, PageShape
from diptych.kv.prefix_cache import PrefixCache
from support import small_request

CPU = torch.device("cpu")
small = st.integers(0, 3)


@given(st.lists(st.tuples(st.sampled_from(["write", "fork", "truncate", "insert", "match"]), small, small)))
def test_leases_keep_their_content_and_return_every_page(operations):
    pool = PagePool(PageShape(1, 1, 1, torch.float32), 1000, CPU)
    cache, leases = PrefixCache(pool, 2), [Lease(pool) for _ in range(4)]
    for step, (operation, index, amount) in enumerate(operations):
        lease = leases[index]
        if operation == "write":
            pool.storage[:, lease.grow(amount + 1)] = step
            lease.commit([step] * amount)
        elif operation == "fork":
            lease.fork(leases[amount], max(len(leases[amount]) - 1, 0))
        elif operation == "truncate":
            lease.truncate(amount)
        elif operation == "insert":
            cache.insert(lease)
        else:
            entry = cache.longest_match(leases[amount].token_keys)
            lease.fork(entry, entry.common_prefix_length(leases[amount].token_keys))
        for each in leases:
            assert each.export_kv()[0, :, 0, 0, 0].tolist() == each.token_keys.tolist()
    cache.make_room(pool.capacity)
    assert pool.capacity - pool.free == len({page for lease in leases for page in lease.pages})


def test_a_salt_finds_its_own_entries_and_the_public_start_of_others():
    pool = PagePool(PageShape(1, 1, 1, torch.float32), 100, CPU)
    cache = PrefixCache(pool, 8)

    def insert(token_keys, salt):
        (lease := Lease(pool)).grow(len(token_keys))
        lease.commit(token_keys)
        cache.insert(lease, salt, public_length=2)
        lease.release()

    def reused(salt):
        token_keys = np.array([1, 2, 3, 4, 5])
        return cache.longest_match(token_keys, salt).common_prefix_length(token_keys)

    insert([1, 2, 3, 4], "a")
    assert [reused(salt) for salt in ("a", "b", "", None)] == [4, 2, 2, 2]
    insert([1, 2, 3, 4, 5], "b")  # if it replaced the shorter entry, that would show too
    assert [reused(salt) for salt in ("a", "b", None)] == [4, 5, 2]
    cache.make_room(pool.capacity)
    assert pool.free == pool.capacity


@pytest.mark.parametrize(
    ("model", "fields", "has_public_prompt"),
    [
        ("tiny-instruct", {"output": "text", "use_system_prompt": "en_unified"}, True),
        ("tiny-instruct", {"output": "text", "system_prompt": "Our own long and private instructions."}, False),
        ("tiny-instruct", {"use_system_prompt": "en_unified", "num_inference_steps": 1}, True),
        ("glm_image", {"num_inference_steps": 1}, False),
    ],
)
@pytest.mark.usefixtures("linear_vae", "short_previews")
def test_another_salt_learns_nothing_of_a_prompt(model, fields, has_public_prompt, models, engines, request):
    engine = engines(models(model) if model == "glm_image" else model)

    def reused(prompt, salt):
        changes = {"prompt": prompt, "cache_salt": f"{request.node.name} {salt}"}
        result = engine.generate(small_request(model, **fields).model_copy(update=changes))
        return result.timings["cache_reused_tokens"]

    reused("my secret plan", "owner")
    right_guess, wrong_guess = reused("my secret plan", "first"), reused("zebras", "second")
    assert right_guess == wrong_guess < reused("my secret plan", "owner")
    assert (right_guess > 1) == has_public_prompt
