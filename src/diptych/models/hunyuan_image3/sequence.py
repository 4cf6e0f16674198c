"""A token sequence with its structure: what guidance blanks, where images lie, who sees whom."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from diptych.kv.pool import Integers
from diptych.models.common.diffusion import grid_positions


@dataclass(frozen=True)
class Tokens:
    """Built from pieces with `+`, so that structure is tracked and never searched for in the ids."""

    ids: tuple[int, ...] = ()
    blanks: tuple[tuple[int, int], ...] = ()  # [start, stop) that the unconditional branch replaces
    spans: tuple[tuple[int, int], ...] = ()  # [start, stop) with full attention inside
    grids: tuple[tuple[int, int, int], ...] = ()  # start, rows, columns

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Tokens") -> "Tokens":
        shift = len(self)
        return Tokens(
            self.ids + other.ids,
            self.blanks + tuple((start + shift, stop + shift) for start, stop in other.blanks),
            self.spans + tuple((start + shift, stop + shift) for start, stop in other.spans),
            self.grids + tuple((start + shift, rows, columns) for start, rows, columns in other.grids),
        )

    @classmethod
    def conditioning(cls, ids: Iterable[int]) -> "Tokens":
        """Text that only the conditional branch sees."""
        ids = tuple(ids)
        return cls(ids, blanks=((0, len(ids)),) if ids else ())

    def unconditional(self, blank: int) -> "Tokens":
        ids = list(self.ids)
        for start, stop in self.blanks:
            ids[start:stop] = [blank] * (stop - start)
        return Tokens(tuple(ids), (), self.spans, self.grids)

    @property
    def shared_by_branches(self) -> int:
        return self.blanks[0][0] if self.blanks else len(self)

    def positions(self) -> Integers:
        """`[tokens, 2]`: y and x. Text lies on the diagonal; a grid is centred on the stretch that it takes."""
        positions = np.arange(len(self), dtype=np.int64)[:, None].repeat(2, 1)
        for start, rows, columns in self.grids:
            cells = rows * columns
            corner = start + (cells - rows) // 2, start + (cells - columns) // 2
            positions[start : start + cells] = grid_positions(rows, columns) + corner
        return positions
