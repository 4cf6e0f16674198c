"""The positions of an image's tokens."""

import numpy as np

from diptych.kv.pool import Integers

Grid = tuple[int, int]
"""An image's size in tokens: rows, and then columns."""


def grid_positions(rows: int, columns: int) -> Integers:
    """Return each token's row and column, as `[rows * columns, 2]` in row-major order."""
    return np.indices((rows, columns)).reshape(2, -1).T
