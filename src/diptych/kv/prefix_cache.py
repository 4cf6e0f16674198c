"""The prefix cache, which keeps the KV of finished prefills for later requests to fork."""

import numpy as np

from diptych.kv.pool import Integers, Lease, PagePool


class PrefixCache:
    """A short list of leases, least recently used first. Any request that needs pages may evict them.

    Entries with a common prefix share its pages, so the list stores no more than a radix tree would.
    """

    def __init__(self, pool: PagePool, max_entries: int) -> None:
        self._pool = pool
        self._max_entries = max_entries
        self._entries: list[Lease] = []

    @property
    def pages(self) -> int:
        """The number of distinct pages that the entries hold. Any thread may read it."""
        held = np.zeros(self._pool.capacity + 1, np.bool_)
        for entry in list(self._entries):
            held[entry.pages] = True
        return int(np.count_nonzero(held))

    def longest_match(self, token_keys: Integers) -> Lease:
        """Return the entry that shares the longest prefix with `token_keys`, or an empty lease if there is none."""
        return max(self._entries, key=lambda entry: entry.common_prefix_length(token_keys), default=Lease(self._pool))

    def insert(self, lease: Lease) -> None:
        """Cache what `lease` holds now. Entries that are a prefix of it are replaced."""
        for covered in [entry for entry in self._entries if entry.common_prefix_length(lease.token_keys) == len(entry)]:
            self._evict(covered)
        self._entries.append(Lease(self._pool))
        self._entries[-1].fork(lease, len(lease))
        if len(self._entries) > self._max_entries:
            self._evict(self._entries[0])

    def make_room(self, pages: int) -> None:
        """Evict entries until `pages` pages of the pool are free, or the cache is empty."""
        while self._entries and self._pool.free < pages:
            self._evict(self._entries[0])

    def _evict(self, entry: Lease) -> None:
        self._entries.remove(entry)
        entry.release()
