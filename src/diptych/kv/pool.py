"""The paged KV cache. A page holds one token's keys and values in every layer of this rank.

In vLLM's terms, a page is a block of size 1, `PagePool` is the block pool, and `Lease.pages` is a sequence's block
table. With pages that small a sequence can be forked at any token, and a shared page is never copied or written.

This module only hands out pages. `layers.attention.Attention` writes the KV into them, at the pages that
`runtime.prefill_runner` and `runtime.decode_runner` put into its batch.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from diptych.errors import OutOfMemoryError

Integers = NDArray[np.int64]

NULL_PAGE = 0  # vLLM's null block: no lease holds it, and it stands where a page's content does not matter


class PageShape(NamedTuple):
    """The dimensions of one page on this rank."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    first_layer: int = 0  # its number in the network, whose earlier layers are on other pipeline ranks

    @property
    def bytes(self) -> int:
        return 2 * math.prod(self[:3]) * self.dtype.itemsize


class PagePool:
    """The storage of all pages, with a reference count for each.

    `storage` is `[layers, pages, 2, kv_heads, head_dim]`, with keys before values. `capacity` leaves out
    `NULL_PAGE`.
    """

    def __init__(self, shape: PageShape, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.layers = range(shape.first_layer, shape.first_layer + shape.layers)  # by their numbers in the network
        self.storage = torch.empty(
            shape.layers, capacity + 1, 2, shape.kv_heads, shape.head_dim, dtype=shape.dtype, device=device
        )
        self._ref_counts = np.zeros(capacity + 1, np.int32)
        self._ref_counts[NULL_PAGE] = 1

    @property
    def free(self) -> int:
        """The number of pages that no lease holds."""
        return int(np.count_nonzero(self._ref_counts == 0))

    def allocate(self, count: int) -> Integers:
        """Return `count` free pages, each of which now has one reference."""
        pages = np.flatnonzero(self._ref_counts == 0)[:count]
        if len(pages) < count:
            raise OutOfMemoryError(
                f"The KV pool has {len(pages)} free pages, but {count} are needed. Raise kv_cache_memory_bytes."
            )
        return self.add_ref(pages)

    def add_ref(self, pages: Integers) -> Integers:
        self._ref_counts[pages] += 1
        return pages

    def remove_ref(self, pages: Integers) -> None:
        self._ref_counts[pages] -= 1


class Lease:
    """A reference-counted handle on the pages of one sequence.

    `pages` is the sequence's block table. `token_keys` identifies the content of each page that has been computed:
    it is the token's id, or a negative hash where an image supplies the token's embedding. Two sequences whose token
    keys start alike have the same KV for that prefix. Pages beyond the token keys are allocated, but not yet
    committed. A deferred prefill commits its pages just before their pass, while no other job can see them.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages: Integers = np.empty(0, np.int64)
        self.token_keys: Integers = np.empty(0, np.int64)

    def __len__(self) -> int:
        """Return the number of tokens whose KV has been committed."""
        return len(self.token_keys)

    def common_prefix_length(self, token_keys: Integers) -> int:
        """Return the length of the longest prefix of `token_keys` that this lease holds."""
        length = min(len(self), len(token_keys))
        differences = np.flatnonzero(self.token_keys[:length] != token_keys[:length])
        return int(differences[0]) if len(differences) else length

    def fork(self, other: "Lease", length: int) -> None:
        """Replace the content with the first `length` tokens of `other`, sharing their pages. `other` may be `self`."""
        pages, token_keys = self.pool.add_ref(other.pages[:length]), other.token_keys[:length]
        self.release()
        self.pages, self.token_keys = pages, token_keys

    def grow(self, count: int) -> Integers:
        """Allocate pages for `count` more tokens, and return them."""
        pages = self.pool.allocate(count)
        self.pages = np.concatenate([self.pages, pages])
        return pages

    def commit(self, token_keys: ArrayLike) -> None:
        """Record that the next pages now hold the KV of `token_keys`, and free the allocated pages after them."""
        self.token_keys = np.concatenate([self.token_keys, np.asarray(token_keys, np.int64)])
        self.truncate(len(self))

    def truncate(self, length: int) -> None:
        self.pool.remove_ref(self.pages[length:])
        self.pages, self.token_keys = self.pages[:length], self.token_keys[:length]

    def release(self) -> None:
        self.truncate(0)

    def export_kv(self) -> torch.Tensor:
        """Return a copy of the committed KV, as `[layers, tokens, 2, kv_heads, head_dim]`."""
        return self.pool.storage.index_select(1, self._index(self.pages[: len(self)]))

    def import_kv(self, token_keys: Integers, heads: Iterable[torch.Tensor]) -> None:
        """Replace the content with KV from another pool. Each of `heads` is `[layers, tokens, 2, head_dim]`."""
        self.release()
        storage, pages = self.pool.storage, self._index(self.grow(len(token_keys)))
        for head_index, head in enumerate(heads):
            storage[:, :, :, head_index].index_copy_(1, pages, head.to(storage))
        self.commit(token_keys)

    def _index(self, pages: Integers) -> torch.Tensor:
        return torch.from_numpy(pages).to(self.pool.storage.device)
