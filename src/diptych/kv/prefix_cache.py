"""Prefixes that outlive their requests, for later ones to fork."""

import numpy as np

from diptych.kv.pool import Integers, Lease, PagePool


class PrefixCache:
    """A short list of leases, least recently used first. It yields its pages to any request.

    Entries with a common start share its pages, so a list stores no more than a tree would.
    """

    def __init__(self, pool: PagePool, most_entries: int) -> None:
        self._pool = pool
        self._most_entries = most_entries
        self._entries: list[Lease] = []

    @property
    def pages(self) -> int:
        held = np.zeros(self._pool.capacity + 1, np.bool_)
        for entry in list(self._entries):
            held[entry.pages] = True
        return int(np.count_nonzero(held))

    def nearest(self, token_keys: Integers) -> Lease:
        """The entry that shares the longest prefix with `token_keys`; empty if there is none."""
        return max(self._entries, key=lambda entry: entry.common(token_keys), default=Lease(self._pool))

    def remember(self, lease: Lease) -> None:
        for covered in [entry for entry in self._entries if entry.common(lease.token_keys) == len(entry)]:
            self._forget(covered)
        self._entries.append(Lease(self._pool))
        self._entries[-1].fork(lease, len(lease))
        if len(self._entries) > self._most_entries:
            self._forget(self._entries[0])

    def make_room(self, pages: int) -> None:
        """Forget entries until the pool has `pages` free, or none is left."""
        while self._entries and self._pool.free < pages:
            self._forget(self._entries[0])

    def _forget(self, entry: Lease) -> None:
        self._entries.remove(entry)
        entry.release()
