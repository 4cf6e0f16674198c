"""The prefix cache, which keeps the KV of finished prefills for later requests to fork."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from diptych.kv.pool import Integers, Lease, PagePool

_EVERYONE = object()  # the owner of entries that hold nothing of a request's own; it equals no salt


class _Entry(NamedTuple):
    lease: Lease
    owner: Hashable  # a request's `cache_salt`, or `_EVERYONE`
    lora: Hashable  # identifies the LoRA with which the KV was computed; None without one


class PrefixCache:
    """A short list of leases, least recently used first. Any request that needs pages may evict them.

    Entries with a common prefix share its pages, so the list stores no more than a radix tree would.

    A hit shows in a request's timings, so a request could guess another's prompt token by token. Therefore an entry is
    only ever compared with requests that have the same salt, unless it holds nothing but the checkpoint's own text.
    A LoRA changes the KV, so its entries serve only requests with the same LoRA and the same salt.
    """

    def __init__(self, pool: PagePool, max_entries: int) -> None:
        self.pool = pool
        self._max_entries = max_entries
        self._entries: list[_Entry] = []

    @property
    def pages(self) -> int:
        """The number of distinct pages that the entries hold. Any thread may read it."""
        held = np.zeros(self.pool.capacity + 1, np.bool_)
        for entry in list(self._entries):
            held[entry.lease.pages] = True
        return int(np.count_nonzero(held))

    def longest_match(self, token_keys: Integers, salt: str | None = None, lora: Hashable = None) -> Lease:
        """Return the lease open to `salt` that shares the longest prefix with `token_keys`, or else an empty one."""
        leases = [entry.lease for entry in self._entries if entry.owner in (salt, _EVERYONE) and entry.lora == lora]
        return max(leases, key=lambda lease: lease.common_prefix_length(token_keys), default=Lease(self.pool))

    def insert(self, lease: Lease, salt: str | None = None, public_length: int = 0, lora: Hashable = None) -> None:
        """Cache what `lease` holds now for requests with this salt, and its first `public_length` tokens for all."""
        self._insert(lease, len(lease), salt, lora)
        if public_length and lora is None:
            self._insert(lease, public_length, _EVERYONE, None)

    def make_room(self, pages: int) -> None:
        """Evict entries until `pages` pages of the pool are free, or the cache is empty."""
        while self._entries and self.pool.free < pages:
            self._evict(self._entries[0])

    def clear(self) -> None:
        while self._entries:
            self._evict(self._entries[0])

    def _insert(self, source: Lease, length: int, owner: Hashable, lora: Hashable) -> None:
        """Add an entry, in place of the same owner's entries that are a prefix of it."""
        lease = Lease(self.pool)
        lease.fork(source, length)
        for entry in list(self._entries):
            is_prefix = entry.lease.common_prefix_length(lease.token_keys) == len(entry.lease)
            if is_prefix and (entry.owner, entry.lora) == (owner, lora):
                self._evict(entry)
        self._entries.append(_Entry(lease, owner, lora))
        if len(self._entries) > self._max_entries:
            self._evict(self._entries[0])

    def _evict(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        entry.lease.release()
