"""The KV pool. A page holds one token's keys and values in every layer.

With pages that small a sequence can be forked at any token, and no page is ever copied or
written while shared.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from diptych.errors import OutOfMemoryError

Integers = NDArray[np.int64]

SPARE_PAGE = 0  # in no lease: it stands where a page is needed but its content is not


class PageShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return 2 * math.prod(self[:3]) * self.dtype.itemsize


class PagePool:
    def __init__(self, shape: PageShape, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.storage = torch.empty(
            shape.layers, capacity + 1, 2, shape.kv_heads, shape.head_dim, dtype=shape.dtype, device=device
        )
        self._holders = np.zeros(capacity + 1, np.int32)
        self._holders[SPARE_PAGE] = 1

    @property
    def free(self) -> int:
        return int(np.count_nonzero(self._holders == 0))

    def allocate(self, count: int) -> Integers:
        pages = np.flatnonzero(self._holders == 0)[:count]
        if len(pages) < count:
            raise OutOfMemoryError(f"The KV pool has {len(pages)} free pages of {count}; raise kv_cache_memory_bytes.")
        return self.hold(pages)

    def hold(self, pages: Integers) -> Integers:
        self._holders[pages] += 1
        return pages

    def drop(self, pages: Integers) -> None:
        self._holders[pages] -= 1


class Lease:
    """A hold on the pages of one sequence.

    `token_keys` names the content of each page that has been computed: the token's id, or a negative
    digest where an image stands in for the token's embedding. Equal runs of labels from the start
    mean equal keys and values. Pages past the labels are room to write into.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages: Integers = np.empty(0, np.int64)
        self.token_keys: Integers = np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self.token_keys)

    def common(self, token_keys: Integers) -> int:
        """The length of the longest prefix of `token_keys` that this lease holds."""
        length = min(len(self), len(token_keys))
        differences = np.flatnonzero(self.token_keys[:length] != token_keys[:length])
        return int(differences[0]) if len(differences) else length

    def fork(self, other: "Lease", length: int) -> None:
        """Become the first `length` tokens of `other`, on the same pages."""
        pages, token_keys = self.pool.hold(other.pages[:length]), other.token_keys[:length]
        self.release()
        self.pages, self.token_keys = pages, token_keys

    def grow(self, count: int) -> Integers:
        """Add room for `count` tokens and return its pages."""
        pages = self.pool.allocate(count)
        self.pages = np.concatenate([self.pages, pages])
        return pages

    def commit(self, token_keys: ArrayLike) -> None:
        """Declare the next pages computed, and give back any room that is left."""
        self.token_keys = np.concatenate([self.token_keys, np.asarray(token_keys, np.int64)])
        self.truncate(len(self))

    def truncate(self, length: int) -> None:
        self.pool.drop(self.pages[length:])
        self.pages, self.token_keys = self.pages[:length], self.token_keys[:length]

    def release(self) -> None:
        self.truncate(0)

    def export(self) -> torch.Tensor:
        """A copy of the keys and values, `[layers, tokens, 2, kv_heads, head_dim]`."""
        return self.pool.storage.index_select(1, self._index(self.pages[: len(self)]))

    def adopt(self, token_keys: Integers, heads: Sequence[torch.Tensor]) -> None:
        """Hold `token_keys`, with each head's KV as another pool exported it: `[layers, tokens, 2, head_dim]`."""
        self.release()
        storage, pages = self.pool.storage, self._index(self.grow(len(token_keys)))
        for number, head in enumerate(heads):
            storage[:, :, :, number].index_copy_(1, pages, head.to(storage))
        self.commit(token_keys)

    def _index(self, pages: Integers) -> torch.Tensor:
        return torch.from_numpy(pages).to(self.pool.storage.device)
