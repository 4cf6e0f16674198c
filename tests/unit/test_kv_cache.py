"""Invariants of the page pool, leases and the prefix cache."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from diptych.kv.pool import Lease, PagePool, PageShape
from diptych.kv.prefix_cache import PrefixCache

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
